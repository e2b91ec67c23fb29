"""Keeps what servers hold in memory in step with SQL.

A write counts up its topic's sequence number in the same transaction. Each server reads those
numbers about once a second, and at once when the writer tells it to. A lost hint only delays.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from sqlalchemy import BigInteger, Column, Connection, Table, Text, select

from hailwire.cluster.peers import Peers, cluster_method
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.store.schema import metadata
from hailwire.store.sql import upsert
from hailwire.store.store import Store
from hailwire.v1.cluster_pb2 import CatchUpRequest, CatchUpResponse

CATCH_UP = cluster_method("CatchUp")
HINT_SECONDS = 1

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

cache_topics = Table(
    "cache_topics",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("sequence", BigInteger, nullable=False),
)


class Caches:
    def __init__(self, store: Store, peers: Peers) -> None:
        self._store = store
        self._peers = peers
        self._reloads: defaultdict[str, list[Callable[[], Awaitable[object]]]] = defaultdict(list)
        self._seen: dict[str, int] = {}
        self._lock = asyncio.Lock()
        self._hinted = BackgroundTasks()
        peers.router.add_method(CATCH_UP, self._take_hint)

    def follow(self, topic: str, reload: Callable[[], Awaitable[object]]) -> None:
        """`reload` runs after any server's write to the topic, even this one's, and at first."""
        self._reloads[topic].append(reload)

    async def write(
        self,
        topic: str,
        function: Callable[[Connection, *Arguments], Result],
        *arguments: *Arguments,
    ) -> Result:
        """Like `Store.write`. The other servers see it within a second, or after `announce`."""
        if not self._peers.is_shared:
            return await self._store.write(function, *arguments)

        def change(connection: Connection) -> Result:
            result = function(connection, *arguments)
            row = upsert(connection, cache_topics).values(topic=topic, sequence=1)
            next_one = {"sequence": cache_topics.c.sequence + 1}
            connection.execute(row.on_conflict_do_update(index_elements=["topic"], set_=next_one))
            return result

        return await self._store.write(change)

    async def announce(self) -> None:
        """Returns once every server that answers has caught up with the writes so far."""
        await self._peers.hint(CATCH_UP, CatchUpRequest(), HINT_SECONDS)

    async def keep_up(self, pause_seconds: float, on_working: Callable[[], None]) -> None:
        """A loop of its own, so that a slow move of partitions cannot hold up a revocation."""
        while True:
            await asyncio.sleep(pause_seconds)
            await self.catch_up()
            on_working()

    async def catch_up(self) -> None:
        async with self._lock:
            for topic, sequence in await self._store.read(_sequences):
                if self._seen.get(topic) != sequence:
                    for reload in self._reloads[topic]:
                        await reload()
                    self._seen[topic] = sequence

    async def _take_hint(self, request: CatchUpRequest, call: Call) -> CatchUpResponse:
        self._peers.wants_rebalance.set()
        await asyncio.shield(self._hinted.start(self.catch_up()))
        return CatchUpResponse()


def _sequences(connection: Connection) -> list[tuple[str, int]]:
    return [(row.topic, row.sequence) for row in connection.execute(select(cache_topics))]
