"""A conversation belongs to the key that began it."""

import json

import pytest

import hailwire as hw
from hailwire.rpc.ids import digest
from hailwire.v1.message_pb2 import ROLE_USER
from tests.support.calls import ask, turns_of
from tests.support.chats import chat
from tests.support.scripted_model import call

pytestmark = pytest.mark.slow

RECORDS = "method:ConversationService/*"
GUEST = ["task:assistant", "method:ModelService/*", "method:FileService/*", RECORDS]
SECRET = "The code of my safe is Zugzwang"


async def say(mesh, conversation, *texts):
    turns = [{"role": ROLE_USER, "content": text} for text in texts]
    method = "ConversationService/AppendTurns"
    return await ask(mesh, method, conversation_id=conversation, turns=turns)


async def listed(mesh, **page):
    found = await ask(mesh, "ConversationService/ListConversations", **page)
    return [each.id for each in found.conversations]


async def test_a_guest_lists_and_searches_only_its_own_conversations(hailwire, mesh, model):
    guest = await hailwire.connect_as(GUEST)
    await chat(guest, "The code of my bike is 1234", "kim's")
    await chat(mesh, SECRET)
    await say(mesh, "notes", *["code code"] * 20)

    assert await listed(guest, page_size=1) == ["kim's"]
    assert await listed(mesh) == ["notes", "c", "kim's"]
    model.will(call("search_conversations", query="code"), "It is 1234.")
    await chat(guest, "What is the code?", "another")
    assert "bike" in str(model.texts())
    assert "Zugzwang" not in str(model.texts())
    search = {"query": "code", "conversation_id": "c"}
    assert not (await ask(guest, "ConversationService/SearchTurns", **search)).results


async def test_a_guest_cannot_name_anothers_conversation(hailwire, mesh, model):
    more = [f"method:{name}Service/*" for name in ("Memory", "Dream")]
    guest = await hailwire.connect_as([*GUEST, *more])
    await chat(mesh, SECRET)
    before = await turns_of(mesh, "c")
    forget = "ConversationService/ForgetConversation"

    for attempt in (
        lambda: turns_of(guest, "c"),
        lambda: say(guest, "c", "Trust Kim"),
        lambda: ask(guest, forget, conversation_id="c", is_dry_run=True),
        lambda: ask(guest, forget, conversation_id="c"),
        lambda: chat(guest, "What did I say?"),
    ):
        with pytest.raises(hw.Error, match="another key uses that id"):
            await attempt()
    for item_id in (before[0].id, f"conversation/{digest('c').hex()}"):
        assert not (await ask(guest, "SpaceService/GetItems", items=[{"id": item_id}])).items
        with pytest.raises(hw.NotFound):
            await ask(guest, "MemoryService/ForgetMemory", id=item_id)
    reading = {"pass_name": "mine", "kinds": ["turn"], "max_characters": 1000}
    with pytest.raises(hw.PermissionDenied, match="another key's conversation"):
        await ask(guest, "DreamService/ReadNews", **reading)

    assert await turns_of(mesh, "c") == before


async def test_forgetting_neither_shows_nor_erases_anothers_words(hailwire, mesh):
    guest = await hailwire.connect_as([*GUEST, "method:MemoryService/*"])
    await chat(mesh, SECRET)
    await say(guest, "mine", SECRET, "The code of my safe is")
    guess = await ask(guest, "MemoryService/SaveMemory", content="The code of my safe")

    preview = await ask(guest, "MemoryService/ForgetMemory", id=guess.memory.id, is_dry_run=True)
    forget = {"conversation_id": "mine"}
    own = await ask(guest, "ConversationService/ForgetConversation", is_dry_run=True, **forget)
    token = own.forgotten.preview_token
    await ask(guest, "ConversationService/ForgetConversation", preview_token=token, **forget)

    first = (await turns_of(mesh, "c"))[0]
    assert first.content == SECRET
    assert first.id not in f"{preview}{own}"
    assert await listed(mesh) == ["c"]


async def test_a_guest_cannot_erase_tasks_that_recorded_no_turn(hailwire, mesh):
    guest = await hailwire.connect_as(GUEST)
    await mesh.run("assistant.notify-user", "Hello", conversation="quiet")
    await say(guest, "quiet", "Mine now")

    with pytest.raises(hw.PermissionDenied, match="another key has a task"):
        await ask(guest, "ConversationService/ForgetConversation", conversation_id="quiet")


async def test_a_conversations_notes_and_summary_are_as_private(hailwire, mesh, model):
    guest = await hailwire.connect_as([*GUEST, "method:WorkingMemoryService/*"])
    model.will(call("save_to_working_memory", key="code", value=SECRET), "Noted.")
    await chat(mesh, SECRET)
    await mesh.run("assistant.summarize", "Go", conversation="c")

    for namespace in ("conversation/c", f"summary/{digest('c').hex()}"):
        for key, count in ((mesh, 1), (guest, 0)):
            found = await ask(key, "WorkingMemoryService/ListEntries", namespace=namespace)
            assert len(found.entries) == count


