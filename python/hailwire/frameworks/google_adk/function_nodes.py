"""A workflow's function nodes as steps. No plugin sees them, so each is replaced by a wrapper."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from google.adk.agents.context import Context
from google.adk.events import Event
from google.adk.workflow import FunctionNode

from hailwire.frameworks.durable_run import DurableRun, Options
from hailwire.frameworks.google_adk.recording import record, restore
from hailwire.sdk.effect import Effect


def as_step(node: FunctionNode, options: Options) -> FunctionNode:
    if node.rerun_on_resume or node.name in options.approve:
        raise TypeError(
            f"function node {node.name} cannot be approved or use rerun_on_resume, since Hailwire "
            "sees neither its arguments nor the nodes that it runs; make it a FunctionTool"
        )

    async def run_node(ctx: Context, node_input: Any = None) -> AsyncIterator[Event]:
        plugin: Any = ctx.get_invocation_context().plugin_manager.get_plugin("hailwire")
        run: DurableRun = plugin.run

        async def collect() -> Any:
            async with asyncio.timeout(node.timeout):
                events = [each async for each in node.run(ctx=ctx, node_input=node_input)]
            return {"events": events, "route": ctx.route, "output": ctx.output}

        effect = Effect.READ_ONLY if node.name in options.read_only else Effect.UNSAFE
        result = restore(ctx, await run.step(node.name, {}, lambda: record(ctx, collect), effect))
        if not (isinstance(result, dict) and result.keys() == {"events", "route", "output"}):
            yield Event(output=result)  # A person gave it.
            return
        for name in ("route", "output"):
            if result[name] is not None and getattr(ctx, name) is None:
                setattr(ctx, name, result[name])
        for event in result["events"]:
            if event.long_running_tool_ids:  # The function gave a RequestInput.
                request = event.get_function_calls()[0].args
                said = await run.task.ask(request.get("message") or f"{node.name} needs input.")
                event = Event(output=said.text if said.data is None else said.data)
            yield event

    wrapper = FunctionNode(func=run_node, name=node.name, retry_config=node.retry_config)
    kept = ("description", "wait_for_output", "input_schema", "state_schema")
    return wrapper.model_copy(update={name: getattr(node, name) for name in kept})
