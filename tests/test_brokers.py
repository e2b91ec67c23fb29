"""What only a broker brings: direct calls, mixed transports, outages and set-up mistakes."""

import asyncio
import signal
from uuid import uuid4

import pytest
import trustme

import hailwire as hw
from hailwire import Agent, ToolCall
from hailwire.server.backups import back_up, restore
from hailwire.settings import Settings, SetupError
from hailwire.v1.bus_pb2 import ListSubscriptionsRequest
from hailwire.v1.bus_pb2_grpc import BusServiceStub
from hailwire.v1.control_pb2 import GetAgentStatusRequest
from hailwire.v1.control_pb2_grpc import ControlServiceStub
from tests.support.direct import DirectWitness
from tests.support.installation import Installation
from tests.support.programs import free_port, new_broker, until
from tests.support.raw_brokers import raw_broker

pytestmark = pytest.mark.slow


@pytest.fixture(params=["nats", "amqp"])
def backend(request):
    return request.param


@pytest.fixture
def witness(monkeypatch):
    return DirectWitness(monkeypatch)


@pytest.fixture
async def hailwire(unstarted, witness):
    return await unstarted.start()


def new_agent(seen=None):
    agent = Agent("shop")

    @agent.tool
    async def echo(text: str = "") -> str:
        return text

    @agent.tool
    async def note(call: ToolCall) -> str:
        lent.append(call.mesh)
        await asyncio.gather(*(call.mesh.call("save_memory", content=each) for each in "xy"))
        return f"{call.caller} in {call.space}"

    agent.lent = lent = []
    if seen is not None:
        agent.on("orders")(lambda event: seen.append(event.data))
    return agent


async def test_direct_calls_get_the_servers_checks(hailwire, witness):
    await hailwire.run(new_agent())
    guest = await hailwire.connect_as(["tool:shop.echo"], ["ada"])
    await witness.go_direct(guest, "shop.echo")

    async with witness.expecting_none():
        with pytest.raises(hw.InvalidArgument) as error:
            await guest.call("shop.echo", txet="hi")
        assert error.value.fields == {"txet": "is not expected; did you mean 'text'?"}
        with pytest.raises(hw.PermissionDenied, match="may not use the space 'bo'"):
            await guest.space("bo").call("shop.echo")
    with pytest.raises(hw.PermissionDenied, match=r"tool:shop\.note"):
        await guest.call("shop.note")


async def test_direct_calls_pass_the_brokers_size_limit(hailwire, mesh, witness):
    await hailwire.run(new_agent())
    await witness.go_direct(mesh, "shop.echo")
    texts = ["x" * 3 * 2**20, "y" * (2**20 - 10), *(f"{n:020480}" for n in range(200))] * 4

    async with witness.expecting_none():
        assert await asyncio.gather(*(mesh.call("shop.echo", text=t) for t in texts)) == texts


async def test_a_directly_called_tool_acts_for_its_caller_and_no_further(hailwire, witness):
    await hailwire.run(agent := new_agent())
    ada = await hailwire.connect_as(["tool:*", "method:MemoryService/*"], ["ada"], name="ada")
    guest = await hailwire.connect_as(["tool:*"], ["ada"])
    for mesh in (ada, guest):
        await witness.go_direct(mesh, "shop.echo")

    async def loan_has_ended():
        try:
            await agent.lent[0].call("list_memories")
        except hw.PermissionDenied:
            return True

    async with witness.expecting_none():
        assert await ada.call("shop.note") == "ada in ada"
        with pytest.raises(hw.Error, match=r"PERMISSION_DENIED.*SaveMemory"):
            await guest.call("shop.note")
    await until(loan_has_ended)
    assert len((await ada.call("list_memories"))["memories"]) == 2


async def test_passes_are_renewed(unstarted, witness):
    hailwire = await unstarted.set(pass_seconds=0.9).start()
    agent, mesh = new_agent(), await hailwire.connect()

    @agent.tool
    async def outlast() -> str:
        await until(lambda: witness.passes > 16)
        return "still here"

    await hailwire.run(agent)
    await witness.go_direct(mesh, "shop.echo")

    async with witness.expecting_none():
        assert await mesh.call("shop.outlast") == "still here"


