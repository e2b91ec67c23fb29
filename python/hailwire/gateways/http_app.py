"""Everything on the HTTP port."""

from collections.abc import Callable
from functools import partial
from typing import cast
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from hailwire.gateways.a2a.doors import A2aDoors
from hailwire.gateways.connect_door import ConnectDoor
from hailwire.gateways.console.door import ConsoleDoor
from hailwire.gateways.mcp.door import McpDoor
from hailwire.gateways.metrics_door import scrape
from hailwire.gateways.origins import OriginCheck
from hailwire.rpc.errors import suggest
from hailwire.rpc.router import Router
from hailwire.settings import Settings, split_address

GRPC_WEB_HEADERS = ("grpc-status", "grpc-message", "grpc-status-details-bin")


def http_app(
    router: Router,
    settings: Settings,
    is_ready: Callable[[], bool],
    a2a: A2aDoors,
    console: ConsoleDoor,
) -> ASGIApp:
    connect = cast(ASGIApp, ConnectDoor(router))

    async def health(_: Request) -> Response:
        return PlainTextResponse("ok\n") if is_ready() else PlainTextResponse("not ready\n", 503)

    async def not_found(request: Request, _: Exception) -> Response:
        path = request.url.path[:200]
        message = f"there is nothing at {path!r}{suggest(path, router.methods)}"
        return JSONResponse({"code": "unimplemented", "message": message}, 404)

    mcp = McpDoor(router)
    routes = [Route("/healthz", health), Route("/mcp", mcp), Route("/mcp/", mcp)]
    routes.append(Route("/metrics", partial(scrape, router)))
    pages = Starlette(routes=routes, exception_handlers={404: not_found})

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        method = router.methods.get(scope["path"])
        if method and not method.streams_requests:
            await connect(scope, receive, send)
        elif console.serves(scope):
            await console(scope, receive, send)
        else:
            await (a2a if a2a.serves(scope["path"]) else pages)(scope, receive, send)

    app: ASGIApp = route
    if origins := settings.allowed_origins:
        app = CORSMiddleware(
            app, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=GRPC_WEB_HEADERS
        )
    hosts = [split_address(settings.http)[0], urlsplit(settings.public_url).hostname or "localhost"]
    return OriginCheck(app, [*hosts, *settings.allowed_hosts], origins)
