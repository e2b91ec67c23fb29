"""Takes a relayed gRPC call through the leader's own doors."""

from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import grpc

from hailwire.gateways.doors import Doors
from hailwire.gateways.relay.arrivals import paired, parts_of
from hailwire.rpc.call import Call, Send
from hailwire.rpc.errors import Error, Unimplemented
from hailwire.rpc.method import Method, decode
from hailwire.v1.relay_pb2 import Arrival, RelayGrpcResponse


def headers_of(arrival: Arrival) -> dict[str, str]:
    return {name.decode(): value.decode() for name, value in paired(arrival.headers)}


def call_for(method: Method, arrival: Arrival, outer: Call) -> Call:
    call = Call.from_headers(method, headers_of(arrival))
    call.deadline = outer.deadline
    call.send = lambda item: _respond(outer.send, item.SerializeToString())
    return call


async def call_router(doors: Doors, call: Call, inputs: AsyncIterator[bytes]) -> None:
    requests = (decode(call.method.request_type, each) async for each in inputs)
    request = requests if call.method.streams_requests else await anext(requests)
    if (response := await doors.router.dispatch(request, call)) is not None:
        await call.send(response)


async def call_handler(
    doors: Doors, arrival: Arrival, inputs: AsyncIterator[bytes], send: Send
) -> None:
    """For A2A and reflection, which are written for a gRPC server."""
    handler: Any = doors.service(cast(Any, SimpleNamespace(method=arrival.path)))
    if handler is None:
        raise Unimplemented(f"{arrival.path[:200]} is not served here")
    context = _Context(arrival, handler.response_serializer or bytes, send)
    requests = ((handler.request_deserializer or bytes)(each) async for each in inputs)
    function = handler.stream_stream or handler.unary_stream or handler.unary_unary
    response = await function(
        requests if handler.request_streaming else await anext(requests), context
    )
    if response is not None:
        await context.write(response)


async def _respond(send: Send, payload: bytes) -> None:
    for part, more in parts_of(payload):
        await send(RelayGrpcResponse(payload=part, more=more))


class _Context:
    """The part of `grpc.aio.ServicerContext` that those handlers use."""

    def __init__(self, arrival: Arrival, serialize: Any, send: Send) -> None:
        self._arrival = arrival
        self._serialize = serialize
        self._send = send
        self._trailers: Any = ()

    def invocation_metadata(self) -> Any:
        return tuple(headers_of(self._arrival).items())

    def peer(self) -> str:
        return self._arrival.client

    def trailing_metadata(self) -> Any:
        return self._trailers

    def set_trailing_metadata(self, trailers: Any) -> None:
        self._trailers = trailers

    async def write(self, response: Any) -> None:
        await _respond(self._send, self._serialize(response))

    async def abort(self, code: grpc.StatusCode, message: str, trailers: Any = ()) -> NoReturn:
        metadata = grpc.aio.Metadata(*(trailers or self._trailers))
        raise Error.from_grpc(grpc.aio.AioRpcError(code, grpc.aio.Metadata(), metadata, message))
