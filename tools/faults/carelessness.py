"""Breaks the promises of the server in this process, to show that the checker notices."""

import itertools
from typing import Any

from hailwire.rpc.ids import new_id
from hailwire.services.bus.storage import EventStorage
from hailwire.services.memory.long_term import MemoryService
from hailwire.services.schedules import runs, service
from hailwire.services.schedules.records import Row
from hailwire.services.tasks.engine import Engine
from hailwire.v1.memory_pb2 import SaveMemoryResponse


def make_careless() -> None:
    _skip_now_and_then(MemoryService, "save_memory", SaveMemoryResponse())
    _skip_now_and_then(EventStorage, "put", None)
    vars(service)["start_run"] = _start_twice_or_never


def _skip_now_and_then(owner: type, name: str, answer: object) -> None:
    method, numbers = getattr(owner, name), itertools.count()

    async def careless(*arguments: Any) -> Any:
        return await method(*arguments) if next(numbers) % 5 else answer

    setattr(owner, name, careless)


async def _start_twice_or_never(
    engine: Engine, row: Row, task_id: str, due: float, now: float, traceparent: str
) -> None:
    if row.record.schedule.definition.cron:
        for each in task_id, new_id():
            await runs.start_run(engine, row, each, due, now, traceparent)
