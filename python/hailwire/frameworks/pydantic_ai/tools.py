"""Makes each tool call a step, once a person has approved it if it needs that."""

from copy import copy
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

from pydantic_ai import ModelRetry, RunContext, ToolReturn, UserError
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelResponse
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
from pydantic_core import to_jsonable_python

from hailwire.frameworks.durable_run import Denied, DurableRun, shared_between_tasks
from hailwire.frameworks.pydantic_ai import outcomes
from hailwire.frameworks.pydantic_ai.inner_agents import inner_tool_names
from hailwire.frameworks.pydantic_ai.inventory import ToolInventory
from hailwire.frameworks.signatures import return_hint
from hailwire.rpc.errors import Error, InvalidArgument
from hailwire.sdk.effect import Effect
from hailwire.sdk.tasks.tool_callables import is_journaled

# pydantic-ai's own tools, which only change the run, and so must run again on replay.
RUN_STATE_KINDS = ("capability-load", "tool-search")


@dataclass
class JournaledToolset(WrapperToolset[Any]):
    run: DurableRun
    to_approve: set[str]
    approved: dict[str | None, Any] = field(default_factory=dict)
    """This step's approved arguments by call id, since a deferred call comes here twice."""
    listed: set[str] = field(default_factory=set)

    async def __aenter__(self) -> Self:
        with shared_between_tasks():
            return await super().__aenter__()

    async def __aexit__(self, *args: Any) -> bool | None:
        with shared_between_tasks():
            return await super().__aexit__(*args)

    async def for_run_step(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        self.approved.clear()
        self.to_approve.clear()
        with shared_between_tasks():
            return await super().for_run_step(ctx)

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        if not self.listed:
            functions = ToolInventory([self.wrapped]).functions
            # A tool that is not listed is hidden for now, unless it is here under a new name.
            has_new_name = any(
                isinstance(tool.toolset, FunctionToolset) and name not in functions
                for name, tool in tools.items()
            )
            self.listed.update(tools, () if has_new_name else functions)
            self.run.options.check_tools(self.listed)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        run, definition = self.run, tool.tool_def
        arguments = _raw_arguments(name, tool_args, ctx)
        if ctx.tool_call_id in {*self.to_approve, *self.approved} or self._needs_approval(
            name, tool_args, arguments
        ):
            if ctx.tool_call_id not in self.approved:
                self.approved[ctx.tool_call_id] = await self._approve(name, tool_args, arguments)
            tool_args, arguments = self.approved[ctx.tool_call_id]
        function = ToolInventory([self.wrapped]).functions.get(name) or (
            ToolInventory([tool.toolset]).functions.get(name)
        )
        is_unsafe = name not in run.options.read_only
        if run.tools_to_approve and not is_journaled(function):
            for guarded in sorted(run.tools_to_approve & inner_tool_names(function, ctx.deps)):
                run.refuse(
                    f"{name} uses an agent that has {guarded}, whose approval cannot be asked "
                    f"inside a tool; take {guarded} from that agent, "
                    f"or rename it and approve {name}"
                )
        if definition.tool_kind in RUN_STATE_KINDS or (
            definition.durable is False and not is_unsafe
        ):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if is_journaled(function):
            try:
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)
            except InvalidArgument as error:
                raise ModelRetry(str(error)) from None
            except Error as error:
                raise ToolFailed(str(error)) from None

        async def call() -> Any:
            inner = copy(ctx)
            inner.__class__, inner.usage = _StepContext, copy(ctx.usage)
            return await outcomes.record(
                run,
                lambda: self.wrapped.call_tool(name, tool_args, inner, tool),
                inner.usage,
                is_unsafe,
            )

        try:
            recorded = await run.tool(
                name, arguments, call, returns=return_hint(function, ToolReturn)
            )
        except Denied as denial:
            raise ToolFailed(str(denial)) from None
        return outcomes.replay(recorded, ctx.usage)

    def _needs_approval(self, name: str, tool_args: dict[str, Any], given: dict[str, Any]) -> bool:
        """If validation changed the arguments, a step that has them comes before the approval."""
        run = self.run
        validated = run.recorded_position(f"{name} arguments", _step_arguments(tool_args, given))
        if validated is None:
            return run.needs_approval(name, given)
        ran = run.recorded_position(name, given)
        return ran is None or validated < ran

    async def _approve(self, name: str, tool_args: dict[str, Any], given: dict[str, Any]) -> Any:
        """Gives the arguments that were approved, as the tool gets them and as JSON."""

        async def both_forms() -> Any:
            return tool_args, to_jsonable_python(tool_args, fallback=repr)

        if tool_args == given:
            approved = await both_forms()
        else:  # Validation may have added a random default, which must not change after approval.
            approved = await self.run.step(
                f"{name} arguments", _step_arguments(tool_args, given), both_forms, Effect.READ_ONLY
            )
        try:
            await self.run.approve(name, approved[1])
        except Denied as denial:
            raise ToolFailed(str(denial)) from None
        return approved


class _StepContext(RunContext[Any]):
    """Refuses what would change the run, since replay would skip it."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise UserError(
            f"{self.tool_name} changes the agent's run through its RunContext, which replay would "
            "skip; mark the tool durable=False and list it in read_only, so that it runs each time"
        )

    enqueue = dequeue = set_enqueue_priority = submit_output = _refuse
    load_capability = unload_capability = request_compaction = cancel = _refuse


def _step_arguments(tool_args: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A parameter that was added after an approval would get a default that nobody saw."""
    return dict.fromkeys(tool_args) | given


def _raw_arguments(name: str, tool_args: dict[str, Any], ctx: RunContext[Any]) -> dict[str, Any]:
    """Unlike validated arguments, these are the same on every replay."""
    response = next((m for m in reversed(ctx.messages) if isinstance(m, ModelResponse)), None)
    for call in response.tool_calls if response else ():
        if (call.tool_call_id, call.tool_name) == (ctx.tool_call_id, name):
            return call.args_as_dict()
    arguments: dict[str, Any] = to_jsonable_python(tool_args, fallback=lambda v: type(v).__name__)
    return arguments
