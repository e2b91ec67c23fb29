"""Every run and call ends, whatever it raises, and a clean-up comes after the effects."""

import argparse
import asyncio
import threading

import pytest

import hailwire as hw
from hailwire import Agent, Effect
from hailwire.testing import local_mesh
from tests.support.journals import agent_of, journal
from tests.support.programs import until


class Unprintable(Exception):
    def __str__(self):
        raise SystemExit


class HalfMade(hw.Error):
    def __init__(self):
        pass


class Odd(BaseException):
    pass


def raising(make):
    async def fail():
        raise make()

    return fail


async def parse():
    argparse.ArgumentParser().parse_args(["--nonsense"])


async def exit_in_a_child():
    await asyncio.wait_for(parse(), 10)


async def interrupt_in_a_grandchild():
    async def child():
        await asyncio.gather(raising(KeyboardInterrupt)())

    async with asyncio.TaskGroup() as group:
        group.create_task(child())


async def exit_in_a_thread():
    await asyncio.to_thread(argparse.ArgumentParser().parse_args, ["--nonsense"])


async def cancel_itself():
    asyncio.current_task().cancel()
    await asyncio.sleep(10)


FAULTS = [
    raising(lambda: ExceptionGroup("bad", [ValueError()])),
    raising(lambda: BaseExceptionGroup("bad", [SystemExit()])),
    raising(lambda: ValueError("\ud83d")),
    *map(raising, [Unprintable, HalfMade, Odd, SystemExit, KeyboardInterrupt, GeneratorExit]),
    raising(asyncio.CancelledError),
    *(exit_in_a_child, interrupt_in_a_grandchild, exit_in_a_thread, cancel_itself),
]


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    "place", ["handler", *(pytest.param(each, marks=pytest.mark.slow) for each in ("step", "tool"))]
)
async def test_whatever_is_raised_ends_only_that_run(hailwire, mesh, place, caplog):
    caplog.set_level("CRITICAL", "hailwire")  # pytest-xdist cannot report half of an emoji.

    async def work(task):
        if task.data is None:
            return "fine"
        if place == "step":
            await task.step("fail", FAULTS[task.data])
        elif place == "tool":
            await task.call("a.fail", number=task.data)
        return await FAULTS[task.data]() if place == "handler" else "swallowed"

    agent = agent_of(work, task_concurrency=1)

    @agent.tool
    async def fail(number: int) -> None:
        await FAULTS[number]()

    async with local_mesh(agent) as hosting:
        await hailwire.run(agent)
        for each in (hosting, mesh):
            for number in range(len(FAULTS)):
                task = await (await each.start("a", number)).wait()
                # What was cancelled half way may have had its effect.
                assert task.error.message or "may or may not" in str(task.prompts), number
            assert (await (await each.start("a")).result()).text == "fine"


async def test_a_sync_function_may_raise_anything_too():
    faults = [GeneratorExit, StopIteration, SystemExit, KeyboardInterrupt, Odd]

    def fail(number: int) -> None:
        raise faults[number]

    async def work(task):
        await task.step("fail", fail, task.data)

    agent = agent_of(work)
    agent.tool(fail)
    async with local_mesh(agent) as mesh:
        for number in range(len(faults)):
            with pytest.raises(hw.Error, match=r"a\.fail raised"):
                await mesh.call("a.fail", number=number)
            with pytest.raises(hw.TaskFailed, match="fail#1"):
                await (await mesh.start("a", number)).result()


class Shop:
    def __init__(self):
        self.story, self.may_finish = [], threading.Event()
        self.agent = agent = Agent("shop")
        self.depot = Agent("depot")

        @agent.tool
        def reserve() -> str:
            self.story.append("begun")
            self.may_finish.wait(30)
            self.story.append("reserved")
            return "R-1"

        @self.depot.task
        async def hold(task):
            await task.step("reserve", reserve)

        @agent.task
        async def order(task):
            match task.text:
                case "step":
                    work = task.step("reserve", reserve)
                case "call":
                    work = task.call("shop.reserve")
                case _:
                    work = task.delegate("depot")
            await asyncio.gather(work, task.step("read", asyncio.Event().wait), task.ask("?"))
            await task.step("ship", self.story.append, "shipped")

        @agent.on_cancel
        async def release(task):
            async def results():
                updates = await journal(task.mesh.task(task.text))
                return [update.entry.payload.json for update in updates]

            found = await task.step("look", results, effect=Effect.READ_ONLY)
            await task.step("release", self.story.append, ("released", '"R-1"' in found))


async def _is_stopping(run):
    async def has_no_prompt():
        return not (await run.get()).prompts

    await until(has_no_prompt)


@pytest.mark.parametrize("through", ["step", "call", "child"])
async def test_a_clean_up_comes_after_the_running_work_and_sees_its_result(hailwire, mesh, through):
    shop = Shop()
    for agent in (shop.agent, shop.depot):
        await hailwire.run(agent)
    run = await mesh.start("shop", through)
    await run.wait()
    await until(lambda: shop.story)

    cancelling = asyncio.ensure_future(run.cancel())
    await _is_stopping(run)
    assert not cancelling.done()
    shop.may_finish.set()
    await cancelling
    await until(lambda: len(shop.story) == 3)

    assert shop.story == ["begun", "reserved", ("released", through != "child")]
    assert (await journal(run))[-1].state == "canceled"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_cancel_that_waits_for_a_step_outlasts_a_restart(hailwire, mesh):
    shop = Shop()
    await hailwire.run(shop.agent)
    run = await mesh.start("shop", "step")
    await run.wait()
    await until(lambda: shop.story)
    with pytest.raises(hw.DeadlineExceeded):
        await mesh.with_timeout(0.2).task(run.id).cancel()

    await hailwire.restart()
    shop.may_finish.set()

    with pytest.raises(hw.TaskFailed, match="cancelled by owner"):
        await run.result()
    await until(lambda: len(shop.story) == 3)
    assert "shipped" not in shop.story


@pytest.mark.slow
async def test_a_clean_up_runs_once_however_the_ends_of_a_task_and_its_child_interleave():
    begun, cleaned = set(), []

    async def work(task):
        async def hold():
            begun.add(task.id)
            try:
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(task.data / 10_000)

        await task.spawn("child")
        await task.step("hold", hold)

    agent, child = agent_of(work), Agent("child")

    @child.task
    async def wait(task):
        await task.ask("?")

    @agent.on_cancel
    async def clean(task):
        cleaned.append(task.text)

    async with local_mesh(agent, child) as mesh:
        for delay in range(0, 200, 2):
            run = await mesh.start("a", delay)
            await until(lambda run=run: run.id in begun)
            await run.cancel()
        await until(lambda: len(cleaned) >= len(begun))

    assert sorted(cleaned) == sorted(begun)
