"""Limits, rates and priority, across all of an agent's processes."""

import asyncio
import contextlib
import gc
from collections import Counter

import pytest

import hailwire as hw
from hailwire import Agent, Effect, Limit
from hailwire.services.tasks.flow_control import deadlocks, permit_records, permits
from hailwire.settings import Settings
from hailwire.store.clock import Clock
from hailwire.testing import local_mesh
from hailwire.v1 import journal_pb2 as kinds
from tests.support.calls import ask
from tests.support.direct import DirectWitness
from tests.support.journals import journal, parked, prompt_of
from tests.support.programs import until

SHOP = """
from hailwire import Agent, Effect, Limit
agent = Agent("shop")

@agent.tool(rate="15/s", effect=Effect.IDEMPOTENT)
async def check() -> None:
    pass

@agent.task(limit=Limit(2, per="customer"), rate="10/s")
async def work(task):
    await task.call("shop.check")
    await task.sleep(0.15)
    await task.call("shop.check")
"""


@pytest.fixture(
    params=[
        "sqlite",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("postgresql", "two-servers")),
    ]
)
def backend(request):
    return request.param


@pytest.fixture
async def hailwire(unstarted):
    """Its `skip` moves the server's clock on."""
    real, skipped = Clock().nanos, [0]
    clock = Clock(lambda: real() + skipped[0])

    def skip(seconds):
        skipped[0] += seconds * 10**9
        if unstarted.server:
            unstarted.server.services.tasks.engine.task_store.timer_saved.emit(0)

    async def restart():
        await unstarted.stop()
        await unstarted.start(clock=clock)

    unstarted.skip, unstarted.restart = skip, restart
    return await unstarted.start(clock=clock)


async def wait_for_answer(task):
    await task.ask("Done?")


def desk(handler=wait_for_answer, task_concurrency=0, **options):
    agent = Agent("desk", task_concurrency=task_concurrency)
    agent.task(name="work", **options)(handler)

    @agent.task(limit=Limit(1))
    async def marker(task):
        pass

    return agent


def noting(order):
    async def note(task):
        order.append(task.text)

    return note


def partner(rate, calls, **options):
    agent = Agent("partner")

    @agent.tool(rate=rate, **options)
    async def ask(text: str = "") -> str:
        calls.append(text)
        return text

    return agent


async def call_partner(task):
    once = task.with_options(retry=hw.Retry(tries=1))
    return await once.call("partner.ask", text=task.text)


async def start(mesh, *customers):
    return [await mesh.start("desk.work", labels={"customer": each}) for each in customers]


async def have_begun(mesh, runs):
    """Grants are delivered in order, so once a later task has run, these have had their chance."""
    await (await mesh.start("desk.marker")).result()
    return [(await run.get()).state != kinds.TASK_STATE_SUBMITTED for run in runs]


async def finish(run):
    await prompt_of(run)
    await run.answer("yes")
    await run.result()


async def test_a_limit_holds_for_each_label_value_across_processes(hailwire, mesh):
    running, peaks, all_full = Counter(), Counter(), asyncio.Event()

    async def serve(customer):
        running[customer] += 1
        peaks[customer] = max(peaks[customer], running[customer])
        if running.total() == 4:
            all_full.set()
        await all_full.wait()
        running[customer] -= 1

    async def work(task):
        await task.step("serve", serve, task.text, effect=Effect.READ_ONLY)

    for _ in range(3):
        await hailwire.run(desk(work, limit=Limit(2, per="customer")))
    runs = [await mesh.start("desk", each, labels={"customer": each}) for each in "a" * 8 + "b" * 8]
    await asyncio.gather(*(run.result() for run in runs))

    assert peaks == {"a": 2, "b": 2}


async def test_a_parked_task_keeps_its_permit_and_a_waiter_says_why(hailwire, mesh):
    await hailwire.run(desk(limit=Limit(1, per="customer")))
    first, second, other = runs = await start(mesh, "a", "a", "b")
    await parked(first)

    assert await have_begun(mesh, runs) == [True, False, True]
    hold = (await second.get()).held_by
    assert (hold.target, hold.label, hold.is_rate) == ("desk.work", "customer", False)
    assert not (await other.get()).HasField("held_by")
    await finish(first)
    assert not (await parked(second)).HasField("held_by")


