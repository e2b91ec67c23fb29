"""Maps each method to a plain service object, behind one middleware chain."""

import inspect
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor

from hailwire.rpc.call import Call, Handler, Middleware
from hailwire.rpc.errors import Unimplemented
from hailwire.rpc.limits import check_size
from hailwire.rpc.method import Method, method_at


class Router:
    def __init__(self, middleware: Sequence[Middleware]) -> None:
        self._middleware = middleware
        self.handlers: dict[Method, Handler] = {}

    def add(self, descriptor: ServiceDescriptor, service: object) -> None:
        """Serves each method, such as `SaveMemory`, by `service.save_memory(request, call)`.

        A streaming method is an async generator.
        """
        for name in descriptor.methods_by_name:
            attribute = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
            self.add_method(
                method_at(f"/{descriptor.full_name}/{name}"), getattr(service, attribute)
            )

    def add_method(self, method: Method, function: Callable[[Any, Call], Any]) -> None:
        handler = _sending(function) if inspect.isasyncgenfunction(function) else function
        for middleware in reversed(self._middleware):
            handler = _behind(middleware, handler)
        self.handlers[method] = handler

    async def dispatch(self, request: Any, call: Call) -> Any:
        handler = self.handlers.get(call.method)
        if handler is None:
            raise Unimplemented(f"{call.method.path} is not served here")
        return await handler(request, call)


def _behind(middleware: Middleware, handler: Handler) -> Handler:
    return lambda request, call: middleware(request, call, handler)


def _sending(generate: Callable[[Any, Call], AsyncGenerator[Any]]) -> Handler:
    """Turns a generator into one awaited call, so that middleware spans the whole stream."""

    async def handler(request: Any, call: Call) -> None:
        async with aclosing(generate(request, call)) as items:
            async for item in items:
                check_size(item.ByteSize(), f"an item of {call.method.name}")
                await call.send(item)

    return handler
