"""Tells whether every branch of a handler is waiting on its journal.

asyncio has no public way to ask what a task awaits before Python 3.14. Whatever is not understood
here counts as busy, which only keeps a task on its worker.
"""

import asyncio
import gc
from collections.abc import Collection, Iterable
from types import MethodType
from typing import Any


def all_waiting(
    branches: Iterable[asyncio.Future[Any]], on_journal: Collection[asyncio.Future[Any]]
) -> bool:
    unchecked, seen = list(branches), set()
    while unchecked:
        future = unchecked.pop()
        if future in seen or future in on_journal or future.done():
            continue
        seen.add(future)
        awaited = _awaited_by(future)
        if awaited is None:
            return False
        unchecked += awaited
    return True


def _awaited_by(future: Any) -> Iterable[asyncio.Future[Any]] | None:
    if not isinstance(future, asyncio.Task):
        children: list[asyncio.Future[Any]] | None = getattr(
            future, "_children", None
        )  # Of a gather.
        return children
    waiter = getattr(future, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return None
    innermost: Any = future.get_coro()
    while not _has_timeout(innermost) and hasattr(getattr(innermost, "cr_await", None), "cr_frame"):
        innermost = innermost.cr_await
    if _has_timeout(innermost):
        return None
    frame = getattr(innermost, "cr_frame", None)
    match (frame.f_globals.get("__name__"), frame.f_code.co_name) if frame else None:
        case ("asyncio.taskgroups", _) if frame:
            return list(frame.f_locals["self"]._tasks)
        case ("asyncio.tasks", "_wait") if frame:
            return None if frame.f_locals["timeout"] is not None else list(frame.f_locals["fs"])
    return [waiter]


def _has_timeout(coroutine: Any) -> bool:
    """Inside `async with asyncio.timeout(...)`, a coroutine holds that timeout's `__aexit__`."""
    held = gc.get_referents(coroutine)
    return any(
        isinstance(getattr(each, "__self__", each), asyncio.Timeout)
        for each in held
        if isinstance(each, MethodType | asyncio.Timeout)
    )