async def test_a_start_without_the_label_is_refused(hailwire, mesh):
    async def delegate(task):
        await task.delegate("desk.work")

    (agent := desk(limit=Limit(1, per="customer"))).task(delegate)
    await hailwire.run(agent)

    with pytest.raises(hw.InvalidArgument, match=r"desk\.work.*needs the label 'customer'"):
        await mesh.start("desk", labels={"client": "a"})
    plan = {"agent": "desk.work", "cron": "0 9 * * *", "description": "Go."}
    with pytest.raises(hw.InvalidArgument, match="needs the label 'customer'"):
        await ask(mesh, "ScheduleService/SaveSchedule", name="daily", **plan)
    with pytest.raises(hw.TaskFailed, match="needs the label 'customer'"):
        await (await mesh.start("desk.delegate")).result()


async def test_each_space_has_the_limit_to_itself_and_erasing_it_frees_all(hailwire, mesh):
    await hailwire.run(desk(limit=Limit(1)))
    other = mesh.space("other")
    ours, theirs = await start(mesh, "a", "b"), await start(other, "a", "b")
    assert await have_begun(mesh, ours + theirs) == [True, False, True, False]

    await ask(other, "SpaceService/EraseSpace", space="other")

    assert await have_begun(mesh, ours + await start(other, "c", "d")) == [True, False, True, False]


async def test_cancelling_frees_a_permit_or_a_place_in_line(hailwire, mesh):
    cleaned = []
    (agent := desk(limit=Limit(1, per="customer"))).on_cancel(noting(cleaned))
    await hailwire.run(agent)
    holder, waiter, *rest = await start(mesh, *"aaaa")
    await parked(holder)

    await waiter.cancel()
    assert await have_begun(mesh, rest) == [False, False]
    assert not (await waiter.get()).HasField("held_by")
    await holder.cancel()
    assert await have_begun(mesh, rest) == [True, False]
    await until(lambda: cleaned == [holder.id])


async def test_a_waiter_fails_at_its_deadline(hailwire, mesh):
    await hailwire.run(desk(limit=Limit(1)))
    holder = await mesh.start("desk")
    late, last = (
        await mesh.start("desk", allowance=hw.Allowance(seconds=60)),
        await start(mesh, "a"),
    )

    hailwire.skip(61)
    with pytest.raises(hw.TaskFailed, match="deadline"):
        await late.result()
    await finish(holder)
    assert await have_begun(mesh, last) == [True]


async def test_a_task_keeps_its_permit_through_undoing_and_restarting(hailwire, mesh):
    order, may_undo = [], asyncio.Event()

    async def undo(_):
        await may_undo.wait()
        order.append("undone")

    async def work(task):
        order.append(task.text)
        if task.text == "first":
            await task.ask("Restart?")
            return task.restart("again")
        if task.text == "again":
            await task.with_options(undo=undo).step("reserve", str)
            raise ValueError("declined")
        return None

    await hailwire.run(desk(work, limit=Limit(1)))
    first = await mesh.start("desk", "first")
    await prompt_of(first)
    second = await mesh.start("desk", "second", priority=50)
    await first.answer("yes")
    await until(lambda: "again" in order)
    assert await have_begun(mesh, [second]) == [False]
    may_undo.set()
    await second.result()

    assert [*dict.fromkeys(order)] == ["first", "again", "undone", "second"]


async def test_delegates_take_turns_with_the_permit_of_their_ancestor(hailwire, mesh):
    running, peaks = [], []

    async def leaf():
        running.append(1)
        await (await mesh.start("desk.marker")).result()
        peaks.append(len(running))
        running.pop()

    async def work(task):
        if not task.data:
            return await task.step("leaf", leaf, effect=Effect.READ_ONLY)
        return await asyncio.gather(*(task.delegate("desk.relay", task.data - 1) for _ in "ab"))

    async def relay(task):
        await task.delegate("desk.work", task.data)

    (agent := desk(work, limit=Limit(1))).task(relay)
    await hailwire.run(agent)
    for run in [await mesh.start("desk", 2), await mesh.start("desk", 0)]:
        await run.result()

    assert peaks == [1] * 5


