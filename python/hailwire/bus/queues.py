"""All that events need from a transport: named, durable queues that deliver and redeliver."""

import asyncio
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Protocol

from hailwire.rpc.errors import Error, ResourceExhausted


@dataclass(slots=True, eq=False)
class Delivery:
    data: bytes
    count: int
    """How many times it has been handed out, this time included."""
    tag: Any
    weight: int = 1
    """How many events it holds. Its receiver fills this in."""


Deliver = Callable[[Delivery], None]


class Feed(Protocol):
    """One reader's share of a queue. It hands out about its limit of unacknowledged events."""

    lost: asyncio.Future[Error]
    """Done if the queue, or the way to it, is gone."""

    async def acknowledge(self, delivery: Delivery) -> None: ...

    async def keep_alive(self, deliveries: Collection[Delivery]) -> None: ...

    async def stop(self) -> None:
        """Delivers nothing more once this has returned."""

    async def close(self) -> None:
        """Gives back whatever is unacknowledged."""


class Queues(Protocol):
    async def put(self, queue: str, data: bytes) -> None:
        """Returns once it is durable. Raises QueueFull, or NotFound if there is no such queue."""

    async def open_feed(self, queue: str, limit: int, deliver: Deliver) -> Feed: ...


class QueueFull(ResourceExhausted):
    REASON = "QUEUE_FULL"