async def test_a_rolling_restart_fails_no_call(hailwire, mesh, witness):
    async def keep_calling():
        while is_calling:
            assert await mesh.call("shop.echo", text="hi") == "hi"

    is_calling, old = True, await hailwire.run(new_agent())
    calling = asyncio.gather(*(keep_calling() for _ in range(8)))
    for _ in range(3):
        await witness.go_direct(mesh, "shop.echo")
        new = await hailwire.run(new_agent())
        old.stop()
        await old.wait()
        old = new
    is_calling = False
    await calling


async def test_each_transport_reaches_every_other(hailwire):
    meshes = [await hailwire.connect(), await hailwire.connect(url=hailwire.grpc_url)]
    meshes.append(hailwire.server.mesh)

    for host in meshes:
        seen = []
        async with new_agent(seen).serve(host):
            for number, mesh in enumerate(meshes):
                assert await mesh.call("shop.echo", text="hi") == "hi"
                await mesh.publish("orders", number)
            await until(lambda seen=seen: sorted(seen) == [0, 1, 2])


async def test_two_installations_share_a_broker(hailwire, mesh, tmp_path):
    ours, theirs = [], []
    settings = {"broker": hailwire.url, "broker_prefix": uuid4().hex}
    async with Installation(tmp_path / "other", **settings) as other:
        await hailwire.run(new_agent(ours))
        await (await other.start()).run(new_agent(theirs))

        await mesh.publish("orders", "ours")
        await (await other.connect()).publish("orders", "theirs")

        await until(lambda: ours and theirs)
        assert (ours, theirs) == (["ours"], ["theirs"])
        with pytest.raises(hw.NotDelivered, match="with this key and the prefix"):
            await hailwire.connect(other.key)


@pytest.mark.parametrize("what", ["queue", "consumer"])
async def test_a_deleted_queue_comes_back(hailwire, mesh, backend, what):
    seen = []
    await hailwire.run(new_agent(seen))
    await mesh.publish("orders", "before")
    await until(lambda: seen)
    listed = await BusServiceStub(mesh.channel).ListSubscriptions(ListSubscriptionsRequest())

    async with raw_broker(hailwire.url, hailwire.settings.broker_prefix) as raw:
        delete = raw.delete_consumer if (what, backend) == ("consumer", "nats") else raw.delete
        await delete(listed.subscriptions[0].name)
    await mesh.publish("orders", "after")

    await until(lambda: "after" in seen)


async def test_everyone_comes_back_after_a_broker_outage(backend, tmp_path, caplog):
    with new_broker(backend) as broker:
        async with Installation(tmp_path, broker=broker.start().url) as hailwire:
            remote, hosted = [], []
            await hailwire.start(hosted_agent := hosted_listener(hosted))
            await hailwire.run(new_agent(remote))
            local = hailwire.server.mesh

            async def problem():
                request = GetAgentStatusRequest(agent=hosted_agent.name)
                status = await ControlServiceStub(local.channel).GetAgentStatus(request)
                return status.processes[0].problem

            async def is_healthy():
                return not await problem() and len(await local.discover()) == 2

            await until(is_healthy)
            if backend == "amqp":  # RabbitMQ 3.10 never recovers a queue that it has yet to list.
                await until(lambda: has_listed(broker, b"events.shop", b"events.hosted"))
            caplog.set_level("DEBUG", "hailwire")
            broker.kill()
            assert "gets no events" in await until(problem)
            await until(lambda: caplog.text.count("cannot rejoin yet") > 3)
            await local.publish("orders", "during")
            await asyncio.to_thread(broker.start)
            await until(is_healthy)
            await (await hailwire.connect()).publish("orders", "after")

            await until(lambda: {*remote} == {*hosted} == {"during", "after"})


def has_listed(rabbitmq, *queues):
    listed = b"".join(each.read_bytes() for each in rabbitmq.folder.rglob("names.dets"))
    return all(queue in listed for queue in queues)


def hosted_listener(seen):
    agent = Agent("hosted")
    agent.on("orders")(lambda event: seen.append(event.data))
    return agent


async def test_calls_go_on_while_the_server_is_frozen(shell, backend_settings):
    shell.env["HAILWIRE_BROKER_PREFIX"] = backend_settings["broker_prefix"]
    server = await shell.serve("--broker", url := backend_settings["broker"])
    settings = Settings(data=shell.folder / ".hailwire", **backend_settings)

    async def is_answered_without_it():
        await mesh.call("shop.echo")
        server.freeze()
        try:
            return await mesh.with_timeout(0.5).call("shop.echo", text="direct")
        except hw.DeadlineExceeded:
            return None
        finally:
            server.signal(signal.SIGCONT)

    async with hw.connect(url, settings=settings) as mesh, new_agent().serve(mesh):
        assert await until(is_answered_without_it) == "direct"