async def test_a_delegate_that_outlasts_its_lender_still_counts(hailwire, mesh):
    is_undoing, may_undo = asyncio.Event(), asyncio.Event()

    async def undo(_):
        is_undoing.set()
        await may_undo.wait()

    async def work(task):
        if task.text == "parent":
            await task.delegate("desk", "child")
        elif task.text == "child":
            await task.with_options(undo=undo).step("reserve", str)
            await task.ask("Done?")

    await hailwire.run(desk(work, limit=Limit(1)))
    parent, waiter = await mesh.start("desk", "parent"), await mesh.start("desk", "waiter")
    await prompt_of(parent)
    await parent.cancel()
    await is_undoing.wait()

    assert await have_begun(mesh, [waiter]) == [False]
    may_undo.set()
    await waiter.result()


@pytest.mark.parametrize(
    ("before", "after", "counts"),
    [
        (Limit(1), Limit(3), [2, 1]),
        (Limit(1), None, [2, 2]),
        (Limit(3), Limit(1), [1, 0]),
        (None, Limit(2), [2, 0]),
        (Limit(1), Limit(1, per="customer"), [1, 1]),
    ],
)
async def test_a_changed_limit_takes_effect_for_waiting_tasks(
    hailwire, mesh, monkeypatch, before, after, counts
):
    for module in (permits, permit_records):
        monkeypatch.setattr(module, "GRANTS_PER_COMMIT", 2)
    async with desk(limit=before).serve(mesh, drain_seconds=0):
        pass
    runs = await start(mesh, *"aabb")

    await hailwire.run(desk(limit=after))

    async def counts_by_customer():
        return [sum(await have_begun(mesh, each)) for each in (runs[:2], runs[2:])]

    async def have_enough_begun():
        return sum(await counts_by_customer()) >= sum(counts)

    await until(have_enough_begun)
    assert await counts_by_customer() == counts


@pytest.mark.parametrize("is_grant_lost", [False, True])
async def test_permits_and_waiters_outlast_the_server(hailwire, mesh, monkeypatch, is_grant_lost):
    async def lose(*_):
        pass

    await hailwire.run(desk(limit=Limit(1)))
    first, *rest = await start(mesh, *"abc")
    await parked(first)
    with monkeypatch.context() as patch:
        if is_grant_lost:
            patch.setattr(hailwire.server.services.tasks.engine.admission.permits, "_deliver", lose)
        await finish(first)
        await hailwire.restart()

    await hailwire.run(desk(limit=Limit(1)), mesh := await hailwire.connect())
    second, third = (mesh.task(each.id) for each in rest)
    await parked(second)
    assert await have_begun(mesh, [third]) == [False]
    await finish(second)
    await finish(third)


async def test_held_tasks_are_only_rows(hailwire, mesh):
    await hailwire.run(desk(limit=Limit(1)))
    runs = await start(mesh, *"a" * 20)
    await have_begun(mesh, [])
    await parked(runs[0])
    engine = hailwire.server.services.tasks.engine
    engine.task_store._latest.clear()
    gc.collect()

    assert engine.claims.queue.entry_count == 0
    assert not {each.id for each in runs[1:]} & set(engine.task_store.in_memory)


@pytest.mark.parametrize("options", [{"task_concurrency": 1}, {"limit": Limit(1)}], ids=str)
async def test_a_point_of_priority_is_worth_ten_minutes_of_waiting(hailwire, mesh, options):
    order = []
    async with desk(**options).serve(mesh, drain_seconds=0):
        pass
    runs = [await mesh.start("desk", "head", priority=100), await mesh.start("desk", "old")]
    hailwire.skip(15 * 60)
    for name, priority in (("low", -1), ("usual", 0), ("high", 1), ("urgent", 2)):
        runs.append(await mesh.start("desk", name, priority=priority))

    await hailwire.run(desk(noting(order), **options))
    await asyncio.gather(*(run.result() for run in runs))

    assert order == ["head", "urgent", "old", "high", "usual", "low"]


@pytest.mark.parametrize("options", [{"task_concurrency": 1}, {"limit": Limit(1)}], ids=str)
async def test_keys_take_turns_whatever_their_priorities(hailwire, mesh, options):
    order = []
    async with desk(**options).serve(mesh, drain_seconds=0):
        pass
    loud, quiet = [await hailwire.connect_as(["task:*"]) for _ in range(2)]
    runs = [await loud.start("desk", "L", priority=100) for _ in range(4)]
    runs += [await quiet.start("desk", "q", priority=-100) for _ in range(2)]

    await hailwire.run(desk(noting(order), **options))
    await asyncio.gather(*(run.result() for run in runs))

    assert "".join(order) == "LqLqLL"


