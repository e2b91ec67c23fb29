"""Partitions move as servers join, drain, die and freeze, and nothing else pauses."""

import asyncio
import signal

import psycopg
import pytest

import hailwire as hw
from hailwire.cluster.partitions import ALL_PARTITIONS, PARTITION_COUNT, partition_of
from hailwire.rpc.auth.identity import DEFAULT_SPACE
from hailwire.store.inserts import MAX_JOINT_BYTES
from hailwire.v1.journal_pb2 import ENTRY_KIND_LOST, TASK_STATE_CANCELED
from tests.support.calls import ask, found, save
from tests.support.cluster import Cluster, is_ready, persistently, post
from tests.support.commands import HAILWIRE
from tests.support.journals import listed, parked
from tests.support.programs import until

pytestmark = pytest.mark.slow

WAITING_FOR_TASKS = "SELECT 1 FROM pg_locks WHERE relation = 'tasks'::regclass AND NOT granted"
WAITING_WHOLE = """SELECT 1 FROM pg_stat_activity
    WHERE datname = current_database() AND wait_event = 'relation' AND xact_start = query_start"""


@pytest.fixture
async def cluster(tmp_path, shared):
    async with Cluster(tmp_path, shared) as cluster:
        yield cluster


@pytest.fixture
def desk():
    """Its task holds in a step if it is told to, and otherwise answers at once."""
    desk = hw.Agent("desk")
    desk.held, desk.release = [], asyncio.Event()

    async def hold(text: str) -> None:
        desk.held.append(text)
        await desk.release.wait()

    @desk.task
    async def work(task: hw.Task) -> str:
        if task.text.startswith("hold"):
            await task.step("hold", hold, task.text)
        return (await task.ask("What?")).text if task.text == "ask" else task.text

    return desk


@pytest.fixture
async def process(cluster, shell):
    """The first server, in a process that can be killed and frozen."""
    shell.env |= {f"HAILWIRE_{name.upper()}": each for name, each in cluster.settings.items()}
    shell.env |= {"HAILWIRE_LEASE_SECONDS": "2", "HAILWIRE_TOOLKITS": "none"}
    process = await shell.serve()
    process.http_url = f"http://{process.http}"
    return process


def conversation_in(partition):
    names = map("c{}".format, range(10_000))
    return next(each for each in names if partition_of(DEFAULT_SPACE, each) == partition)


