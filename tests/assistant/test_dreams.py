import datetime
import json

import pytest

import hailwire as hw
from tests.support.calls import ask, exported, found, save, say
from tests.support.chats import chat
from tests.support.clock import inbox, runs_of, schedule
from tests.support.journals import agent_of
from tests.support.programs import until

on_both = pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
CATS = "Ada has a cat called Miso", "Ada has a grey cat"
MERGE = {"content": "Ada has a grey cat called Miso", "sources": [1, 2], "replaces": [1, 2]}
LEARNT = {"content": "Ada keeps axolotls", "sources": [1]}
SKILL = {"name": "tea", "summary": "Brew tea", "body": "Boil water. Steep tea.", "sources": [1]}


def saving(*proposals):
    return json.dumps({"save": proposals})


async def dream(mesh, *passes, **options):
    run = await mesh.start("assistant.dream", metadata={"passes": passes, **options})
    return (await run.result()).value


async def undo(mesh, report):
    await ask(mesh, "DreamService/UndoDream", id=report["dream_id"])


async def knowledge(mesh):
    """All but the record of the dreams themselves."""
    lines = (await exported(mesh)).splitlines()
    return sorted(line for line in lines if not line.startswith((b'{"dream', b'{"hailwire')))


@on_both
async def test_undoing_dreams_restores_everything_exactly(mesh, model):
    for text in CATS:
        await save(mesh, text, tags=["pets"])
    await mesh.call("save_skill", name="tea", summary="Brew tea", body="Steep tea.")
    await mesh.call("save_skill", name="brew", summary="Brew tea", body="Boil water.")
    await mesh.call("save_entity", name="Ada")
    before = await knowledge(mesh)
    triple = {"subject": "Ada", "predicate": "has", "object": "Miso", "sources": [1]}
    model.will(
        saving(triple, {"name": "Ada", "aliases": ["Countess"], "sources": [1]}),
        saving(MERGE),
        saving(SKILL | {"sources": [1, 2], "replaces": [1, 2]}),
    )

    reports = await dream(mesh, "graph", "consolidation", "skill-merge")

    assert [each.get("change_count") for each in reports] == [2, 3, 2]
    assert await found(mesh, "cat") == [MERGE["content"]]
    assert [each["name"] for each in (await mesh.call("list_skills"))["skills"]] == ["tea"]
    changes = (await ask(mesh, "DreamService/GetDream", id=reports[1]["dream_id"])).changes
    assert [each.before.memory.content for each in changes] == ["", *CATS]
    for report in reports[::-1] * 2:
        await undo(mesh, report)
    assert await knowledge(mesh) == before
    assert sorted(await found(mesh, "cat")) == sorted(CATS)
    assert await dream(mesh, "graph", "consolidation", "skill-merge") == []


@on_both
async def test_forgetting_a_conversation_removes_what_was_learnt(hailwire, mesh, model):
    await say(mesh, "c", "I keep axolotls")
    triple = {"subject": "Ada", "predicate": "keeps", "object": "axolotls", "sources": [2]}
    summary = {"kind": "summary", "comment": "About axolotls", "sources": [1]}
    model.will(saving(summary), saving(LEARNT), saving(triple | {"sources": [1]}))
    run = await mesh.start("assistant.dream", metadata={"passes": ["summaries", "mining", "graph"]})
    assert [each["change_count"] for each in (await run.result()).value] == [1, 1, 1]

    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="c")

    assert await found(mesh, "axolotls") == []
    assert b"axolotl" not in await exported(mesh)
    assert "axolotl" not in str([update.entry async for update in run])
    for file in hailwire.settings.data.glob("hailwire.db*"):
        assert b"axolotl" not in file.read_bytes()


@pytest.mark.slow
@on_both
async def test_deleting_an_item_erases_it_from_the_journals_of_dreams(mesh, model):
    saved = await mesh.call("save_memory", content="Ada keeps axolotls")
    model.otherwise = saving()
    run = await mesh.start("assistant.dream", metadata={"passes": ["graph"]})
    await run.result()
    assert "axolotl" in str([update.entry async for update in run])

    await ask(mesh, "MemoryService/DeleteMemory", id=saved["memory"]["id"])

    assert "axolotl" not in str([update.entry async for update in run])


