"""Turns the signals that a tool raises, and the usage that it adds, into a step's value."""

from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_ai import RunUsage
from pydantic_ai.exceptions import (
    ApprovalRequired,
    CallDeferred,
    ModelRetry,
    ToolFailed,
    ToolRetryError,
)

from hailwire.frameworks.cut_off import hides_cut_off
from hailwire.frameworks.durable_run import DurableRun

_USAGE = TypeAdapter(RunUsage)
_SIGNALS: dict[str, Callable[..., Exception]] = {
    "retry": ModelRetry,
    "failed": ToolFailed,
    "approval": ApprovalRequired,
    "deferred": CallDeferred,
}


@dataclass
class Outcome:
    """Used only when the value is not all. Journals hold this class's name, so it must not move."""

    value: Any = None
    signal: str = ""
    """If set, `value` has the arguments of this exception."""
    usage: Any = None


async def record(
    run: DurableRun, call: Callable[[], Awaitable[Any]], usage: RunUsage, is_unsafe: bool
) -> Any:
    """Inside a step. `usage` is what the call adds to, when it runs another agent."""
    before = copy(usage)
    try:
        outcome = Outcome(await call())
    except Exception as error:
        # pydantic-ai makes a ModelRetry of a timeout, which would invite a second payment.
        if is_unsafe and hides_cut_off(error):
            raise
        if (signal := _signal_of(error)) is None:
            raise
        outcome = signal
    finally:
        added = usage - before
        await run.charge(added.total_tokens)
    if added.requests or added.total_tokens:
        outcome.usage = _USAGE.dump_python(added, mode="json")
    return outcome if outcome.signal or outcome.usage else outcome.value


def replay(recorded: Any, usage: RunUsage | None) -> Any:
    """Outside the step: gives the value or raises the signal, and adds to `usage`."""
    if not isinstance(recorded, Outcome):
        return recorded
    if recorded.usage and usage is not None:
        usage.incr(_USAGE.validate_python(recorded.usage))
    if recorded.signal:
        raise _SIGNALS[recorded.signal](**recorded.value)
    return recorded.value


def _signal_of(error: Exception) -> Outcome | None:
    if isinstance(error, ToolRetryError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # An output function's signal arrives wrapped.
    match error:
        case ModelRetry():
            return Outcome({"message": error.message}, "retry")
        case ValidationError():
            return Outcome({"message": str(error)}, "retry")
        case ToolFailed():
            return Outcome({"message": error.message}, "failed")
        case ApprovalRequired():
            return Outcome({"metadata": error.metadata}, "approval")
        case CallDeferred():
            return Outcome({"metadata": error.metadata, "kind": error.kind}, "deferred")
    return None
