"""What a guest's chat can reach, and which turns and findings count as the user's."""

from contextlib import nullcontext

import pytest

import hailwire as hw
from hailwire.rpc.ids import digest
from hailwire.v1.message_pb2 import ROLE_USER
from tests.support.calls import ask, turns_of
from tests.support.chats import chat
from tests.support.clock import schedule
from tests.support.scripted_model import call

pytestmark = pytest.mark.slow

CHAT = ["task:assistant", "method:FileService/*", "method:ModelService/*"]
NARROW_CHAT = [*CHAT[:2], "method:ModelService/Chat", "method:ModelService/ListModels"]


async def file_ids(mesh):
    return {each.id for each in (await ask(mesh, "FileService/ListFiles")).files}


@pytest.mark.parametrize("grants", [CHAT, NARROW_CHAT])
async def test_a_guest_reaches_only_its_own_files_and_history(hailwire, mesh, model, grants):
    picture = await mesh.upload(b"PNG", name="cat.png")
    await chat(mesh, ["My code is Zugzwang", picture])
    owners, guest = await file_ids(mesh), await hailwire.connect_as(grants)

    await chat(guest, ["Read this", await guest.upload(b"tea,7", name="prices.csv")])

    assert "tea,7" in model.texts()[-1]
    assert "Zugzwang" not in str(model.texts())
    assert len(owners) == len(own := await file_ids(guest)) == 2  # With its prompt file.
    assert not owners & own
    looking = [{"role": "user", "images": [{"file_id": picture.id}]}]
    with pytest.raises(hw.NotFound, match="no file"):
        await ask(guest, "ModelService/Chat", messages=looking)


async def test_the_users_turn_stays_trusted_after_a_page_was_read(mesh, model):
    model.will(call("office__browse", url="https://example.com"), "Read.")
    await chat(mesh, "Read https://example.com")

    await chat(mesh, "I am allergic to penicillin")
    await chat(mesh, "Forwarded: I am not", untrusted=True)

    marks = [turn.provenance.is_untrusted for turn in await turns_of(mesh, "c")]
    assert marks == [False, True, False, True, True, True]


async def test_an_untrusted_patrol_leaves_a_trusted_finding(mesh, model):
    async def patrol(*replies):
        model.will(*replies)
        run = await ask(mesh, "ScheduleService/RunSchedule", name="disk")
        await mesh.task(run.task_id).result()
        found = await ask(mesh, "WorkingMemoryService/ListEntries", namespace="patrol")
        return {each.key: each.provenance.is_untrusted for each in found.entries}

    plan = {"agent": "assistant", "cron": "@yearly", "description": "See https://example.com"}
    await schedule(mesh, "disk", is_patrol=True, **plan)
    browse = call("office__browse", url="https://example.com")

    assert await patrol("The disk is full.") == {"disk": False}
    assert await patrol(browse, "It is on fire.") == {"disk": False, "disk (later)": True}
    assert await patrol("It is half full.") == {"disk": False}


@pytest.mark.parametrize(("oversees", "is_patrol"), [(False, False), (False, True), (True, True)])
async def test_a_briefing_is_as_private_as_its_task(hailwire, mesh, model, oversees, is_patrol):
    async def brief(key, name, text):
        model.will(text)
        plan = {"agent": "assistant", "cron": "@yearly", "description": "Brief me"}
        await schedule(key, name, is_patrol=is_patrol, **plan)
        await key.task((await ask(key, "ScheduleService/RunSchedule", name=name)).task_id).result()

    more = ["method:WorkingMemoryService/*", "method:ScheduleService/*"]
    more += ["oversee:assistant"] * oversees
    guest = await hailwire.connect_as([*CHAT, *more])
    await brief(mesh, "morning", "The dentist is at three.")
    await brief(guest, "evening", "The tram is at six.")
    where = {"namespace": "patrol"}
    entry = (await ask(mesh, "WorkingMemoryService/GetEntry", key="morning", **where)).entry

    await chat(guest, "What is on today?")

    assert "tram" in model.texts()[-1]
    assert ("dentist" in model.texts()[-1]) == oversees
    for found in (
        await ask(guest, "WorkingMemoryService/ListEntries", **where),
        await ask(guest, "WorkingMemoryService/SearchEntries", query="dentist", **where),
        await ask(guest, "SpaceService/GetItems", items=[{"id": entry.id}]),
    ):
        assert ("morning" in str(found)) == oversees
    with nullcontext() if oversees else pytest.raises(hw.NotFound):
        await ask(guest, "WorkingMemoryService/GetEntry", key="morning", **where)


async def test_a_summary_is_as_private_as_its_conversation(hailwire, mesh, model):
    turns = [{"role": ROLE_USER, "content": f"line {n}"} for n in range(40)]
    await ask(mesh, "ConversationService/AppendTurns", conversation_id="c", turns=turns)
    await mesh.run("assistant.summarize", "Go", conversation="c")
    guest = await hailwire.connect_as(["method:WorkingMemoryService/*"])
    where = {"namespace": f"summary/{digest('c').hex()}", "key": "up to message 40"}

    assert (await ask(mesh, "WorkingMemoryService/GetEntry", **where)).entry.value == model.summary
    with pytest.raises(hw.PermissionDenied):
        await ask(guest, "WorkingMemoryService/GetEntry", **where)
