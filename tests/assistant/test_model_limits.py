"""How the assistant lives with a model's window, state, tiers and refusals."""

import json

import pytest

import hailwire as hw
from hailwire.assistant.inspection import model_calls
from hailwire.settings import Behaviour
from hailwire.v1.message_pb2 import Part
from tests.support.calls import exported, save, say
from tests.support.chats import chat
from tests.support.journals import journal, parked
from tests.support.scripted_model import call, chunk, refusal, stream

pytestmark = pytest.mark.slow
NO_CREDIT = refusal(400, "Your credit balance is too low to access the API")
FLAGGED = refusal(400, "The response was filtered", "content_filter")
FILES = [Part(raw=b"%d " % n * 7000, media_type="text/plain", filename=f"{n}") for n in range(6)]


def thinking(reasoning, text):
    return stream(chunk(reasoning_content=reasoning), chunk(content=text), chunk("stop"))


async def with_model(unstarted, *agents, **behaviour):
    return await (
        await unstarted.set(models={"usual": Behaviour(**behaviour)}).start(*agents)
    ).connect()


async def mine(mesh):
    return await (await mesh.start("assistant.dream", metadata={"passes": ["mining"]})).result()


async def test_a_large_window_gets_six_files_whole_in_two_turns(unstarted, model):
    mesh = await with_model(unstarted, context_tokens=400_000)

    assert (await chat(mesh, ["Read these", *FILES])).text == "none"
    await chat(mesh, "And again?")

    assert all(each.raw.decode() in str(model.texts(n)) for each in FILES for n in (0, 1))


async def test_a_small_window_fits_a_tool_turn_and_search_finds_the_rest(unstarted, office, model):
    mesh = await with_model(unstarted, office, context_tokens=4096)
    search = call("search_known_services", query="set timezone")
    model.will("Hello.", search, call("set_timezone", timezone_id="Asia/Tokyo"), "It is set.")

    await chat(mesh, "hi")
    result = await chat(mesh, "I live in Tokyo")

    assert result.text == "It is set."
    assert max(len(json.dumps(each)) for each in model.requests) < 3072 * 3.5
    assert "set_timezone" not in model.tools(0)
    assert "set_timezone" in model.tools(2)
    assert model.tools(2)[: len(model.tools(0))] == model.tools(0)
    shown = [[t.name for t in e.request.tools] for e in await model_calls(mesh, result.task.id)]
    assert shown == [model.tools(n) for n in (1, 2, 3)]


async def test_the_user_is_told_once_that_their_files_were_shortened(unstarted, office, model):
    mesh = await with_model(unstarted, office, context_tokens=4096)
    model.will(call("office__add", a=1, b=2), "Three.")

    result = await chat(mesh, ["Add these", *FILES])

    assert result.output.count("did not fit in the model's window of 4,096 tokens") == 1
    assert result.text == result.output
    assert (await chat(mesh, "Thanks")).text == "none"


async def test_an_answers_reasoning_is_kept_whole_until_it_is_forgotten(hailwire, mesh, model):
    secret = await save(mesh, 'My "locker" is Zugzwang 4417')
    reasoning = "hm " * 1000 + secret.content + " so" * 1000
    model.will(thinking(reasoning, "I know it."))
    first = await chat(mesh, "Do you know my locker?")
    await hailwire.restart()

    later = await chat(mesh, "Good")

    [made], [seen] = [list(await model_calls(mesh, each.task.id)) for each in (first, later)]
    assert made.reply.reasoning == reasoning
    assert seen.request.messages[2] == made.reply
    await mesh.call("forget_memory", id=secret.id)
    entries = [each.entry.SerializeToString() for each in await journal(mesh.task(first.task.id))]
    assert b"Zugzwang" not in await exported(mesh) + b"".join(entries)


async def test_small_talk_escalates_and_each_call_says_why(unstarted, office, model):
    models = {
        "quick": Behaviour(loop_prompt="Be quick."),
        "usual": Behaviour(loop_prompt="Be sure."),
    }
    started = await unstarted.set(llm_low_model_id="quick", models=models).start(office)
    mesh = await started.connect()
    model.will(*[call("office__add", a=1, b=2), "Three."] * 2)

    result = await chat(mesh, "hi")
    await chat(mesh, "Add", metadata={"tier": "low"})

    assert [each["model"] for each in model.requests] == ["quick", "usual", "quick", "quick"]
    assert "Be quick." in model.texts(0)[1]
    assert "Be sure." in model.texts(1)[1]
    assert [(e.tier, e.tier_reason) for e in await model_calls(mesh, result.task.id)] == [
        ("low", "the message is small talk"),
        ("balanced", "escalated, because the low tier called a tool"),
    ]


@pytest.mark.parametrize("answer", [NO_CREDIT, refusal(400, "Unknown parameter: seed")])
async def test_a_dream_keeps_its_input_while_every_request_is_refused(mesh, model, answer):
    await say(mesh, "c", {"content": "I keep axolotls"})
    model.otherwise = answer
    for _ in range(5):
        with pytest.raises(hw.TaskFailed):
            await mine(mesh)
    model.otherwise = '{"save": []}'
    model.requests.clear()

    await mine(mesh)

    assert "axolotls" in model.texts()[-1]


async def test_input_that_is_itself_refused_does_not_stop_dreams_for_good(mesh, model):
    await say(mesh, "c", {"content": "I keep axolotls"})
    model.otherwise = lambda body: FLAGGED if "axolotls" in str(body) else '{"save": []}'

    assert [bool((await mine(mesh)).value) for _ in range(5)] == [True] * 4 + [False]


async def test_an_unattended_job_waits_for_credit(mesh, model):
    model.will(NO_CREDIT, "Good morning.")
    run = await mesh.start("assistant", "Brief me", unattended=True)
    await parked(run)
    assert len(model.requests) == 1

    await run.answer("Topped up")

    assert (await run.result()).text == "Good morning."


async def test_a_moderated_message_does_not_spoil_its_conversation(mesh, model):
    model.otherwise = lambda body: FLAGGED if "axolotls" in str(body) else "Fine."
    with pytest.raises(hw.TaskFailed):
        await chat(mesh, "About axolotls")

    assert (await chat(mesh, "Something else")).text == "Fine."
