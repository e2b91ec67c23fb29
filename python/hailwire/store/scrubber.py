"""Removes what has been erased from the bytes of an SQLite file and its WAL, between writes."""

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import FileIO

import sqlalchemy as sa
from sqlalchemy import Connection, Engine

from hailwire.store.schema import metadata
from hailwire.store.sql import execute_directly, insert_rows
from hailwire.store.unused_space import Sweep
from hailwire.store.writer import Writer

CALLER_WAIT_SECONDS = 5
SLICE_SECONDS = 0.2
RETRY_SECONDS = 5
MAX_BLOCKED_TRIES = 4

# It has a row from an erasure until the scrub that follows, which a crash therefore cannot skip.
pending_scrub = sa.Table(
    "pending_scrub", metadata, sa.Column("id", sa.Integer, primary_key=True, autoincrement=False)
)

# Not the default pool, which hosted agents' slow tools can fill.
_threads = ThreadPoolExecutor(thread_name_prefix="hailwire-scrubber")

log = logging.getLogger(__name__)


def require_scrub(connection: Connection) -> None:
    """For the transaction that erases."""
    if connection.dialect.name == "sqlite":
        insert_rows(connection, pending_scrub, [(1,)], or_skip=True)


class Scrubber:
    def __init__(self, engine: Engine, writer: Writer) -> None:
        self._engine = engine
        self._writer = writer
        self._file: FileIO | None = None
        self._running: asyncio.Task[None] | None = None
        self._next_try: asyncio.Event | None = None
        self._rested_at = 0.0
        self._is_failing = False

    async def resume(self) -> None:
        if await asyncio.wrap_future(_threads.submit(self._is_pending)):
            self._ask()

    async def scrub(self) -> None:
        """Waits a little for the scrub, which goes on regardless. The erasure stands either way."""
        tried = self._ask()
        with suppress(TimeoutError):
            await asyncio.wait_for(tried.wait(), 0 if self._is_failing else CALLER_WAIT_SECONDS)

    async def close(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])

    def _ask(self) -> asyncio.Event:
        self._next_try = self._next_try or asyncio.Event()
        if not self._running or self._running.done():
            self._running = asyncio.create_task(self._run())
        return self._next_try

    async def _run(self) -> None:
        while (tried := self._next_try) and not self._writer.lost.done():
            self._next_try = None
            try:
                if await asyncio.wrap_future(_threads.submit(self._is_pending)):
                    await self._sweep()
                if self._is_failing:
                    log.info("erased text is now gone from the database's files")
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    log.warning("erased text stays in the database's files for now: %s", error)
                self._is_failing = True
                self._ask()
            finally:
                tried.set()
            if self._is_failing:
                await asyncio.sleep(RETRY_SECONDS)

    def _is_pending(self) -> bool:
        with self._engine.connect() as connection:
            return connection.scalar(sa.select(pending_scrub)) is not None

    async def _sweep(self) -> None:
        await asyncio.sleep(self._rested_at - time.monotonic())
        sweep = Sweep(self._engine, await self._open())
        started, blocked_count = time.monotonic(), 0
        try:
            while True:
                step = _finish if sweep.is_done else _freeze
                if await self._writer.submit(step, (sweep,), is_transaction=False):
                    blocked_count = 0
                    if step is _finish and sweep.is_done:
                        break
                    await asyncio.wrap_future(_threads.submit(sweep.zero, SLICE_SECONDS))
                elif (blocked_count := blocked_count + 1) < MAX_BLOCKED_TRIES:
                    await asyncio.sleep(SLICE_SECONDS)
                else:
                    raise TimeoutError("a backup or another long read is using them")
        finally:
            await asyncio.wrap_future(_threads.submit(sweep.close))
        self._rested_at = 2 * time.monotonic() - started  # Sweeps take at most half of the time.

    async def _open(self) -> FileIO:
        if not self._file:
            path = await self._writer.submit(_real_path, (), is_transaction=False)
            file = self._file = FileIO(path, "r+")
            # No sooner, since closing it drops every lock that this process has on the database.
            sa.event.listen(self._engine, "engine_disposed", lambda _: file.close())
        return self._file


def _real_path(connection: Connection) -> str:
    return str(execute_directly(connection, "PRAGMA database_list").fetchall()[0][2])


def _freeze(connection: Connection, sweep: Sweep) -> bool:
    return sweep.freeze(connection)


def _finish(connection: Connection, sweep: Sweep) -> bool:
    """Writes wait for the last few pages, so that there is a moment when every page is clean."""
    if not sweep.freeze(connection):
        return False
    sweep.zero(SLICE_SECONDS)
    if sweep.is_done:
        execute_directly(connection, "PRAGMA shrink_memory")  # Cached pages have the old bytes.
        execute_directly(connection, f"DELETE FROM {pending_scrub.name}")
    return True
