"""A task that waits holds no slot, however its handler waits, and seldom needs a replay."""

import asyncio
import contextlib
import gc
import weakref

import anyio
import pytest

import hailwire as hw
from hailwire import Effect
from hailwire.sdk.tasks import execution, worker
from hailwire.testing import crash_everywhere, local_mesh
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.task_pb2 import ErasePayloadsRequest
from tests.support.journals import agent_of, journal, parked, prompt_of
from tests.support.programs import until


async def under_anyio(ask):
    answers = []

    async def branch():
        answers.append(await ask())

    async with anyio.create_task_group() as group:
        group.start_soon(branch)
    return answers[0]


async def through_a_queue(ask):
    queue = asyncio.Queue()
    asking = asyncio.ensure_future(ask())
    asking.add_done_callback(queue.put_nowait)
    return (await queue.get()).result()


async def through_an_event(ask):
    event, asking = asyncio.Event(), asyncio.ensure_future(ask())
    asking.add_done_callback(lambda _: event.set())
    await event.wait()
    return asking.result()


async def behind_a_semaphore(ask):
    semaphore = asyncio.Semaphore()

    async def one_at_a_time(work):
        async with semaphore:
            return await work()

    return (await asyncio.gather(one_at_a_time(ask), one_at_a_time(anyio.lowlevel.checkpoint)))[0]


async def as_completed(ask):
    return await next(asyncio.as_completed([ask()]))


async def within_a_timeout(ask):
    async with asyncio.timeout(1000):
        return await ask()


WAYS = [
    *(under_anyio, through_a_queue, through_an_event),
    *(behind_a_semaphore, as_completed, within_a_timeout),
]


async def test_a_waiting_task_holds_no_slot_and_no_turn(handlers):
    async def work(task):
        return (await WAYS[task.data](lambda: task.ask("?"))).text

    async with local_mesh(agent_of(work, task_concurrency=1)) as mesh:
        runs = [await mesh.start("a", way, conversation="c") for way in range(len(WAYS))]
        for run in runs:
            await parked(run)
        for number, run in enumerate(runs):
            await run.answer(str(number))

        assert [(await run.result()).text for run in runs] == [*"012345"]


async def test_waking_needs_no_replay(hailwire, mesh):
    tops = []

    async def work(task):
        tops.append(task.id)
        for _ in range(3):
            await task.step("large", lambda: "x" * 2**20)
            await task.ask("?")

    for _ in range(2):  # It must come back to the same one.
        await hailwire.run(agent_of(work))
    run = await mesh.start("a")
    for _ in range(3):
        await prompt_of(run)
        await parked(run)
        await run.answer("go")
    await run.result()

    assert tops == [run.id]


@pytest.mark.slow
async def test_only_the_latest_handlers_stay_in_memory(monkeypatch):
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 2)
    held, tops = weakref.WeakSet(), []

    class Belongings:
        pass

    async def work(task):
        held.add(mine := Belongings())
        tops.append(task.text)
        await task.ask("?")
        return type(mine).__name__

    async with local_mesh(agent_of(work)) as mesh:
        runs = []
        for name in "abcd":
            runs.append(await mesh.start("a", name))
            await parked(runs[-1])
        await until(lambda: gc.collect() >= 0 and len(held) == 2)
        await runs[3].cancel()
        await until(lambda: gc.collect() >= 0 and len(held) == 1)
        for run in runs[:3]:
            await run.answer("go")
            await run.result()

    assert tops == [*"abcdab"]


async def test_a_handler_that_goes_on_by_itself_waits_for_its_turn():
    release, is_busy, story = asyncio.Event(), asyncio.Event(), []

    async def work(task):
        if task.text == "busy":
            await task.step("busy", is_busy.wait)
            return story.append("the other ended")

        async def later():
            await release.wait()
            await task.emit("ready")
            await task.step("later", story.append, "went on")

        return await asyncio.gather(later(), task.ask("?")) and None

    async with local_mesh(agent_of(work)) as mesh:
        await parked(first := await mesh.start("a", conversation="c"))
        second = await mesh.start("a", "busy", conversation="c")
        release.set()

        async def is_queued():
            return not (await first.get()).is_parked

        await until(is_queued)
        is_busy.set()
        await second.result()
        await until(lambda: len(story) == 2)

        assert story == ["the other ended", "went on"]
        assert (await parked(first)).artifacts[0].parts[0].text == "ready"


@pytest.mark.slow
async def test_a_branch_in_asyncio_sleep_is_not_forgotten_with_its_worker():
    done = []

    async def work(task):
        async def later():
            await asyncio.sleep(0.2)
            await task.step("later", done.append, True)

        await asyncio.gather(later(), task.ask("?"))

    async with local_mesh() as mesh:
        async with agent_of(work).serve(mesh):
            await parked(await mesh.start("a"))
        async with agent_of(work).serve(mesh):
            await until(lambda: done)


