"""Tells whether every branch of a handler is waiting on its journal.

asyncio has no public way to ask what a task awaits before Python 3.14. Whatever is not understood
here counts as busy, which only keeps a task on its worker.
"""

import asyncio
from collections.abc import Collection, Iterable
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
    while hasattr(getattr(innermost, "cr_await", None), "cr_frame"):
        innermost = innermost.cr_await
    frame = getattr(innermost, "cr_frame", None)
    match (frame.f_globals.get("__name__"), frame.f_code.co_name) if frame else None:
        case ("asyncio.locks" | "asyncio.queues", _):  # On another branch, which is checked itself.
            return ()
        case ("asyncio.taskgroups", _) if frame:
            return list(frame.f_locals["self"]._tasks)
        case ("asyncio.tasks", "_wait") if frame:
            return list(frame.f_locals["fs"])
    return [waiter]
