"""McpTool tells the model of every failure, even one after which the call may have happened."""

from typing import Any

from google.adk.agents.context import Context
from google.adk.tools.base_authenticated_tool import BaseAuthenticatedTool
from mcp import MCPError

from hailwire.sdk.functions import is_cut_off


async def call_mcp_tool(tool: Any, args: dict[str, Any], context: Context) -> Any:
    """McpTool adds only that, and the confirmation, to its base class's method."""
    try:
        return await BaseAuthenticatedTool.run_async(tool, args=args, tool_context=context)
    except MCPError as error:
        if is_cut_off(error):
            raise
        return {"error": f"{tool.name} failed: {error}"}