async def test_a_handlers_rate_counts_from_when_tasks_begin(hailwire, mesh):
    order = []
    async with desk(rate="2/h").serve(mesh, drain_seconds=0):
        pass
    runs = [await mesh.start("desk", str(number)) for number in range(5)]
    hailwire.skip(5 * 3600)  # An outage saves nothing up.
    await hailwire.run(desk(noting(order), rate="2/h"))
    for run in runs[:2]:
        await run.result()
        await ask(mesh, "TaskService/DeleteTask", id=run.id)

    hailwire.skip(3500)
    assert await have_begun(mesh, runs[2:]) == [False] * 3
    assert (await runs[2].get()).held_by.is_rate
    hailwire.skip(100)
    await runs[3].result()
    assert await have_begun(mesh, runs[2:]) == [True, True, False]


@pytest.mark.slow
async def test_a_call_over_the_rate_waits_durably_with_no_slot_and_no_try(hailwire, mesh):
    calls = []

    async def serve():
        for agent in (desk(call_partner, 1), partner("2/h", calls), partner("2/h", calls)):
            await hailwire.run(agent)

    await serve()
    runs = [await mesh.start("desk", text) for text in "abcde"]
    for run in runs[:2]:
        await run.result()
    for run in runs[2:]:
        hold = (await parked(run)).held_by
        assert (hold.target, hold.is_rate) == ("partner.ask", True)
    await runs[2].cancel()
    await hailwire.restart()
    await serve()
    mesh = await hailwire.connect()
    await have_begun(mesh, [])
    assert sorted(calls) == ["a", "b"]

    hailwire.skip(3600)

    assert [(await mesh.task(run.id).result()).value for run in runs[3:]] == ["d", "e"]
    assert sorted(calls) == ["a", "b", "d", "e"]
    entries = [update.entry.kind for update in await journal(mesh.task(runs[3].id))]
    assert entries.count(kinds.ENTRY_KIND_OUTCOME) == 1


@pytest.mark.slow
async def test_a_call_that_is_given_up_leaves_the_line(hailwire, mesh):
    async def impatient(task):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05):
                await task.call("partner.ask", text="late")
        await task.ask("Done?")

    await hailwire.run(desk(impatient))
    await hailwire.run(partner("1/h", calls := []))
    await mesh.call("partner.ask", text="first")
    await prompt_of(run := await mesh.start("desk"))
    assert not (await parked(run)).HasField("held_by")

    hailwire.skip(3600)
    await mesh.call("partner.ask", text="second")

    assert calls == ["first", "second"]


async def test_an_approved_call_asks_once_and_spends_no_permit_meanwhile(hailwire, mesh):
    await hailwire.run(desk(call_partner))
    await hailwire.run(partner("1/h", calls := [], needs_approval=True))
    runs = [await mesh.start("desk", text) for text in "ab"]
    for run in reversed(runs):
        await run.approve((await prompt_of(run)).id)
        await runs[1].result()
    assert calls == ["b"]

    hailwire.skip(3600)

    assert (await runs[0].result()).value == "a"


async def test_a_direct_call_over_the_rate_is_refused_with_a_delay(hailwire, mesh):
    await hailwire.run(partner("2/h", calls := []))
    outcomes = await asyncio.gather(
        *(mesh.space(each).call("partner.ask") for each in "ab"), return_exceptions=True
    )
    assert outcomes == ["", ""]

    with pytest.raises(hw.ResourceExhausted, match="only 2 calls in 3600 s") as refusal:
        await mesh.call("partner.ask")

    assert 3500 < refusal.value.retry_seconds <= 3600
    assert len(calls) == 2


@pytest.mark.slow
async def test_a_direct_call_waits_briefly_within_its_deadline(hailwire, mesh):
    await hailwire.run(partner("1/h", calls := []))
    await mesh.call("partner.ask", text="first")
    hailwire.skip(3599)

    with pytest.raises(hw.ResourceExhausted):
        await mesh.with_timeout(0.4).call("partner.ask", text="hasty")
    await mesh.call("partner.ask", text="patient")

    assert calls == ["first", "patient"]


