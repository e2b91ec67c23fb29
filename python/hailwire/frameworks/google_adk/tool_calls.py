"""A tool call as a step, with its callbacks, approvals and questions around it."""

import asyncio
import copy
import inspect
import sys
from collections.abc import Callable
from typing import Any

from google.adk.agents import LlmAgent
from google.adk.agents.context import Context
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.function_tool import FunctionTool
from google.adk.tools.tool_confirmation import ToolConfirmation
from google.adk.workflow import BaseNode

from hailwire.frameworks.cut_off import hides_cut_off
from hailwire.frameworks.durable_run import Denied, DurableRun
from hailwire.frameworks.google_adk.recording import (
    callback_step,
    first_answer,
    outer_calls,
    record,
    restore,
)
from hailwire.frameworks.signatures import as_shown, return_hint
from hailwire.rpc.errors import Error, FailedPrecondition
from hailwire.sdk.functions import is_cut_off
from hailwire.sdk.hints import alternatives
from hailwire.sdk.tasks.tool_callables import is_journaled

# ADK's own tools that only steer the run. They have no effect outside it, so replay runs them.
STEERING_TOOLS = ("transfer_to_agent", "exit_loop", "set_model_response", "finish_task")
ASKING_TOOLS = ("adk_request_input", "get_user_choice")
_IS_LONG_RUNNING = "hailwire_is_long_running"


def prepare_tools(request: LlmRequest) -> None:
    """Gives journaled tools their whole schema, and keeps ADK from pausing for any tool."""
    for name, tool in list(request.tools_dict.items()):
        if tool.is_long_running:
            tool = request.tools_dict[name] = copy.copy(tool)
            tool.is_long_running = False
            tool.custom_metadata = {**(tool.custom_metadata or {}), _IS_LONG_RUNNING: True}
    for group in request.config.tools or ():
        for declaration in getattr(group, "function_declarations", None) or ():
            function = _function_of(request.tools_dict.get(declaration.name))
            if function and is_journaled(function):
                declaration.parameters = None
                declaration.parameters_json_schema = copy.deepcopy(vars(function)["schema"])


async def call_tool(run: DurableRun, tool: BaseTool, args: dict[str, Any], context: Context) -> Any:
    if type(tool) is BaseTool:  # The model named a tool that does not exist, and ADK tells it so.
        return None
    call = _ToolCall(run, tool, args, context)
    try:
        if (result := await call.run_before_callbacks()) is None:
            result = await call.make()
    except Denied as denial:
        return {"error": str(denial)}
    if result is None:  # Given None, ADK would run the tool itself.
        return {} if isinstance(tool, AgentTool) else {"result": None}
    return result


async def finish_tool_call(
    run: DurableRun, tool: BaseTool, args: dict[str, Any], context: Context, result: Any
) -> Any:
    agent = _agent_of(context)
    if not (agent and (callbacks := agent.canonical_after_tool_callbacks)):
        return None

    async def run_callbacks() -> Any:
        answer = await first_answer(
            callbacks, tool=tool, args=args, tool_context=context, tool_response=result
        )
        return result if answer is None else answer

    return await callback_step(run, f"after {tool.name}", context, run_callbacks)


