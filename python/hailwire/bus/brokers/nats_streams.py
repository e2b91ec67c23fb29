"""Makes and removes JetStream's work queues, on one node or on a cluster."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

import nats.errors
from nats.aio.client import Client
from nats.js import JetStreamManager, api
from nats.js import errors as js_errors

from hailwire.bus.brokers.broker import ANSWER_SECONDS
from hailwire.bus.brokers.nats_feed import CONSUMER

HASTY_SECONDS = 1
# Where an account demands a size, JetStream reserves all of it, so leave room for other streams.
MAX_STREAM_BYTES = 2**28
STREAMS_PER_ACCOUNT = 32
# The codes of JetStream's errors.
NOT_CLUSTERED = 10074
TOO_FEW_NODES = (10005, 10023)
NO_LEADER = 10008
MAX_BYTES_REQUIRED = 10113


class NatsStreams:
    def __init__(self, client: Client) -> None:
        self._hasty = client.jsm(timeout=HASTY_SECONDS)
        self._patient = client.jsm(timeout=ANSWER_SECONDS)

    async def are_on(self) -> bool:
        """A cluster that is choosing a leader says so, or nothing. Events wait in SQL meanwhile."""
        try:
            with suppress(nats.errors.TimeoutError):
                await self._hasty.account_info()
        except js_errors.ServiceUnavailableError as error:
            return error.err_code == NO_LEADER
        return True

    async def declare(self, name: str, subject: str, max_events: int, ack_seconds: float) -> None:
        stream = api.StreamConfig(
            name=name,
            subjects=[subject],
            retention=api.RetentionPolicy.WORK_QUEUE,
            max_msgs=max_events,
            discard=api.DiscardPolicy.NEW,
        )
        consumer = api.ConsumerConfig(
            durable_name=CONSUMER, ack_wait=ack_seconds, max_ack_pending=-1
        )
        try:
            await self._ask(lambda jsm: jsm.stream_info(name))  # Keep an operator's changes.
        except js_errors.NotFoundError:
            await self._add(stream)
        await self._ask(lambda jsm: jsm.add_consumer(name, consumer))

    async def has(self, name: str) -> bool:
        with suppress(js_errors.NotFoundError):
            await self._hasty.stream_info(name)
            return True
        return False

    async def is_empty(self, name: str) -> bool:
        return not (await self._patient.stream_info(name)).state.messages

    async def delete(self, name: str) -> None:
        with suppress(js_errors.NotFoundError):
            await self._patient.delete_stream(name)

    async def _add(self, stream: api.StreamConfig) -> None:
        """With three copies, a queue and its events outlast the loss of any one node."""
        try:
            await self._add_copies(stream, 3)
        except js_errors.APIError as error:
            if error.err_code not in (NOT_CLUSTERED, *TOO_FEW_NODES):
                raise
            await self._add_copies(stream, 1 if error.err_code == NOT_CLUSTERED else 2)

    async def _add_copies(self, stream: api.StreamConfig, count: int) -> None:
        stream = replace(stream, num_replicas=count)
        try:
            await self._patient.add_stream(stream)
        except js_errors.APIError as error:
            if error.err_code != MAX_BYTES_REQUIRED:
                raise
            account = await self._patient.account_info()
            limits = (account.tiers or {}).get(f"R{count}", account).limits
            caps = limits.storage_max_stream_bytes, limits.max_storage // STREAMS_PER_ACCOUNT
            size = min(each for each in (MAX_STREAM_BYTES, *caps) if each > 0)
            await self._patient.add_stream(replace(stream, max_bytes=size))

    async def _ask(self, request: Callable[[JetStreamManager], Awaitable[object]]) -> None:
        """A cluster drops what it is asked during an election, so one long wait would be wasted."""
        for _ in range(ANSWER_SECONDS // HASTY_SECONDS // 2):
            with suppress(nats.errors.TimeoutError):
                await request(self._hasty)
                return
        await request(self._patient)
