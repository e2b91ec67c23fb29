"""The stand-ins refuse bad requests, so a chat that passes them has proved something."""

import httpx
import pytest

from tests.providers import chat_completions as chat
from tests.providers.claude import Anthropic, Bedrock
from tests.providers.gemini import Gemini
from tests.providers.responses import OpenAIResponses
from tests.providers.stand_in import KEY, Call, Reply

HEADERS = {"authorization": f"Bearer {KEY}", "anthropic-version": "2023-06-01"}
HEADERS |= dict.fromkeys(("x-api-key", "api-key", "x-goog-api-key"), KEY)
PATHS = {
    Gemini: f"/v1beta/models/{Gemini.model}:streamGenerateContent",
    Bedrock: f"/model/{Bedrock.model}/converse-stream",
    chat.Azure: chat.Azure.endpoint,
}
FIRST = Reply(calls=(Call("look", {}, "abcdefghi"),), thought="Hm.", signature="c2lnbmVk")
HI = {"role": "user", "content": "hi"}
CHOICE = {"type": "object", "anyOf": [{"required": ["a"]}]}
BARE_ARRAY = {"type": "object", "properties": {"a": {"type": "array"}}}


def after_call(*more, call_id="abcdefghi", **fields):
    call = {"role": "assistant", "tool_calls": [{"id": call_id}]} | fields
    messages = [HI, call, {"role": "tool", "tool_call_id": call_id}, *more]
    return {"messages": messages, "tools": [function({"type": "object"})]}


def function(schema):
    return {"function": {"name": "look", "parameters": schema}}


def after_thinking(thought="Hm.", **fields):
    thinking = {"type": "thinking", "thinking": thought, "signature": FIRST.signature}
    return {"messages": [HI, {"role": "assistant", "content": [thinking]}, HI]} | fields


def gemini_turn(results=1, **fields):
    call = {"role": "model", "parts": [{"functionCall": {}} | fields]}
    return {"contents": [call, {"role": "user", "parts": [{"functionResponse": {}}] * results}]}


def opening(kind):
    if kind is Gemini:
        return {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}
    if kind is Bedrock:
        return {"messages": [{"role": "user", "content": [{"text": "hi"}]}]}
    if kind is OpenAIResponses:
        return {"model": kind.model, "input": [HI]}
    return {"model": kind.model, "messages": [HI]} | (
        {"max_tokens": 9} if kind is Anthropic else {}
    )


async def post(stand_in, fields=None, path=None, headers=HEADERS):
    kind, transport = type(stand_in), httpx.ASGITransport(stand_in.app)
    async with httpx.AsyncClient(transport=transport, base_url="http://stand-in") as client:
        path = path or PATHS.get(kind, kind.route)
        return await client.post(path, json=opening(kind) | (fields or {}), headers=headers)


REASONING = {"type": "reasoning", "id": "rs_1"}
TOOL_USE = {"role": "assistant", "content": [{"toolUse": {"toolUseId": "a", "input": {}}}]}


@pytest.mark.parametrize(
    ("kind", "fields", "reason"),
    [
        (chat.OpenAIChat, {"max_tokens": 9}, "max_completion_tokens"),
        (chat.OpenAIChat, {"tools": [function(CHOICE)]}, "at the top level"),
        (chat.Azure, {"tools": [function(BARE_ARRAY)]}, "missing items"),
        (chat.Ollama, {"messages": after_call()["messages"][:2]}, "No tool output"),
        (chat.Groq, after_call(reasoning_content="Hm."), "'reasoning_content' is unsupported"),
        (chat.Cerebras, after_call(reasoning_content="Hm."), "'reasoning_content' is unsupported"),
        (chat.DeepSeek, after_call(), "must be passed back"),
        (chat.DeepSeek, after_call(reasoning_content="H"), "must be passed back"),
        (chat.DeepSeek, {"response_format": {"type": "json_schema"}}, "unavailable"),
        (chat.Mistral, after_call(HI), "'user' after role 'tool'"),
        (chat.Mistral, after_call(call_id="call_1"), "length of 9"),
        (chat.Mistral, {"stream_options": {}}, "'stream_options' is unsupported"),
        (chat.OpenRouter, after_call(), "thought_signature"),
        (OpenAIResponses, {"input": [REASONING, HI], "store": False}, "not persisted"),
        (OpenAIResponses, {"input": [REASONING, HI]}, "required following item"),
        (OpenAIResponses, {"tools": [{"name": "a", "parameters": BARE_ARRAY}]}, "missing items"),
        (Anthropic, {"tools": [{"name": "a", "input_schema": CHOICE}]}, "at the top level"),
        (Anthropic, after_thinking("Edited."), "Invalid `signature`"),
        (Anthropic, after_thinking(system="Changed."), "bound to a different conversation"),
        (Bedrock, {"messages": [TOOL_USE]}, "toolConfig field must be defined"),
        (Bedrock, {"messages": [{"role": "user", "content": [{"text": ""}]}]}, "non-empty"),
        (Gemini, gemini_turn(), "missing a thought_signature"),
        (Gemini, gemini_turn(thoughtSignature="b3RoZXI="), "Corrupted"),
        (Gemini, gemini_turn(2, thoughtSignature=FIRST.signature), "number of function response"),
    ],
)
async def test_a_request_that_breaks_a_rule_is_refused(kind, fields, reason):
    stand_in = kind()
    stand_in.will(FIRST)
    assert (await post(stand_in)).status_code == 200

    response = await post(stand_in, fields)

    assert response.status_code == 400
    assert reason in response.text


@pytest.mark.parametrize("kind", [Anthropic, Gemini, chat.Azure])
async def test_a_key_in_the_wrong_header_is_refused(kind):
    response = await post(kind(), headers={"authorization": f"Bearer {KEY}"})

    assert response.content == kind().errors()["key"].body


async def test_azure_needs_its_api_version():
    response = await post(chat.Azure(), path=chat.Azure.endpoint.partition("?")[0])

    assert response.status_code == 404
