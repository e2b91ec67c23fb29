"""Runs users' functions, sync or async, and turns what they raise into errors fit for a caller."""

import asyncio
import contextvars
import dis
import functools
import inspect
import logging
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import Any

from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import DeadlineExceeded, Error, Unavailable, leaves_doubt

THREADS_PER_FUNCTION = 32
CUT_OFF = re.compile("Timeout|Connection|Transport|Disconnect|Cancelled|IncompleteRead")
PACKAGE_FOLDER = str(Path(__file__).parents[1])
RAISES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])

log = logging.getLogger(__name__)


def as_async(
    function: Callable[..., Any], threads: ThreadPoolExecutor | None = None
) -> Callable[..., Awaitable[Any]]:
    """A sync function gets threads of its own, so that a slow one holds up no other."""
    if inspect.iscoroutinefunction(function):
        return function
    threads = threads or ThreadPoolExecutor(THREADS_PER_FUNCTION, "hailwire-sync")

    async def run(*positional: Any, **named: Any) -> Any:
        work = functools.partial(contextvars.copy_context().run, _call, function, positional, named)
        result = await asyncio.get_running_loop().run_in_executor(threads, work)
        # An async function behind a plain decorator.
        return await result if inspect.isawaitable(result) else result

    return run


def is_cancellation(fault: BaseException) -> bool:
    """Whether this task is being cancelled, rather than having awaited one that was."""
    task = asyncio.current_task()
    return isinstance(fault, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def is_cut_off(fault: BaseException, depth: int = 0) -> bool:
    """Whether it timed out or lost its connection. Libraries have classes of their own for that."""
    if isinstance(fault, Error):
        return leaves_doubt(fault)
    inner = [fault.__cause__, getattr(fault, "reason", None)]
    inner += fault.exceptions if isinstance(fault, BaseExceptionGroup) else ()
    if depth < 10 and any(
        isinstance(each, BaseException) and is_cut_off(each, depth + 1) for each in inner
    ):
        return True
    names = " ".join(kind.__name__ for kind in type(fault).__mro__)
    return not isinstance(fault, ConnectionRefusedError) and bool(CUT_OFF.search(names))


def error_for_caller(
    fault: BaseException, name: str, function: Callable[..., Any], wraps_inner: bool = True
) -> Error:
    """Only what the function's own file raised is quoted: a library's text may hold secrets."""
    steps = _steps(fault.__traceback__)
    if isinstance(fault, Error) and not wraps_inner:
        return fault
    if isinstance(fault, Unavailable):  # Even if an inner call was not delivered, this one has run.
        return Unavailable(f"{name} failed: {fault}")
    if isinstance(fault, Error):
        is_inner = any(step.tb_frame.f_code is Connection.dispatch.__code__ for step in steps)
        if not is_inner or isinstance(fault, DeadlineExceeded):
            return fault
        # An inner call's INVALID_ARGUMENT would tell the caller that nothing has run.
        log.error("%s raised", name, exc_info=fault)
        return Error(f"{name} failed: {fault.code().name}: {fault}")
    log.error("%s raised", name, exc_info=fault)
    kind = Unavailable if is_cut_off(fault) else Error
    own, last = getattr(inspect.unwrap(function), "__code__", None), steps[-1].tb_frame.f_code
    # A library written in C has no frame, so it shows as a call in the function's own file.
    is_ours = last.co_filename.startswith(PACKAGE_FOLDER)
    is_own = is_ours or (own and last.co_filename == own.co_filename)
    if is_own and last.co_code[steps[-1].tb_lasti] in RAISES:
        return kind(f"{name} raised {type(fault).__name__}: {fault}")
    return kind(f"{name} raised {type(fault).__name__}; the agent's log has the cause")


def _call(function: Callable[..., Any], positional: Any, named: Any) -> Any:
    try:
        return function(*positional, **named)
    except StopIteration as stop:  # A future cannot hold it, and would never be done.
        raise RuntimeError("the function raised StopIteration") from stop


def _steps(step: TracebackType | None) -> list[TracebackType]:
    steps = []
    while step:
        steps.append(step)
        step = step.tb_next
    return steps
