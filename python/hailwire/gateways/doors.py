"""What answers on the two ports of a server that leads."""

from functools import partial
from typing import Any, cast

import grpc
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hailwire.gateways.a2a.doors import A2aDoors
from hailwire.gateways.connect_door import ConnectDoor
from hailwire.gateways.console.door import ConsoleDoor
from hailwire.gateways.grpc_door import GrpcDoor
from hailwire.gateways.mcp.door import McpDoor
from hailwire.gateways.metrics_door import scrape
from hailwire.gateways.reflection import reflection_doors
from hailwire.rpc.errors import suggest
from hailwire.rpc.router import Router


class Doors(grpc.GenericRpcHandler):
    def __init__(self, router: Router, a2a: A2aDoors, console: ConsoleDoor) -> None:
        self.router = router
        self._a2a = a2a
        self._console = console
        self._grpc = [GrpcDoor(router), a2a, *reflection_doors(router, a2a)]
        self._connect = cast(ASGIApp, ConnectDoor(router))
        mcp = McpDoor(router)
        routes = [
            Route("/mcp", mcp),
            Route("/mcp/", mcp),
            Route("/metrics", partial(scrape, router)),
        ]
        self._pages = Starlette(routes=routes, exception_handlers={404: self._not_found})

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        for door in self._grpc:
            if handler := door.service(details):
                return handler
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = self.router.methods.get(scope["path"])
        if method and not method.streams_requests:
            await self._connect(scope, receive, send)
        elif self._console.serves(scope):
            await self._console(scope, receive, send)
        elif self._a2a.serves(scope["path"]):
            await self._a2a(scope, receive, send)
        else:
            await self._pages(scope, receive, send)

    async def _not_found(self, request: Request, _: Exception) -> Response:
        path = request.url.path[:200]
        message = f"there is nothing at {path!r}{suggest(path, self.router.methods)}"
        return JSONResponse({"code": "unimplemented", "message": message}, 404)
