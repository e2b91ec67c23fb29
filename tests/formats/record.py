"""Writes `tests/formats/NAME.zip`: the data folder of a server that was killed in mid-work.

Run `python -m tests.formats.record NAME` once for each release, with that release of Hailwire
installed. Every later version must open the folder. Its keys guard nothing else.
"""

import asyncio
import multiprocessing
import os
import signal
import sys
import tempfile
import zipfile
from pathlib import Path

from hailwire.v1.conversation_pb2 import Turn
from tests.formats.agents import ledger_agent, shop_agent
from tests.support.calls import ask
from tests.support.installation import Installation
from tests.support.journals import parked
from tests.support.programs import until
from tests.support.scripted_model import ScriptedModel, call
from tests.support.web import web_server


async def store_items(mesh):
    cat = (await mesh.call("save_memory", content="Ada has a cat"))["memory"]["id"]
    await mesh.call("update_memory", id=cat, content="Ada has a grey cat")
    await mesh.call("save_triple", subject="Ada", predicate="has", object="cat", source_ids=[cat])
    await mesh.call("save_skill", name="tea", summary="Brew tea", body="Boil water.")
    await mesh.call("add_rule", text="Be brief")
    turns = [Turn(content="Hello")]
    await ask(mesh, "ConversationService/AppendTurns", conversation_id="c", turns=turns)
    await mesh.upload(b"a,b", name="table.csv")
    never_due = {"name": "far", "agent": "shop", "local_time": "2999-01-01T00:00Z"}
    await ask(mesh, "ScheduleService/SaveSchedule", **never_due)


async def queue_events(mesh):
    async with ledger_agent([]).serve(mesh):
        pass
    await mesh.publish("orders.created", {"id": 7}, id="first")
    await mesh.publish("orders.noted", Turn(content="Fragile"), id="second")
    await mesh.publish("orders.paid", "€5", id="third")


async def start(mesh, handler, text=None):
    """The tests find each task by its conversation."""
    return await mesh.start(f"shop.{handler}", text or handler, conversation=text or handler)


async def answer(run, question, text="yes"):
    """Answers one question, and waits until the task has gone on and parked again."""

    async def prompt():
        prompts = (await parked(run)).prompts
        return next((each for each in prompts if each.message.parts[0].text == question), None)

    await run.answer(text, (await until(prompt)).id)
    await run.wait()
    await parked(run)


async def park_tasks_before_the_patch(mesh):
    async with shop_agent([], has_patch=False).serve(mesh):
        runs = [await start(mesh, "rounds", each) for each in ("unpatched", "straddling")]
        for run in runs:
            await answer(run, "Round 1?")
    return runs[-1]


async def park_tasks(mesh, straddling):
    await answer(straddling, "Round 2?")
    await answer(await start(mesh, "rounds", "patched"), "Round 1?")
    await parked(await start(mesh, "order", "tea"))
    await answer(await start(mesh, "gather"), "Ship b?", "early")
    await parked(await start(mesh, "group"))
    for handler in ("approval", "timeout", "parent", "output", "values", "caught", "stalled"):
        await (run := await start(mesh, handler)).wait()
        await parked(run)


async def park_assistant(mesh, model):
    model.will(call("shop__look_up", name="ada"), call("shop__send", to="ada@example.com"))
    await (run := await mesh.start("assistant", "Mail Ada", conversation="assistant")).wait()
    await parked(run)


async def work_until_killed(data):
    model = ScriptedModel()
    shop = shop_agent([], mid_transfer=lambda: os.kill(os.getpid(), signal.SIGKILL))
    async with web_server(lambda _: model.app) as url, asyncio.timeout(60):
        # A dream would be due hours later, so what the tests find would depend on the date.
        settings = {"llm_endpoint": f"{url}/v1", "llm_model_id": "usual", "dream_hours": 0}
        async with Installation(data, **settings) as hailwire:
            mesh = await (await hailwire.start()).connect()
            await queue_events(mesh)
            straddling = await park_tasks_before_the_patch(mesh)
            await hailwire.run(shop)
            await store_items(mesh)
            await park_tasks(mesh, straddling)
            await park_assistant(mesh, model)
            await parked(await start(mesh, "sleep"))  # Last, or it could end before the kill.
            await (await start(mesh, "killed")).result()


def serve(data):
    asyncio.run(work_until_killed(data))


def main():
    with tempfile.TemporaryDirectory() as scratch:
        server = multiprocessing.get_context("spawn").Process(target=serve, args=[Path(scratch)])
        server.start()
        server.join()
        if server.exitcode != -signal.SIGKILL:
            sys.exit("the server ended before its last step")
        path = Path(__file__).with_name(f"{sys.argv[1]}.zip")
        with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
            for file in sorted(Path(scratch).rglob("*")):
                archive.write(file, file.relative_to(scratch))


if __name__ == "__main__":
    main()
