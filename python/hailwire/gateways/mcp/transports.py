"""The two ways in which MCP reaches a mesh."""

from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from hailwire.gateways.mcp.server import mcp_server
from hailwire.rpc.size_limits import MAX_MESSAGE_BYTES
from hailwire.sdk.mesh import Mesh

TRUSTED_HEADER = "hailwire-trusted"


async def answer_http(mesh: Mesh, scope: Scope, receive: Receive, send: Send) -> None:
    """Answers one request. The port has checked its Host and Origin."""
    manager = StreamableHTTPSessionManager(
        mcp_server(mesh, Headers(scope=scope).get(TRUSTED_HEADER) == "true"),
        stateless=True,
        json_response=True,
        json_cancel_on_disconnect=True,
        max_request_body_size=MAX_MESSAGE_BYTES,
    )
    async with manager.run():
        await manager.handle_request(scope, receive, send)


async def answer_stdio(mesh: Mesh, is_trusted: bool) -> None:
    """Until the input ends."""
    server = mcp_server(mesh, is_trusted)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())
