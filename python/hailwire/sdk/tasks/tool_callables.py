"""The mesh's tools as functions that another framework can be given."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from pydantic_core import from_json

from hailwire.rpc.errors import Unavailable
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.model_names import model_name

ToolCallable = Callable[..., Awaitable[Any]]


async def list_tools(mesh: Mesh, names: Sequence[str]) -> list[list[str]]:
    tools = {tool.name: tool for tool in await mesh.tools()}
    if missing := [name for name in names if name not in tools]:
        raise Unavailable(f"no tool {', '.join(missing)} is available to this task now")
    chosen = (tools[name] for name in dict.fromkeys(names or tools))
    return [[t.name, model_name(t.name), t.description, t.input_schema_json] for t in chosen]


def tool_callable(
    call_tool: Callable[[str, dict[str, Any]], Awaitable[Any]],
    tool: str,
    name: str,
    description: str,
    schema: str,
) -> ToolCallable:
    async def call(**arguments: Any) -> Any:
        return await call_tool(tool, arguments)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = description
    vars(call)["schema"] = from_json(schema or "{}")
    return call
