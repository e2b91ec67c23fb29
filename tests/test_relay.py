"""What a follower passes on, where it is large, slow or unusual."""

import asyncio
import gc

import grpc
import pytest
from a2a.types import a2a_pb2 as a2a
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

import hailwire as hw
from hailwire.v1.bus_pb2_grpc import BusServiceStub
from hailwire.v1.tool_pb2 import CallToolRequest
from hailwire.v1.tool_pb2_grpc import ToolServiceStub
from tests.support.a2a_clients import request, texts
from tests.support.programs import until

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


@pytest.fixture
def backend():
    return "follower"


@pytest.fixture
async def channel(hailwire):
    async with grpc.aio.insecure_channel(hailwire.settings.grpc, UNLIMITED) as channel:
        yield channel


async def test_large_messages_pass_and_harm_no_other_caller(hailwire, mesh, channel):
    agent, key = hw.Agent("big"), [("x-api-key", hailwire.key)]

    @agent.task
    async def write(task: hw.Task) -> None:
        for _ in range(5):
            await task.emit("x" * 3_000_000)

    @agent.tool
    async def measure(text: str) -> int:
        return len(text)

    await hailwire.run(agent)
    peer, tools = await mesh.connection.peer(), ToolServiceStub(channel)

    def call_with(size):
        arguments = f'{{"text": "{"x" * size}"}}'
        return tools.CallTool(
            CallToolRequest(tool="big.measure", arguments_json=arguments), metadata=key
        )

    send = channel.unary_unary("/lf.a2a.v1.A2AService/SendMessage")
    reply = a2a.SendMessageResponse.FromString(
        await send(request().SerializeToString(), metadata=key)
    )
    assert sum(map(len, texts(reply.task).values())) == 15_000_000
    assert (await call_with(4_190_000)).result_json == "4190000"
    for size in (4_200_000, 4_250_000):
        with pytest.raises(grpc.aio.AioRpcError, match="over the limit of 4 MiB"):
            await call_with(size)
    assert not peer.closed.done()


async def test_a_deadline_and_a_cancel_reach_the_tool(hailwire, channel):
    agent, seen = hw.Agent("slow"), []

    @agent.tool
    async def hang() -> None:
        try:
            seen.append("begun")
            await asyncio.Event().wait()
        finally:
            seen.append("ended")

    await hailwire.run(agent)
    hanging, key = CallToolRequest(tool="slow.hang"), [("x-api-key", hailwire.key)]

    call = ToolServiceStub(channel).CallTool(hanging, metadata=key)
    await until(lambda: seen)
    call.cancel()
    await until(lambda: seen == ["begun", "ended"])
    late = ToolServiceStub(channel).CallTool(hanging, metadata=key, timeout=1)
    assert await late.code() is grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: seen[-1] == "ended")


async def test_idle_reflection_streams_take_no_room(hailwire, channel, monkeypatch):
    monkeypatch.setattr("hailwire.gateways.relay.line.MAX_RELAYED_CALLS", 3)
    streams = [ServerReflectionStub(channel).ServerReflectionInfo() for _ in range(5)]

    for stream in streams * 2:
        await stream.write(ServerReflectionRequest(list_services=""))
        names = [each.name for each in (await stream.read()).list_services_response.service]
        assert ("hailwire.v1.ToolService" in names, "hailwire.v1.RelayService" in names) == (
            True,
            False,
        )

    await hailwire.connect()


async def test_a_refused_connection_leaves_no_warning(hailwire, channel, recwarn):
    exchange = BusServiceStub(channel).Exchange(metadata=[("authorization", "Bearer no")])
    assert await exchange.code() is grpc.StatusCode.UNAUTHENTICATED

    await hailwire.stop()
    gc.collect()
    assert not [each for each in recwarn if "never awaited" in str(each.message)]
