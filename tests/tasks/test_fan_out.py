"""Waits that are over a task's limits queue, and start in order as others end."""

import asyncio
import contextlib
from collections import Counter

import pytest

import hailwire as hw
from hailwire import Agent, Effect
from hailwire.sdk.tasks import execution, journal_writer, worker
from hailwire.services.tasks import allowances
from hailwire.services.tasks.waiting import wait_queue
from hailwire.testing import crash_everywhere, local_mesh
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.task_pb2 import ErasePayloadsRequest
from tests.support.installation import Installation
from tests.support.journals import agent_of, journal, listed, parked
from tests.support.programs import until

LIMIT, COUNT = 3, 10
EACH_WAY = pytest.mark.parametrize("way", ["call", "delegate"])


@pytest.fixture
def low_limit(monkeypatch):
    monkeypatch.setattr(wait_queue, "MAX_OPEN", LIMIT)
    monkeypatch.setattr(execution, "WIDE_WAIT_COUNT", LIMIT)


class Shop:
    """Its tool and its task are the same work, which waits until the test lets it through."""

    def __init__(self):
        self.agent, self.started, self.peak = Agent("shop"), [], 0
        self._running, self._passes = 0, asyncio.Semaphore(0)

        @self.agent.tool(effect=Effect.IDEMPOTENT)
        async def pack(number: int) -> int:
            return await self._work(number)

        @self.agent.task
        async def ship(task):
            return await task.step("ship", self._work, task.data, effect=Effect.IDEMPOTENT)

    async def _work(self, number):
        self.started.append(number)
        self._running += 1
        self.peak = max(self.peak, self._running)
        try:
            await self._passes.acquire()
        finally:
            self._running -= 1
        return number

    def let_through(self, count=1000):
        for _ in range(count):
            self._passes.release()

    async def has_started(self, count):
        await until(lambda: len(set(self.started)) >= count)


def order(task, way, number):
    if way == "call":
        return task.call("shop.pack", number=number)
    return getattr(task, way)("shop.ship", number)


def orders(task, way, count=COUNT, **options):
    return asyncio.gather(*(order(task, way, number) for number in range(count)), **options)


async def fan_out(task):
    return await orders(task, task.text)


async def outcomes(task):
    ended = await orders(task, task.text, return_exceptions=True)
    return [str(each) if isinstance(each, hw.Error) else each for each in ended]


@pytest.fixture
def shop():
    return Shop()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["call", "delegate", "spawn"])
async def test_a_wide_task_needs_no_settings(shop, way):
    async def wide(task):
        return len(set(await orders(task, way, 1200)))

    shop.let_through(1200)
    async with local_mesh(shop.agent, agent_of(wide)) as mesh:
        assert (await (await mesh.start("a")).result()).value == 1200
        await shop.has_started(1200)


@EACH_WAY
async def test_the_queued_start_in_order_as_others_end(low_limit, shop, way):
    async with local_mesh(shop.agent, agent_of(fan_out)) as mesh:
        run = await mesh.start("a", way)
        for count in range(LIMIT, COUNT + 1):
            await shop.has_started(count)
            shop.let_through(1)
        shop.let_through()

        assert (await run.result()).value == shop.started == list(range(COUNT))
        assert shop.peak == LIMIT


@pytest.mark.slow
async def test_the_journal_names_a_child_only_once_it_exists(low_limit, shop):
    async with local_mesh(shop.agent, agent_of(fan_out)) as mesh:
        run = await mesh.start("a", "delegate")
        await parked(run)
        shop.let_through()
        naming = [update.entry for update in await journal(run) if update.entry.child_id]
        children = await listed(mesh, parent_id=run.id)

    assert sorted(each.child_id for each in naming) == sorted(each.id for each in children)
    assert Counter(each.kind for each in naming) == {
        kinds.ENTRY_KIND_DELEGATE: LIMIT,
        kinds.ENTRY_KIND_CHILD_STARTED: COUNT - LIMIT,
    }


