"""Records what a step changes in the run's context, since a replay skips the step's code.

Containers, dataclasses and pydantic models are data. Any other object inside the context, such as
a client, is an outside system, and what happens within it is not recorded.
"""

import copy
import dataclasses
from collections.abc import Awaitable, Callable, Iterator
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

_CHANGES = "hailwire_context_changes"
Call = Callable[[], Awaitable[Any]]


async def recorded(context: Any, step: Callable[[Call], Awaitable[Any]], call: Call) -> Any:
    """Gives `step(call)`. If `call` is skipped, changes the context as the call once did."""
    state = getattr(context, "__dict__", context)
    has_run, before = False, None

    async def watched() -> Any:
        nonlocal has_run, before
        if not has_run:  # A failed try's changes stay, so they count too.
            has_run, before = True, copy_data(state)
        output = await call()
        changes = list(_differences(before, state, []))
        return {"output": output, _CHANGES: copy_data(changes)} if changes else output

    result = await step(watched)
    if not (isinstance(result, dict) and _CHANGES in result):
        return result
    for path, *value in () if has_run else result[_CHANGES]:
        _apply(state, path, value)
    return result["output"]


def copy_data(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy that shares every object that is not data."""
    copies = {} if copies is None else copies
    if id(value) in copies:
        return copies[id(value)]
    fields = _fields(value)
    if fields is None and not isinstance(value, list | set):
        return value
    copies[id(value)] = made = copy.copy(value)
    if isinstance(value, list):
        made[:] = [copy_data(item, copies) for item in value]
    for name, item in (fields or {}).items():
        _set(made, name, copy_data(item, copies))
    return made


def _fields(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = getattr(value, "__dict__", [field.name for field in dataclasses.fields(value)])
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def _differences(
    before: Any, after: Any, path: list[Any], outer: tuple[int, ...] = ()
) -> Iterator[list[Any]]:
    """Each is a path and its new value, or only a path if that was deleted."""
    if before is after or id(after) in outer:
        return
    old, new, outer = _fields(before), _fields(after), (*outer, id(after))
    if type(before) is not type(after):
        yield [path, after]
    elif old is not None and new is not None:
        yield from ([[*path, name]] for name in old if name not in new)
        for name, item in new.items():
            if name in old:
                yield from _differences(old[name], item, [*path, name], outer)
            else:
                yield [[*path, name], item]
    elif isinstance(after, list) and len(before) == len(after):
        for index, item in enumerate(after):
            yield from _differences(before[index], item, [*path, index], outer)
    elif not isinstance(after, set) or before != after:
        yield [path, after]


def _apply(state: Any, path: list[Any], value: list[Any]) -> None:
    if not path:  # The context is itself a list or a set.
        state.clear()
        (state.extend if isinstance(state, list) else state.update)(value[0])
        return
    for name in path[:-1]:
        state = state[name] if isinstance(state, dict | list) else getattr(state, name)
    if value:
        _set(state, path[-1], value[0])
    elif isinstance(state, dict):
        state.pop(path[-1], None)
    elif hasattr(state, path[-1]):
        delattr(state, path[-1])


def _set(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, dict | list):
        holder[name] = value
    else:
        object.__setattr__(holder, name, value)  # Frozen classes are copied too.