async def test_a_waiting_handler_does_not_keep_what_has_been_erased():
    async def work(task):
        secret = await task.step("read", lambda: "4417", effect=Effect.READ_ONLY)
        await task.ask("?")
        return secret

    async with local_mesh(agent_of(work)) as mesh:
        await parked(run := await mesh.start("a"))
        await mesh.send("TaskService/ErasePayloads", ErasePayloadsRequest(id=run.id))
        await run.answer("go")

        with pytest.raises(hw.TaskFailed, match="has been erased"):
            await run.result()


async def timeout(seconds, work):
    async with asyncio.timeout(seconds):
        await work


async def wait(seconds, work):
    _, pending = await asyncio.wait([asyncio.ensure_future(work)], timeout=seconds)
    if pending:
        pending.pop().cancel()
        raise TimeoutError


async def wait_for(seconds, work):
    await asyncio.wait_for(work, seconds)


@pytest.mark.parametrize("within", [timeout, wait, wait_for])
async def test_an_asyncio_timeout_fires_and_replays(handlers, within):
    async def work(task):
        try:
            await within(0.15, task.ask("first?"))
        except TimeoutError:
            await task.step("note", str, "nobody")
        await within(1000, task.ask("second?"))
        return (await task.ask("third?")).text

    async with local_mesh(agent_of(work)) as mesh:
        async for update in (run := await mesh.start("a")):
            if update.needs_input and update.text != "first?":
                await parked(run)
                await run.answer("here", update.prompt.id)

        assert (await run.result()).text == "here"
        assert "note#1" in [update.entry.step for update in await journal(run)]


async def test_a_timeout_around_many_waits_counts_through_replays(monkeypatch):
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 0)
    monkeypatch.setattr(execution, "OTHER_PARK_SECONDS", 0.001)

    async def work(task):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.3):
                while True:
                    await task.sleep(0.05)
        return "gave up"

    async with local_mesh(agent_of(work)) as mesh:
        assert (await (await mesh.start("a")).result()).text == "gave up"


@pytest.mark.slow
async def test_a_timeout_around_a_step_survives_a_crash_anywhere():
    async def work(task):
        try:
            async with asyncio.timeout(0.05):
                await task.step("hang", asyncio.Event().wait, effect=Effect.READ_ONLY)
        except TimeoutError:
            async with asyncio.timeout(1000):
                return await task.step("instead", str, "late")

    async def scenario(mesh):
        return (await (await mesh.start("a")).result()).text

    assert set(await crash_everywhere(scenario, agent_of(work))) == {"late"}


async def test_an_anyio_timeout_fires_or_names_the_alternative(handlers):
    async def work(task):
        with anyio.move_on_after(0.2):
            await task.ask("?")
        return "went on"

    async with local_mesh(agent_of(work)) as mesh:
        async for update in await mesh.start("a"):
            if update.needs_input and update.prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE:
                break

    if handlers == "kept":
        assert update.state == "completed"
    else:
        assert "task.ask(timeout=)" in update.text


async def test_changed_code_is_reported_however_the_handler_waits():
    def version(amount):
        async def work(task):
            await through_a_queue(lambda: task.step("pay", str, amount))
            await task.ask("?")

        return agent_of(work)

    async with local_mesh() as mesh:
        async with version(1).serve(mesh):
            await parked(run := await mesh.start("a"))
        await run.answer("go")
        async with version(2).serve(mesh), asyncio.timeout(20):
            assert "pay#1 has other arguments" in (await prompt_of(run)).message.parts[0].text


async def test_a_branch_that_was_only_slow_takes_the_report_back():
    release = asyncio.Event()

    async def work(task):
        async def slow():
            await release.wait()
            await task.step("slow", str)

        return (await asyncio.gather(task.ask("?"), slow()))[0].text

    async with local_mesh() as mesh:
        release.set()
        async with agent_of(work).serve(mesh):
            await parked(run := await mesh.start("a"))
        release.clear()
        await run.answer("go")
        async with agent_of(work).serve(mesh):
            assert (await prompt_of(run)).kind == kinds.PROMPT_KIND_CHANGED_CODE
            release.set()

            assert (await run.result()).text == "go"


