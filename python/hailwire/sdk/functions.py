"""Runs users' functions, sync or async, and turns what they raise into errors fit for a caller."""

import asyncio
import contextvars
import functools
import inspect
import logging
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hailwire.rpc.errors import Error, NotDelivered, Unavailable

THREADS_PER_FUNCTION = 32

log = logging.getLogger(__name__)


def as_async(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """A sync function gets threads of its own, so that a slow one holds up no other."""
    if inspect.iscoroutinefunction(function):
        return function
    threads = ThreadPoolExecutor(THREADS_PER_FUNCTION, "hailwire-sync")

    async def run(*positional: Any, **named: Any) -> Any:
        work = functools.partial(contextvars.copy_context().run, function, *positional, **named)
        result = await asyncio.get_running_loop().run_in_executor(threads, work)
        # An async function behind a plain decorator.
        return await result if inspect.isawaitable(result) else result

    return run


def error_for_caller(fault: BaseException, name: str, function: Callable[..., Any]) -> Error:
    """Only what the function's own file raised is quoted: a library's text may hold secrets."""
    if isinstance(fault, NotDelivered):  # True of the inner call, but this one has run.
        return Unavailable(f"{name} failed: {fault}")
    if isinstance(fault, Error):
        return fault
    log.error("%s raised", name, exc_info=fault)
    code = getattr(inspect.unwrap(function), "__code__", None)
    frames = [frame for frame, _ in traceback.walk_tb(fault.__traceback__)]
    if code and frames and frames[-1].f_code.co_filename == code.co_filename:
        return Error(f"{name} raised {type(fault).__name__}: {fault}")
    return Error(f"{name} raised {type(fault).__name__}; the agent's log has the cause")