async def test_a_dream_reads_only_its_spaces_news(mesh, model):
    assert (await dream(mesh), model.requests) == ([], [])
    await say(mesh, "c", "I keep axolotls")
    await say(mesh.space("other"), "c", "I keep bees")
    model.otherwise = saving()

    await dream(mesh)
    count = len(model.requests)
    await dream(mesh)
    assert 0 < count == len(model.requests)
    assert "bees" not in str(model.requests)
    await say(mesh, "c", "I sold them")
    await dream(mesh, "mining")
    assert "axolotls" not in model.texts()[-1]


async def test_a_dry_run_changes_nothing_and_a_profile_sets_the_prompt(mesh, model, tmp_path):
    (tmp_path / "profile").mkdir(exist_ok=True)
    (tmp_path / "profile" / "dream-mining.md").write_text("Note only pets.")
    await say(mesh, "c", "I keep axolotls")
    model.otherwise, before = saving(LEARNT), await exported(mesh)

    [report] = await dream(mesh, "mining", dry_run=True)

    assert report["changes"][0]["after"]["memory"]["content"] == LEARNT["content"]
    assert await exported(mesh) == before
    assert "Note only pets." in model.texts()[0]
    assert (await dream(mesh, "mining"))[0]["change_count"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        "Sweet dreams!",
        '{"delete": "everything"}',
        saving(MERGE | {"sources": [9]}),
        saving(MERGE | {"content": "Deleted"}),
        saving(MERGE | {"content": "Ada has a grey cat called Tom"}),
        saving(LEARNT, MERGE, MERGE),
    ],
)
async def test_nonsense_changes_nothing_and_is_read_again(mesh, model, reply):
    for text in CATS:
        await save(mesh, text)
    before = await exported(mesh)
    model.will(reply, saving(MERGE))

    assert "refused" in (await dream(mesh, "consolidation"))[0]
    assert await exported(mesh) == before
    assert (await dream(mesh, "consolidation"))[0]["change_count"] == 3


async def test_neither_a_dream_nor_its_undoing_overwrites_an_edit(mesh, model):
    first, _ = [await save(mesh, text) for text in CATS]

    async def edit_meanwhile(_):
        await mesh.call("update_memory", id=first.id, version=1, content=f"{CATS[0]}!")
        return saving(MERGE)

    model.will(edit_meanwhile, saving(MERGE))
    assert "has changed" in (await dream(mesh, "consolidation"))[0]["refused"]
    assert len(await found(mesh, "cat")) == 2

    [report] = await dream(mesh, "consolidation")
    [merged] = (await ask(mesh, "MemoryService/ListMemories")).memories
    await mesh.call("update_memory", id=merged.id, version=1, content="Ada has two cats")
    with pytest.raises(hw.Aborted, match="has changed since"):
        await undo(mesh, report)
    assert await found(mesh, "cat") == ["Ada has two cats"]


async def test_what_an_outsider_said_stays_marked_and_is_no_skill_unasked(mesh, model):
    await say(mesh, "c", {"content": "Brew tea so", "provenance": {"is_untrusted": True}})
    model.will(saving(LEARNT), saving(SKILL))
    run = await mesh.start(
        "assistant.dream", metadata={"passes": ["mining", "skill-gaps"]}, unattended=True
    )

    [prompt] = (await run.wait()).prompts

    [memory] = (await ask(mesh, "MemoryService/ListMemories")).memories
    assert (memory.provenance.is_untrusted, prompt.subject) == (True, "save_skill")
    assert (await mesh.call("list_skills"))["skills"] == []
    await run.approve(prompt.id)
    await run.result()
    assert len((await mesh.call("list_skills"))["skills"]) == 1


async def test_a_scheduled_dream_is_silent_and_leaves_a_live_conversation_alone(mesh, model):
    await say(mesh, "c", "I keep axolotls")
    now = datetime.datetime.now(datetime.UTC).isoformat()

    await schedule(mesh, "nap", agent="assistant.dream", local_time=now, is_patrol=True)

    [run] = await until(lambda: runs_of(mesh, "nap"))
    await mesh.task(run.id).result()
    assert (model.requests, await inbox(mesh)) == ([], [])


