"""Finds an agent's tools, and refuses whatever a replay would repeat."""

import weakref
from collections.abc import Mapping
from typing import Any

import agents
from agents import Agent, FunctionTool, Handoff

from hailwire.frameworks.durable_run import Options
from hailwire.sdk.tasks.tool_callables import is_journaled

# The provider runs these within the model call, and they change nothing of the user's.
_HARMLESS = (
    agents.WebSearchTool,
    agents.FileSearchTool,
    agents.CodeInterpreterTool,
    agents.ImageGenerationTool,
    agents.ToolSearchTool,
)


def check_run_options(options: Mapping[str, Any]) -> None:
    for name in ("session", "conversation_id"):
        if options.get(name) is not None:
            raise ValueError(
                f"{name}= would get a task's messages again on each replay; "
                "start the task with conversation= instead"
            )


def check_tool(tool: Any, options: Options) -> str:
    """Gives the name by which `approve` and `read_only` know the tool."""
    if isinstance(tool, FunctionTool):
        return tool.name
    if is_journaled(tool):
        return str(tool.__name__)
    is_hosted_mcp = isinstance(tool, agents.HostedMCPTool)
    name = str(tool.tool_config["server_label"] if is_hosted_mcp else getattr(tool, "name", tool))
    if not (is_hosted_mcp or isinstance(tool, _HARMLESS)):
        raise ValueError(
            f"{name} is a {type(tool).__name__}, whose calls cannot be recorded; "
            "make it a function_tool"
        )
    if name in options.approve:
        raise ValueError(f"the provider runs {name}, so its calls cannot wait for approval")
    if is_hosted_mcp and (
        name not in options.read_only
        or tool.tool_config.get("require_approval") != "never"
        or tool.on_approval_request
    ):
        raise ValueError(
            f"the provider calls {name} within a model call, which may be repeated; put it in "
            "mcp_servers, or else in read_only with require_approval set to 'never'"
        )
    return name


def target_of(handoff: Handoff[Any, Any]) -> Agent[Any]:
    """A replay skips the hand-off's function, so it has to find the agent without calling that."""
    for agent in _agents_in(handoff):
        return agent
    raise ValueError(f"{handoff.tool_name} cannot be replayed; make it with agents.handoff()")


def tool_names(start: Agent[Any], options: Options) -> tuple[set[str], list[Agent[Any]]]:
    """The tools of all agents that this one can reach, and the agents that have MCP tools too."""
    names: set[str] = set()
    seen: dict[int, Agent[Any]] = {}
    waiting = [start]
    while waiting:
        if id(agent := waiting.pop()) in seen:
            continue
        seen[id(agent)] = agent
        for tool in agent.tools:
            names.add(check_tool(tool, options))
            waiting += _agents_in(tool)
        for each in agent.handoffs:
            names.add(
                Handoff.default_tool_name(each) if isinstance(each, Agent) else each.tool_name
            )
            waiting.append(each if isinstance(each, Agent) else target_of(each))
        for server in agent.mcp_servers:
            if getattr(server, "max_retry_attempts", 0):
                raise ValueError(
                    f"max_retry_attempts would repeat a call to {server.name} whose outcome is "
                    "unknown; remove it, and list the tools that may be retried in read_only"
                )
    return names, [agent for agent in seen.values() if agent.mcp_servers]


def _agents_in(holder: object) -> list[Agent[Any]]:
    """The SDK has no accessor for the agent behind a tool or a hand-off."""
    held = (each() if isinstance(each, weakref.ref) else each for each in vars(holder).values())
    return [each for each in held if isinstance(each, Agent)]