@pytest.mark.slow
@EACH_WAY
async def test_a_restart_keeps_the_queue_and_what_has_left_it(
    low_limit, shop, way, tmp_path, database
):
    async def all_but_one(task):
        branches = [asyncio.ensure_future(order(task, way, number)) for number in range(COUNT)]
        await task.ask("Drop one?")
        (dropped := branches.pop(7)).cancel()
        await asyncio.wait([dropped])
        await task.ask("Go on?")
        return await asyncio.gather(*branches)

    agents = shop.agent, agent_of(all_but_one)
    settings = {"drain_seconds": 0} | ({"database": database} if database else {})
    async with Installation(tmp_path, **settings) as installation:
        run = await (await installation.start(*agents)).server.mesh.start("a")
        shop.let_through(2)
        await shop.has_started(LIMIT + 2)
        await run.wait()
        await run.answer("yes")
        await run.wait()
        await installation.stop()
        run = (await installation.start(*agents)).server.mesh.task(run.id)
        shop.let_through()
        await shop.has_started(COUNT - 1)  # While the task is still parked.
        await run.answer("yes")

        assert (await run.result()).value == [0, 1, 2, 3, 4, 5, 6, 8, 9]
    assert [number for number in shop.started if number > 4] == [5, 6, 8, 9]
    assert shop.started.count(0) == shop.started.count(1) == 1


@pytest.mark.slow
@EACH_WAY
async def test_a_lost_worker_repeats_nothing(monkeypatch, way):
    monkeypatch.setattr(wait_queue, "MAX_OPEN", 1)
    shop = Shop()

    async def three(task):
        return await orders(task, way, 3)

    async def scenario(mesh):
        shop.started.clear()
        shop.let_through()
        run = await mesh.start("a")
        assert (await run.result()).value == [0, 1, 2]
        return len(shop.started if way == "call" else await listed(mesh, parent_id=run.id))

    assert set(await crash_everywhere(scenario, shop.agent, agent_of(three))) == {3}


@EACH_WAY
async def test_a_cancel_drops_the_queue(low_limit, shop, way):
    async with local_mesh(shop.agent, agent_of(fan_out)) as mesh:
        run = await mesh.start("a", way)
        shop.let_through(1)
        await shop.has_started(LIMIT + 1)
        await run.cancel()
        shop.let_through()
        await (await mesh.start("shop.ship", COUNT)).result()
        children = await listed(mesh, parent_id=run.id)

    assert shop.started == [*range(LIMIT + 1), COUNT]
    assert len(children) == (LIMIT + 1 if way == "delegate" else 0)


@EACH_WAY
async def test_what_the_handler_gives_up_never_starts(low_limit, monkeypatch, shop, way):
    monkeypatch.setattr(journal_writer, "BATCH_ENTRIES", 1)  # So the withdrawals come one by one.

    async def impatient(task):
        waiting = orders(task, way)
        await task.ask("Give up?")
        waiting.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await waiting
        return await order(task, way, COUNT)

    async with local_mesh(shop.agent, agent_of(impatient)) as mesh:
        await (run := await mesh.start("a")).wait()
        await shop.has_started(LIMIT)
        await run.answer("yes")
        async for update in run:
            if update.entry.step.endswith(f"#{COUNT + 1}"):
                shop.let_through()

        assert (await run.result()).value == COUNT
    assert shop.started == [*range(LIMIT), COUNT]


async def test_a_wide_task_withdraws_at_once_even_while_a_step_runs(low_limit, shop):
    is_withdrawn = asyncio.Event()

    async def impatient(task):
        waiting = orders(task, "call")
        busy = asyncio.ensure_future(task.step("wait", is_withdrawn.wait))
        await task.ask("Give up?")
        waiting.cancel()
        await asyncio.gather(waiting, busy, return_exceptions=True)

    async with local_mesh(shop.agent, agent_of(impatient)) as mesh, asyncio.timeout(30):
        await (run := await mesh.start("a")).wait()
        await shop.has_started(LIMIT)
        await run.answer("yes")
        async for update in run:
            if update.entry.kind == kinds.ENTRY_KIND_WITHDRAWN:
                is_withdrawn.set()
                shop.let_through()

    assert shop.started == list(range(LIMIT))


