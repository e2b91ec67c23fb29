"""Side requests, and chats with the assistant."""

import json

import openai
import pytest

from tests.support.calls import ask
from tests.support.openai_chats import (
    RETRIEVED,
    FrontEnd,
    approve,
    complete,
    system,
    tasks_of,
    user,
)
from tests.support.scripted_model import ScriptedModel, call, refusal
from tests.support.web import web_server

pytestmark = pytest.mark.slow

HISTORY = "\n<chat_history>\nUSER: pay Ada\nASSISTANT: Paid.\n</chat_history>"
TITLE = f"### Task:\nGenerate a concise title summarizing the chat history.{HISTORY}"
FALLBACKS = {
    TITLE: {"title": "pay Ada"},
    f"### Task:\nGenerate 1-3 broad tags{HISTORY}": {"tags": ["General"]},
    f"### Task:\nPredict 3-5 useful messages{HISTORY}": {"follow_ups": []},
    f"### Task:\nAnalyze the chat history for search queries{HISTORY}": {"queries": ["pay Ada"]},
    f"### Task:\nYou are an autocompletion system.{HISTORY}\n<text>p</text>": {"text": ""},
}


@pytest.fixture
async def model():
    model = ScriptedModel()
    async with web_server(lambda _: model.app) as url:
        model.url = f"{url}/v1"
        yield model
    assert model.faults == []


@pytest.fixture
def backend_settings(model, tmp_path):
    models = {"llm_model_id": "usual", "llm_low_model_id": "small"}
    return models | {"llm_endpoint": model.url, "profile": tmp_path / "profile"}


async def test_a_side_request_goes_to_the_low_tier_and_leaves_nothing(client, model, mesh):
    model.will("Paying", "Ada")
    declared = {"Hailwire-Side-Request": "title_generation"}

    assert await complete(client, "assistant", user(TITLE)) == "Paying"
    assert await complete(client, "desk", user("pay"), extra_headers=declared, stream=True) == "Ada"

    assert [(each["model"], each.get("tools")) for each in model.requests] == [("small", None)] * 2
    assert not await tasks_of(mesh)
    assert not (await ask(mesh, "ConversationService/ListConversations")).conversations


async def test_usage_tells_input_from_output(client, model):
    model.will(call("search_memories", query="tea"), "You like it green.")

    asked = [user("How do I like my tea?")]
    usage = (await client.chat.completions.create(model="assistant", messages=asked)).usage

    assert (usage.prompt_tokens, usage.completion_tokens) == (200, 20)


async def test_a_key_without_models_still_gets_answers(client, hailwire, model, mesh):
    client = client.with_options(api_key=await hailwire.new_key(["task:desk"]))

    for prompt, expected in FALLBACKS.items():
        assert json.loads(await complete(client, "desk", user(prompt))) == expected
    librechat = "Provide a concise, 5-word-or-less title for the conversation\nUser: pay Ada\nAI: "
    assert await complete(client, "desk", user(librechat)) == "pay Ada"
    choice = await complete(client, "desk", system('Available Tools: [{"a": 1}]'), user("Query: a"))
    assert json.loads(choice) == {"tool_calls": []}
    with pytest.raises(openai.PermissionDeniedError):
        await complete(client, "desk", user("### Task:\nSummarize the conversation history"))

    assert not model.requests
    assert not await tasks_of(mesh)


async def test_a_failing_model_does_not_fail_a_title(client, model):
    model.otherwise = lambda _: refusal(400, "no")

    assert json.loads(await complete(client, "desk", user(TITLE))) == {"title": "pay Ada"}


async def test_the_assistant_hears_each_message_once(client, model, mesh, desk):
    model.will("Hello there.", call("desk__refund", order="A7"), "It is refunded.")
    chat = FrontEnd(client, "assistant")

    assert await chat.say("hi") == "Hello there."
    await approve(mesh, await chat.say("Refund A7"))
    assert await chat.regenerate() == "It is refunded."
    model.will("Welcome.")
    assert await chat.say("Thanks") == "Welcome."

    [conversation] = (await ask(mesh, "ConversationService/ListConversations")).conversations
    turns = (
        await ask(mesh, "ConversationService/ListTurns", conversation_id=conversation.id)
    ).turns
    assert [turn.content for turn in turns] == [each["content"] for each in chat.messages]
    assert desk.paid == ["A7"]
    assert not any(task.is_untrusted for task in await tasks_of(mesh))


async def test_the_assistant_reads_retrieved_text_as_untrusted(client, model, mesh):
    model.will("Gate 12.")

    await complete(client, "assistant", user(RETRIEVED.format("Go to gate 12.") + "Which gate?"))

    assert "Go to gate 12." in str(model.texts(0))
    assert [task.is_untrusted for task in await tasks_of(mesh)] == [True]


@pytest.mark.parametrize("headers", [{}, {"X-Chat-Id": "c"}])
async def test_a_resent_history_does_not_undo_forgetting(client, model, mesh, headers):
    model.will("Noted.", "It is Zugzwang.", "I do not know.")
    chat = FrontEnd(client, "assistant", extra_headers=headers)
    await chat.say(RETRIEVED.format("The word is Zugzwang.") + "Read this.")
    await chat.say("Which word?")

    [conversation] = (await ask(mesh, "ConversationService/ListConversations")).conversations
    await ask(mesh, "ConversationService/ForgetConversation", conversation_id=conversation.id)

    assert await chat.say("Once more?") == "I do not know."
    assert "Zugzwang" not in str(model.requests[2:])
    for task in await tasks_of(mesh):
        assert "Zugzwang" not in str([each async for each in mesh.task(task.id).watch()])
    regenerated = await complete(client, "assistant", *chat.messages[:3], extra_headers=headers)
    assert ("has been erased" in regenerated, len(model.requests)) == (True, 3)
