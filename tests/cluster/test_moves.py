"""Tasks in every state go on, and nothing fails, while their partitions move."""

import asyncio
import itertools
from collections import Counter, defaultdict

import pytest

import hailwire as hw
from hailwire import Agent, Effect
from hailwire.bus.session import Session
from hailwire.rpc.call import BETWEEN_SERVERS
from hailwire.services.tasks.waiting import wait_queue
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.task_pb2 import WatchTaskRequest
from hailwire.v1.task_pb2_grpc import TaskServiceStub
from tests.support.cluster import Cluster
from tests.support.journals import agent_of, journal, parked, prompt_of
from tests.support.programs import until

pytestmark = pytest.mark.slow


@pytest.fixture
async def cluster(tmp_path, shared):
    async with Cluster(tmp_path, shared | {"drain_seconds": 30}) as cluster:
        await cluster.add()
        yield cluster


async def join_and_drain(cluster, *agents):
    member = await cluster.add(*agents)
    await cluster.balanced()
    await member.stop()
    await cluster.balanced()


class Shop:
    """Each of its scenarios starts a task, and checks what becomes of it."""

    def __init__(self, mesh):
        self.mesh, self.effects, self.turns = mesh, Counter(), defaultdict(list)
        self.agent = agent = Agent("shop")

        @agent.tool
        async def pay(name: str) -> str:
            self.effects[name] += 1
            await asyncio.sleep(0.02)
            return name

        @agent.tool(effect=Effect.IDEMPOTENT)
        async def flaky(name: str) -> None:
            self.effects[name] += 1
            if self.effects[name] < 3:
                raise hw.Unavailable("not yet")

        async def refund(name):
            await pay(f"undo {name}")

        @agent.task
        async def speak(task):
            name, number, part = task.text.split()
            await task.step("note", self.turns[name].append, (int(number), int(part)))
            return task.restart(f"{name} {number} {int(part) + 1}") if part < "2" else None

        @agent.task
        async def wait(task):
            await task.sleep(0.1)
            await task.with_options(retry=hw.Retry(tries=3)).call("shop.flaky", name=task.text)
            return [await task.receive("go") for _ in range(2)]

        @agent.task
        async def wide(task):
            calls = (task.call("shop.pay", name=f"{task.text} {n}") for n in range(6))
            children = (task.delegate("shop.child", f"{task.text} {n}") for n in range(6, 10))
            await asyncio.gather(*calls, *children)

        @agent.task
        async def child(task):
            await task.step("pay", pay, task.text)

        @agent.task
        async def book(task):
            await task.with_options(undo=refund).step("pay", pay, task.text)
            await task.ask("Sure?")

        @agent.task
        async def nest(task):
            await task.delegate("shop.wait", task.text)

        @agent.task
        async def fail_once(task):
            await task.step("pay", pay, task.text)
            if not self.effects[f"mended {task.text}"]:
                raise ValueError("broken")

    async def conversation(self, name):
        start = self.mesh.start
        runs = [await start("shop.speak", f"{name} {n} 0", conversation=name) for n in range(3)]
        for run in runs:
            await run.result()
        assert self.turns[name] == [*itertools.product(range(3), range(3))]

    async def timers_and_signals(self, name):
        run = await self.mesh.start("shop.wait", name)
        for number in range(2):
            await run.signal("go", number)
        request = WatchTaskRequest(id=run.id)
        stream = TaskServiceStub(self.mesh.channel).WatchTask(request)  # A stub does not retry.
        numbers = [entry.sequence async for news in stream for entry in news.entries]
        assert numbers == [*range(1, len(numbers) + 1)]
        assert ((await run.result()).value, self.effects[name]) == ([0, 1], 3)

    async def wait_queue(self, name):
        run = await self.mesh.start("shop.wide", name)
        await run.result()
        assert [self.effects[f"{name} {n}"] for n in range(10)] == [1] * 10
        assert kinds.ENTRY_KIND_LOST not in [each.entry.kind for each in await journal(run)]

    async def undo(self, name):
        await prompt_of(run := await self.mesh.start("shop.book", name))
        await run.cancel()
        with pytest.raises(hw.TaskFailed, match="cancelled"):
            await run.result()
        assert self.effects[name] == self.effects[f"undo {name}"] == 1

    async def cancel(self, name):
        await parked(run := await self.mesh.start("shop.nest", name))
        await run.cancel()
        assert (await run.get()).state == kinds.TASK_STATE_CANCELED

    async def retry(self, name):
        run = await self.mesh.start("shop.fail_once", name)
        with pytest.raises(hw.TaskFailed, match="broken"):
            await run.result()
        self.effects[f"mended {name}"] = 1
        await (await run.retry()).result()
        assert self.effects[name] == 1


