"""Which tasks are blamed when it is the server that dies."""

import pytest

import hailwire as hw
from hailwire.services.tasks.dispatch.claims import MAX_TRIES
from hailwire.settings import Settings
from hailwire.v1.journal_pb2 import PROMPT_KIND_UNKNOWN_OUTCOME
from tests.support.programs import until

pytestmark = pytest.mark.slow

AGENT = """
import asyncio, os, pathlib
from hailwire import Agent, Effect
agent = Agent("shop")

async def wait():
    with open("tries", "a") as tries:
        tries.write("x")
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)

@agent.task
async def innocent(task):
    await task.step("wait", wait, effect=Effect.READ_ONLY)

@agent.task
async def poison(task):
    await wait()
    os._exit(1)

@agent.task
async def caller(task):
    await task.call("tools.poison")

@agent.task
async def stepper(task):
    async def call():
        await task.mesh.call("tools.poison")

    await task.step("call", call, effect=Effect.READ_ONLY)

@agent.task
async def undoable(task):
    await task.with_options(undo=str).step("wait", wait)
"""
TOOLS = """
import os
from hailwire import Agent, Effect
from shop import wait
agent = Agent("tools")

@agent.tool(effect=Effect.READ_ONLY)
async def poison() -> None:
    await wait()
    os._exit(1)
"""


@pytest.fixture
def shop(shell):
    (shell.folder / "shop.py").write_text(AGENT)
    (tries := shell.folder / "tries").touch()
    shell.connect = lambda: hw.connect(settings=Settings(data=shell.folder / ".hailwire"))
    shell.try_count = lambda: len(tries.read_text())
    shell.let_go = (shell.folder / "go").touch
    return shell


async def test_tasks_on_a_worker_elsewhere_are_neither_failed_nor_held_back(shop):
    server = await shop.serve()
    await shop.run_agents("shop.py")
    async with shop.connect() as mesh:
        runs = [await mesh.start("shop.innocent") for _ in range(2)]
        for death in range(1, MAX_TRIES + 1):
            await until(lambda: shop.try_count() >= 2 * death)  # noqa: B023
            server.kill()
            await server.status()
            server = await shop.serve("--grpc", server.grpc)
        shop.let_go()

    async with shop.connect() as mesh:
        for run in runs:
            await mesh.task(run.id).result()


async def test_a_task_that_keeps_killing_the_server_that_hosts_it_fails(shop):
    server = await shop.serve("shop.py")
    async with shop.connect() as mesh:
        run = await mesh.start("shop.poison")
    shop.let_go()
    await server.status()
    ports = "--grpc", server.grpc, "--http", server.http
    for _ in range(MAX_TRIES - 1):
        await shop.start("hailwire", "serve", *ports, "shop.py").status()

    await shop.serve("shop.py")
    async with shop.connect() as mesh:
        with pytest.raises(hw.TaskFailed, match="lost its worker 5 times with no progress"):
            await mesh.task(run.id).result()


@pytest.mark.parametrize(
    ("handler", "cause"),
    [("caller", r"hosts tools\.poison died 5 times"), ("stepper", "5 times with no progress")],
)
async def test_a_tool_that_keeps_killing_the_server_that_hosts_it_fails(shop, handler, cause):
    (shop.folder / "tools.py").write_text(TOOLS)
    server = await shop.serve("tools.py")
    await shop.run_agents("shop.py")
    async with shop.connect() as mesh:
        run = await mesh.start(f"shop.{handler}")
    shop.let_go()
    await server.status()
    ports = "--grpc", server.grpc, "--http", server.http
    for _ in range(MAX_TRIES):  # The first death is not counted.
        await shop.start("hailwire", "serve", *ports, "tools.py").status()

    await shop.serve("--grpc", server.grpc, "tools.py")
    async with shop.connect() as mesh:
        with pytest.raises(hw.TaskFailed, match=cause):
            await mesh.task(run.id).result()


async def test_a_cancel_that_waits_for_a_step_goes_on_to_undo_after_a_crash(shop):
    server = await shop.serve("shop.py")
    async with shop.connect() as mesh:
        run = await mesh.start("shop.undoable")
        await until(shop.try_count)
        await run.cancel()
    server.kill()
    await server.status()
    shop.let_go()

    await shop.serve("shop.py")
    async with shop.connect() as mesh:
        [prompt] = (await mesh.task(run.id).wait()).prompts
    assert prompt.kind == PROMPT_KIND_UNKNOWN_OUTCOME
