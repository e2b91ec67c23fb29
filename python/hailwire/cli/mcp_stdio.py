"""The mesh as an MCP server, for clients that start a command."""

from hailwire.cli.connection import connected
from hailwire.sdk.mesh import Mesh


@connected
async def serve_stdio(mesh: Mesh) -> None:
    """Offer the server's tools, memory and agents to an MCP client on standard input and output."""
    from hailwire.gateways.mcp.identity import identity_of
    from hailwire.gateways.mcp.transports import answer_stdio  # Slow to import.

    await identity_of(mesh)  # A wrong space should fail now, where a person sees it.
    await answer_stdio(mesh)
