"""Records what a step does to its ADK context, since replay skips the step's code."""

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from google.adk.agents.context import Context
from google.adk.events import EventActions

from hailwire.frameworks.durable_run import DurableRun
from hailwire.sdk.effect import Effect

CHANGES = "adk_changes"
_FLAGS = sorted(EventActions.model_fields.keys() - {"state_delta"})

outer_calls: ContextVar[str] = ContextVar("outer_calls", default="")
"""The tool calls through which the running agent was reached, such as an AgentTool's."""


def place_of(context: Context) -> str:
    """Tells concurrent calls apart, and is the same on replay."""
    return f"{outer_calls.get()}{context.node_path or ''}:{context.agent_name}"


async def record(context: Context, call: Callable[[], Awaitable[Any]]) -> Any:
    """Inside a step: the call's result, with its changes to state and actions if it made any."""
    state, delta = context.session.state, context.actions.state_delta
    held, copies, delta_before = dict(state), _comparable_copies(state), dict(delta)
    flags = {name: copy.copy(getattr(context.actions, name)) for name in _FLAGS}

    def changes() -> dict[str, Any]:
        actions = context.actions
        found = {
            "state": {k: v for k, v in delta.items() if k not in delta_before or is_changed(k)},
            # ADK keeps a change to an object in the state, such as a set, only for this run.
            "mutated": {
                k: v for k, v in held.items() if k not in delta and k in copies and v != copies[k]
            },
            "actions": {k: getattr(actions, k) for k in _FLAGS if getattr(actions, k) != flags[k]},
        }
        return {kind: values for kind, values in found.items() if values}

    def is_changed(key: str) -> bool:
        return delta[key] is not delta_before[key] or (key in copies and delta[key] != copies[key])

    try:
        result = await call()
    except Exception:
        # The journal keeps only the error, so neither a retry nor this run may see the changes.
        made = changes()
        for key in (*made.get("state", ()), *made.get("mutated", ())):
            delta.pop(key, None)
            state.pop(key, None)
            if key in held:
                (context.state if key in delta_before else state)[key] = copies.get(key, held[key])
        for name, value in flags.items():
            setattr(context.actions, name, value)
        raise
    made = changes()
    return {CHANGES: made, "result": result} if made or _has_changes(result) else result


def restore(context: Context, recorded: Any) -> Any:
    """Applies the changes and gives the result. One that a person gave has no changes."""
    if not _has_changes(recorded):
        return recorded
    changes = recorded[CHANGES]
    context.session.state.update(changes.get("mutated", {}))
    context.state.update(changes.get("state", {}))
    for name, value in changes.get("actions", {}).items():
        setattr(context.actions, name, value)
    return recorded["result"]


async def callback_step(
    run: DurableRun, name: str, context: Context, call: Callable[[], Awaitable[Any]]
) -> Any:
    """A callback may ask a model or read the time, so replay must not run it again."""
    place = {"place": run.place(place_of(context))}
    recorded = await run.step(name, place, lambda: record(context, call), Effect.READ_ONLY)
    return restore(context, recorded)


async def first_answer(callbacks: Iterable[Callable[..., Any]], **arguments: Any) -> Any:
    """Runs an agent's callbacks until one answers. ADK passes by name, or else by position."""
    for callback in callbacks:
        try:
            inspect.signature(callback).bind(**arguments)
        except TypeError:
            answer = callback(*arguments.values())
        else:
            answer = callback(**arguments)
        if (answer := await answer if inspect.isawaitable(answer) else answer) is not None:
            return answer
    return None


def _has_changes(value: Any) -> bool:
    return isinstance(value, dict) and CHANGES in value


def _comparable_copies(state: dict[str, Any]) -> dict[str, Any]:
    copies = {}
    for key, value in state.items():
        with suppress(Exception):  # Such as a client, which is no data.
            if (copied := copy.deepcopy(value)) == value:
                copies[key] = copied
    return copies
