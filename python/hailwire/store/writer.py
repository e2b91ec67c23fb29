"""Group commit: one thread commits whatever is waiting as one transaction."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from sqlalchemy import Connection, Engine

from hailwire.store.engine import begin_writing, connect_as_writer
from hailwire.store.faults import is_outage, translate

MAX_BATCH = 1000


@dataclass(slots=True)
class Write:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    future: asyncio.Future[Any]
    is_transaction: bool
    result: Any = None
    error: Exception | None = None


class Writer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._waiting: list[Write] = []
        self._is_busy = False
        self._batches: SimpleQueue[list[Write]] = SimpleQueue()
        self._connection: Connection | None = None
        self._thread = threading.Thread(target=self._run, name="hailwire-writer", daemon=True)
        self._thread.start()

    def submit(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], is_transaction: bool = True
    ) -> asyncio.Future[Any]:
        write = Write(function, arguments, self._loop.create_future(), is_transaction)
        self._waiting.append(write)
        if not self._is_busy:
            self._is_busy = True
            self._loop.call_soon(self._send_batch)
        return write.future

    async def close(self) -> None:
        while self._is_busy:
            await asyncio.gather(self.submit(lambda _: None, ()), return_exceptions=True)
        self._batches.put([])
        await asyncio.to_thread(self._thread.join)

    def _send_batch(self) -> None:
        batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
        self._is_busy = bool(batch)
        if batch:
            self._batches.put(batch)

    def _settle(self, batch: list[Write]) -> None:
        for write in batch:
            if write.future.cancelled():
                continue
            if write.error:
                write.future.set_exception(translate(write.error))
            else:
                write.future.set_result(write.result)
        self._send_batch()

    def _run(self) -> None:
        while batch := self._batches.get():
            self._commit([write for write in batch if write.is_transaction])
            for write in batch:
                if not write.is_transaction:
                    self._run_alone(write)
            self._loop.call_soon_threadsafe(self._settle, batch)
        if self._connection:
            self._connection.close()

    def _run_alone(self, write: Write) -> None:
        try:
            with self._engine.connect() as connection:
                write.result = write.function(connection, *write.arguments)
        except Exception as error:
            write.error = error

    def _commit(self, batch: list[Write]) -> None:
        try:
            connection = self._connection = self._connection or connect_as_writer(self._engine)
            # Savepoints cost two statements a write, so only a batch with a failure pays.
            if not _run_together(connection, batch):
                connection.rollback()
                _run_apart(connection, batch)
            connection.commit()
        except Exception as error:
            for write in batch:
                write.error = error
            if self._connection:
                self._connection.invalidate()
                self._connection.close()
                self._connection = None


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
