"""Tasks are split into partitions, each of which one server owns at a time."""

import itertools
import random
import zlib
from collections.abc import Iterable, Iterator
from typing import Self

from google.rpc.error_details_pb2 import ResourceInfo

from hailwire.rpc.errors import Unavailable

# Stored tasks depend on this and on `partition_of`, so neither ever changes.
PARTITION_COUNT = 64
ALL_PARTITIONS = frozenset(range(PARTITION_COUNT))
COORDINATOR = PARTITION_COUNT
"""Owned like a partition: the work that must run once, such as schedules and event queues."""


def partition_of(*names: str) -> int:
    return zlib.crc32("\0".join(names).encode()) % PARTITION_COUNT


class NotOwner(Unavailable):
    """This server does not own the partition. The call can be made again at the one that does."""

    REASON = "NOT_OWNER"

    @classmethod
    def of(cls, partition: int) -> Self:
        where = ResourceInfo(resource_type="partition", resource_name=str(partition))
        return cls("this work is moving to another server; try again", where)

    @property
    def partition(self) -> int:
        return int(self.detail(ResourceInfo).resource_name)


class Partitions:
    """Those that this server owns."""

    def __init__(self) -> None:
        self.owned: set[int] = set()
        self.outgoing: set[int] = set()
        """Still owned, but they start no work."""
        self.epoch = 0
        """Grows when it gains any, since what it read of them before may be out of date."""
        self._rotation: Iterator[int] = iter(())

    @property
    def of_tasks(self) -> set[int]:
        return self.owned - {COORDINATOR}

    def add(self, partitions: Iterable[int]) -> None:
        self.owned.update(partitions)
        self.epoch += 1
        self._rotate()

    def remove(self, partitions: set[int]) -> None:
        self.owned -= partitions
        self.set_outgoing(self.outgoing - partitions)

    def set_outgoing(self, partitions: set[int]) -> None:
        self.outgoing = partitions
        self._rotate()

    def is_working(self, partition: int) -> bool:
        return partition in self.owned and partition not in self.outgoing

    def require(self, partition: int) -> None:
        if partition not in self.owned:
            raise NotOwner.of(partition)

    def pick(self) -> int:
        """For a task that can go anywhere: one of its own, if it has any that is staying."""
        partition = next(self._rotation, None)
        return random.randrange(PARTITION_COUNT) if partition is None else partition

    def _rotate(self) -> None:
        self._rotation = itertools.cycle(sorted(self.of_tasks - self.outgoing))
