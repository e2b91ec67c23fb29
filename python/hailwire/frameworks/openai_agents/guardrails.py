"""Makes each guardrail a read-only step, so that a replay gets the same verdict."""

import copy
import inspect
from typing import Any

from agents import GuardrailFunctionOutput, InputGuardrail, ToolGuardrailFunctionOutput
from pydantic_core import to_jsonable_python

from hailwire.frameworks.durable_run import DurableRun
from hailwire.sdk.effect import Effect


def as_steps(run: DurableRun, guardrails: list[Any] | None) -> list[Any]:
    return [_as_step(run, each) for each in guardrails or ()]


def _as_step(run: DurableRun, guardrail: Any) -> Any:
    async def check(first: Any, *others: Any) -> Any:
        wrapper = first if others else first.context  # A tool's guardrail has one argument.

        async def call() -> Any:
            verdict = guardrail.guardrail_function(first, *others)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            # It may hold a whole run, which could not be stored.
            if not _is_json(verdict.output_info):
                return {**vars(verdict), "output_info": str(verdict.output_info)}
            return dict(vars(verdict))

        place = run.place(f"{made.name}/{getattr(wrapper, 'tool_call_id', '')}")
        fields = await run.step("guardrail", {"place": place}, call, Effect.READ_ONLY)
        return (GuardrailFunctionOutput if others else ToolGuardrailFunctionOutput)(**fields)

    made = copy.copy(guardrail)
    made.name, made.guardrail_function = guardrail.get_name(), check
    if isinstance(made, InputGuardrail):  # Or a tool could have its effect before the verdict.
        made.run_in_parallel = False
    return made


def _is_json(value: Any) -> bool:
    try:
        to_jsonable_python(value)
    except (TypeError, ValueError):
        return False
    return True
