"""Agents that use nothing but generated stubs."""

import asyncio
import functools
import json

import grpc
import pytest

import hailwire as hw
from hailwire.services.registry.plain_peer import DialledPeer
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.event_pb2 import HandleEventResponse
from hailwire.v1.event_pb2_grpc import add_EventHandlerServiceServicer_to_server
from hailwire.v1.memory_pb2 import SaveMemoryRequest
from hailwire.v1.memory_pb2_grpc import MemoryServiceStub
from hailwire.v1.registry_pb2 import RegisterAgentRequest, RenewLeaseRequest
from hailwire.v1.registry_pb2_grpc import RegistryServiceStub
from hailwire.v1.tool_pb2 import CallToolResponse
from hailwire.v1.tool_pb2_grpc import ToolServiceServicer, add_ToolServiceServicer_to_server
from hailwire.v1.worker_pb2 import AppendJournalRequest, ClaimTasksRequest
from hailwire.v1.worker_pb2_grpc import WorkerServiceStub
from tests.support.calls import ask, found
from tests.support.programs import free_port, until

TOKEN = "sixteen-or-more-characters"
GRANTS = ["agent:plain", "dial:127.0.0.1:*", "subscribe:*", "method:MemoryService/*"]
CARD = {
    "name": "plain",
    "tools": [{"name": f"plain.{each}"} for each in ("who", "note", "hang", "relay")],
}


@pytest.fixture(params=["sqlite", "nats"])
def backend(request):
    return request.param


class Plain(ToolServiceServicer):
    def __init__(self, channel, key):
        self.channel, self.as_itself = channel, [("authorization", f"Bearer {key}")]
        self.has_begun, self.topics = asyncio.Event(), []

    async def register(self, **fields):
        request = RegisterAgentRequest(**{"card": CARD, "url": self.url, "token": TOKEN} | fields)
        registry = RegistryServiceStub(self.channel)
        return (await registry.RegisterAgent(request, metadata=self.as_itself)).lease_id

    async def CallTool(self, request, context):  # noqa: N802
        headers = dict(context.invocation_metadata())
        if request.tool == "plain.hang":
            self.has_begun.set()
            await asyncio.Event().wait()
        if request.tool == "plain.relay":
            nested = hw.NotDelivered("agent 'other' is not running")
            await context.abort(nested.code(), str(nested), tuple(nested.trailing_metadata()))
        if request.tool == "plain.note":
            lent = [*self.as_itself, ("hailwire-acting-for", headers["hailwire-acting-for"])]
            memory = MemoryServiceStub(self.channel)
            await memory.SaveMemory(SaveMemoryRequest(content="tea"), metadata=lent)
            await context.abort(grpc.StatusCode.OUT_OF_RANGE, "no more tea")
        names = "authorization", "hailwire-caller", "hailwire-space"
        return CallToolResponse(result_json=json.dumps([headers[each] for each in names]))

    async def HandleEvent(self, request, context):  # noqa: N802
        self.topics.append(request.event.topic)
        return HandleEventResponse()


@pytest.fixture
async def plain(hailwire):
    async with grpc.aio.insecure_channel(hailwire.settings.grpc) as channel:
        plain = Plain(channel, await hailwire.new_key(GRANTS, ["*"], "plain"))
        plain.server = grpc.aio.server()
        add_ToolServiceServicer_to_server(plain, plain.server)
        add_EventHandlerServiceServicer_to_server(plain, plain.server)
        plain.url = f"grpc://127.0.0.1:{plain.server.add_insecure_port('127.0.0.1:0')}"
        await plain.server.start()
        yield plain
        await plain.server.stop(None)


async def has_left(mesh):
    async def nobody():
        return not await mesh.discover()

    await until(nobody)


async def test_a_grpc_server_gets_calls_events_and_its_callers_authority(mesh, plain):
    await plain.register(card=CARD | {"subscriptions": ["tea.*"]})
    ada = mesh.space("ada")

    assert await ada.call("plain.who") == [f"Bearer {TOKEN}", "owner", "ada"]
    with pytest.raises(hw.OutOfRange, match="no more tea"):
        await ada.call("plain.note")
    assert await found(ada, "tea") == ["tea"]
    with pytest.raises(hw.DeadlineExceeded):
        await mesh.with_timeout(0.05).call("plain.hang")
    await mesh.publish("tea.brewed")
    assert await until(lambda: plain.topics) == ["tea.brewed"]


