"""Servers that share a PostgreSQL database and a broker."""

import asyncio
import signal
from contextlib import suppress

import grpc
import httpx
import psycopg
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from sqlalchemy import make_url

import hailwire as hw
from hailwire.v1.journal_pb2 import ENTRY_KIND_LOST, TASK_STATE_CANCELED
from tests.support.a2a_clients import Official, texts
from tests.support.calls import ask, found, save
from tests.support.clock import schedule
from tests.support.cluster import Cluster, is_ready
from tests.support.installation import Installation
from tests.support.programs import new_broker, new_postgres, until
from tools.faults.proxy import Proxy


@pytest.fixture(params=["nats", pytest.param("amqp", marks=pytest.mark.slow)])
async def cluster(request, tmp_path, shared):
    broker = request.getfixturevalue(request.param)
    async with Cluster(tmp_path, shared | {"broker": broker.url}) as cluster:
        yield cluster


def shop(payments, hold=None):
    agent = hw.Agent("shop")

    @agent.tool
    async def pay(item: str) -> str:
        payments.append(item)
        if hold:
            await hold.wait()
        return f"paid for {item}"

    @agent.task
    async def order(task: hw.Task) -> str:
        paid = await task.step("pay", pay, task.text)
        return f"{paid} to {(await task.ask('Where to?')).text}"

    return agent


async def persistently(request):
    async def attempt():
        with suppress(hw.Unavailable):
            return [await request()]

    return (await until(attempt))[0]


async def post(member, method, key=None, **body):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        url = f"{member.http_url}/hailwire.v1.{method}"
        return await http.post(url, json=body, headers={"x-api-key": key or member.key})


async def test_servers_that_start_together_are_one_installation(cluster):
    payments = []
    members = await asyncio.gather(*(cluster.add(shop(payments)) for _ in range(3)))
    a, b, c = [await each.connect() for each in members]
    assert [each.server.is_leading for each in members].count(True) == 1
    assert len({(each.settings.data / "owner.key").read_text() for each in members}) == 1

    for starter, watcher, decider in [(a, b, c), (b, c, a), (c, a, b)]:
        kept, dropped = await starter.start("shop", "tea"), await starter.start("shop", "cake")
        for run in (kept, dropped):
            await watcher.task(run.id).wait()
        await decider.task(kept.id).answer("Oslo")
        await decider.task(dropped.id).cancel()
        assert (await watcher.task(kept.id).result()).text == "paid for tea to Oslo"
        assert (await starter.task(dropped.id).get()).state == TASK_STATE_CANCELED
    assert sorted(payments) == ["cake"] * 3 + ["tea"] * 3

    for mesh, word in zip((a, b, c), ("otter", "heron", "lynx"), strict=True):
        await save(mesh, word)
        assert [await found(each, word) for each in (a, b, c)] == [[word]] * 3


async def test_a_revoked_key_stops_on_every_server(cluster):
    members = [await cluster.add() for _ in range(3)]
    secret = await members[1].new_key(["*"], name="web")
    meshes = [await each.connect(secret) for each in members]
    peers = [await each.connection.peer() for each in meshes]

    await ask(await members[2].connect(), "KeyService/RevokeKey", key="web")

    for member, peer in zip(members, peers, strict=True):
        assert isinstance(await peer.closed, hw.Error)
        assert (await post(member, "KeyService/ListKeys", secret)).status_code == 401


async def test_a_schedule_fires_once_across_a_change_of_leader(cluster):
    ticks, clock = [], hw.Agent("clock")

    @clock.task
    async def tick(task: hw.Task) -> None:
        await task.step("note", ticks.append, task.metadata["due_time"])

    first, second, _ = [await cluster.add(clock) for _ in range(3)]
    mesh = await second.connect()
    await schedule(mesh, "often", agent="clock", cron="* * * * * *")
    await until(lambda: ticks)
    await first.stop()
    count = len(ticks)
    await until(lambda: len(ticks) >= count + 2)

    assert len(set(ticks)) == len(ticks)


async def test_a_rolling_restart_fails_no_call(cluster):
    members = [await cluster.add(shop([])) for _ in range(3)]
    saved, target = [], [members[1]]

    async def keep_saving():
        while True:
            async with turn:
                reply = await post(target[0], "MemoryService/SaveMemory", content=f"n{len(saved)}")
            assert reply.is_success, reply.text
            saved.append(reply.json()["memory"]["id"])

    turn, saving = asyncio.Lock(), asyncio.create_task(keep_saving())
    for number, member in enumerate(members):
        async with turn:  # As a load balancer would.
            target[0] = members[(number + 1) % 3]
        await member.restart()
        count = len(saved)
        await until(lambda: saving.done() or len(saved) > count)  # noqa: B023
    async with turn:
        assert not saving.done(), saving.exception()
        saving.cancel()

    listed = await ask(await members[0].connect(), "MemoryService/ListMemories", page_size=1000)
    assert {each.id for each in listed.memories} == set(saved)


