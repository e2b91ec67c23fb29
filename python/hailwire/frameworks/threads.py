"""Tells a thread which run started it, so that an agent in that thread is guarded too.

A plain thread gets no context variables, and Python has no hook for its start, so this wraps the
two methods that hand work to one. Outside a run, the wrappers pass each call on unchanged. Only the
approval check is handed on, since the journal may not be written from another event loop.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from threading import Thread, local
from types import MethodType
from typing import Any

Check = Callable[[str], None]

thread_check: ContextVar[Check | None] = ContextVar("thread_check", default=None)
"""In a thread that a run has started: raises for the name of a tool that needs approval."""


class _Submitting(local):
    is_set = False
    """A thread that a pool starts meanwhile outlasts the work, so it must not keep the check."""


_submitting = _Submitting()


@cache
def guard_threads(current_check: Callable[[], Check | None]) -> None:
    start = Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_guarded(self: Thread) -> None:
        if not _submitting.is_set and (check := current_check()):
            run = partial(_run_with, check, self.run)
            # It stays a method, since Sentry's own wrapper calls it with the thread.
            self.run = MethodType(lambda _: run(), self)  # type: ignore[method-assign]
        start(self)

    @wraps(submit)
    def submit_guarded(self: ThreadPoolExecutor, work: Any, /, *args: Any, **named: Any) -> Any:
        if not (check := current_check()):
            return submit(self, work, *args, **named)
        _submitting.is_set = True
        try:
            return submit(self, _run_with, check, partial(work, *args, **named))
        finally:
            _submitting.is_set = False

    Thread.start = start_guarded  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_guarded  # type: ignore[method-assign,assignment]


def _run_with(check: Check, work: Callable[[], Any]) -> Any:
    token = thread_check.set(check)
    try:
        return work()
    finally:
        thread_check.reset(token)
