"""Tells whether a handler is ready for an unknown outcome.

A bare `except`, `gather(return_exceptions=True)` or a framework would swallow even a
`BaseException`, and might then repeat the effect. So `OutcomeUnknown` is raised only where one of
the functions that are waiting for the step names it.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hailwire.rpc.errors import OutcomeUnknown
from hailwire.sdk.loop_hooks import running_code
from hailwire.sdk.tasks.scopes import Scope


def is_expected() -> bool:
    return any(
        _names_it(frame)
        for frame in _waiting_frames()
        if frame.f_globals.get("__package__") != __package__
    )


def _waiting_frames() -> Iterator[FrameType]:
    """The stack of this asyncio task, and then of those that started it."""
    scope, frame = running_code.get(), inspect.currentframe()
    own, *above = scope.lineage() if isinstance(scope, Scope) else [None]
    outermost = getattr(own and own.coroutine, "cr_frame", None)
    while frame:
        yield frame
        frame = None if frame is outermost else frame.f_back
    for each in above:
        awaited: Any = each and each.coroutine
        while frame := getattr(awaited, "cr_frame", None):
            yield frame
            awaited = awaited.cr_await


def _names_it(frame: FrameType) -> bool:
    code = frame.f_code
    if OutcomeUnknown.__name__ in (*code.co_names, *code.co_varnames, *code.co_freevars):
        return True
    aliases = (frame.f_globals.get(name) for name in code.co_names)
    return any(
        each is OutcomeUnknown
        for alias in aliases
        for each in (alias if isinstance(alias, tuple) else [alias])
    )
