"""Shows the database that a server is alive, and refuses calls once it may have been expelled."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from sqlalchemy import Engine

from hailwire.cluster.membership import Member, find_members
from hailwire.rpc.call import Call, Handler
from hailwire.rpc.concurrency.notifier import Notifier
from hailwire.rpc.errors import NotDelivered
from hailwire.settings import SetupError
from hailwire.store.locks import is_read_only
from hailwire.store.migrate import opened
from hailwire.store.stalls import ask_within, sever
from hailwire.store.store import Store

LONGEST_BEAT_SECONDS = 1


class Heartbeat:
    def __init__(self, store: Store, engine: Engine, lease_seconds: float, pid: int) -> None:
        self._store = store
        self._engine = engine
        self._pid = pid
        self._lease_seconds, self._patience_seconds = lease_seconds, max(lease_seconds / 2, 1)
        self._sure_until = 0.0
        self._heard = Notifier()

    @property
    def is_sure(self) -> bool:
        """Nobody expels a server that the database has heard within a lease."""
        return time.monotonic() < self._sure_until and not self._store.lost.done()

    async def keep(self) -> None:
        while not self._store.lost.done():
            asked, beat = time.monotonic(), self._store.write_without_lock(is_read_only)
            beat.add_done_callback(asyncio.Future.exception)  # A failure shows as the store's loss.
            while not (await asyncio.wait([beat], timeout=self._patience_seconds))[0]:
                await self._ask_aside()
            if not beat.exception() and beat.result():
                # Only a new session finds a promoted primary, or a setting that was taken back.
                self._sure_until = 0
                sever(self._engine)
            elif not beat.exception():
                self._note_heard(asked)
            pause = min(LONGEST_BEAT_SECONDS, self._lease_seconds / 5)
            await asyncio.wait([self._store.lost], timeout=max(0, asked + pause - time.monotonic()))
        self._heard.notify_all()

    def admit(self, request: Any, call: Call, proceed: Handler) -> Any:
        """Middleware. What a server knew before it was frozen may since have changed."""
        return proceed(request, call) if self.is_sure else self._once_sure(request, call, proceed)

    def _note_heard(self, when: float) -> None:
        self._sure_until = max(self._sure_until, when + self._lease_seconds)
        self._heard.notify_all()

    async def _ask_aside(self) -> None:
        """A beat is late behind a long write too, which must not end the generation."""
        asked, own = time.monotonic(), None
        with suppress(SetupError):
            own = await ask_within(self._patience_seconds, _member, self._engine, self._pid)
        if own and not own.has_lapsed:
            self._note_heard(asked - own.silent_seconds)
        else:
            sever(self._engine)

    async def _once_sure(self, request: Any, call: Call, proceed: Handler) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._lease_seconds):
                while not (self.is_sure or self._store.lost.done()):
                    await self._heard.next.wait()
        if not self.is_sure:
            raise NotDelivered("the server has lost its connection to the database")
        return await proceed(request, call)


def _member(engine: Engine, pid: int) -> Member | None:
    with opened(engine) as connection:
        return next((each for each in find_members(connection) if each.pid == pid), None)
