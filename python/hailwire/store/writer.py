"""Group commit: one thread commits whatever is waiting as one transaction."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Engine

from hailwire.store.engine import begin_writing
from hailwire.store.faults import is_outage, translate

MAX_BATCH = 1000


@dataclass(slots=True)
class Write:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    future: asyncio.Future[Any]
    result: Any = None
    error: Exception | None = None


class Writer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "hailwire-writer")
        self._waiting: list[Write] = []
        self._flushing: asyncio.Task[None] | None = None

    def submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...]
    ) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        write = Write(function, arguments, loop.create_future())
        self._waiting.append(write)
        if self._flushing is None:
            self._flushing = loop.create_task(self._flush())
        return write.future

    async def close(self) -> None:
        if self._flushing:
            await self._flushing
        self._thread.shutdown()

    async def _flush(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting:
            batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
            await loop.run_in_executor(self._thread, self._commit, batch)
            for write in batch:
                if write.future.cancelled():
                    continue
                if write.error:
                    write.future.set_exception(translate(write.error))
                else:
                    write.future.set_result(write.result)
        self._flushing = None

    def _commit(self, batch: list[Write]) -> None:
        try:
            with self._engine.connect() as connection:
                # Savepoints cost two statements a write, so only a batch with a failure pays.
                if not _run_together(connection, batch):
                    connection.rollback()
                    _run_apart(connection, batch)
                connection.commit()
        except Exception as error:
            for write in batch:
                write.error = error


def _run_together(connection: Connection, batch: list[Write]) -> bool:
    try:
        begin_writing(connection)
        for write in batch:
            write.result = write.function(connection, *write.arguments)
    except Exception:
        return False
    return True


def _run_apart(connection: Connection, batch: list[Write]) -> None:
    begin_writing(connection)
    for write in batch:
        savepoint = connection.begin_nested()
        try:
            write.result = write.function(connection, *write.arguments)
        except Exception as error:
            if is_outage(error):  # The whole transaction is lost, not this write alone.
                raise
            write.error = error
            savepoint.rollback()
        else:
            savepoint.commit()
