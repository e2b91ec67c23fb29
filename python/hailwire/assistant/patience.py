from collections.abc import Callable
from typing import Any

from hailwire.rpc.errors import Unavailable
from hailwire.sdk.effect import Effect
from hailwire.sdk.tasks.task import Task

# About an hour in all.
PAUSES_SECONDS = (5, 15, 30, 60, 120, 300, 600, 1200, 1200)


async def patiently(task: Task, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """A read-only step. With nobody watching, it waits for the network to come back."""
    for pause in PAUSES_SECONDS if task.info.is_unattended else ():
        try:
            return await task.step(name, function, *arguments, effect=Effect.READ_ONLY)
        except Unavailable:
            await task.sleep(pause)
    return await task.step(name, function, *arguments, effect=Effect.READ_ONLY)
