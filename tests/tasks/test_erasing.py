"""An erasure reaches a task's forks and labels."""

import pytest

from hailwire import Effect
from tests.support.calls import ask
from tests.support.journals import agent_of, journal, listed, parked

pytestmark = pytest.mark.slow

FACT = "Ada has a grey cat"


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request):
    return request.param


async def has(run, text):
    return any(text in str(each.entry) for each in await journal(run))


async def labels_of(mesh, run):
    return dict((await ask(mesh, "TaskService/GetTask", id=run.id)).task.labels)


async def test_erasing_a_task_reaches_its_forks_and_theirs(hailwire, mesh):
    async def work(task):
        await task.step("think", str, effect=Effect.READ_ONLY)

    await hailwire.run(agent_of(work))
    runs = [await mesh.start("a", "hush", labels={"customer": "ada"})]
    for _ in range(3):
        await runs[-1].result()
        runs.append(await runs[-1].fork("think"))
    source, deleted, fork, last = runs
    await last.result()
    await deleted.delete()

    await ask(mesh, "TaskService/ErasePayloads", id=last.id)
    assert [await has(each, "hush") for each in (source, fork, last)] == [True, True, False]
    await ask(mesh, "TaskService/ErasePayloads", id=source.id)

    assert not await has(fork, "hush")
    assert await labels_of(mesh, fork) == {}
    assert not await listed(mesh, labels={"customer": "ada"})


async def test_erasing_by_source_leaves_labels(hailwire, mesh):
    async def work(task):
        await task.step("read", task.cite, "item", effect=Effect.READ_ONLY)

    await hailwire.run(agent_of(work))
    await (run := await mesh.start("a", labels={"customer": "ada"})).result()

    await ask(mesh, "TaskService/ErasePayloads", id=run.id, source_ids=["item"])

    assert await labels_of(mesh, run) == {"customer": "ada"}


async def test_forgetting_a_fact_erases_only_the_labels_that_copy_it(hailwire, mesh):
    async def work(task):
        if not task.text:
            await task.call("search_memories", query="cat")
            await task.delegate("a", "child", labels={"about": FACT, "region": "eu"})

    await hailwire.run(agent_of(work))
    saved = await mesh.call("save_memory", content=FACT)
    await (run := await mesh.start("a")).result()
    assert await listed(mesh, labels={"about": FACT})

    await ask(mesh, "MemoryService/ForgetMemory", id=saved["memory"]["id"])

    assert not await listed(mesh, labels={"about": FACT})
    assert [dict(e.labels) for e in await listed(mesh, labels={"region": "eu"})] == [
        {"region": "eu"}
    ]
    assert not await has(run, FACT)


async def test_forgetting_a_conversation_erases_its_tasks_labels(hailwire, mesh):
    async def work(task):
        await task.ask("Well?")

    await hailwire.run(agent_of(work))
    gone, kept = [
        await parked(await mesh.start("a", conversation=name, labels={"customer": "ada"}))
        for name in "cd"
    ]

    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="c")

    assert await labels_of(mesh, gone) == {}
    assert [each.id for each in await listed(mesh, labels={"customer": "ada"})] == [kept.id]
