"""The only durable state. Services hand it functions of a SQLAlchemy connection."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import DBAPIError

from hailwire.rpc.errors import Error, Unavailable
from hailwire.store.clock import Clock
from hailwire.store.disk import Disk
from hailwire.store.engine import READER_COUNT, sqlite_file
from hailwire.store.faults import translate
from hailwire.store.inserts import Inserts, as_one_statement, insert_all
from hailwire.store.locks import join
from hailwire.store.migrate import migrate
from hailwire.store.scrubber import Scrubber
from hailwire.store.sql import execute_directly
from hailwire.store.writer import Writer

MAX_RECALLED = 1000
DISK_CHECK_SECONDS = 0.5

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Store:
    def __init__(self, engine: Engine, is_shared: bool, clock: Clock) -> None:
        self.is_shared = is_shared
        """Whether other servers may write to the database too."""
        self.clock = clock
        self.disk = Disk(sqlite_file(engine))
        self._writer = Writer(engine, is_shared, self.disk)
        self.lost = self._writer.lost
        self._readers = ThreadPoolExecutor(READER_COUNT, "hailwire-reader")
        self._urgent_reader = ThreadPoolExecutor(1, "hailwire-lookout")
        sqlite = engine.dialect.name == "sqlite"
        self._reading = engine if sqlite else engine.execution_options(isolation_level="AUTOCOMMIT")
        self._scrubber = Scrubber(engine, self._writer) if sqlite else None
        self._is_local = sqlite
        self._is_closed = False
        self._recalled: dict[object, Any] = {}
        self._recalled_at = 0
        self._peeking: Connection | None = None

    def write(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Runs `function` atomically, in the order submitted; done once it is on disk.

        It may run again, so it must touch nothing but the database. Cancelling the future does
        not take the write back. No other server's `write` runs at the same time.
        """
        return self._writer.submit(function, arguments)

    def write_in(
        self,
        space: str,
        function: Callable[[Connection, *Arguments], Result],
        *arguments: *Arguments,
        is_urgent: bool = True,
    ) -> asyncio.Future[Result]:
        """Like `write`, for one space's rows alone, so other servers can write in other spaces.

        One that is not urgent waits a moment for a later write's commit.
        """
        return self._writer.submit(function, arguments, is_urgent=is_urgent, space=space)

    def write_without_lock(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Like `write`, for rows that only this server changes, so it waits for no other."""
        return self._writer.submit(function, arguments, is_serial=False)

    def upsert_without_lock(self, inserts: Inserts) -> asyncio.Future[Any]:
        """A `write_without_lock` that only inserts or replaces rows, usually in one round trip."""
        if not self._is_local and (statement := as_one_statement(inserts)):
            return self._writer.submit(
                execute_directly, statement, is_serial=False, is_one_statement=True
            )
        return self.write_without_lock(insert_all, inserts)

    def run_alone(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> asyncio.Future[Result]:
        """Runs `function` exactly once on the writing connection, outside any transaction."""
        return self._writer.submit(function, arguments, is_transaction=False)

    @property
    def writing_seconds(self) -> float:
        """How long the commit in progress has taken, while all other writes wait."""
        sent_at = self._writer.sent_at
        return 0 if sent_at is None else time.monotonic() - sent_at

    @property
    def batch_number(self) -> int:
        """While it stays the same, no write submitted meanwhile has begun."""
        return self._writer.sent_count

    async def read(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Runs `function` off the loop. Each statement sees all that is committed by then."""
        return await self._read_in(self._readers, function, *arguments)

    async def run_urgently(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Like `read`, but it waits behind no caller. For finding and expelling other servers."""
        return await self._read_in(self._urgent_reader, function, *arguments)

    async def _read_in(
        self,
        threads: ThreadPoolExecutor,
        function: Callable[[Connection, *Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        loop = asyncio.get_running_loop()
        if self._is_closed:
            raise Unavailable("the server has closed its database")
        try:
            result: Result = await loop.run_in_executor(threads, self._read, function, arguments)
        except DBAPIError as error:
            raise translate(error) from None
        return result

    async def read_snapshot(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Like `read`, but all of its statements see the same data."""
        begin = "BEGIN" if self._is_local else "BEGIN ISOLATION LEVEL REPEATABLE READ"

        def read(connection: Connection) -> Result:
            execute_directly(connection, begin)
            try:
                return function(connection, *arguments)
            finally:
                if not connection.invalidated:
                    execute_directly(connection, "COMMIT")

        return await self.read(read)

    async def peek(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """A read of a few rows by an index. On SQLite that is quicker than reaching a thread."""
        if self._is_closed or not self._is_local:
            return await self.read(function, *arguments)
        try:
            self._peeking = self._peeking or self._reading.connect()
            return function(self._peeking, *arguments)
        except DBAPIError as error:
            raise translate(error) from None

    async def recall(self, function: Callable[[Connection, str], Result], name: str) -> Result:
        """A `peek` whose answer is kept until the next commit. Only if no other server writes."""
        if self.is_shared:
            return await self.read(function, name)
        key, settled_count = (function, name), self._writer.settled_count
        if self._recalled_at != settled_count:
            self._recalled, self._recalled_at = {}, settled_count
        recalled = self._recalled
        if key not in recalled:
            if len(recalled) >= MAX_RECALLED:
                recalled.clear()
            recalled[key] = await self.peek(function, name)
        result: Result = recalled[key]
        return result

    async def scrub(self) -> None:
        """Follows a write that called `require_scrub`. It waits a few seconds at most."""
        if self._scrubber:
            await self._scrubber.scrub()

    def _read(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self._reading.connect() as connection:
            return function(connection, *arguments)

    async def migrate(self) -> None:
        await self.run_alone(join if self.is_shared else migrate)
        if self._scrubber:
            await self._scrubber.resume()

    async def check_disk(self) -> None:
        if self._is_local and self.disk.measure():
            with suppress(Error):  # It has been logged, and the next check tries again.
                await self._writer.submit(self.disk.maintain, (), is_transaction=False)

    async def watch_disk(self) -> None:
        reported = ""
        while True:
            if (problem := self.disk.problem) != reported:
                log.warning("%s", problem or "the database's disk has room again")
                reported = problem
            await asyncio.sleep(DISK_CHECK_SECONDS)
            await self.check_disk()

    async def close(self) -> None:
        if self._scrubber:
            await self._scrubber.close()
        await self._writer.close()
        self._is_closed = True
        if self._peeking:
            self._peeking.close()
        for threads in self._readers, self._urgent_reader:
            await asyncio.to_thread(threads.shutdown)


@asynccontextmanager
async def open_store(
    engine: Engine, is_shared: bool = False, clock: Clock | None = None
) -> AsyncIterator[Store]:
    store = Store(engine, is_shared, clock or Clock())
    try:
        await store.migrate()
        await store.check_disk()
        yield store
    finally:
        await store.close()
