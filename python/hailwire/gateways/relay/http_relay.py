"""Passes HTTP requests to the leader, and its responses back as they come."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import Receive, Scope, Send

from hailwire.gateways.refusals import json_refusal
from hailwire.gateways.relay.arrivals import RELAY_HTTP, flattened, paired
from hailwire.gateways.relay.grpc_relay import is_stream
from hailwire.gateways.relay.line import Line, Passage
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Cancelled, Error
from hailwire.v1.relay_pb2 import Arrival, RelayHttpRequest, RelayHttpResponse


class HttpRelay:
    def __init__(self, line: Line) -> None:
        self._line = line

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first, is_read = await receive(), asyncio.Event()
        if first["type"] != "http.request":
            return

        async def rest() -> AsyncIterator[bytes]:
            while not is_read.is_set():
                if (message := await receive())["type"] != "http.request":
                    raise Cancelled("the client has gone")
                if not message.get("more_body"):
                    is_read.set()
                yield message["body"]

        async def until_gone() -> None:
            await is_read.wait()
            await receive()

        if not first.get("more_body"):
            is_read.set()
        passage = Passage(None if is_read.is_set() else rest(), is_stream(scope["path"]))
        relaying = asyncio.create_task(self._relay(first["body"], passage, scope, receive, send))
        watching = asyncio.create_task(until_gone())
        try:
            await asyncio.wait([relaying, watching], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
        finally:
            relaying.cancel()
            watching.cancel()

    async def _relay(
        self, body: bytes, passage: Passage, scope: Scope, receive: Receive, send: Send
    ) -> None:
        arrival = Arrival(path=scope["path"], headers=flattened(scope["headers"]), input=body)
        arrival.client = scope["client"][0] if scope["client"] else ""
        request = RelayHttpRequest(arrival=arrival, method=scope["method"], scheme=scope["scheme"])
        request.raw_path, request.query = scope["raw_path"], scope["query_string"]
        has_begun = False

        async def answer(item: RelayHttpResponse) -> None:
            nonlocal has_begun
            if item.status:
                has_begun, headers = True, paired(item.headers)
                passage.is_stream |= b"text/event-stream" in dict(headers).get(b"content-type", b"")
                await send(
                    {"type": "http.response.start", "status": item.status, "headers": headers}
                )
            else:
                more = not item.is_last
                await send({"type": "http.response.body", "body": item.body, "more_body": more})

        try:
            with self._line.passing(request.arrival, passage):
                await self._line.through(
                    lambda route: route.peer.dispatch(request, Call(RELAY_HTTP, send=answer))
                )
        except Error as error:
            # A response that is left unfinished closes its connection, which the client sees.
            if not has_begun:
                await json_refusal(error)(scope, receive, send)