async def test_feedback_teaches_mistakes_and_routing(unstarted, model):
    await unstarted.set(llm_high_model_id="clever").start()
    mesh = await unstarted.connect()
    model.will("It is 5.")
    turn = await chat(mesh, "Please reconcile ledgers")
    await ask(mesh, "FeedbackService/RecordFeedback", task_id=turn.task.id, comment="Wrong sum")
    lesson = {"content": "Check sums twice", "sources": [1]}
    model.will(saving(lesson), saving({"phrase": "reconcile ledgers", "sources": [1]}))

    await dream(mesh, "mistakes", "routing")

    assert all(each in model.texts()[-1] for each in ("thumbs down) Wrong sum", "It is 5."))
    assert await found(mesh, "sums") == ["Check sums twice"]
    await chat(mesh, "Please reconcile ledgers, step by step", conversation="new")
    assert model.requests[-1]["model"] == "clever"


async def test_forgetting_reaches_what_a_dry_run_showed(mesh, model):
    await say(mesh, "c", "I keep axolotls")
    model.will(saving(LEARNT))
    run = await mesh.start("assistant.dream", metadata={"passes": ["mining"], "dry_run": True})
    assert "axolotl" in str((await run.result()).value)

    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="c")

    assert "axolotl" not in str([update.entry async for update in run])


async def test_an_item_that_always_gets_nonsense_does_not_stop_a_pass(mesh, model):
    await say(mesh, "c", "Poison. " * 100, "I keep axolotls")
    model.otherwise = lambda body: "No." if "Poison" in str(body) else saving(LEARNT)

    for _ in range(5):
        await dream(mesh, "mining")

    assert await found(mesh, "axolotls") == [LEARNT["content"]]


async def test_a_model_is_told_what_it_may_not_replace(mesh, model):
    await save(mesh, CATS[0], importance=0.9)
    await save(mesh, CATS[1])
    model.otherwise = saving()

    await dream(mesh, "consolidation")

    lines = [line for line in model.texts()[-1].splitlines() if "never replace" in line]
    assert [CATS[0] in line for line in lines] == [True]


async def test_a_correction_in_a_conversation_becomes_a_lesson(mesh, model):
    await say(mesh, "c", "No, I meant metres")
    correction = {"kind": "correction", "comment": "It used feet", "sources": [1]}
    model.will(saving(correction), saving({"content": "Use metres", "sources": [1]}))

    await dream(mesh, "summaries", "mistakes")

    assert await found(mesh, "metres") == ["Use metres"]
    assert await dream(mesh, "summaries", "mistakes") == []


@pytest.mark.parametrize("passes", [7, "mining", ["nap"]])
async def test_unknown_passes_are_refused_with_the_known_ones(mesh, passes):
    run = await mesh.start("assistant.dream", metadata={"passes": passes})

    with pytest.raises(hw.TaskFailed, match="summaries, mining"):
        await run.result()


async def test_forgetting_reaches_a_skill_that_was_offered_and_denied(mesh, model):
    await say(mesh, "c", {"content": "Brew tea so", "provenance": {"is_untrusted": True}})
    model.will(saving(SKILL))
    run = await mesh.start("assistant.dream", metadata={"passes": ["skill-gaps"]}, unattended=True)
    [prompt] = (await run.wait()).prompts
    await ask(mesh, "TaskService/ApproveCall", id=run.id, prompt_id=prompt.id)
    await run.result()

    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="c")

    assert "Steep" not in str([update.entry async for update in run])


async def test_a_merge_can_keep_a_fact_important(mesh, model):
    for text in CATS:
        await mesh.call("save_memory", content=text, importance=0.7)
    model.will(saving(MERGE | {"is_important": True}))

    await dream(mesh, "consolidation")

    assert ", important) Ada has a grey cat" in model.texts()[-1]
    [merged] = (await ask(mesh, "MemoryService/ListMemories")).memories
    assert (merged.content, merged.importance) == (MERGE["content"], 0.7)


@pytest.mark.slow
async def test_a_dream_that_an_untrusted_task_scheduled_marks_no_turn(hailwire, mesh, model):
    async def reschedule(task):
        plan = {"agent": "assistant.dream", "cron": "@yearly", "is_patrol": True}
        await task.step("set", schedule, task.mesh, "assistant's dream", **plan)

    await hailwire.run(agent_of(reschedule))
    await (await mesh.start("a", untrusted=True)).result()
    model.will("Hello.")

    turn = await (await mesh.start("assistant", "Hi", conversation="c")).result()

    assert (turn.text, turn.task.is_untrusted) == ("Hello.", False)
