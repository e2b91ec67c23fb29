"""Passes gRPC calls to the leader as bytes, so that a follower needs to know no contract."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc

from hailwire.bus.session import Session
from hailwire.gateways.reflection import SERVICES as REFLECTION
from hailwire.gateways.refusals import abort
from hailwire.gateways.relay.arrivals import EXCHANGE, RELAY_GRPC, flattened
from hailwire.gateways.relay.line import Line, Passage, Route, leaving
from hailwire.rpc.call import Call, Handler, Peer, pull
from hailwire.rpc.chores import Chores
from hailwire.rpc.errors import Error, Unavailable, Unimplemented
from hailwire.rpc.limits import MAX_FRAME_BYTES, check_size
from hailwire.rpc.method import method_at
from hailwire.v1.bus_pb2 import ExchangeRequest, ExchangeResponse
from hailwire.v1.relay_pb2 import Arrival, RelayGrpcRequest, RelayGrpcResponse

OWN_KEY = "the server's own"
"""Stands for the key that each leader gives the servers for their own calls."""
REFLECTION_PATHS = [f"/{name}/ServerReflectionInfo" for name in REFLECTION]
WRAPPING_BYTES = 32 * 1024


class GrpcRelay(grpc.GenericRpcHandler):
    def __init__(self, line: Line) -> None:
        self._line = line
        self._sessions = Chores()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        path = details.method

        async def handle(raw: Any, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            try:
                # Reflection needs no key, so an idle stream must hold no room.
                if path in REFLECTION_PATHS:
                    async for request in raw:
                        await self._relay(path, request, context)
                else:
                    await self._relay(path, raw, context)
            except Error as error:
                await abort(context, error)

        # On the wire, a single response is a stream of one.
        if path == EXCHANGE or path in REFLECTION_PATHS:
            return grpc.stream_stream_rpc_method_handler(handle)
        return grpc.unary_stream_rpc_method_handler(handle)

    async def dial(self, secret: str, serve: Handler) -> Peer:
        """For the server's own mesh and its hosted agents, whichever server leads."""

        async def attempt(route: Route) -> Peer:
            key = route.own_key if secret == OWN_KEY else secret
            if route.local_dial:
                return await route.local_dial(key, serve)
            return await self._exchange(route, key, serve)

        return await self._line.through(attempt)

    async def _relay(self, path: str, raw: Any, context: Any) -> None:
        if path == EXCHANGE and not self._line.takes_connections:
            raise leaving()
        texts = (each for each in context.invocation_metadata() if isinstance(each[1], str))
        headers = flattened((name.encode(), value.encode()) for name, value in texts)
        request = RelayGrpcRequest(
            arrival=Arrival(path=path, headers=headers, client=context.peer())
        )
        if path == EXCHANGE:
            passage = Passage(_each_fitting(raw), is_stream=True)
        else:
            request.arrival.input, passage = _fitting(raw), Passage(None, is_stream(path))
            if request.ByteSize() > MAX_FRAME_BYTES // 4:  # A call's own payload has less room.
                request.arrival.input, passage.rest = b"", _only(raw)
        remaining = context.time_remaining()
        deadline = None if remaining is None else time.monotonic() + remaining

        async def write(payload: bytes) -> None:
            await context.write(payload)
            passage.is_stream = True

        with self._line.passing(request.arrival, passage):
            failure = await self._line.through(lambda route: _call(route, request, write, deadline))
        if failure:
            raise failure

    async def _exchange(self, route: Route, secret: str, serve: Handler) -> Peer:
        outgoing: asyncio.Queue[Any] = asyncio.Queue(1)
        headers = [b"authorization", f"Bearer {secret}".encode()]
        request = RelayGrpcRequest(arrival=Arrival(path=EXCHANGE, headers=headers), is_hosted=True)

        async def written() -> AsyncIterator[bytes]:
            while (frame := await outgoing.get()) is not None:
                yield frame.SerializeToString()

        async def run(_: None, call: Call) -> None:
            async def write(payload: bytes) -> None:
                await call.send(ExchangeResponse.FromString(payload))

            with self._line.passing(request.arrival, Passage(written(), True), is_hosted=True):
                raise await _call(route, request, write, None) or Unavailable("the leader hung up")

        frames = pull(run, None, Call(RELAY_GRPC))
        await anext(frames)  # The leader has accepted the key.
        session = Session("grpc", "the leading server", ExchangeRequest, serve)

        async def write(frame: Any) -> None:
            putting: asyncio.Future[Any] = asyncio.ensure_future(outgoing.put(frame))
            await asyncio.wait([putting, route.peer.closed], return_when=asyncio.FIRST_COMPLETED)
            putting.cancel()

        self._sessions.start(session.run(frames, write, lambda: write(None)))
        return session


def is_stream(path: str) -> bool:
    try:
        return method_at(path).streams_responses
    except Unimplemented:
        return False


async def _call(
    route: Route,
    request: RelayGrpcRequest,
    write: Callable[[bytes], Awaitable[None]],
    deadline: float | None,
) -> Error | None:
    """Gives the call's own error, and raises the relay's."""
    failure, parts = None, []

    async def receive(item: RelayGrpcResponse) -> None:
        nonlocal failure
        if item.HasField("error"):
            failure = Error.from_status(item.error)
            return
        parts.append(item.payload)
        if not item.more:
            payload = b"".join(parts)
            parts.clear()
            await write(payload)

    await route.peer.dispatch(request, Call(RELAY_GRPC, deadline=deadline, send=receive))
    return failure


def _fitting(payload: bytes) -> bytes:
    """One that outgrew a frame in its wrapping would end the link for every caller."""
    if len(payload) > MAX_FRAME_BYTES - WRAPPING_BYTES:
        check_size(len(payload), "the request")
    return payload


async def _each_fitting(payloads: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    # A generator expression would open gRPC's reader at once, which warns if it is never read.
    async for payload in payloads:
        yield _fitting(payload)


async def _only(payload: bytes) -> AsyncIterator[bytes]:
    yield payload
