"""Where a subscription's events wait: on the broker if it can take them, otherwise in SQL."""

import asyncio
import functools
import hashlib
import logging
import time
from collections.abc import Iterator

from nacl.secret import SecretBox

from hailwire.bus.brokers.broker import Broker
from hailwire.bus.consumer import DEFAULT_CONCURRENCY, Source
from hailwire.bus.queues import QueueFull
from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.chores import Chores
from hailwire.rpc.errors import NotFound, ResourceExhausted, Unavailable
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.settings import Settings
from hailwire.v1.bus_pb2 import Subscription

FULL_WAIT_SECONDS = 30
SEALING_BYTES = 1024
MIN_BURST = 12
MAX_BATCHED_BYTES = 16 * 1024

Waiting = list[tuple[bytes, asyncio.Future[None]]]

log = logging.getLogger(__name__)


class EventStorage:
    def __init__(self, sql: SqlQueues, server_seed: bytes, settings: Settings) -> None:
        self.sql = sql
        self.uses_broker = bool(settings.broker)
        self.broker: Broker | None = None
        """Set while the server is connected to it."""
        self.ack_seconds = settings.lease_seconds
        self._max_events = settings.max_queued_events
        self._server_seed = server_seed
        self._burst: dict[str, tuple[Subscription, Waiting]] = {}
        self._writes = Chores()
        self.box = functools.cache(self._box)

    def put(self, subscription: Subscription, body: bytes) -> asyncio.Future[None]:
        """`body` is a batch of one event. Those of one loop turn may share a message."""
        loop = asyncio.get_running_loop()
        if not self._burst:
            self._writes.start(self._write_burst())
        stored: asyncio.Future[None] = loop.create_future()
        self._burst.setdefault(subscription.name, (subscription, []))[1].append((body, stored))
        return stored

    async def _write_burst(self) -> None:
        burst, self._burst = self._burst, {}
        batches = [
            (name, batch)
            for name, (subscription, events) in burst.items()
            for batch in self._batches(subscription, events)
        ]
        if len(batches) == 1:
            await self._write(*batches[0])
        else:
            await asyncio.gather(*(self._write(*each) for each in batches))

    def _batches(self, subscription: Subscription, events: Waiting) -> Iterator[Waiting]:
        """A batch goes to one process, so a small burst, or one for a slow agent, stays apart."""
        size = self.broker.max_batch_events if self.broker else 1
        size = min(size, max(1, (subscription.concurrency or DEFAULT_CONCURRENCY) // 4))
        if len(events) < MIN_BURST or any(len(body) > MAX_BATCHED_BYTES for body, _ in events):
            size = 1
        return (events[start : start + size] for start in range(0, len(events), size))

    async def _write(self, queue: str, events: Waiting) -> None:
        body, failure = b"".join(body for body, _ in events), None
        try:
            try:
                await self._try_put(queue, body)
            except QueueFull:
                await self._put_when_there_is_room(queue, events)
        except Exception as error:
            failure = error
        for _, stored in events:
            if not stored.done():
                if failure:
                    stored.set_exception(failure)
                else:
                    stored.set_result(None)

    async def declare(self, queue: str) -> Broker:
        if (broker := self.broker) is None:
            raise Unavailable("the server has no connection to a broker")
        await broker.declare(queue, self._max_events, self.ack_seconds)
        return broker

    async def delete(self, queue: str) -> None:
        if self.uses_broker:
            await (await self.declare(queue)).delete(queue)
        await self.sql.delete(queue)

    async def sql_source(self, queue: str) -> Source:
        return Source(self.sql, queue, bytes, self.ack_seconds, _log_dropped)

    async def broker_source(self, queue: str) -> Source:
        broker = await self.declare(queue)
        return Source(broker, queue, self.box(queue).decrypt, self.ack_seconds, _log_dropped)

    def _box(self, queue: str) -> SecretBox:
        key = hashlib.blake2b(
            queue.encode(), digest_size=32, key=self._server_seed, person=b"queue"
        )
        return SecretBox(key.digest())

    async def _try_put(self, queue: str, body: bytes) -> None:
        broker = self.broker
        if broker and len(body) + SEALING_BYTES <= broker.max_message_bytes:
            try:
                return await broker.put(queue, bytes(self.box(queue).encrypt(body)))
            except (Unavailable, NotFound) as error:
                log.debug("keeping an event for %s in the database: %s", queue, error)
        return await self.sql.put(queue, body)

    async def _put_when_there_is_room(self, queue: str, events: Waiting) -> None:
        deadline, pauses = time.monotonic() + FULL_WAIT_SECONDS, backoff_seconds(0.01, 0.5)
        while time.monotonic() < deadline:
            await asyncio.sleep(next(pauses))
            still_wanted = b"".join(body for body, stored in events if not stored.cancelled())
            try:
                return await self._try_put(queue, still_wanted) if still_wanted else None
            except QueueFull:
                continue
        raise ResourceExhausted(
            f"the subscription {queue} is full; start its agent, or delete the subscription"
        )


def _log_dropped(what: str) -> None:
    log.warning("dropped %s", what)