@pytest.mark.slow
async def test_a_faster_rate_takes_effect_for_waiting_calls(hailwire, mesh):
    await hailwire.run(desk(call_partner))
    async with partner("1/d", []).serve(mesh, drain_seconds=0):
        await mesh.call("partner.ask")
        await parked(run := await mesh.start("desk", "next"))

    await hailwire.run(partner("1/m", []))
    await have_begun(mesh, [])
    hailwire.skip(60)

    assert (await run.result()).value == "next"


@pytest.mark.slow
async def test_keys_take_turns_at_a_rate(hailwire, mesh):
    await hailwire.run(desk(call_partner))
    await hailwire.run(partner("2/h", calls := []))
    for _ in range(2):
        await mesh.call("partner.ask", text="first")
    runs = []
    for name in "abcd":
        caller = await hailwire.connect_as(["task:*", "tool:*"])
        runs += [await caller.start("desk", name) for _ in range(2)]
    await asyncio.gather(*map(parked, runs))

    for count in (4, 6):
        hailwire.skip(3600)
        await until(lambda: len(calls) == count)  # noqa: B023
        await have_begun(mesh, [])

    assert sorted(calls[2:]) == [*"abcd"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["nats"])
async def test_a_caller_on_a_broker_cannot_go_around_a_rate(unstarted, monkeypatch):
    witness = DirectWitness(monkeypatch)
    mesh = await (await unstarted.start()).connect()
    (agent := partner("1/h", [])).tool(name="echo")(lambda text: text)
    await unstarted.run(agent)
    await witness.go_direct(mesh, "partner.echo")
    await mesh.call("partner.ask")

    with pytest.raises(hw.ResourceExhausted):
        await mesh.call("partner.ask")


@pytest.mark.parametrize(
    ("declare", "fault"),
    [
        (lambda: Limit(0), "from 1 to 10,000, not 0"),
        (lambda: desk(limit=2), "takes a hailwire.Limit"),
        (lambda: desk(limit=Limit(1, per="a b")), "per_label"),
        (lambda: desk(rate="10 a second"), "is not a rate such as '10/s'"),
        (lambda: desk(rate="0/s"), "rate.count"),
        (lambda: partner("20000/d", []), "rate.count"),
        (lambda: partner("1/40d", []), "rate.period_seconds"),
    ],
)
def test_a_bad_limit_or_rate_is_refused_where_it_is_declared(declare, fault):
    with pytest.raises((ValueError, TypeError), match=fault):
        declare()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_no_limit_or_rate_is_exceeded_while_the_server_keeps_dying(shell, backend_settings):
    (shell.folder / "shop.py").write_text(SHOP)
    options = [f"--{name}={value}" for name, value in backend_settings.items()]
    server = await shell.serve(*options)
    for _ in range(2):
        await shell.run_agents("shop.py")
    settings = Settings(data=shell.folder / ".hailwire")
    async with hw.connect(settings=settings) as mesh:
        ids = [(await mesh.start("shop", labels={"customer": each})).id for each in "abc" * 20]
    for task_id in ids[10::12]:
        async with hw.connect(settings=settings) as mesh:
            await mesh.task(task_id).result()
        server.kill()
        await server.status()
        server = await shell.serve("--grpc", server.grpc, *options)

    async with hw.connect(settings=settings) as mesh:
        journals = [[each.entry for each in await journal(mesh.task(id))] for id in ids]
    assert {each[-1].state for each in journals} == {kinds.TASK_STATE_COMPLETED}
    claims = [next(e for e in each if e.kind == kinds.ENTRY_KIND_CLAIMED) for each in journals]
    begins = [each.time.ToMicroseconds() for each in claims]
    ends = [each[-1].time.ToMicroseconds() for each in journals]
    for customer in range(3):
        spans = list(zip(begins[customer::3], ends[customer::3], strict=True))
        assert max(sum(begin <= at < end for begin, end in spans) for at, _ in spans) == 2
    begins.sort()
    assert min(later - first for first, later in zip(begins, begins[10:], strict=False)) > 0.99e6


@pytest.mark.slow
async def test_the_testing_clock_skips_through_a_rate():
    async with local_mesh(desk(call_partner), partner("2/d", calls := [])) as mesh:
        for _ in range(7):
            await mesh.start("desk")
        await mesh.clock.advance(days=2, hours=1)

        assert len(calls) == 6