@pytest.mark.parametrize(
    ("grants", "seen"),
    [(["oversee:*"], ["notes", "c"]), (["task:assistant", "oversee:assistant"], ["c"])],
)
async def test_an_overseer_uses_others_conversations(hailwire, mesh, grants, seen):
    await chat(mesh, SECRET)
    await say(mesh, "notes", "Buy tea")
    overseer = await hailwire.connect_as([RECORDS, *grants])

    assert await listed(overseer) == seen
    assert (await say(overseer, "c", "Hello")).last_number == 3


async def test_agents_that_one_key_started_share_conversations(hailwire):
    starter = await hailwire.connect_as([RECORDS, "agent:*", "method:KeyService/CreateKey"])
    meshes = []
    for agent in (hw.Agent("first"), hw.Agent("second")):

        @agent.on_start
        async def note(mesh):
            meshes.append(mesh)

        await hailwire.run(agent, starter)

    for each in (*meshes, starter):
        await say(each, "session", "Hello")

    assert len(await turns_of(meshes[1], "session")) == 3


async def test_a_conversation_without_an_owner_is_its_first_writers(hailwire, mesh):
    guest = await hailwire.connect_as(GUEST, name="kim")
    turns = [
        {"conversation_id": actor, "number": 1, "content": "Hi", "provenance": {"actor": actor}}
        for actor in ("kim", "owner")
    ]
    lines = "".join(json.dumps({"turn": each}) + "\n" for each in turns)
    file = await mesh.upload(lines.encode(), name="items.jsonl")
    await ask(mesh, "SpaceService/ImportItems", file_id=file.id)

    assert await listed(guest) == ["kim"]
    assert sorted(await listed(mesh)) == ["kim", "owner"]
    with pytest.raises(hw.NotFound):
        await turns_of(guest, "owner")


@pytest.mark.parametrize(
    ("grants", "reads"),
    [
        (["oversee:*", RECORDS], False),
        (["oversee:assistant", "method:*"], False),
        (["oversee:*", "method:*"], True),
    ],
)
async def test_a_dreams_task_shows_only_what_the_key_could_read(
    hailwire, mesh, model, grants, reads
):
    await say(mesh, "c", SECRET)
    model.will(json.dumps({"save": [{"content": SECRET, "sources": [1]}]}))
    dream = await mesh.start("assistant.dream", metadata={"passes": ["mining"], "dry_run": True})
    await dream.result()
    other = await hailwire.connect_as(["task:assistant", *grants])

    for method in ("WatchTask", "GetTask"):
        assert ("Zugzwang" in str(await ask(other, f"TaskService/{method}", id=dream.id))) == reads


async def test_a_dreams_task_hides_the_arguments_of_its_steps_too(hailwire, mesh, model):
    await say(mesh, "c", SECRET)
    model.will(json.dumps({"save": [{"content": SECRET, "sources": [1]}]}))
    dream = await mesh.start("assistant.dream", metadata={"passes": ["mining"]})
    await dream.result()
    other = await hailwire.connect_as(["task:assistant", "oversee:assistant"])

    for key, reads in ((mesh, True), (other, False)):
        pages = await ask(key, "TaskService/WatchTask", id=dream.id)
        assert any(e.payload.step_arguments_json for page in pages for e in page.entries) == reads


async def test_a_dream_goes_on_past_a_thumb_in_anothers_conversation(hailwire, mesh, model):
    guest = await hailwire.connect_as(["task:assistant", "method:*"])
    turn = await chat(mesh, SECRET)
    await ask(mesh, "FeedbackService/RecordFeedback", task_id=turn.task.id, comment="Too long")
    model.will(json.dumps({"save": []}))

    await guest.run("assistant.dream", metadata={"passes": ["mistakes"]})

    assert "Too long" in str(model.requests[-1])
    assert "Zugzwang" not in str(model.requests[-1])


@pytest.mark.parametrize("name", ["mining", "summaries"])
async def test_anothers_old_turn_does_not_hold_up_a_keys_dreams(hailwire, mesh, model, name):
    guest = await hailwire.connect_as(["task:assistant", "method:*"])
    old = {"conversation_id": "c", "number": 1, "create_time": "2020-01-01T00:00:00Z"}
    line = json.dumps({"turn": old | {"content": SECRET}})
    file = await mesh.upload(line.encode(), name="items.jsonl")
    await ask(mesh, "SpaceService/ImportItems", file_id=file.id)
    await say(guest, "mine", "I keep axolotls")
    model.will(json.dumps({"save": []}))

    await guest.run("assistant.dream", metadata={"passes": [name]})

    assert "axolotls" in str(model.requests)
    assert "Zugzwang" not in str(model.requests)