class _ToolCall:
    def __init__(
        self, run: DurableRun, tool: BaseTool, args: dict[str, Any], context: Context
    ) -> None:
        self._run, self._tool, self._args, self._context = run, tool, args, context
        self._agent = _agent_of(context)
        self._function = _function_of(tool)

    async def run_before_callbacks(self) -> Any:
        """They come before the approval, because they may change the arguments."""
        if not (self._agent and (callbacks := self._agent.canonical_before_tool_callbacks)):
            return None

        async def run_callbacks() -> Any:
            args = copy.deepcopy(self._args)
            answer = await first_answer(
                callbacks, tool=self._tool, args=args, tool_context=self._context
            )
            return [answer, args]

        name = f"before {self._tool.name}"
        answer, args = await callback_step(self._run, name, self._context, run_callbacks)
        self._args.clear()
        self._args.update(args)
        return answer

    async def make(self) -> Any:
        tool, context, function = self._tool, self._context, self._function
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise FailedPrecondition(f"{tool.name} is a generator, whose events cannot be replayed")
        is_marked = await tool.check_require_confirmation(self._args, context)
        if is_marked:
            context.tool_confirmation = ToolConfirmation(confirmed=True)
        if tool.name in ASKING_TOOLS and self._is_adks_own():
            options = ", ".join(map(str, self._args.get("options", ())))
            return await self._ask(self._args.get("message") or f"Choose one of: {options}")
        shown = self._shown_arguments()
        if is_marked or self._run.needs_approval(tool.name, self._given_arguments(), shown):
            await self._run.approve(tool.name, shown)
        if not self._is_step():
            return await self._run_in_handler()
        result = await self._run_as_step()
        if requests := context.actions.requested_tool_confirmations:
            # The tool has asked from its own body, and ADK's way is to run it again with the reply.
            payload = requests.popitem()[1].payload
            context.actions.skip_summarization = None
            context.tool_confirmation = ToolConfirmation(confirmed=True, payload=payload)
            await self._run.approve(tool.name, shown)
            result = await self._run_as_step()
        if context.actions.requested_auth_configs or context.actions.requested_tool_confirmations:
            raise FailedPrecondition(
                f"{tool.name} asks for a sign-in or a second confirmation, which ADK's client "
                "would have to give; give the tool its credential beforehand"
            )
        is_long_running = tool.is_long_running or _IS_LONG_RUNNING in (tool.custom_metadata or ())
        if is_long_running and not result:
            return await self._ask(f"{tool.name} has started. What is its result?")
        return result

    def _is_adks_own(self) -> bool:
        code = self._function or type(self._tool).run_async
        return str(getattr(code, "__module__", "")).startswith("google.adk.")

    def _is_step(self) -> bool:
        """An agent that is used as a tool makes steps of its own, and so does a journaled tool."""
        tool = self._tool
        if self._function and is_journaled(self._function):
            return False
        has_steps = isinstance(tool, AgentTool) or isinstance(getattr(tool, "node", 0), BaseNode)
        return not ((has_steps or tool.name in STEERING_TOOLS) and self._is_adks_own())

    def _given_arguments(self) -> dict[str, Any]:
        args = self._args
        if self._function and not is_journaled(self._function):  # ADK drops the others.
            parameters = inspect.signature(self._function).parameters
            args = {name: value for name, value in args.items() if name in parameters}
        return dict(as_shown(args))

    def _shown_arguments(self) -> dict[str, Any]:
        """With the defaults that the function will use."""
        shown = self._given_arguments()
        if self._function and not is_journaled(self._function):
            for name, each in inspect.signature(self._function).parameters.items():
                is_context = name == "tool_context" or Context in alternatives(each.annotation)
                if each.default is not each.empty and not is_context:
                    shown.setdefault(name, as_shown(each.default))
        return shown

    async def _ask(self, question: str) -> Any:
        said = await self._run.task.ask(question)
        return said.text if said.data is None else said.data

    async def _run_in_handler(self) -> Any:
        if self._function and is_journaled(self._function):
            try:
                return await self._function(**self._args)
            except Error as error:
                if is_cut_off(error):
                    raise
                return {"error": str(error)}
        # Only a model's call has an id that is the same on replay.
        call = self._context.function_call_id if self._agent else self._context.node_path
        token = outer_calls.set(f"{outer_calls.get()}{call}/")
        try:
            return await self._tool.run_async(args=self._args, tool_context=self._context)
        finally:
            outer_calls.reset(token)

    async def _run_as_step(self) -> Any:
        recorded = await self._run.tool(
            self._tool.name,
            self._given_arguments(),
            lambda: record(self._context, self._run_or_recover),
            returns=return_hint(self._function),
        )
        return restore(self._context, recorded)

    async def _run_or_recover(self) -> Any:
        tool, context = self._tool, self._context
        try:
            return await self._run_body(copy.deepcopy(self._args))
        except Exception as error:
            # An error callback would tell the model, which might then call the tool again.
            if hides_cut_off(error) and tool.name not in self._run.options.read_only:
                raise
            plugins = context.get_invocation_context().plugin_manager
            answer = await plugins.run_on_tool_error_callback(
                tool=tool, tool_args=self._args, tool_context=context, error=error
            )
            if answer is None and self._agent:
                callbacks = self._agent.canonical_on_tool_error_callbacks
                answer = await first_answer(
                    callbacks, tool=tool, args=self._args, tool_context=context, error=error
                )
            if answer is None:
                raise
            return answer

    async def _run_body(self, args: dict[str, Any]) -> Any:
        tool, context = self._tool, self._context
        mcp = sys.modules.get("google.adk.tools.mcp_tool.mcp_tool")
        if mcp and type(tool).run_async is mcp.McpTool.run_async:
            from hailwire.frameworks.google_adk.mcp_calls import call_mcp_tool  # Slow to import.

            return await call_mcp_tool(tool, args, context)
        running = tool.run_async(args=args, tool_context=context)
        if not self._function:
            result = await running
            # The tools of an OpenAPI toolset give a timeout as a result for the model to read.
            error = result.get("error") if isinstance(result, dict) else None
            if isinstance(error, str) and "Request timed out (" in error and self._is_adks_own():
                raise TimeoutError(f"{tool.name} timed out")
            return result
        if inspect.iscoroutinefunction(self._function):
            return await running
        in_thread = asyncio.ensure_future(running)
        try:
            return await asyncio.shield(in_thread)
        except asyncio.CancelledError:
            # A thread cannot be stopped, and a clean-up must come after whatever it still does.
            return await in_thread


def _agent_of(context: Context) -> LlmAgent | None:
    """None for a tool that is a workflow's node."""
    if getattr(context.node, "tool", None):
        return None
    agent = context.get_invocation_context().agent
    return agent if isinstance(agent, LlmAgent) else None


def _function_of(tool: BaseTool | None) -> Callable[..., Any] | None:
    return tool.func if isinstance(tool, FunctionTool) else None
