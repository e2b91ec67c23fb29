"""Serves a user's own protobuf service from an ordinary gRPC servicer."""

import inspect
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from hailwire.rpc.call import Call
from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import Internal, Unimplemented
from hailwire.rpc.method import Method, method_at, service_named
from hailwire.sdk.functions import UserCall, as_async
from hailwire.sdk.served_call import ServiceCall


class _Recorder:
    """Stands in for a gRPC server, to learn which service a generated function would add."""

    def add_generic_rpc_handlers(self, handlers: Iterable[Any]) -> None:
        [self.name] = [handler.service_name() for handler in handlers]

    def add_registered_method_handlers(self, *_: object) -> None:
        """Names the same service again."""


def service_methods(
    add_to_server: Callable[[Any, Any], object], servicer: object
) -> tuple[str, dict[Method, Callable[..., Any]]]:
    add_to_server(servicer, recorder := _Recorder())
    functions = {}
    for name in service_named(recorder.name).methods_by_name:
        method, function = method_at(f"/{recorder.name}/{name}"), getattr(servicer, name)
        if function.__module__ == add_to_server.__module__:  # The generated base class's.
            continue
        if method.streams_requests:
            raise TypeError(f"{method.path} streams its requests, which no envelope can carry")
        if method.streams_responses and not inspect.isasyncgenfunction(function):
            raise TypeError(f"{method.path} streams, so it must be an async def that yields")
        functions[method] = function
    return recorder.name, functions


def handler_for(
    method: Method, function: Callable[..., Any], via: Connection
) -> Callable[..., Any]:
    run = as_async(function)

    def checked(response: Any) -> Any:
        if not isinstance(response, method.response_type):
            wanted, given = method.response_type.__name__, type(response).__name__
            raise Internal(f"{method.name} ran, but gave a {given} and not a {wanted}")
        return response

    async def unary(request: Any, call: Call) -> Any:
        with UserCall(method.name, function):
            try:
                return checked(await run(request, ServiceCall(call, via)))
            except NotImplementedError:
                raise Unimplemented(f"{method.path} is not served here") from None

    async def stream(request: Any, call: Call) -> AsyncGenerator[Any]:
        items = function(request, ServiceCall(call, via))
        try:
            while True:
                with UserCall(method.name, function):
                    item = await anext(items, items)
                if item is items:
                    return
                yield checked(item)
        finally:
            await items.aclose()

    return stream if method.streams_responses else unary


def descriptors_of(services: Iterable[str]) -> bytes:
    files: dict[str, FileDescriptor] = {}

    def add(file: Any) -> None:
        if file.name not in files:
            for imported in file.dependencies:
                add(imported)
            files[file.name] = file

    for name in services:
        add(service_named(name).file)
    described = FileDescriptorSet()
    for file in files.values():
        described.file.add().ParseFromString(file.serialized_pb)
    return described.SerializeToString()
