"""The last plugin of a run. It answers in place of the model or tool, by way of the journal."""

from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.context import Context
from google.adk.agents.invocation_context import InvocationContext
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.tools.base_tool import BaseTool

from hailwire.frameworks.durable_run import DurableRun
from hailwire.frameworks.google_adk.agent_tree import AgentTree, check_agent
from hailwire.frameworks.google_adk.model_calls import call_model
from hailwire.frameworks.google_adk.tool_calls import call_tool, finish_tool_call


class DurablePlugin(BasePlugin):
    def __init__(self, run: DurableRun, tree: AgentTree) -> None:
        super().__init__("hailwire")
        self.run = run
        self._tree = tree

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        await self._tree.check_toolsets(ReadonlyContext(invocation_context))

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        check_agent(agent)  # A custom agent may run one that is not among its sub-agents.

    async def before_model_callback(
        self, *, callback_context: Context, llm_request: LlmRequest
    ) -> LlmResponse:
        return await call_model(self.run, callback_context, llm_request)

    async def before_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context
    ) -> Any:
        self._tree.check_tool(tool)
        return await call_tool(self.run, tool, tool_args, tool_context)

    async def after_tool_callback(
        self, *, tool: BaseTool, tool_args: dict[str, Any], tool_context: Context, result: Any
    ) -> Any:
        return await finish_tool_call(self.run, tool, tool_args, tool_context, result)


def unwrapped(error: BaseException) -> BaseException:
    """ADK wraps what a plugin raises, once for each agent that it passes through."""
    while error.__cause__ and str(error).startswith("Error in plugin 'hailwire'"):
        error = error.__cause__
    return error
