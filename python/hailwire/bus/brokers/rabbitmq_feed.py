"""Reads a RabbitMQ queue, on a channel of its own."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import aiormq
from aiormq.abc import DeliveredMessage

from hailwire.bus.brokers.broker import ANSWER_SECONDS
from hailwire.bus.queues import Deliver, Delivery
from hailwire.rpc.errors import Error, Unavailable

# The last two are how the library reports a peer that hangs up during the handshake.
FAILURES = (aiormq.AMQPError, OSError, RuntimeError, EOFError, StopAsyncIteration)
CONSUMER = "agent"
IDLE_SECONDS = 10
# Each counts earlier deliveries. Since RabbitMQ 4.3, only the second counts consumer timeouts.
COUNT_HEADERS = ("x-delivery-count", "x-acquired-count")


class RabbitFeed:
    def __init__(
        self, connection: aiormq.Connection, queue: str, limit: int, deliver: Deliver
    ) -> None:
        self._connection = connection
        self._queue = queue
        self._limit = limit
        self._deliver = deliver
        self._held_count = 0
        self._is_idle = False
        self._stopped = False
        self._changing = asyncio.Lock()
        self.lost: asyncio.Future[Error] = asyncio.get_running_loop().create_future()

    async def start(self) -> None:
        await self._open_channel()
        await self._consume()
        self._refreshing = asyncio.create_task(self._refresh_when_idle())

    async def acknowledge(self, delivery: Delivery) -> None:
        with suppress(*FAILURES):  # Then the channel is closing, and `lost` says so.
            await self._channel.basic_ack(delivery.tag, wait=False)
        self._held_count -= 1

    async def keep_alive(self, deliveries: Collection[Delivery]) -> None:
        """A delivery lasts as long as its channel."""

    async def stop(self) -> None:
        async with self._changing:
            self._refreshing.cancel()
        await _quietly(self._channel.basic_cancel(CONSUMER))
        self._stopped = True

    async def close(self) -> None:
        self._stopped = True
        self._refreshing.cancel()
        await _quietly(self._channel.close())

    async def _open_channel(self) -> None:
        self._channel: Any = await self._connection.channel(publisher_confirms=False)
        self._channel.closing.add_done_callback(self._lose)
        self._channel.on_consumer_cancel_callbacks.add(self._lose)
        await self._channel.basic_qos(prefetch_count=self._limit)

    async def _consume(self) -> None:
        await self._channel.basic_consume(self._queue, self._receive, consumer_tag=CONSUMER)

    async def _refresh_when_idle(self) -> None:
        """If a quorum queue is deleted and at once made again, its reader goes deaf, untold."""
        try:
            while True:
                self._is_idle = True
                await asyncio.sleep(IDLE_SECONDS)
                if self._is_idle and not self._held_count:
                    async with self._changing, asyncio.timeout(ANSWER_SECONDS):
                        await self._refresh()
        except FAILURES as failure:
            self._lose(failure)

    async def _refresh(self) -> None:
        await self._channel.basic_cancel(CONSUMER)
        if self._is_idle:
            old = self._channel
            await self._open_channel()
            await old.close()
        await self._consume()

    async def _receive(self, message: DeliveredMessage) -> None:
        headers = message.header.properties.headers or {}
        counts = (headers.get(name) for name in COUNT_HEADERS)
        count = 1 + max((each for each in counts if isinstance(each, int)), default=0)
        if not self._stopped:
            self._is_idle = False
            self._held_count += 1
            self._deliver(Delivery(message.body, count, message.delivery_tag))

    def _lose(self, cause: object) -> None:
        if isinstance(cause, asyncio.Future):
            _ = cause.cancelled() or cause.exception()
            if not self._channel.is_closed:  # It was the one before a refresh.
                return
        if not self.lost.done():
            self.lost.set_result(Unavailable("the queue was deleted, or its channel was closed"))


async def _quietly(ending: Any) -> None:
    """In a task of its own, since the library cancels whoever waits on a closing connection."""
    outcome = asyncio.gather(ending, return_exceptions=True)
    await asyncio.wait([outcome], timeout=ANSWER_SECONDS)
