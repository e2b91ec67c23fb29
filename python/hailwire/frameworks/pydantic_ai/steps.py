"""Makes steps of model requests, tool calls, and the functions that make or check the output."""

from dataclasses import dataclass
from typing import Any

from pydantic_ai import DeferredToolRequests, DeferredToolResults, RunContext, ToolReturn
from pydantic_ai.capabilities import (
    AbstractCapability,
    CapabilityOrdering,
    WrapOutputProcessHandler,
)
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.toolsets import AbstractToolset

from hailwire.frameworks.durable_run import DurableRun
from hailwire.frameworks.pydantic_ai import outcomes
from hailwire.frameworks.pydantic_ai.deferred import DeferredCalls
from hailwire.frameworks.pydantic_ai.inventory import output_function
from hailwire.frameworks.pydantic_ai.models import JournaledModel
from hailwire.frameworks.pydantic_ai.tools import JournaledToolset
from hailwire.frameworks.signatures import return_hint
from hailwire.sdk.effect import Effect


@dataclass
class Steps(AbstractCapability[Any]):
    """One capability for all of them, since pydantic-ai pays for each capability at every hook."""

    run: DurableRun
    deferred: DeferredCalls
    is_only_handler: bool
    """If not, `deferred` is a capability of its own, which comes after the agent's handlers."""

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")  # Others may add tools, or rename them.

    def get_wrapper_model(self, model: Model) -> Model:
        return JournaledModel(model, self.run)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return JournaledToolset(toolset, self.run, self.deferred.to_approve)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.is_only_handler:
            return None
        return await self.deferred.handle_deferred_tool_calls(ctx, requests=requests)

    async def wrap_output_process(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        """An output function may act, as a tool does. A validator is taken only to read."""
        run, name = self.run, output_context.function_name or "output"
        is_unsafe = output_context.has_function
        has_run = False

        async def process() -> Any:
            nonlocal has_run
            has_run = True
            return await outcomes.record(run, lambda: handler(output), ctx.usage, is_unsafe)

        call = output_context.tool_call
        arguments = call.args_as_dict() if call and output_context.has_function else {}
        effect = Effect.UNSAFE if is_unsafe else Effect.READ_ONLY
        returns = output_context.output_type or Any
        if output_context.has_function:
            spec = run.options.run_options.get("output_type") or getattr(
                ctx.agent, "output_type", ()
            )
            returns = return_hint(output_function(spec, name), ToolReturn)
        recorded = await run.step(name, arguments, process, effect, returns)
        return outcomes.replay(recorded, None if has_run else ctx.usage)
