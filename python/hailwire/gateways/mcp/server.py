"""A mesh as an MCP server."""

from importlib import metadata
from typing import Any

from mcp import types
from mcp.server import Server
from mcp.shared.exceptions import MCPError
from pydantic_core import from_json

from hailwire.gateways.identity import identity_of
from hailwire.gateways.mcp import tasks
from hailwire.gateways.mcp.shapes import listed, result_of
from hailwire.gateways.mcp.traces import in_trace
from hailwire.rpc.errors import (
    Error,
    Internal,
    InvalidArgument,
    NotDelivered,
    NotFound,
    UnknownTool,
    may_have_run,
    suggest,
)
from hailwire.rpc.schemas.json_text import dump_json
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.model_names import model_name
from hailwire.v1.tool_pb2 import CallToolRequest, Tool

VERSION = metadata.version("hailwire")
INSTRUCTIONS = (
    "The tools, memory and agents of a Hailwire server. Its memory is shared with the user's other "
    "assistants. get_tool_guide explains a group of tools, and list_tool_guides names the groups."
)


def mcp_server(mesh: Mesh, is_trusted: bool) -> Server[Any]:
    """The caller is a model whose reading we cannot see, so only its user can vouch for it."""

    async def list_tools(context: Any, _: Any) -> types.ListToolsResult:
        try:
            offered = await _offered(in_trace(mesh, context.meta))
            return types.ListToolsResult(tools=[listed(each) for each in offered])
        except Error as error:
            raise MCPError(types.INTERNAL_ERROR, _explained(error)) from None

    async def call_tool(context: Any, asked: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            traced = in_trace(mesh, context.meta)
            return await _call(traced, asked.name, asked.arguments or {}, is_trusted)
        except Error as error:
            return result_of(_explained(error), is_error=True)

    return Server(
        "hailwire",
        version=VERSION,
        instructions=INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        get_tool_input_schema=lambda _: None,  # Or it would list every tool before each call.
    )


async def _offered(mesh: Mesh) -> list[Tool]:
    identity = await identity_of(mesh)
    # One that needs approval runs only inside a task.
    tools = [each for each in await mesh.tools() if not each.needs_approval]
    cards = [each.card for each in await mesh.discover(include_down=True)]
    able = [each for each in cards if each.handlers and f"task:{each.name}" in identity.grants]
    return [*tools, *map(tasks.tool_for, able), *(tasks.FOLLOW_UPS.values() if able else ())]


async def _call(
    mesh: Mesh, name: str, arguments: dict[str, Any], is_trusted: bool
) -> types.CallToolResult:
    # Most names can be read backwards, which spares the call a listing.
    tool = name.replace("__", ".")
    if model_name(tool) != name:
        tool = await _look_up(mesh, name)
    try:
        if tasks.owns(tool):
            return await tasks.call(mesh, tool, arguments, is_trusted)
        return result_of(await _call_tool(mesh, tool, arguments, is_trusted))
    except UnknownTool:  # Its hint has the mesh's names, not MCP's.
        await _look_up(mesh, name)
        raise


async def _call_tool(mesh: Mesh, tool: str, arguments: dict[str, Any], is_trusted: bool) -> Any:
    try:
        text = dump_json(arguments).decode()
    except ValueError as error:
        raise InvalidArgument(f"the arguments for {tool} are not JSON: {error}") from None
    request = CallToolRequest(tool=tool, arguments_json=text, is_untrusted=not is_trusted)
    response = await mesh.send("ToolService/CallTool", request)
    try:
        return from_json(response.result_json)
    except ValueError as error:
        raise Internal(f"{tool} ran, but its result cannot be read: {error}") from None


async def _look_up(mesh: Mesh, name: str) -> str:
    names = {model_name(each.name): each.name for each in await _offered(mesh)}
    if name not in names:
        raise NotFound(f"there is no tool {name[:200]!r}{suggest(name[:200], names)}")
    return names[name]


def _explained(error: Error) -> str:
    text = f"{error.code().name}: {error}"
    if isinstance(error, NotDelivered):
        return f"{text}. It did not run, so it is safe to try again later."
    if may_have_run(error):
        return f"{text}. It may have had its effect, so check before you repeat it."
    return text
