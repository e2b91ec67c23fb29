"""Takes a relayed HTTP request through the leader's own doors."""

import asyncio
from collections.abc import AsyncIterator

from starlette.types import ASGIApp, Message

from hailwire.gateways.relay.arrivals import flattened, paired
from hailwire.rpc.call import Send
from hailwire.rpc.errors import Error
from hailwire.v1.relay_pb2 import RelayHttpRequest, RelayHttpResponse

PART_BYTES = 256 * 1024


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
        body = memoryview(message.get("body", b""))
        for start in range(0, len(body) or 1, PART_BYTES):
            is_last = start + PART_BYTES >= len(body) and not message.get("more_body")
            await send(RelayHttpResponse(body=bytes(body[start:][:PART_BYTES]), is_last=is_last))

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
