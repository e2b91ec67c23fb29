"""What the servers stand on: a database and a broker, where the run has them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tools.brokers import BROKERS, BrokerProcess, nats_cluster
from tools.postgres import Postgres

Part = Postgres | BrokerProcess


@dataclass
class Backing:
    nodes: Sequence[BrokerProcess] = ()
    postgres: Postgres | None = None
    database_url: str = ""
    down: set[Part] = field(default_factory=set)

    @property
    def is_usable(self) -> bool:
        down_count = len(self.down.intersection(self.nodes))
        return self.postgres not in self.down and down_count <= len(self.nodes) // 2

    async def crash(self, parts: Sequence[Part], seconds: float) -> None:
        """Kills them, and starts them again after this long."""
        self.down.update(parts)
        await asyncio.gather(*(asyncio.to_thread(part.kill) for part in parts))
        await asyncio.sleep(seconds)
        await asyncio.gather(*(asyncio.to_thread(part.start) for part in parts))
        self.down.difference_update(parts)


@contextmanager
def backing_for(wire: str, server_count: int, has_postgres: bool) -> Iterator[Backing]:
    backing = Backing()
    with ExitStack() as stack:
        if has_postgres:
            backing.postgres = stack.enter_context(Postgres(is_durable=False)).start()
            backing.database_url = backing.postgres.new_database()
        if server_count > 1 and wire == "nats":
            # A process that knew the nodes' own addresses would get round a cut.
            backing.nodes = stack.enter_context(nats_cluster(advertises=False))
        elif wire in BROKERS:
            backing.nodes = [stack.enter_context(BROKERS[wire]()).start()]
        yield backing
