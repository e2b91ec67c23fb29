"""Keeps the lead, and refuses calls once it may have passed to another server."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection

from hailwire.rpc.bell import Bell
from hailwire.rpc.call import Call, Handler
from hailwire.rpc.errors import Error, NotDelivered
from hailwire.store.sql import execute_directly
from hailwire.store.store import Store

LONGEST_BEAT_SECONDS = 1


class Tenure:
    def __init__(self, store: Store, lease_seconds: float) -> None:
        self._store = store
        self._lease_seconds = lease_seconds
        self._sure_until = 0.0
        self._heard = Bell()

    @property
    def is_sure(self) -> bool:
        """Nobody takes the lead from a server that the database has heard within a lease."""
        return time.monotonic() < self._sure_until and not self._store.lost.done()

    async def keep(self) -> None:
        while not self._store.lost.done():
            asked = time.monotonic()
            with suppress(Error):
                await self._store.write(_beat)
                self._sure_until = asked + self._lease_seconds
            self._heard.ring()
            pause = min(LONGEST_BEAT_SECONDS, self._lease_seconds / 5)
            await asyncio.wait([self._store.lost], timeout=max(0, asked + pause - time.monotonic()))
        self._heard.ring()

    def admit(self, request: Any, call: Call, proceed: Handler) -> Any:
        """Middleware. What a server knew before it was frozen may since have changed."""
        return proceed(request, call) if self.is_sure else self._once_sure(request, call, proceed)

    async def _once_sure(self, request: Any, call: Call, proceed: Handler) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._lease_seconds):
                while not (self.is_sure or self._store.lost.done()):
                    await self._heard.next.wait()
        if not self.is_sure:
            raise NotDelivered("the server has lost its connection to the database")
        return await proceed(request, call)


def _beat(connection: Connection) -> None:
    execute_directly(connection, "SELECT 1")
