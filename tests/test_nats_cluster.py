"""A broker of three NATS nodes, some of which fail."""

import asyncio

import pytest

import hailwire as hw
from hailwire.bus.brokers.broker import BrokerSite
from hailwire.bus.brokers.connect import connect_broker
from tests.support.installation import Installation
from tests.support.programs import program, until
from tools.brokers import nats_cluster

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes():
    program("nats-server")
    with nats_cluster() as nodes:
        yield nodes


def connect(node):
    return connect_broker(BrokerSite(node.url, "test"), "here")


def listener(heard):
    agent = hw.Agent("listener")

    @agent.on("news")
    async def hear(event: hw.Event) -> None:
        heard.append(event.data)

    return agent


async def test_stored_events_outlast_the_node_that_leads_their_queue(nodes):
    broker, delivered = await connect(nodes[0]), []
    await broker.install()
    await broker.declare("queue", max_events=10, ack_seconds=30)
    await broker.put("queue", b"kept")
    cluster = (await broker._client.jsm().stream_info("test-queue")).cluster
    await broker.close()
    lost = next(node for node in nodes if cluster.leader == f"node{node.port}")
    nodes.remove(lost)
    lost.kill()

    broker = await connect(nodes[0])

    async def is_delivered():
        feed = await broker.open_feed("queue", 1, delivered.append)
        await asyncio.wait([feed.lost], timeout=0.5)  # A pull during the election goes unanswered.
        await feed.close()
        return delivered

    assert (await until(is_delivered))[0].data == b"kept"
    await broker.close()


async def test_a_queue_can_be_made_while_a_node_is_away(nodes):
    nodes[2].kill()
    broker = await connect(nodes[0])
    await broker.install()

    async def is_stored():
        try:
            await broker.declare("queue", max_events=10, ack_seconds=30)
        except hw.Unavailable:
            return False
        await broker.put("queue", b"kept")
        return True

    await until(is_stored, 60)
    await broker.close()


async def test_a_connection_goes_to_another_node_when_the_named_one_is_away(nodes):
    await (await connect(nodes[0])).close()
    nodes[0].kill()

    broker, received = await connect(nodes[0]), []

    await broker.listen(["here"], received.append)
    await broker.send("here", b"hello")
    assert await until(lambda: received) == [b"hello"]
    await broker.close()


async def test_a_server_starts_and_agents_rejoin_while_jetstream_has_no_leader(tmp_path, nodes):
    heard = []
    async with Installation(tmp_path, broker=nodes[0].url) as server:
        await server.start(listener([]))
        await server.stop()
        for node in nodes:
            node.kill()
        await asyncio.to_thread(nodes[0].start)

        async with asyncio.timeout(8):
            await server.start(listener(heard))
        await (await server.connect()).publish("news", "still here")

        assert await until(lambda: heard) == ["still here"]