def delay_links(monkeypatch, seconds):
    """As between distant machines, so that calls are on their way when a server leaves."""
    run = Session.run

    def run_slowly(session, frames, write, hang_up=None):
        async def write_late(frame):
            await asyncio.sleep(seconds)
            await write(frame)

        return run(
            session, frames, write_late if session.transport == BETWEEN_SERVERS else write, hang_up
        )

    monkeypatch.setattr(Session, "run", run_slowly)


@pytest.mark.parametrize("latency_seconds", [0, 0.04])
async def test_a_join_and_a_drain_under_load_fail_nothing(cluster, monkeypatch, latency_seconds):
    if latency_seconds:
        delay_links(monkeypatch, latency_seconds)
    monkeypatch.setattr(wait_queue, "MAX_OPEN", 2)
    first = cluster.running[0]
    shop, is_over = Shop(await first.connect()), False
    await first.run(shop.agent)

    async def repeat(scenario, lane):
        for number in itertools.takewhile(lambda _: not is_over, itertools.count()):
            await scenario(f"{scenario.__name__}{lane}-{number}")

    scenarios = (shop.conversation, shop.timers_and_signals, shop.wait_queue)
    async with asyncio.timeout(200), asyncio.TaskGroup() as group:
        for each in itertools.product((*scenarios, shop.undo, shop.cancel, shop.retry), range(3)):
            group.create_task(repeat(*each))
        await join_and_drain(cluster)
        await join_and_drain(cluster, shop.agent)
        is_over = True


async def test_a_successor_keeps_its_conversations_turn_when_it_moves(cluster):
    first, order = cluster.running[0], []
    mesh, may_restart = await first.connect(), asyncio.Event()

    async def work(task):
        if task.text == "first":
            await task.step("wait", may_restart.wait, effect=Effect.READ_ONLY)
            return task.restart("successor")
        return order.append(task.text)

    await first.run(agent_of(work))
    runs = [await mesh.start("a", text, conversation="c") for text in ("first", "second")]
    await until(lambda: first.server.services.tasks.engine.claims.by_id)
    first.server.services.directory.named("a")[0].paused = True
    may_restart.set()
    await until(lambda: has_next(runs[0]))
    await first.stop()
    second = await cluster.add()
    await second.run(agent_of(work))

    await (await second.connect()).task(runs[1].id).result()
    assert order == ["successor", "second"]


async def has_next(run):
    return (await run.get(latest=False)).next_id


async def test_a_task_that_waits_for_new_code_gets_it_at_its_next_owner(cluster):
    async def old(task):
        await task.step("one", int)
        await task.ask("Go on?")

    async def changed(task):
        await task.step("other", int)

    first = cluster.running[0]
    mesh = await first.connect()
    async with agent_of(old).serve(mesh):
        await prompt_of(run := await mesh.start("a"))
    async with agent_of(changed).serve(mesh):
        await run.answer("yes")
        assert (await prompt_of(run)).kind == kinds.PROMPT_KIND_CHANGED_CODE

    tasks = first.server.services.tasks
    partitions = tasks.engine.task_store.partitions.of_tasks
    async with first.server._generations.generation._balancer._rebalancing:
        await tasks.drop(partitions)
        await first.run(agent_of(old))
        await until(lambda: any(tasks.engine.claims._workers.values()))

    async with asyncio.timeout(30):
        await run.result()
