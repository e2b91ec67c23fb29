"""Where a subscription's events wait: on the broker if it can take them, otherwise in SQL."""

import asyncio
import functools
import hashlib
import logging
import time

from nacl.secret import SecretBox

from hailwire.bus.brokers.broker import Broker
from hailwire.bus.consumer import Source
from hailwire.bus.queues import QueueFull
from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.errors import NotFound, ResourceExhausted, Unavailable
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.settings import Settings

FULL_WAIT_SECONDS = 30
SEALING_BYTES = 1024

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
        self.box = functools.cache(self._box)

    async def put(self, queue: str, body: bytes) -> None:
        try:
            await self._try_put(queue, body)
        except QueueFull:
            await self._put_when_there_is_room(queue, body)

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
            sealed = bytes(self.box(queue).encrypt(body))
            try:
                try:
                    return await broker.put(queue, sealed)
                except NotFound:
                    return await (await self.declare(queue)).put(queue, sealed)
            except (Unavailable, NotFound) as error:
                log.debug("keeping an event for %s in the database: %s", queue, error)
        return await self.sql.put(queue, body)

    async def _put_when_there_is_room(self, queue: str, body: bytes) -> None:
        deadline, pauses = time.monotonic() + FULL_WAIT_SECONDS, backoff_seconds(0.01, 0.5)
        while time.monotonic() < deadline:
            await asyncio.sleep(next(pauses))
            try:
                return await self._try_put(queue, body)
            except QueueFull:
                continue
        raise ResourceExhausted(
            f"the subscription {queue} is full; start its agent, or delete the subscription"
        )


def _log_dropped(what: str) -> None:
    log.warning("dropped %s", what)
