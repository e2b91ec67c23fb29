"""Where a subscription's events wait: on the broker if it can take them, otherwise in SQL."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress

from nacl.secret import SecretBox

from hailwire.bus.brokers.broker import Broker, BrokerSite
from hailwire.bus.consumer import DEFAULT_CONCURRENCY, Source
from hailwire.bus.queues import QueueFull
from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.errors import Error, NotFound, ResourceExhausted, Unavailable
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.services.keys.server_keys import derive
from hailwire.settings import Settings
from hailwire.v1.bus_pb2 import Subscription

FULL_WAIT_SECONDS = 30
SEALING_BYTES = 1024
MIN_BURST = 12
MAX_BATCHED_BYTES = 16 * 1024

log = logging.getLogger(__name__)


class EventStorage:
    def __init__(self, sql: SqlQueues, data_key: bytes, settings: Settings) -> None:
        self.sql = sql
        self.uses_broker = bool(settings.broker)
        self.site = ""
        if settings.broker:
            self.site = f"{BrokerSite(settings.broker, '').name} {settings.broker_prefix}"
        self.broker: Broker | None = None
        """Set while the server is connected to it."""
        self.ack_seconds = settings.lease_seconds
        self._max_events = settings.max_queued_events
        self._data_key = data_key
        self.box = functools.cache(self._box)

    async def put(self, queues: Iterable[tuple[Subscription, list[bytes]]]) -> None:
        writes = [
            self._write(subscription.name, batch)
            for subscription, events in queues
            for batch in self._batches(subscription, events)
        ]
        await (writes[0] if len(writes) == 1 else asyncio.gather(*writes))

    async def report_moves(self, subscriptions: Iterable[Subscription]) -> None:
        """One broker can have many URLs, so it is asked whether it has the queue."""
        with suppress(Error):  # A warning is not worth a failed start.
            for each in [each for each in subscriptions if each.broker not in ("", self.site)]:
                if not (self.broker and await self.broker.has(each.name)):
                    log.warning(
                        "any events of %s that wait on %s stay there "
                        "until the server uses that again",
                        *(each.name, each.broker),
                    )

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
        return Source(
            self.sql, queue, bytes, self.ack_seconds, _log_dropped, isolates_suspects=True
        )

    async def broker_source(self, queue: str) -> Source:
        broker = await self.declare(queue)
        return Source(broker, queue, self.box(queue).decrypt, self.ack_seconds, _log_dropped)

    def _box(self, queue: str) -> SecretBox:
        return SecretBox(derive(self._data_key, b"queue", queue))

    def _batches(self, subscription: Subscription, events: list[bytes]) -> list[bytes]:
        """A batch goes to one process, so a small burst, or one for a slow agent, stays apart."""
        if not self.broker or len(events) < MIN_BURST or max(map(len, events)) > MAX_BATCHED_BYTES:
            return events
        quarter = math.ceil((subscription.concurrency or DEFAULT_CONCURRENCY) / 4)
        size = min(self.broker.max_batch_events, quarter)
        return [b"".join(events[start : start + size]) for start in range(0, len(events), size)]

    async def _write(self, queue: str, body: bytes) -> None:
        deadline, pauses = time.monotonic() + FULL_WAIT_SECONDS, backoff_seconds(0.01, 0.5)
        while time.monotonic() < deadline:
            try:
                return await self._try_write(queue, body)
            except QueueFull:
                await asyncio.sleep(next(pauses))
        raise ResourceExhausted(
            f"the subscription {queue} is full; start its agent, or delete the subscription"
        )

    async def _try_write(self, queue: str, body: bytes) -> None:
        broker = self.broker
        if broker and len(body) + SEALING_BYTES <= broker.max_message_bytes:
            try:
                return await broker.put(queue, bytes(self.box(queue).encrypt(body)))
            except (Unavailable, NotFound) as error:
                log.debug("keeping an event for %s in the database: %s", queue, error)
        return await self.sql.put(queue, body)


def _log_dropped(what: str) -> None:
    log.warning("dropped %s", what)
