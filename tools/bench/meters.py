"""What an installation has used so far, as PostgreSQL, NATS and the kernel count it."""

import json
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from http.client import HTTPConnection

import psycopg

from tools.bench.database import durable_postgres
from tools.bench.processes import cache_folder, cpu_seconds, free_addresses
from tools.brokers import Nats

_COUNTS = """
    SELECT coalesce(sum(calls), 0), coalesce(sum(calls) FILTER (WHERE query = 'COMMIT'), 0)
    FROM pg_stat_statements JOIN pg_database ON dbid = pg_database.oid WHERE datname = %s
"""


@dataclass(frozen=True)
class Usage:
    seconds: float
    statements: float
    """BEGIN, COMMIT and ROLLBACK are among them."""
    commits: float
    messages: float
    """Those published to the broker."""
    leader_cpu_seconds: float
    followers_cpu_seconds: float
    """Of all followers together."""

    def __sub__(self, other: "Usage") -> "Usage":
        return Usage(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> "Usage":
        return Usage(*(each * factor for each in astuple(self)))

    def net_of(self, idle: "Usage") -> "Usage":
        """Less what idling for as long would have used."""
        return self - idle * (self.seconds / idle.seconds)


@dataclass(frozen=True)
class Meters:
    database: str
    broker: str
    counting_database: str
    """Another on the same server, so that reading the counts adds nothing to them."""
    broker_monitor: str

    def read(self, pids: Sequence[int]) -> Usage:
        """The leader's process id comes first."""
        with psycopg.connect(self.counting_database) as connection:
            name = self.database.rpartition("/")[2]
            ((statements, commits),) = connection.execute(_COUNTS, [name])
        with closing(HTTPConnection(self.broker_monitor, timeout=10)) as monitor:
            monitor.request("GET", "/varz")
            messages = json.load(monitor.getresponse())["in_msgs"]
        leader, *followers = map(cpu_seconds, pids)
        now = time.monotonic()
        return Usage(now, int(statements), int(commits), messages, leader, sum(followers))


@contextmanager
def metered() -> Iterator[Meters]:
    """A fresh database and broker, both counting."""
    with (
        durable_postgres("-c shared_preload_libraries=pg_stat_statements") as postgres,
        Nats(cache_folder()) as nats,
    ):
        counting_database = postgres.new_database()
        with psycopg.connect(counting_database) as connection:
            connection.execute("CREATE EXTENSION pg_stat_statements")
        (monitor,) = free_addresses(1)
        nats.config = f"http: {monitor}"
        yield Meters(postgres.new_database(), nats.start().url, counting_database, monitor)
