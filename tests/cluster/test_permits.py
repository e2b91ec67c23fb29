"""Limits, rates and task_concurrency hold across servers."""

import asyncio

import pytest
from sqlalchemy import select

import hailwire as hw
from hailwire import Agent, Effect, Limit
from hailwire.cluster.partitions import partition_of
from hailwire.services.tasks.flow_control import permits
from hailwire.services.tasks.storage import tables
from hailwire.v1 import journal_pb2 as kinds
from tests.support.cluster import Cluster
from tests.support.journals import journal
from tests.support.programs import until
from tests.support.sql import sql

pytestmark = pytest.mark.slow


@pytest.fixture
async def cluster(tmp_path, shared):
    async with Cluster(tmp_path, shared) as cluster:
        for _ in range(2):
            await cluster.add()
        await cluster.balanced()
        yield cluster


class Desk:
    """Counts the steps that run at once."""

    def __init__(self, task_concurrency=0, **options):
        self.agent = Agent("desk", task_concurrency=task_concurrency)
        self.running = self.peak = self.begun = self.done = 0
        self.may_end = asyncio.Event()

        @self.agent.task(**options)
        async def work(task):
            await task.step("serve", self._serve, effect=Effect.READ_ONLY)

    async def _serve(self):
        self.running += 1
        self.begun += 1
        self.peak = max(self.peak, self.running)
        try:
            await self.may_end.wait()
            await asyncio.sleep(0.05)
            self.done += 1
        finally:
            self.running -= 1


async def start_on_each(cluster, count, target="desk"):
    meshes = [await each.connect() for each in cluster.running]
    ids = [(await mesh.start(target)).id for _ in range(count) for mesh in meshes]
    return [meshes[0].task(each) for each in ids]


async def all_end(runs):
    async with asyncio.timeout(60):
        return await asyncio.gather(*(run.result() for run in runs))


@pytest.mark.parametrize("options", [{"limit": Limit(2)}, {"task_concurrency": 2}], ids=str)
async def test_a_limit_holds_while_servers_join_and_leave(cluster, options):
    desk, (first, second) = Desk(**options), cluster.running
    await first.run(desk.agent)
    runs = await start_on_each(cluster, 25)
    await until(lambda: desk.running >= 2)
    desk.may_end.set()

    await cluster.add()
    await second.stop()
    await all_end(runs)

    assert (desk.peak, desk.done) == (2, 50)

    async def none_is_left():
        return not await sql(first, select(tables.permits))

    await until(none_is_left)


@pytest.mark.parametrize("loses", ["hints", "looks"])
async def test_either_a_hint_or_a_look_delivers_a_permit(cluster, monkeypatch, loses):
    if loses == "hints":
        monkeypatch.setattr(permits, "_hint", lambda _: asyncio.sleep(0))
    else:
        monkeypatch.setattr(permits, "POLL_SECONDS", 3600)
    desk = Desk(limit=Limit(1))
    await cluster.running[0].run(desk.agent)
    runs = await start_on_each(cluster, 2)
    desk.may_end.set()

    await all_end(runs)
    assert desk.peak == 1


async def test_the_slots_of_a_server_that_dies_come_back(cluster, shell):
    desk, (first, second) = Desk(task_concurrency=1), cluster.running
    await second.stop()
    doomed = await serve_beside(cluster, shell)
    await first.run(desk.agent)
    held = await start_elsewhere(first, "desk")
    await until(lambda: desk.running)
    waiting = await (await first.connect()).start("desk")

    doomed.kill()
    desk.may_end.set()

    await all_end([waiting, held])


async def test_a_servers_death_costs_no_try_to_what_it_did_not_host(cluster, shell):
    desk, partner, (first, second) = Desk(), Agent("partner"), cluster.running
    calls, may_return = [], asyncio.Event()

    @partner.tool(effect=Effect.READ_ONLY)
    async def ask() -> None:
        calls.append(None)
        await may_return.wait()

    @desk.agent.task
    async def call_once(task):
        await task.with_options(retry=hw.Retry(tries=1)).call("partner.ask")

    await first.stop()
    await second.stop()
    host = await cluster.add(desk.agent)
    doomed, mesh = await serve_beside(cluster, shell), await host.connect()
    elsewhere = await host.connect(url=f"grpc://{doomed.grpc}")
    await host.run(partner, elsewhere)
    owned, caller = await start_elsewhere(host, "desk.work"), await mesh.start("desk.call_once")
    await until(lambda: desk.running and calls)

    doomed.kill()
    await until(lambda: desk.begun == 2)
    # The one is the deposit of its new claim.
    assert host.server.services.tasks.engine.task_store.in_memory[owned.id].record.try_count == 1
    await host.run(partner)
    for each in (may_return, desk.may_end):
        each.set()
    await all_end([owned, caller])


async def start_elsewhere(member, target):
    """In a partition that another server owns."""
    mesh, own = await member.connect(), member.server.partitions
    name = next(e for e in map(str, range(1000)) if partition_of("default", e) not in own)
    run = await mesh.start(target, conversation=name)
    assert run.id not in member.server.services.tasks.engine.task_store.in_memory
    return run


async def serve_beside(cluster, shell, *arguments):
    """A server in a process of its own, whose share has been given up."""
    shell.env |= {f"HAILWIRE_{name.upper()}": value for name, value in cluster.settings.items()}
    server = await shell.serve(*arguments)
    await until(lambda: len(cluster.running[0].server.partitions) <= 33)
    return server


async def test_a_rate_is_shared_by_the_tasks_and_direct_calls_of_all_servers(cluster):
    agent, calls = Agent("partner"), []

    @agent.tool(rate="3/h")
    async def ask() -> None:
        calls.append(None)

    @agent.task
    async def work(task):
        await task.call("partner.ask")

    first, second = cluster.running
    await first.run(agent)
    meshes = [await first.connect(), await second.connect()]
    await meshes[1].call("partner.ask")
    await all_end(await start_on_each(cluster, 1, "partner"))
    for mesh in meshes:
        with pytest.raises(hw.ResourceExhausted):
            await mesh.call("partner.ask")

    await second.stop()
    with pytest.raises(hw.ResourceExhausted):
        await (await (await cluster.add()).connect()).call("partner.ask")
    assert len(calls) == 3


async def test_permits_that_come_due_pace_the_tasks_of_all_servers(cluster):
    desk = Desk(rate="4/s")
    desk.may_end.set()
    await cluster.running[0].run(desk.agent)
    runs = await start_on_each(cluster, 6)
    await cluster.running[1].stop()
    await all_end(runs)

    starts = []
    for run in runs:
        entries = (update.entry for update in await journal(run))
        starts.append(next(e.time for e in entries if e.kind == kinds.ENTRY_KIND_CLAIMED))
    micros = sorted(each.ToMicroseconds() for each in starts)
    assert min(late - early for early, late in zip(micros, micros[4:], strict=False)) > 990_000
