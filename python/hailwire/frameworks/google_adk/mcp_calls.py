"""McpTool tells the model of every failure, even one after which the call may have happened."""

from typing import Any

from google.adk.agents.context import Context
from google.adk.tools.base_authenticated_tool import BaseAuthenticatedTool
from mcp import MCPError
from mcp.types import CONNECTION_CLOSED, REQUEST_TIMEOUT


async def call_mcp_tool(tool: Any, args: dict[str, Any], context: Context) -> Any:
    """McpTool adds only that, and the confirmation, to its base class's method."""
    try:
        return await BaseAuthenticatedTool.run_async(tool, args=args, tool_context=context)
    except MCPError as error:
        if error.code in (CONNECTION_CLOSED, REQUEST_TIMEOUT):
            raise ConnectionError(f"the MCP server did not answer {tool.name}") from error
        return {"error": f"{tool.name} failed: {error}"}
