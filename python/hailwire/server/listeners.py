"""The two ports."""

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import grpc
import uvicorn
from grpc_health.v1 import health_pb2_grpc
from starlette.types import ASGIApp

from hailwire.gateways.addresses import Addresses
from hailwire.gateways.grpc_endpoint import SERVER_OPTIONS
from hailwire.gateways.health import Health
from hailwire.gateways.http_app import http_app
from hailwire.process import open_file_limit
from hailwire.rpc.concurrency.polling import until
from hailwire.rpc.size_limits import MAX_FRAME_BYTES
from hailwire.server.http_connections import BoundedConnection, Connections, WebSocketConnection
from hailwire.server.ports import bind
from hailwire.settings import Settings, SetupError, is_loopback, split_address

LAST_REPLY_SECONDS = 1


def check_exposure(settings: Settings) -> None:
    """Refuses settings that would send keys over a network in the clear, or break TLS."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise SetupError("TLS needs both tls_cert and tls_key")
    if settings.tls_cert:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise SetupError(
                f"{settings.tls_cert} and {settings.tls_key} must be a PEM certificate and its "
                f"unencrypted key: {error.strerror}"
            ) from None
    elif not settings.allow_plaintext:
        for address in (settings.grpc, settings.http):
            if not is_loopback(split_address(address)[0]):
                raise SetupError(
                    f"listening on {address} without TLS would expose keys; "
                    "pass --tls-cert and --tls-key, or --allow-plaintext"
                )


@asynccontextmanager
async def listen_grpc(
    settings: Settings,
    endpoints: grpc.GenericRpcHandler,
    addresses: Addresses,
    is_ready: Callable[[], bool],
    shares_ports: bool = False,
) -> AsyncIterator[str]:
    # gRPC does not say why it cannot bind, so ask the system first.
    if not shares_ports:
        bind(settings.grpc, "--grpc").close()
    # By default a second server would silently share the port.
    server = grpc.aio.server(options=(*SERVER_OPTIONS, ("grpc.so_reuseport", int(shares_ports))))
    health_pb2_grpc.add_HealthServicer_to_server(Health(is_ready), server)
    server.add_generic_rpc_handlers([endpoints])
    if settings.tls_cert and settings.tls_key:
        pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
        port = server.add_secure_port(settings.grpc, grpc.ssl_server_credentials([pair]))
    else:
        port = server.add_insecure_port(settings.grpc)
    url = _url("grpc", settings, settings.grpc, port)
    # Behind a proxy, our own address would be of no use to anyone.
    addresses.grpc_address = settings.public_grpc or (
        "" if settings.public_url else url.partition("://")[2]
    )
    await server.start()
    try:
        yield url
    finally:
        await server.stop(LAST_REPLY_SECONDS)


@asynccontextmanager
async def listen_http(
    settings: Settings,
    endpoints: ASGIApp,
    addresses: Addresses,
    problems: Callable[[str], list[str]],
    shares_ports: bool = False,
) -> AsyncIterator[str]:
    # The rest of the descriptors are for the database, the broker and the gRPC port.
    limit = min(settings.max_http_connections, open_file_limit() * 3 // 4)
    protocol: Any = partial(BoundedConnection, Connections(limit))
    config = uvicorn.Config(
        http_app(endpoints, settings, problems),
        http=protocol,
        lifespan="off",
        ws=WebSocketConnection,
        ws_max_size=MAX_FRAME_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=60,
        ws_ping_timeout=60,
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    config.load()
    # Not `serve`, which would take over the process's signals.
    server = uvicorn.Server(config)
    server.lifespan = config.lifespan_class(config)
    with bind(settings.http, "--http", shares_ports) as listener:
        url = _url("http", settings, settings.http, listener.getsockname()[1])
        addresses.http_url = settings.public_url.rstrip("/") or url
        await server.startup([listener.dup()])
    try:
        yield url
    finally:
        await stop_http(server, LAST_REPLY_SECONDS)


async def stop_http(server: uvicorn.Server, grace_seconds: float) -> None:
    """Like `server.shutdown()`, which sleeps for 0.1 s even if no request is open."""
    state = server.server_state
    # asyncio leaves a socket hanging if its listener closes between accepting it and making its
    # transport. A task that a timer wakes always runs after both.
    await asyncio.sleep(0.001)
    for listener in server.servers:
        listener.close()
    await asyncio.sleep(0)  # Those sockets join `connections` in this turn.
    for connection in list(state.connections):
        connection.shutdown()
    await asyncio.sleep(0)  # Idle connections close in this turn.
    await until(lambda: not (state.connections or state.tasks), grace_seconds)
    for request in state.tasks:
        request.cancel("the server has stopped")


def _url(scheme: str, settings: Settings, address: str, port: int) -> str:
    host = address.rpartition(":")[0]
    reachable = {"0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"{scheme}{'s' if settings.tls_cert else ''}://{reachable}:{port}"
