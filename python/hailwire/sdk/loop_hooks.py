"""Sees the asyncio tasks and timers that users' code makes, through the event loop's own methods.

Whatever is made outside a handler, step or tool is left as it is.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context, ContextVar
from typing import Any

Callback = Callable[..., object]
# The modules whose timers are a timeout or a sleep. Other libraries' timers may serve many tasks.
TIMER_MODULES = ("asyncio.timeouts", "asyncio.tasks", "asyncio.futures", "anyio.")


class UserCode:
    """Marks a context as running users' code."""

    __slots__ = ()

    def child(self, coroutine: Coroutine[Any, Any, Any]) -> "UserCode":
        """The mark for an asyncio task that this code starts."""
        return self

    def timer(
        self, when: float, callback: Callback, arguments: tuple[Any, ...], context: Context | None
    ) -> Any:
        """A handle for a timer that this mark takes charge of, or else None."""
        return None


USER_CODE = UserCode()
running_code: ContextVar[UserCode | None] = ContextVar("running_code", default=None)


def install() -> None:
    loop: Any = asyncio.get_running_loop()
    if not getattr(loop, "has_hailwire_hooks", False):
        loop.has_hailwire_hooks = True
        loop.set_task_factory(_task_factory(loop.get_task_factory()))
        loop.call_at = _reporting(loop.call_at, lambda: 0)
        loop.call_later = _reporting(loop.call_later, loop.time)


def _task_factory(previous: Callable[..., Any] | None) -> Callable[..., Any]:
    def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        given = options.get("context")
        code = running_code.get() if given is None else given.get(running_code)
        outer = coroutine if code is None else _contained(coroutine, code.child(coroutine))
        if previous:
            task = previous(loop, outer, **options)
        else:
            task = asyncio.Task(outer, loop=loop, **options)
        if code is not None:  # If it is cancelled before it starts, nothing else closes it.
            task.add_done_callback(lambda _: coroutine.close())
        return task

    return make_task


async def _contained(coroutine: Coroutine[Any, Any, Any], code: UserCode) -> Any:
    """asyncio stops the whole loop when a task raises one of these two."""
    running_code.set(code)
    try:
        return await coroutine
    except (SystemExit, KeyboardInterrupt) as fault:
        raise RuntimeError(f"an asyncio task that it started raised {fault!r}") from fault


def _reporting(schedule: Callable[..., Any], origin: Callable[[], float]) -> Callable[..., Any]:
    def schedule_timer(
        seconds: float, callback: Callback, *arguments: Any, context: Context | None = None
    ) -> Any:
        code = running_code.get()
        if (
            code is not None
            and str(getattr(callback, "__module__", "")).startswith(TIMER_MODULES)
            and (timer := code.timer(origin() + seconds, callback, arguments, context))
        ):
            return timer
        return schedule(seconds, callback, *arguments, context=context)

    return schedule_timer
