"""Removes what has been erased from the bytes of an SQLite file and its WAL.

`secure_delete` is not enough: when SQLite moves rows between pages it leaves old copies behind.
"""

import asyncio
import time

from sqlalchemy import Connection

from hailwire.rpc.errors import Unavailable
from hailwire.store.sql import execute_directly
from hailwire.store.writer import Writer

# Writes wait during a rewrite, so they get this many times as long before the next.
REST_FACTOR = 3


class Scrubber:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._turn = asyncio.Lock()
        self._asked_count = self._done_count = 0
        self._rested_at = 0.0

    async def scrub(self) -> None:
        """Callers that wait together share one rewrite."""
        ticket = self._asked_count = self._asked_count + 1
        async with self._turn:
            if ticket > self._done_count:
                await asyncio.sleep(self._rested_at - time.monotonic())
                covered, started = self._asked_count, time.monotonic()
                self._rested_at = started
                await self._writer.submit(_rewrite, (), is_transaction=False)
                self._rested_at += (time.monotonic() - started) * (1 + REST_FACTOR)
                self._done_count = covered


def _rewrite(connection: Connection) -> None:
    execute_directly(connection, "VACUUM")
    is_blocked, *_ = execute_directly(connection, "PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if is_blocked:
        raise Unavailable(
            "it is erased, but another program's read keeps old bytes in the database's WAL; "
            "close that program and call again"
        )
