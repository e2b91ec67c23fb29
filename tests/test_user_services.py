"""Users' own protobuf services."""

import asyncio
import importlib
import json
import sys

import grpc
import pytest
from grpc_tools import protoc

import hailwire as hw
from hailwire import Agent
from tests.support.programs import program, until

PROTO = """
syntax = "proto3";
package shop;
service Orders {
  rpc Get(Order) returns (Order);
  rpc Follow(Order) returns (stream Order);
  rpc Cancel(Order) returns (Order);
}
message Order { int64 id = 1; string note = 2; }
"""
AGENT = """
import grpc
import orders_pb2_grpc
from orders_pb2 import Order
from hailwire import Agent

sent, ended = [], []

class Orders(orders_pb2_grpc.OrdersServicer):
    async def Get(self, request, context):
        if not request.id:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no order 0")
        return Order(id=request.id, note=f"{context.caller} in {context.space}")

    async def Follow(self, request, context):
        try:
            for number in range(request.id):
                sent.append(number)
                yield Order(id=number, note=request.note)
            raise ValueError("the end")
        finally:
            ended.append(True)

agent = Agent("shop")
agent.service(orders_pb2_grpc.add_OrdersServicer_to_server, Orders())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    (folder / "orders.proto").write_text(PROTO)
    (folder / "shop_agent.py").write_text(AGENT)
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["", f"-I{folder}", *outputs, "orders.proto"]) == 0
    return folder


@pytest.fixture
def shop(folder, monkeypatch):
    monkeypatch.syspath_prepend(folder)
    sys.modules.pop("shop_agent", None)
    return importlib.import_module("shop_agent")


@pytest.fixture
async def orders(hailwire, shop):
    await hailwire.run(shop.agent)
    mesh = await hailwire.connect_as(["service:shop.Orders/*"], ["team"], name="web")
    return shop.orders_pb2_grpc.OrdersStub(mesh.channel)


async def test_calls_and_errors(orders, shop):
    for _ in range(30):  # On a broker, the later ones go direct.
        assert await orders.Get(shop.Order(id=7)) == shop.Order(id=7, note="web in team")
    with pytest.raises(grpc.aio.AioRpcError, match="no order 0") as error:
        await orders.Get(shop.Order())
    assert error.value.code() is grpc.StatusCode.NOT_FOUND
    with pytest.raises(hw.Unimplemented):
        await orders.Cancel(shop.Order())


async def test_a_stream_keeps_its_order_and_ends_with_its_error(orders, shop):
    numbers = []

    async def follow():
        async for order in orders.Follow(shop.Order(id=5000)):
            numbers.append(order.id)

    with pytest.raises(hw.Error, match="Follow raised ValueError: the end"):
        await follow()
    assert numbers == list(range(5000))


async def test_a_slow_reader_slows_the_stream_and_leaving_ends_it(orders, shop):
    stream = orders.Follow(shop.Order(id=100_000, note="x" * 100_000))

    for number in range(100):
        assert (await stream.read()).id == number
        await orders.Get(shop.Order(id=1))
        assert len(shop.sent) < number + 50
    stream.cancel()

    await until(lambda: shop.ended)
    with pytest.raises(asyncio.CancelledError):
        [order async for order in stream]


async def test_a_service_needs_its_grant_and_has_one_owner(hailwire, orders, shop):
    guest = await hailwire.connect_as(["tool:*", "method:*"])
    thief = Agent("thief")
    thief.service(shop.orders_pb2_grpc.add_OrdersServicer_to_server, shop.Orders())

    with pytest.raises(hw.PermissionDenied, match=r"service:shop\.Orders/Get"):
        await shop.orders_pb2_grpc.OrdersStub(guest.channel).Get(shop.Order(id=1))
    with pytest.raises(hw.AlreadyExists, match="belongs to agent 'shop'"):
        await hailwire.run(thief)


async def test_a_server_without_the_generated_code_serves_every_endpoint(shell, folder):
    grpcurl, curl, server = program("grpcurl"), program("curl"), await shell.serve()
    await shell.run_agents(folder / "shop_agent.py")
    key = "x-api-key: " + (await shell.hailwire("key")).strip()
    order = {"id": "9007199254740993"}

    for command in (
        [grpcurl, "-plaintext", "-H", key, "-d", json.dumps(order), server.grpc, "shop.Orders/Get"],
        [curl, "-H", key, "--json", json.dumps(order), f"{server.http}/shop.Orders/Get"],
    ):
        assert json.loads(await shell.output(*command)) == order | {"note": "owner in default"}