@pytest.mark.parametrize("ending", ["stop", "revoke"])
async def test_it_leaves_at_once_and_its_open_calls_are_in_doubt(mesh, plain, ending):
    await plain.register()
    hanging = asyncio.ensure_future(mesh.call("plain.hang"))
    await plain.has_begun.wait()

    stopping = {"stop": lambda: plain.server.stop(None)}
    await stopping.get(ending, lambda: ask(mesh, "KeyService/RevokeKey", key="plain"))()

    with pytest.raises((hw.Unavailable, hw.Cancelled)) as raised:
        await hanging
    assert not isinstance(raised.value, hw.NotDelivered)
    await has_left(mesh)
    with pytest.raises(hw.NotDelivered):
        await mesh.call("plain.who")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"url": "grpc://localhost:1"}, "lacks the grant 'dial:localhost:1'"),
        ({"url": "http://127.0.0.1:1"}, "url"),
        ({"url": "grpc://127.0.0.1:99999"}, "bad port"),
        ({"url": "grpc://127.0.0.1:0"}, "bad port"),
        ({"url": ""}, "url: is needed"),
        ({"token": ""}, "token: is needed"),
        ({"token": "short"}, "token"),
        (None, "cannot connect"),
    ],
)
async def test_a_bad_registration_says_why(mesh, plain, fields, reason):
    with pytest.raises(grpc.aio.AioRpcError, match=reason):
        await plain.register(**fields or {"url": f"grpc://127.0.0.1:{free_port()}"})
    assert await mesh.discover(include_down=True) == []


async def test_a_worker_needs_only_plain_calls_and_its_own_key(hailwire, mesh, plain):
    lease_id = await plain.register(card={"name": "plain", "handlers": [{"name": "go"}]}, url="")
    run, worker = await mesh.start("plain"), WorkerServiceStub(plain.channel)
    claims = worker.ClaimTasks(ClaimTasksRequest(lease_id=lease_id), metadata=plain.as_itself)
    [notice] = (await claims.read()).notices
    end = {"kind": kinds.ENTRY_KIND_FINISHED, "state": kinds.TASK_STATE_COMPLETED}
    entries = [end | {"payload": {"json": "7"}}]
    appending = AppendJournalRequest(claim_id=notice.claim_id, entries=entries)

    other = [("authorization", f"Bearer {await hailwire.new_key(GRANTS)}")]
    with pytest.raises(grpc.aio.AioRpcError, match="claim has ended"):
        await worker.AppendJournal(appending, metadata=other)
    renewing = RenewLeaseRequest(lease_id=lease_id)
    with pytest.raises(grpc.aio.AioRpcError, match="register again"):
        await RegistryServiceStub(plain.channel).RenewLease(renewing, metadata=other)
    await RegistryServiceStub(plain.channel).RenewLease(renewing, metadata=plain.as_itself)
    await worker.AppendJournal(appending, metadata=plain.as_itself)

    assert (await run.result()).value == 7


async def test_an_error_that_it_passes_on_never_invites_a_repeat(mesh, plain):
    await plain.register()

    with pytest.raises(hw.Unavailable, match="'other' is not running") as raised:
        await mesh.call("plain.relay")

    assert not isinstance(raised.value, hw.NotDelivered)


async def test_a_key_that_is_revoked_while_it_joins_gets_no_calls(mesh, plain, monkeypatch):
    connect = DialledPeer.connect

    async def connect_slowly(peer):
        await connect(peer)
        await ask(mesh, "KeyService/RevokeKey", key="plain")

    monkeypatch.setattr(DialledPeer, "connect", connect_slowly)

    with pytest.raises(grpc.aio.AioRpcError, match="registration was ended"):
        await plain.register()
    assert await mesh.discover(include_down=True) == []


async def test_a_late_deletion_spares_an_agent_that_has_joined_again(hailwire, mesh, plain):
    await plain.register()
    await plain.server.stop(None)
    await has_left(mesh)
    lock = hailwire.server.services.registry._directory.locks["plain"]
    worker = {"card": {"name": "plain", "handlers": [{"name": "go"}]}, "url": ""}
    deleting = functools.partial(ask, mesh, "RegistryService/DeleteAgent", name="plain")

    async with lock:
        queued = []
        for step in (deleting, lambda: plain.register(**worker), deleting):
            queued.append(asyncio.ensure_future(step()))
            await until(lambda: len(lock._waiters or ()) == len(queued))

    with pytest.raises(hw.FailedPrecondition):
        await asyncio.gather(*queued)
    assert len(await mesh.discover()) == 1


async def test_a_deletion_between_pages_hides_no_other_agent(hailwire, mesh):
    for name in "abc":
        connecting = hw.connect(hailwire.url, key=hailwire.key, settings=hailwire.settings)
        async with connecting as own, hw.Agent(name).serve(own, drain_seconds=0):
            pass
    listing = functools.partial(ask, mesh, "RegistryService/DiscoverAgents", include_down=True)

    first = await listing(page_size=1)
    await until(lambda: not hailwire.server.services.registry._leases)
    await ask(mesh, "RegistryService/DeleteAgent", name="a")
    rest = await listing(page_token=first.next_page_token)

    assert [each.card.name for each in (*first.agents, *rest.agents)] == ["a", "b", "c"]
