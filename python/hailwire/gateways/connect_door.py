"""Serves the router over Connect, gRPC-Web and plain JSON."""

import functools
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing
from typing import Any

from connectrpc.code import Code
from connectrpc.compat import google_protobuf_binary_codec
from connectrpc.errors import ConnectError
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.request import RequestContext
from connectrpc.server import ConnectASGIApplication, Endpoint
from google.protobuf import json_format
from google.protobuf.message import Message
from protobuf.wkt import Any as PackedDetail
from pydantic_core import to_json

from hailwire.gateways.refusals import connect_code, refusal_headers
from hailwire.rpc.call import Call, Handler, pull
from hailwire.rpc.errors import Error
from hailwire.rpc.limits import MAX_MESSAGE_BYTES
from hailwire.rpc.method import Method
from hailwire.rpc.router import Router

# JSON can spend six bytes on a character; the router then applies the real limit.
MAX_BODY_BYTES = 6 * MAX_MESSAGE_BYTES


class JsonCodec:
    """Unlike the library's, it refuses a mistyped field and writes compact UTF-8."""

    def name(self) -> str:
        return "json"

    def encode(self, message: Message) -> bytes:
        return to_json(json_format.MessageToDict(message))

    def decode(self, data: bytes | bytearray, message_class: type[Message]) -> Message:
        return json_format.Parse(bytes(data) or b"{}", message_class())


class ConnectDoor(ConnectASGIApplication[Router]):
    def __init__(self, router: Router) -> None:
        codecs: list[Any] = [google_protobuf_binary_codec(), JsonCodec()]
        super().__init__(
            service=router,
            endpoints=_Endpoints,
            read_max_bytes=MAX_BODY_BYTES,
            codecs=codecs,
        )

    @property
    def path(self) -> str:
        return "/"


class _Endpoints(Mapping[str, Any]):
    """A view of the router, since agents add services while the server runs."""

    def __init__(self, router: Router) -> None:
        self._router = router
        self._endpoint_for = functools.lru_cache(maxsize=1024)(_endpoint)

    def __getitem__(self, path: str) -> Any:
        return self._endpoint_for(self._router.methods[path], self._router.dispatch)

    def __iter__(self) -> Iterator[str]:
        return iter(self._router.methods)

    def __len__(self) -> int:
        return len(self._router.methods)


def _endpoint(method: Method, handler: Handler) -> Endpoint[Any, Any]:
    def call_from(context: RequestContext[Any, Any]) -> Call:
        call = Call.from_headers(method, context.request_headers)
        if (timeout_ms := context.timeout_ms) is not None:
            call.deadline = time.monotonic() + timeout_ms / 1000
        return call

    async def unary(request: Any, context: RequestContext[Any, Any]) -> Any:
        try:
            return await handler(request, call_from(context))
        except Error as error:
            context.response_headers.update(refusal_headers(error))
            raise connect_error(error) from None

    async def stream(request: Any, context: RequestContext[Any, Any]) -> AsyncIterator[Any]:
        try:
            async with aclosing(pull(handler, request, call_from(context))) as items:
                async for item in items:
                    yield item
        except Error as error:
            raise connect_error(error) from None

    info = method_info(method)
    if method.streams_responses:
        return Endpoint.server_stream(info, stream)
    return Endpoint.unary(info, unary)


def method_info(method: Method) -> MethodInfo[Any, Any]:
    return MethodInfo(
        name=method.name,
        service_name=method.service,
        input=method.request_type,
        output=method.response_type,
        # Declaring a method safe would allow GET, which puts requests into URLs and access logs.
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=StreamType.SERVER_STREAM if method.streams_responses else StreamType.UNARY,
    )


def connect_error(error: Error) -> ConnectError:
    details = [PackedDetail(type_url=d.type_url, value=d.value) for d in error.status.details]
    return ConnectError(Code(connect_code(error)), str(error), details)
