"""Stops an agent that a tool or hook runs by itself from calling a tool that needs approval.

pydantic-ai has no hook that sees every run, so this wraps the method that executes all tool calls.
Outside a task, the wrapper passes each call on unchanged.
"""

from functools import cache, wraps
from typing import Any

from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.toolsets import AbstractToolset, CombinedToolset, WrapperToolset

from hailwire.frameworks.durable_run import inner_call_check
from hailwire.frameworks.pydantic_ai.tools import JournaledToolset


@cache
def guard_inner_runs() -> None:
    execute = ToolManager.execute_tool_call

    @wraps(execute)
    async def execute_tool_call(self: ToolManager[Any], validated: Any, **options: Any) -> Any:
        if (check := inner_call_check()) and not _is_journaled(self.toolset):
            check(validated.call.tool_name)
        return await execute(self, validated, **options)

    ToolManager.execute_tool_call = execute_tool_call  # type: ignore[method-assign]


def _is_journaled(toolset: AbstractToolset[Any]) -> bool:
    if isinstance(toolset, CombinedToolset):
        return any(map(_is_journaled, toolset.toolsets))
    if isinstance(toolset, WrapperToolset):
        return isinstance(toolset, JournaledToolset) or _is_journaled(toolset.wrapped)
    return False
