"""Keeps a server from starting without the broker on which its events may still wait."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from sqlalchemy import Connection, delete, select

from hailwire.rpc.errors import Error
from hailwire.services.bus.storage import EventStorage
from hailwire.services.bus.tables import brokers_in_use
from hailwire.settings import Settings, SetupError
from hailwire.store.sql import insert_rows
from hailwire.store.store import Store

RELEASE_SECONDS = 2


class BrokerGuard:
    def __init__(self, store: Store, storage: EventStorage, settings: Settings) -> None:
        self._store = store
        self._storage = storage
        self._settings = settings

    async def claim(self, queues: Collection[str], may_refuse: bool) -> None:
        """Records this server's broker, before any event is put there."""
        own, recorded = self._storage.site, await self._store.read(_sites)
        for site in sorted(recorded - {own}) if may_refuse else ():
            is_harmless = not queues or await self._is_same_broker(site, queues)
            if not (is_harmless or self._settings.abandon_broker_events):
                raise SetupError(_refusal(site))
            await self._store.write(_remove, site)
        if own and own not in recorded:
            await self._store.write(insert_rows, brokers_in_use, [(own,)])

    async def release(self, queues: Collection[str]) -> None:
        """For a server that stops. If its queues are empty, the next one may use any broker."""
        storage = self._storage
        broker, storage.broker = storage.broker, None  # Later events wait in the database.
        if not broker or any(map(storage.is_writing, queues)):
            return

        async def is_empty(queue: str) -> bool:
            return not await broker.has(queue) or await broker.is_empty(queue)

        with suppress(Error, TimeoutError):
            async with asyncio.timeout(RELEASE_SECONDS):
                if all(await asyncio.gather(*map(is_empty, queues))):
                    await self._store.write(_remove, storage.site)

    async def _is_same_broker(self, site: str, queues: Collection[str]) -> bool:
        """One broker can have many URLs, so it is asked whether it has the queues."""
        broker = self._storage.broker
        if not broker or site.rpartition(" ")[2] != self._settings.broker_prefix:
            return False
        return any(await asyncio.gather(*map(broker.has, queues)))


def _refusal(site: str) -> str:
    url, _, prefix = site.rpartition(" ")
    return (
        f"events may still wait on the broker at {url} under the broker_prefix {prefix!r}, which "
        "this server would not read; start it with that broker, let the agents empty their queues, "
        "and stop them and then the server; or set HAILWIRE_ABANDON_BROKER_EVENTS=true for one "
        "start to go on without those events"
    )


def _sites(connection: Connection) -> set[str]:
    return set(connection.scalars(select(brokers_in_use.c.site)))


def _remove(connection: Connection, site: str) -> None:
    connection.execute(delete(brokers_in_use).filter_by(site=site))
