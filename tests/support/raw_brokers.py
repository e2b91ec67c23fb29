"""Plain access to the test's own broker, as someone with no Hailwire key has it."""

import asyncio
from contextlib import asynccontextmanager

import aiormq
import nats


class Refused(Exception):
    """By the broker's permissions."""


class RawNats:
    async def open(self, url, prefix, inbox):
        self.prefix, self._refusal = prefix, asyncio.get_running_loop().create_future()

        async def notice(error):
            if not self._refusal.done():
                self._refusal.set_result(error)

        self.client = await nats.connect(
            url, error_cb=notice, allow_reconnect=False, inbox_prefix=inbox
        )

    async def close(self):
        await self.client.close()

    async def record(self, addresses):
        """A growing list of (address, packet)."""
        packets = []

        async def note(message):
            packets.append((message.subject.removeprefix(f"{self.prefix}.to."), message.data))

        for address in addresses:
            await self.client.subscribe(f"{self.prefix}.to.{address}", cb=note)
        await self._settle()
        return packets

    async def send(self, address, data):
        await self.client.publish(f"{self.prefix}.to.{address}", data)
        await self._settle()

    async def put(self, queue, data):
        await self.client.publish(f"{self.prefix}.events.{queue}", data)
        await self._settle()

    async def read(self, queue):
        return (await self._ask(f"CONSUMER.MSG.NEXT.{self.prefix}-{queue}.agent")).data

    async def delete(self, queue):
        await self._ask(f"STREAM.DELETE.{self.prefix}-{queue}")

    async def delete_consumer(self, queue):
        await self._ask(f"CONSUMER.DELETE.{self.prefix}-{queue}.agent")

    async def _ask(self, subject):
        answers = await self.client.subscribe(self.client.new_inbox())
        await self.client.publish(f"$JS.API.{subject}", b"", answers.subject)
        asking = asyncio.ensure_future(answers.next_msg(timeout=10))
        await asyncio.wait([asking, self._refusal], return_when=asyncio.FIRST_COMPLETED)
        if self._refusal.done():
            asking.cancel()
        await self._settle()
        return asking.result()

    async def _settle(self):
        for _ in range(2):  # The first ping can overtake what is still buffered.
            await self.client.flush()
        if self._refusal.done():
            raise Refused(self._refusal.result())


class RawRabbit:
    async def open(self, url, prefix, inbox):
        self.prefix, self.connection = prefix, await aiormq.connect(url)
        self.channel = await self.connection.channel()

    async def close(self):
        await self.connection.close()

    async def record(self, addresses):
        packets = []

        async def note(message):
            packets.append((message.routing_key, message.body))

        queue = (await self.channel.queue_declare(exclusive=True)).queue
        for address in addresses:
            await self.channel.queue_bind(queue, f"{self.prefix}.to", address)
        await self.channel.basic_consume(queue, note, no_ack=True)
        return packets

    async def send(self, address, data):
        await self.channel.basic_publish(data, exchange=f"{self.prefix}.to", routing_key=address)

    async def put(self, queue, data):
        await self.channel.basic_publish(data, routing_key=f"{self.prefix}.events.{queue}")

    async def read(self, queue):
        return (await self.channel.basic_get(f"{self.prefix}.events.{queue}")).body

    async def delete(self, queue):
        await self.channel.queue_delete(f"{self.prefix}.events.{queue}")


@asynccontextmanager
async def raw_broker(url, prefix, inbox="_INBOX"):
    raw = RawNats() if url.startswith("nats") else RawRabbit()
    await raw.open(url, prefix, inbox)
    try:
        yield raw
    except aiormq.ChannelAccessRefused as refusal:
        raise Refused(refusal) from None
    finally:
        await raw.close()