@pytest.mark.parametrize("options", [{"limit": Limit(1)}, {"rate": "1/h"}], ids=str)
async def test_tasks_that_are_held_count_as_queued(unstarted, options):
    hailwire = await unstarted.set(max_queued_tasks=6).start()
    await hailwire.run(desk(**options))
    await parked(await (mesh := await hailwire.connect()).start("desk.work"))

    async def fill():
        runs = []
        with contextlib.suppress(hw.ResourceExhausted):
            while len(runs) < 10:
                runs.append(await mesh.start("desk.work"))
        return runs

    runs = await fill()
    await hailwire.restart()
    mesh = await hailwire.connect()
    assert (len(runs), await fill()) == (3, [])

    for run in runs:
        await mesh.task(run.id).cancel()
    assert len(await fill()) == 3


async def test_a_retried_task_needs_its_permit_even_to_undo(hailwire, mesh):
    undone = []

    async def work(task):
        await task.with_options(undo=undone.append).step("book", str, task.text)
        await task.ask("Done?")

    await hailwire.run(desk(work, limit=Limit(1)))
    await prompt_of(first := await mesh.start("desk", "first"))
    await first.cancel(force=True)
    await prompt_of(second := await mesh.start("desk", "second"))
    await (await first.retry()).cancel()
    async for update in first:
        if update.entry.kind == kinds.ENTRY_KIND_UNDOING:
            break
    await have_begun(mesh, [])
    assert (undone, (await first.get()).held_by.target) == ([], "desk.work")

    await finish(second)
    await until(lambda: undone == ["first"])


@pytest.fixture
def checks(monkeypatch):
    """Counts the checks for deadlocks, which it hurries. Name it before the server's fixtures."""
    found, find = [], deadlocks._find
    monkeypatch.setattr(deadlocks, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(deadlocks, "PAUSE_FACTOR", 0)
    monkeypatch.setattr(deadlocks, "_find", lambda each: found.append(None) or find(each))

    async def wait_for_several():
        count = len(found)
        await until(lambda: len(found) > count + 6)

    return wait_for_several


def bank(count=1):
    """A task for the text "a b" locks the account "a", and then "b" through a child."""
    agent = Agent("bank")

    @agent.task(limit=Limit(count, per="account"))
    async def lock(task):
        if " " not in task.text:
            return await task.receive("end") if task.text == "slow" else None
        account, *options = task.text.split()[1:]
        await task.receive("go")
        async with asyncio.timeout(3600) if options else contextlib.nullcontext():
            return await task.delegate("bank.lock", account, labels={"account": account})

    return agent


async def lock_all(mesh, *texts):
    runs = [await mesh.start("bank.lock", e, labels={"account": e.split()[0]}) for e in texts]
    for run in runs:
        await parked(run)
    for run in runs:
        await run.signal("go")
    return runs


@pytest.mark.slow
async def test_a_deadlock_fails_one_child_and_the_rest_go_on(checks, hailwire, mesh):
    await hailwire.run(bank())
    runs = await lock_all(mesh, "a b", "b c", "c a", "bystander a")

    ends = await asyncio.gather(*(each.result() for each in runs), return_exceptions=True)

    [failure] = [each for each in ends if isinstance(each, Exception)]
    assert failure is not ends[-1]
    assert "deadlock: task" in str(failure)
    assert "the limit of bank.lock" in str(failure)


@pytest.mark.slow
async def test_a_cycle_is_no_deadlock_while_another_holder_can_end(checks, hailwire, mesh):
    await hailwire.run(bank(count=2))
    slow = await mesh.start("bank.lock", "slow", labels={"account": "a"})
    await parked(slow)
    runs = await lock_all(mesh, "a b", "b a", "b a")
    await checks()

    await slow.signal("end")
    await asyncio.gather(*(each.result() for each in runs))


@pytest.mark.slow
async def test_a_cycle_that_a_timeout_will_end_is_left_alone(checks, hailwire, mesh):
    await hailwire.run(bank())
    patient, timed = await lock_all(mesh, "a b", "b a timeout")
    await checks()

    assert [(await e.get()).state for e in (patient, timed)] == [kinds.TASK_STATE_WORKING] * 2