@pytest.mark.parametrize("is_hosted", [True, False])
@pytest.mark.parametrize("stopped", ["leader", "follower"])
async def test_a_server_that_stops_lets_running_steps_finish(cluster, is_hosted, stopped):
    agent = shop(payments := [], hold := asyncio.Event())
    leader, follower = await cluster.add(), await cluster.add(*[agent][:is_hosted])
    if not is_hosted:
        await cluster.enter_async_context(
            agent.serve(await elsewhere(cluster, follower), drain_seconds=0)
        )
    leaving, staying = (leader, follower) if stopped == "leader" else (follower, leader)
    mesh = await staying.connect()
    run = await mesh.start("shop", "tea")
    await until(lambda: payments)

    stopping = asyncio.create_task(leaving.stop())
    await until(lambda: _is_unready(leaving))
    assert not stopping.done()
    hold.set()
    await stopping

    await persistently(lambda: staying.run(shop(payments), mesh))
    await run.wait()
    await run.answer("Oslo")
    assert ((await run.result()).text, payments) == ("paid for tea to Oslo", ["tea"])
    assert ENTRY_KIND_LOST not in [each.entry.kind async for each in run]


async def elsewhere(cluster, member):
    """A connection that does not close before its server does."""
    connecting = hw.connect(member.grpc_url, key=member.key, settings=member.settings)
    return await cluster.enter_async_context(connecting)


async def _is_unready(member):
    return not await is_ready(member)


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])
async def test_a_follower_serves_a2a_at_its_own_address(cluster, binding):
    echo = hw.Agent("echo")

    @echo.task
    async def repeat(task: hw.Task) -> str:
        return task.text

    leader, follower = await cluster.add(), await cluster.add(echo)
    client = await Official().open(f"{follower.http_url}/agents/echo", follower.key, binding)
    cluster.push_async_callback(client.close)
    assert [*texts(await client.send("relayed")).values()] == ["relayed"]

    await leader.stop()

    assert [*texts(await client.send("hello")).values()] == ["hello"]


async def test_only_the_leader_gives_figures(cluster):
    members = [await cluster.add(), await cluster.add()]
    async with httpx.AsyncClient(trust_env=False, headers={"x-api-key": members[0].key}) as http:
        led, followed = [(await http.get(f"{each.http_url}/metrics")).text for each in members]

    assert ("hailwire_leading 1" in led, "hailwire_calls_total" in led) == (True, True)
    assert ("hailwire_leading 0" in followed, "hailwire_calls" in followed) == (True, False)


async def test_a_leader_whose_connection_is_cut_writes_nothing_more(cluster):
    first, second = await cluster.add(), await cluster.add()
    meshes = [await first.connect(), await second.connect()]
    await save(meshes[0], "before")
    old = first.server.services
    with psycopg.connect(cluster.settings["database"], autocommit=True) as connection:
        held = "FROM pg_locks WHERE locktype = 'advisory' AND database = {}"
        ours = "(SELECT oid FROM pg_database WHERE datname = current_database())"
        connection.execute(f"SELECT pg_terminate_backend(pid, 5000) {held.format(ours)}")

    with pytest.raises(hw.Unavailable):
        await save(meshes[0], "during")
    await until(lambda: not first.server.is_leading or first.server.services is not old)

    for mesh in meshes:
        assert await persistently(lambda: found(mesh, "before during")) == ["before"]  # noqa: B023


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"broker": None}, "several servers reach one another through a broker"),
        ({"server_key": "ab" * 32}, "its server key or broker_prefix differs"),
        ({"broker_prefix": "other"}, "its server key or broker_prefix differs"),
    ],
)
async def test_a_server_that_cannot_join_says_why(tmp_path, shared, change, reason):
    async with Cluster(tmp_path, shared) as cluster:
        mesh = await (await cluster.add()).connect()
        with pytest.raises(hw.SetupError, match=reason):
            await cluster.add(**change)
        await save(mesh, "The first goes on")


