"""ModelService against each provider's stand-in: usage, errors and awkward histories."""

import json
from itertools import product

import pytest

import hailwire as hw
from hailwire.rpc import model_errors
from tests.providers.chat_completions import NewIdEachPiece, NoIndex, Ollama, WholeCallsAtIndexZero
from tests.providers.claude import Anthropic, Bedrock
from tests.providers.stand_in import KEY, OUTPUT_TOKENS, REASONING_TOKENS, Call, Reply
from tests.support.calls import ask

pytestmark = pytest.mark.slow

HI = {"role": "user", "text": "hi"}
TOOLS = [{"name": "look"}]
ERRORS = {
    "key": model_errors.KeyRefused,
    "credit": model_errors.NoCredit,
    "moderation": model_errors.Moderated,
    "context": model_errors.ContextTooLong,
    "unknown model": model_errors.UnknownModel,
    "rate": model_errors.RateLimited,
}


async def reply_to(mesh, *messages, **fields):
    *deltas, last = await ask(mesh, "ModelService/Chat", messages=messages, **fields)
    assert "".join(each.text_delta for each in deltas) == last.reply.message.text
    return last.reply


async def test_cached_and_reasoning_tokens_are_counted(mesh, stand_in):
    stand_in.will(Reply("Hello there."))

    reply = await reply_to(mesh, {"role": "system", "text": "Be brief. " * 50}, HI)

    assert (reply.message.text, reply.warning) == ("Hello there.", "")
    expected = {"input_tokens": stand_in.input_tokens, "output_tokens": OUTPUT_TOKENS}
    details = {"cached_tokens": stand_in.cached_tokens, "reasoning_tokens": REASONING_TOKENS}
    expected |= {name: details[name] for name in stand_in.counts}
    assert {name: getattr(reply.usage, name) for name in expected} == expected


async def test_errors_are_told_apart(mesh, stand_in):
    raised = {}
    for name in stand_in.errors():  # A rate limit comes last, since it holds up later calls.
        stand_in.otherwise = name
        with pytest.raises(hw.Error) as error:
            await reply_to(mesh, HI)
        assert KEY not in str(error.value)
        raised[name] = type(error.value)

    assert raised == {name: ERRORS[name] for name in raised}


async def test_a_bad_request_keeps_the_providers_reason(mesh, stand_in):
    stand_in.faults = lambda *_: iter(["The moon is in the wrong phase."])

    with pytest.raises(model_errors.BadModelRequest, match="The moon is in the wrong phase"):
        await reply_to(mesh, HI)


async def test_a_history_from_another_model_is_accepted(mesh, stand_in):
    call = {"id": "functions.look:0|elsewhere", "name": "look", "arguments_json": "{}"}
    history = [
        HI,
        {"role": "assistant", "text": "Hello."},
        {"role": "user", "text": "Look."},
        {"role": "assistant", "tool_calls": [call], "reasoning": "Hm."},
        {"role": "tool", "tool_call_id": call["id"], "text": ""},
    ]
    offers = [{}, {"tools": TOOLS}, {"tools": TOOLS, "forbids_tool_calls": True}]

    for offer, ending in product(offers, [[], [{"role": "user", "text": "Now sum up."}]]):
        assert (await reply_to(mesh, *history, *ending, **offer)).message.text == "none"

    assert stand_in.refusals == []


@pytest.mark.parametrize("kind", [Anthropic, Bedrock])
async def test_claude_goes_on_after_its_context_has_changed(mesh, stand_in):
    stand_in.will(Reply(calls=(Call("look", {}),)), Reply("A bird."))
    asked = (await reply_to(mesh, HI, tools=TOOLS)).message
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "text": "a bird"}

    reply = await reply_to(mesh, HI, asked, result, tools=[*TOOLS, {"name": "listen"}])

    assert reply.message.text == "A bird."


@pytest.mark.parametrize("kind", [NewIdEachPiece, NoIndex, WholeCallsAtIndexZero])
async def test_parallel_calls_are_read_from_odd_streams(mesh, stand_in):
    stand_in.will(Reply(calls=(Call("look", {"at": "sky"}), Call("look", {"at": "sea"}))))

    calls = (await reply_to(mesh, HI, tools=TOOLS)).message.tool_calls

    assert [(each.name, json.loads(each.arguments_json)) for each in calls] == [
        ("look", {"at": "sky"}),
        ("look", {"at": "sea"}),
    ]
    assert calls[0].id != calls[1].id


@pytest.mark.parametrize("kind", [Ollama])
@pytest.mark.parametrize("tokens", [4400, 20_000])
async def test_a_prompt_that_ollama_cut_is_reported(mesh, stand_in, tokens):
    reply = await reply_to(mesh, {"role": "user", "text": "the " * tokens})

    assert stand_in.cut_requests
    assert "OLLAMA_CONTEXT_LENGTH" in reply.warning