async def test_a_patch_in_a_loop_takes_effect_in_later_rounds(handlers):
    def version(is_new):
        async def work(task):
            story = []
            for _ in range(5):
                is_patched = is_new and task.patched("rate")
                story.append(await task.step("new" if is_patched else "old", str, is_patched))
                await task.ask("?")
                assert not is_new or task.patched("rate") == is_patched
            return story

        return agent_of(work)

    async def go_on(run):
        await prompt_of(run)
        await parked(run)
        await run.answer("go")

    async with local_mesh() as mesh:
        async with version(False).serve(mesh):
            await go_on(run := await mesh.start("a"))
            await prompt_of(run)
        async with version(True).serve(mesh):
            for _ in range(4):
                await go_on(run)

            assert (await run.result()).value == ["False"] * 2 + ["True"] * 3


async def test_a_read_that_was_given_up_does_not_replay_as_its_next_try(handlers):
    delays = [100, 0]

    async def read():
        await asyncio.sleep(delays.pop(0))

    async def work(task):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(task.step("read", read, effect=Effect.READ_ONLY), 0.02)
        await task.sleep(0)
        await task.step("read", read, effect=Effect.READ_ONLY)
        return (await task.ask("?")).text

    async with local_mesh(agent_of(work)) as mesh:
        run = await mesh.start("a")
        await prompt_of(run)
        await parked(run)
        await run.answer("yes")

        assert not (await run.wait()).prompts
        assert (await run.result()).value == "yes"


async def test_each_branch_keeps_to_one_side_of_a_patch(monkeypatch):
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 0)
    is_deployed, charged = False, []

    async def work(task):
        async def order(name, after, then):
            await after.wait()
            if not (is_deployed and task.patched("charge last")):
                await task.step("charge", charged.append, name)
            if name == "old":
                await task.ask("?")
            then.set()
            await events[2].wait()
            if is_deployed and task.patched("charge last"):
                await task.step("charge", charged.append, name)

        events = [asyncio.Event() for _ in range(3)]
        events[0].set()
        await asyncio.gather(order("old", *events[:2]), order("new", *events[1:]))
        await task.sleep(0.15)

    async with local_mesh(agent_of(work)) as mesh:
        run = await mesh.start("a")
        await parked(run)
        is_deployed = True
        await run.answer("yes")
        await run.result()

    assert charged == ["old", "new"]


def impatient(through, seconds, backs_off=False):
    """An agent whose handler retries a slow payment after each timeout."""
    payments = []

    async def pay() -> str:
        payments.append("paid")
        await asyncio.sleep(seconds)
        return "receipt"

    async def work(task):
        while True:
            try:
                paying = task.step("pay", pay) if through == "step" else task.call("a.pay")
                receipt = await asyncio.wait_for(paying, seconds / 3)
                break
            except TimeoutError:
                await task.sleep(seconds * backs_off)
        await task.ask("?")
        return [receipt, await task.step("pay", pay)]

    agent = agent_of(work)
    agent.tool(pay)

    async def scenario(mesh):
        payments.clear()
        run = await mesh.start("a")
        assert (await prompt_of(run)).kind == kinds.PROMPT_KIND_QUESTION
        before = len(payments)
        await parked(run)
        await run.answer("go")
        return *(await run.result()).value, before, len(payments)

    return agent, scenario


@pytest.mark.slow
@pytest.mark.parametrize("through", ["step", "call"])
@pytest.mark.parametrize("backs_off", [False, True])
async def test_a_retry_after_a_timeout_gets_the_first_try(handlers, through, backs_off):
    agent, scenario = impatient(through, 0.1, backs_off)

    async with local_mesh(agent) as mesh:
        assert await scenario(mesh) == ("receipt", "receipt", 1, 2)


@pytest.mark.slow
async def test_such_a_retry_survives_a_crash_anywhere():
    agent, scenario = impatient("step", 0.06)

    assert set(await crash_everywhere(scenario, agent)) == {("receipt", "receipt", 1, 2)}


@pytest.mark.slow
async def test_more_sleeping_branches_than_fit_in_memory_all_wake(monkeypatch):
    monkeypatch.setattr(worker, "KEPT_HANDLERS", 2)

    async def work(task):
        asking = asyncio.ensure_future(task.ask("?"))
        await asyncio.sleep(0.1)
        asking.cancel()

    async with local_mesh(agent_of(work)) as mesh:
        for run in [await mesh.start("a") for _ in range(12)]:
            await run.result()


@pytest.mark.slow
async def test_each_open_question_has_its_own_text_among_answered_ones(hailwire, mesh):
    texts = [f"{number} {'x' * 300_000}" for number in range(6)]  # More than a page of the journal.

    async def work(task):
        await asyncio.gather(*map(task.ask, texts))

    await hailwire.run(agent_of(work))
    await parked(run := await mesh.start("a"))
    await run.answer("yes", (await run.get()).prompts[1].id)

    shown = [each.message.parts[0].text for each in (await run.get()).prompts]
    assert shown == [texts[0], *texts[2:]]