async def half_share(member):
    await until(lambda: len(member.server.partitions & ALL_PARTITIONS) == PARTITION_COUNT // 2)
    return member.server.partitions & ALL_PARTITIONS


async def test_shares_stay_even_and_few_partitions_move_as_servers_join_and_drain(cluster):
    members = [await cluster.add()]
    for _ in range(3):
        before = [each.server.partitions for each in members]
        members.append(await cluster.add())
        await cluster.balanced()
        assert all(each.server.partitions < old for each, old in zip(members, before, strict=False))

    while members[1:]:
        before = [each.server.partitions for each in members[1:]]
        await members.pop(0).stop()
        await cluster.balanced()
        assert all(each.server.partitions > old for each, old in zip(members, before, strict=True))


async def test_a_join_interrupts_no_step(cluster, desk):
    mesh = await (first := await cluster.add(desk)).connect()
    runs = [await mesh.start("desk", f"hold {number}") for number in range(8)]
    await until(lambda: len(desk.held) == len(runs))

    await cluster.add()
    await cluster.balanced()
    desk.release.set()

    assert sorted([(await each.result()).text for each in runs]) == sorted(desk.held)
    assert await is_ready(first)


async def test_a_drain_pauses_only_the_partition_that_is_busy(cluster, desk):
    staying, leaving = await cluster.add(desk), await cluster.add(drain_seconds=60)
    mesh, busy = await staying.connect(), min(await half_share(leaving))
    held = await mesh.start("desk", "hold", conversation=conversation_in(busy))
    await until(lambda: desk.held)

    server, stopping = leaving.server, asyncio.create_task(leaving.stop())
    await until(lambda: staying.server.partitions & ALL_PARTITIONS == ALL_PARTITIONS - {busy})
    for partition in ALL_PARTITIONS - {busy}:
        run = await mesh.start("desk", "quick", conversation=conversation_in(partition))
        assert (await run.result()).text == "quick"
    assert (server.partitions, stopping.done()) == ({busy}, False)

    desk.release.set()
    await stopping
    assert ((await held.result()).text, desk.held) == ("hold", ["hold"])
    assert ENTRY_KIND_LOST not in [each.entry.kind async for each in held]


async def test_a_worker_on_any_server_gets_work_from_all_partitions(cluster, desk):
    members = [await cluster.add() for _ in range(3)]
    await cluster.balanced()
    mesh = await members[0].connect()

    for member in members:
        async with desk.serve(await member.connect(), drain_seconds=0):
            names = [*map(conversation_in, ALL_PARTITIONS)]
            runs = [await mesh.start("desk", each, conversation=each) for each in names]
            assert [(await each.result()).text for each in runs] == names


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_read_in_flight_is_answered_by_the_next_owner(cluster, process, desk, ending):
    survivor = await cluster.add(desk)
    mesh, theirs = await survivor.connect(), min(ALL_PARTITIONS - await half_share(survivor))
    run = await mesh.start("desk", "ask", conversation=conversation_in(theirs))
    await run.wait()

    process.freeze()
    # Over HTTP, since the SDK would itself try again.
    reading = asyncio.create_task(post(survivor, "TaskService/GetTask", id=run.id))
    await until(lambda: _is_open(survivor, "TaskService/GetTask"))
    process.signal(ending)

    assert (await reading).json()["task"]["id"] == run.id
    await cluster.balanced(survivor)
    await run.answer("this")
    assert (await run.result()).text == "this"


async def test_a_start_with_a_request_id_outlasts_the_owner_that_it_waits_at(
    cluster, process, desk
):
    survivor = await cluster.add()
    mesh, theirs = await survivor.connect(), min(ALL_PARTITIONS - await half_share(survivor))
    async with desk.serve(mesh):
        pass
    body = {"agent": "desk", "conversation_id": conversation_in(theirs), "wait_ms": 10_000}
    starting = asyncio.create_task(
        post(survivor, "TaskService/StartTask", request_id="once", **body)
    )
    [queued] = await until(lambda: listed(mesh))

    process.kill()

    async with desk.serve(mesh):
        assert (await starting).json()["task"]["id"] == queued.id
    assert len(await listed(mesh)) == 1


async def _is_open(member, method):
    text = (await post(member, "MetricsService/GetMetrics")).json()["text"]
    return f'hailwire_open_calls{{method="{method}"}} 1' in text


async def test_a_frozen_server_that_wakes_commits_nothing_and_honours_what_it_missed(
    cluster, process, desk
):
    second = await cluster.add(desk)
    mesh, theirs = await second.connect(), min(ALL_PARTITIONS - await half_share(second))
    process.key, secret = second.key, await second.new_key(["*"], name="web")
    run = await mesh.start("desk", "ask", conversation=conversation_in(theirs))
    await parked(run)
    assert (await post(process, "RegistryService/DiscoverAgents", secret)).is_success

    async with await psycopg.AsyncConnection.connect(cluster.settings["database"]) as blocker:
        # It freezes in the middle of a commit, since so long an answer takes several statements.
        await blocker.execute("LOCK TABLE tasks IN EXCLUSIVE MODE")
        long = {"parts": [{"text": "x" * MAX_JOINT_BYTES}]}
        answering = asyncio.create_task(
            post(process, "TaskService/AnswerTask", id=run.id, message=long)
        )
        await until(lambda: _has_rows(blocker, WAITING_FOR_TASKS))
        process.freeze()
    await cluster.balanced(second)
    await run.answer("this")
    assert (await run.result()).text == "this"
    await ask(mesh, "KeyService/RevokeKey", key="web")
    await save(mesh, "meanwhile")
    revoked = asyncio.create_task(post(process, "RegistryService/DiscoverAgents", secret))
    await post(second, "KeyService/ListKeys")  # By now that request lies in its socket.
    process.signal(signal.SIGCONT)

    assert (await revoked).status_code in (401, 503)
    assert not (await answering).is_success
    await half_share(second)
    await second.stop()
    woken = await second.connect(url=f"grpc://{process.grpc}")
    assert (await persistently(woken.task(run.id).result)).text == "this"
    assert await found(woken, "meanwhile") == ["meanwhile"]


async def test_a_commit_that_a_frozen_server_had_sent_whole_is_seen_by_the_next_owner(
    cluster, process, desk
):
    second = await cluster.add(desk)
    mesh, theirs = await second.connect(), min(ALL_PARTITIONS - await half_share(second))
    process.key = second.key
    # The cancel must be the commit that waits, and in a statement that is already prepared.
    earlier = await mesh.start("desk", "ask", conversation=conversation_in(theirs))
    await parked(earlier)
    await earlier.cancel()

    async def freeze_in_cancel():
        run = await mesh.start("desk", "ask", conversation=conversation_in(theirs))
        await parked(run)
        async with await psycopg.AsyncConnection.connect(cluster.settings["database"]) as blocker:
            await blocker.execute("LOCK TABLE tasks IN EXCLUSIVE MODE")
            cancelling = asyncio.create_task(post(process, "TaskService/CancelTask", id=run.id))
            await until(lambda: _has_rows(blocker, WAITING_FOR_TASKS))
            if await _has_rows(blocker, WAITING_WHOLE):
                process.freeze()
                return run, cancelling
        await cancelling  # It shared a transaction with another write, so its COMMIT was not sent.
        return None

    run, cancelling = await until(freeze_in_cancel)
    await cluster.balanced(second)

    assert (await mesh.task(run.id).wait()).state == TASK_STATE_CANCELED
    process.signal(signal.SIGCONT)
    await cancelling


async def test_a_server_whose_move_waits_for_a_commit_still_expels_a_frozen_one(
    cluster, process, desk, caplog
):
    survivor, leaving = await cluster.add(desk), await cluster.add()
    await until(lambda: all(len(each.server.partitions) >= 21 for each in (survivor, leaving)))
    mesh = await survivor.connect()

    async with await psycopg.AsyncConnection.connect(cluster.settings["database"]) as blocker:
        await blocker.execute("LOCK TABLE tasks IN EXCLUSIVE MODE")
        starting = asyncio.create_task(mesh.start("desk", "quick"))
        await until(lambda: _has_rows(blocker, WAITING_FOR_TASKS))
        await leaving.stop()
        process.freeze()
        await until(lambda: "so it is expelled" in caplog.text)

    assert (await (await starting).result()).text == "quick"
    await cluster.balanced(survivor)


async def test_a_server_starts_although_the_only_other_froze_in_a_write(cluster, process):
    first = await cluster.add()
    key = first.key
    await first.stop()
    async with await psycopg.AsyncConnection.connect(cluster.settings["database"]) as blocker:
        await blocker.execute("LOCK TABLE items IN EXCLUSIVE MODE")
        saving = asyncio.create_task(post(process, "MemoryService/SaveMemory", key, content="x"))
        await until(lambda: _has_rows(blocker, WAITING_FOR_TASKS.replace("tasks", "items")))
        process.freeze()

    second = await cluster.add()

    await cluster.balanced(second)
    mesh = await second.connect()
    found_at_move = await found(mesh, "x")
    process.signal(signal.SIGCONT)
    assert not (await saving).is_success or found_at_move
    assert await found(mesh, "x") == found_at_move


async def test_a_server_starts_although_the_only_other_froze_as_it_joined(cluster, shell):
    await (await cluster.add()).stop()
    shell.env |= {f"HAILWIRE_{name.upper()}": each for name, each in cluster.settings.items()}
    async with await psycopg.AsyncConnection.connect(cluster.settings["database"]) as blocker:
        await blocker.execute("LOCK TABLE hailwire_version")
        frozen = shell.start(*HAILWIRE, "serve", "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0")
        waiting = WAITING_FOR_TASKS.replace("tasks", "hailwire_version")
        await until(lambda: _has_rows(blocker, waiting))
        frozen.freeze()

    async with asyncio.timeout(30):
        await cluster.balanced(await cluster.add())


async def test_a_worker_is_told_when_the_server_that_granted_its_claim_dies(cluster, process):
    agent, begun, ended = hw.Agent("desk"), [], []

    @agent.task
    async def work(task: hw.Task) -> None:
        if task.text == "hold":
            begun.append(task.id)
            try:
                await asyncio.Event().wait()
            finally:
                ended.append(task.id)

    survivor = await cluster.add(agent)
    mesh, ours = await survivor.connect(), await half_share(survivor)
    near, far, *others = map(conversation_in, [min(ours), *ALL_PARTITIONS - ours])
    await mesh.start("desk", "hold", conversation=near)
    lost = await mesh.start("desk", "hold", conversation=far)
    await until(lambda: len(begun) == 2)
    # Enough for the two servers to settle which of their claims have ended.
    for run in await asyncio.gather(*(mesh.start("desk", "x", conversation=e) for e in others * 3)):
        await run.result()

    process.kill()

    await until(lambda: ended and len(begun) == 3)
    assert ended == [lost.id]


async def _has_rows(connection, query):
    return await (await connection.execute(query)).fetchall()


async def test_the_log_tells_a_death_from_a_departure(cluster, process, caplog):
    survivor, leaving = await cluster.add(), await cluster.add()
    await leaving.stop()
    await half_share(survivor)
    assert "has died" not in caplog.text

    process.kill()

    await until(lambda: "has died or lost the database" in caplog.text)