@EACH_WAY
async def test_only_what_started_is_undone(low_limit, shop, way):
    undone = []

    async def saga(task):
        await orders(task.with_options(undo=undone.append), way)

    async with local_mesh(shop.agent, agent_of(saga)) as mesh:
        run = await mesh.start("a")
        shop.let_through(2)
        await shop.has_started(LIMIT + 2)
        cancelling = asyncio.ensure_future(run.cancel())
        await until(lambda: is_undoing(run))
        if way == "call":  # A child could finish before the cancel reaches it.
            shop.let_through()
        await cancelling
        await journal(run)

    # A call that has left runs to its end, and a child is cancelled.
    assert sorted(undone) == list(range(LIMIT + 2 if way == "call" else 2))
    assert shop.started == list(range(LIMIT + 2))


async def is_undoing(run):
    return (task := await run.get()).is_undoing or task.state == kinds.TASK_STATE_CANCELED


async def test_any_number_of_steps_can_wait_for_their_next_try(low_limit):
    tries = Counter()

    async def flaky(number):
        tries[number] += 1
        if tries[number] == 1:
            raise hw.Unavailable("not yet")
        return number

    async def many(task):
        steps = (task.step("s", flaky, n, effect=Effect.IDEMPOTENT) for n in range(COUNT))
        return await asyncio.gather(*steps)

    async with local_mesh(agent_of(many)) as mesh:
        assert (await (await mesh.start("a")).result()).value == list(range(COUNT))
    assert set(tries.values()) == {2}


@pytest.mark.slow
async def test_waiting_children_do_not_push_their_parent_out_of_memory(low_limit, monkeypatch):
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 2)
    agent, runs = Agent("a"), []

    @agent.task
    async def parent(task):
        runs.append(task.id)
        await asyncio.gather(*(task.delegate("a.child", number) for number in range(2 * LIMIT)))

    @agent.task
    async def child(task):
        await task.step("work", asyncio.sleep, 0.2)  # Meanwhile its parent parks.
        await task.sleep(0.3)

    async with local_mesh(agent) as mesh:
        await (await mesh.start("a.parent")).result()
    assert len(runs) == 1


async def test_other_waits_do_not_queue_behind_calls(low_limit, shop):
    async def busy(task):
        calls = orders(task, "call")
        await task.sleep(0)
        await task.delegate("b")
        await task.ask("Go on?")
        return await calls

    async def nothing(task):
        pass

    (other := Agent("b")).task(nothing)
    async with local_mesh(shop.agent, other, agent_of(busy)) as mesh:
        await (run := await mesh.start("a")).wait()
        await run.answer("yes")
        shop.let_through()

        assert (await run.result()).value == list(range(COUNT))


@pytest.mark.slow
async def test_a_queued_timer_goes_off_before_longer_ones_even_after_a_restart(low_limit, tmp_path):
    async def sleeper(task):
        async def nap(seconds):
            await task.sleep(seconds)
            return seconds

        naps = [asyncio.ensure_future(nap(each)) for each in [*[1000] * COUNT, 1.5, 1]]
        woken = asyncio.as_completed(naps)
        return [await next(woken), await next(woken)]

    async with Installation(tmp_path) as installation:
        run = await (await installation.start(agent_of(sleeper))).server.mesh.start("a")
        await parked(run)
        await installation.stop()
        run = (await installation.start(agent_of(sleeper))).server.mesh.task(run.id)

        assert (await run.result()).value == [1, 1.5]


@EACH_WAY
async def test_what_is_erased_in_the_queue_does_not_start(low_limit, shop, way):
    async with local_mesh(shop.agent, agent_of(fan_out)) as mesh:
        run = await mesh.start("a", way)
        await shop.has_started(LIMIT)
        await mesh.send("TaskService/ErasePayloads", ErasePayloadsRequest(id=run.id))
        shop.let_through()
        errors = [update.entry.payload.error.message for update in await journal(run)]

    # The fourth fails, or the handler does if it had parked and must replay.
    assert any("erased" in each for each in errors)
    assert shop.started == list(range(LIMIT))