async def test_a_bad_set_up_says_so_without_the_password(shell, backend):
    line = await shell.failure(
        "serve", "--broker", f"{backend}://me:hunter2@127.0.0.1:{free_port()}"
    )
    assert "cannot reach the broker" in line
    slashed = await shell.failure("serve", "--broker", f"{backend}://me:hunter2/x@127.0.0.1")
    assert "percent-encoded" in slashed
    assert "hunter2" not in line + slashed


async def test_nats_without_jetstream(shell):
    with new_broker("nats") as broker:
        broker.has_jetstream = False
        assert "has JetStream off" in await shell.failure("serve", "--broker", broker.start().url)


async def test_tls_and_credentials(backend, tmp_path, shell):
    authority, pem, ca = trustme.CA(), tmp_path / "broker.pem", tmp_path / "ca.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    with new_broker(backend) as broker:
        if backend == "nats":
            url = f"tls://me:p%40ss@localhost:{broker.port}"
            broker.config = f"""tls {{cert_file: "{pem}", key_file: "{pem}"}}
                authorization {{user: me, password: "p@ss"}}"""
        else:
            url = f"amqps://me:p%40ss@localhost:{broker.tls_port}/"
            broker.config = f"""listeners.ssl.default = 127.0.0.1:{broker.tls_port}
                ssl_options.certfile = {pem}\nssl_options.keyfile = {pem}
                default_user = me\ndefault_pass = p@ss""".replace("  ", "")
        broker.start()

        async with Installation(tmp_path / "data", broker=url, tls_ca=ca) as hailwire:
            await (await hailwire.start()).run(new_agent())
            assert await (await hailwire.connect()).call("shop.echo", text="hi") == "hi"
        assert "CERTIFICATE_VERIFY_FAILED" in await shell.failure("serve", "--broker", url)
        shell.env["HAILWIRE_TLS_CA"] = str(ca)
        line = await shell.failure("serve", "--broker", url.replace("p%40ss", "hunter2"))
        assert "refused the user name or password" in line
        assert "hunter2" not in line


async def test_only_a_real_move_warns_of_events_left_behind(unstarted, caplog):
    await (await unstarted.start(new_agent([]))).stop()

    same = unstarted.settings.broker.replace("127.0.0.1", "localhost")
    assert same != unstarted.settings.broker
    await (await unstarted.set(broker=same).start()).stop()
    assert "stay there" not in caplog.text

    await unstarted.set(broker_prefix=uuid4().hex).start()
    assert "stay there" in caplog.text


@pytest.fixture
async def with_queued_event(unstarted):
    """A stopped installation, whose broker holds an event for the agent "shop"."""
    await (await unstarted.start(new_agent([]))).restart()
    await unstarted.server.mesh.publish("orders", "A7")
    await unstarted.stop()
    return unstarted


async def test_a_server_refuses_to_leave_queued_events_behind(with_queued_event):
    hailwire, seen = with_queued_event, []
    url, prefix = hailwire.settings.broker, hailwire.settings.broker_prefix
    for change in ({"broker_prefix": uuid4().hex}, {"broker": None}):
        with pytest.raises(SetupError, match=f"events may still wait on .*{prefix}"):
            await hailwire.set(**change).start()

    renamed = url.replace("127.0.0.1", "localhost")
    await hailwire.set(broker=renamed, broker_prefix=prefix).start(new_agent(seen))
    await until(lambda: seen == ["A7"])
    await hailwire.stop()
    await hailwire.set(broker=None).start()


async def test_queued_events_can_be_abandoned(with_queued_event):
    hailwire = await with_queued_event.set(broker=None, abandon_broker_events=True).start()
    await hailwire.set(abandon_broker_events=False).restart()


async def test_a_restored_backup_needs_no_broker(with_queued_event, tmp_path):
    back_up(with_queued_event.settings, tmp_path / "backup")
    restored = with_queued_event.set(broker=None, database=None, data=tmp_path / "restored")
    restore(tmp_path / "backup", restored.settings)
    await restored.start()
