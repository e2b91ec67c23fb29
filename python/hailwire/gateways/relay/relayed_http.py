"""Takes a relayed HTTP request through the leader's own doors."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import ASGIApp, Message

from hailwire.gateways.relay.arrivals import flattened, paired, parts_of
from hailwire.rpc.call import Send
from hailwire.rpc.errors import Error
from hailwire.v1.relay_pb2 import RelayHttpRequest, RelayHttpResponse


async def call_app(
    app: ASGIApp, request: RelayHttpRequest, inputs: AsyncIterator[bytes], send: Send
) -> None:
    arrival, is_read = request.arrival, False

    async def receive() -> Message:
        nonlocal is_read
        if is_read:  # If the client goes, the follower cancels the call.
            await asyncio.Event().wait()
        try:
            body = await anext(inputs, None)
        except Error:
            return {"type": "http.disconnect"}
        is_read = body is None or not arrival.input_id
        return {"type": "http.request", "body": body or b"", "more_body": not is_read}

    async def respond(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = flattened(message.get("headers", ()))
            await send(RelayHttpResponse(status=message["status"], headers=headers))
            return
        for part, more in parts_of(bytes(message.get("body", b""))):
            await send(RelayHttpResponse(body=part, is_last=not (more or message.get("more_body"))))

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": request.method,
        "scheme": request.scheme,
        "path": arrival.path,
        "raw_path": request.raw_path,
        "root_path": "",
        "query_string": request.query,
        "headers": paired(arrival.headers),
        "client": (arrival.client, 0),
        "server": None,
    }
    await app(scope, receive, respond)