@EACH_WAY
async def test_a_full_queue_refuses_at_once(low_limit, monkeypatch, shop, way):
    monkeypatch.setattr(wait_queue, "MAX_QUEUED", COUNT - LIMIT - 1)
    async with local_mesh(shop.agent, agent_of(outcomes)) as mesh:
        async for update in (run := await mesh.start("a", way)):
            if update.entry.payload.HasField("error"):
                shop.let_through()
        *accepted, refusal = (await run.result()).value

    assert accepted == list(range(COUNT - 1))
    assert "has 6 calls, children and timers queued" in refusal


async def test_too_many_questions_are_refused(low_limit):
    async def curious(task):
        await asyncio.gather(*(task.ask(f"{number}?") for number in range(LIMIT + 1)))

    async with local_mesh(agent_of(curious)) as mesh:
        *_, last = await journal(await mesh.start("a"))

    assert "already waits for 3 answers" in last.entry.payload.error.message


@pytest.mark.parametrize(
    ("is_model_driven", "allowance", "allowed"),
    [
        (False, None, COUNT),
        (True, None, 5),
        (False, hw.Allowance(children=7), 7),
        (True, hw.Allowance(children=7), 7),
    ],
)
async def test_the_cap_on_children(
    low_limit, monkeypatch, shop, is_model_driven, allowance, allowed
):
    monkeypatch.setattr(allowances, "DEFAULT_CHILDREN_OF_MODEL", 5)
    shop.let_through()
    async with local_mesh(shop.agent, agent_of(outcomes, model_driven=is_model_driven)) as mesh:
        run = await mesh.start("a", "delegate", allowance=allowance)
        ended = (await run.result()).value

    refusal = f"task {run.id} is allowed only {allowed} children"
    assert ended == [*range(allowed), *[refusal] * (COUNT - allowed)]


async def test_a_model_keeps_its_cap_below_and_above_ordinary_code(monkeypatch, shop):
    monkeypatch.setattr(allowances, "DEFAULT_CHILDREN_OF_MODEL", 5)
    outer, model = Agent("outer"), Agent("model", model_driven=True)

    @outer.task
    async def begin(task):
        return await task.delegate("model")

    @model.task
    async def think(task):
        return await task.delegate("a", "delegate", allowance=hw.Allowance(children=1000))

    shop.let_through()
    async with local_mesh(shop.agent, outer, model, agent_of(outcomes)) as mesh:
        ended = (await (await mesh.start("outer")).result()).value

    assert ended[:4] == shop.started == [0, 1, 2, 3]
    assert all("is allowed only 5 children" in each for each in ended[4:])


@pytest.mark.slow
@EACH_WAY
@pytest.mark.parametrize("batch_entries", [1, 1000])
async def test_the_queue_does_not_outrun_a_handler_that_fails(
    low_limit, monkeypatch, way, batch_entries
):
    monkeypatch.setattr(journal_writer, "BATCH_ENTRIES", batch_entries)
    shop, started = Agent("shop"), []

    @shop.tool
    async def pack(number: int) -> None:
        started.append(number)
        if number == 0:
            raise hw.FailedPrecondition("out of stock")

    @shop.task
    async def ship(task):
        await pack(task.data)

    async def wide(task):
        await orders(task, way, 100)

    async with local_mesh(shop, agent_of(wide)) as mesh:
        if batch_entries > 1:  # The failure takes long to reach the handler.
            receive, loop = execution.Execution.receive, asyncio.get_running_loop()
            monkeypatch.setattr(
                execution.Execution, "receive", lambda *news: loop.call_later(0.2, receive, *news)
            )
        with pytest.raises(hw.TaskFailed, match="out of stock"):
            await (await mesh.start("a")).result()

    assert len(started) <= 3 * LIMIT