async def test_servers_cannot_share_sqlite(tmp_path):
    async with Cluster(tmp_path, {"database": f"sqlite:///{tmp_path}/one.db"}) as cluster:
        await cluster.add()
        with pytest.raises(hw.SetupError, match="several need PostgreSQL and a broker"):
            await cluster.add()


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["database", "broker"])
async def test_an_outage_is_unavailable_and_unready_and_then_over(tmp_path, failing):
    with new_postgres() as postgres, new_broker("nats") as nats:
        shared = {"database": postgres.start().new_database(), "broker": nats.start().url}
        async with Cluster(tmp_path, shared | {"server_key": "ab" * 32}) as cluster:
            members = [await cluster.add(shop(payments := [])), await cluster.add()]
            mesh = await members[1].connect()
            await (run := await mesh.start("shop", "tea")).wait()

            await asyncio.to_thread((part := postgres if failing == "database" else nats).kill)
            for member in members:
                await until(lambda: _is_unready(member))  # noqa: B023
                async with grpc.aio.insecure_channel(member.settings.grpc) as channel:
                    health = await HealthStub(channel).Check(HealthCheckRequest())
                assert health.status == HealthCheckResponse.NOT_SERVING
            with pytest.raises(hw.Unavailable):
                await save(mesh, "lost")
            refusal = await post(members[1], "MemoryService/SaveMemory", content="lost")
            assert (refusal.status_code, refusal.json()["code"]) == (503, "unavailable")

            await asyncio.to_thread(part.start)
            for member in members:
                await until(lambda: is_ready(member))  # noqa: B023
            await persistently(lambda: run.answer("Oslo"))
            assert ((await run.result()).text, payments) == ("paid for tea to Oslo", ["tea"])
            assert await found(mesh, "lost") == []


@pytest.mark.slow
async def test_a_lone_server_outlasts_its_database(tmp_path):
    with new_postgres() as postgres:
        async with Installation(tmp_path, database=postgres.start().new_database()) as alone:
            mesh = await (await alone.start(shop([]))).connect()
            await asyncio.to_thread(postgres.kill)
            await until(lambda: _is_unready(alone))
            with pytest.raises(hw.Unavailable):
                await save(mesh, "lost")

            await asyncio.to_thread(postgres.start)
            await until(lambda: is_ready(alone))
            assert await mesh.call("shop.pay", item="tea") == "paid for tea"


@pytest.mark.slow
@pytest.mark.parametrize("stalled_count", [1, 2])
async def test_servers_whose_database_stalls_step_down_and_come_back(
    tmp_path, shared, stalled_count
):
    url = make_url(shared["database"])
    async with (
        Proxy([url.port]) as proxy,
        Cluster(tmp_path, shared | {"lease_seconds": 2}) as cluster,
    ):
        through = shared["database"].replace(f"{url.host}:{url.port}", proxy.address)
        stalled = [await cluster.add(database=through) for _ in range(stalled_count)]
        sound = [await cluster.add() for _ in range(2 - stalled_count)]
        mesh = await stalled[0].connect()

        stall = asyncio.create_task(proxy.cut(3600, is_silent=True))
        await asyncio.sleep(0)
        with pytest.raises(hw.Unavailable):
            await save(mesh, "lost")
        for member in stalled:
            await until(lambda: not member.server.is_leading)  # noqa: B023
            await until(lambda: _is_unready(member))  # noqa: B023
        for member in sound:
            assert await cluster.leader() is member
        stall.cancel()

        await persistently(lambda: save(mesh, "kept"))
        assert await found(mesh, "lost kept") == ["kept"]


@pytest.mark.slow
async def test_a_write_longer_than_the_lease_keeps_the_lead(tmp_path, shared):
    async with Cluster(tmp_path, shared | {"lease_seconds": 2}) as cluster:
        first, _ = await cluster.add(), await cluster.add()
        mesh, services = await first.connect(), first.server.services
        async with await psycopg.AsyncConnection.connect(shared["database"]) as blocker:
            await blocker.execute("LOCK TABLE items IN EXCLUSIVE MODE")
            saving = asyncio.create_task(save(mesh, "slow"))
            await blocker.execute("SELECT pg_sleep(5)")
            assert (saving.done(), await is_ready(first)) == (False, True)

        await saving
        assert first.server.services is services


@pytest.mark.slow
async def test_a_frozen_leader_is_replaced_and_then_honours_what_it_missed(cluster, shell):
    shell.env |= {f"HAILWIRE_{name.upper()}": each for name, each in cluster.settings.items()}
    shell.env |= {"HAILWIRE_LEASE_SECONDS": "2", "HAILWIRE_TOOLKITS": "none"}
    frozen = await shell.serve()
    second = await cluster.add()
    secret = await second.new_key(["*"], name="web")
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:

        def discover(key):
            url = f"http://{frozen.http}/hailwire.v1.RegistryService/DiscoverAgents"
            return http.post(url, json={}, headers={"x-api-key": key})

        assert (await discover(secret)).is_success
        frozen.signal(signal.SIGSTOP)
        assert await cluster.leader() is second
        await ask(second.server.mesh, "KeyService/RevokeKey", key="web")
        await save(second.server.mesh, "meanwhile")
        waiting = asyncio.create_task(discover(secret))
        await post(second, "KeyService/ListKeys")  # By now that request lies in its socket.
        frozen.signal(signal.SIGCONT)
        assert (await waiting).status_code in (401, 503)

    await frozen.says("following the leading server")
    mesh = await second.connect(url=f"grpc://{frozen.grpc}")
    assert await found(mesh, "meanwhile") == ["meanwhile"]
