"""The mesh's tools as functions that another framework can be given."""

from collections.abc import Awaitable, Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json

from hailwire.rpc.errors import Unavailable
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.model_names import model_name

if TYPE_CHECKING:
    from hailwire.sdk.tasks.schema_signature import SchemaSignature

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
    described = _signature_of(schema or "{}")

    async def call(**arguments: Any) -> Any:
        return await call_tool(tool, described.arguments(arguments))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = description
    call.__annotations__ = {p.name: p.annotation for p in described.signature.parameters.values()}
    vars(call).update(
        schema=from_json(schema or "{}"), __signature__=described.signature, is_journaled=True
    )
    return call


def is_journaled(function: object) -> bool:
    """Whether this came from `task.tools()`, and so must not be put inside a step."""
    return getattr(function, "is_journaled", False) is True


@lru_cache(maxsize=1024)
def _signature_of(schema: str) -> "SchemaSignature":
    from hailwire.sdk.tasks.schema_signature import SchemaSignature  # pydantic is slow to import.

    return SchemaSignature(from_json(schema))
