"""Copilot's real runtime, with a scripted model where GitHub's service would be.

Set COPILOT_CLI_PATH, and run `pytest -m real_copilot` where loopback is the only network, such as
after `unshare -rn` and `ip link set lo up`.
"""

import base64
import json
import os
import socket
import tempfile

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

import hailwire as hw
from tests.support.calls import ask
from tests.support.chats import chat
from tests.support.scripted_model import call, chunk, refusal, stream

pytestmark = pytest.mark.real_copilot

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
PIXEL += "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


@pytest.fixture
def key():
    return "gho_Zugzwang"


@pytest.fixture
def backend_settings(model, key, tmp_path, monkeypatch):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "GitHub must be out of reach"
    assert os.environ.get("COPILOT_CLI_PATH")
    url = model.url.removesuffix("/v1")
    user = {"login": "ada", "copilot_plan": "individual_pro", "endpoints": {"api": model.url}}
    limits = {"max_context_window_tokens": 128_000, "max_prompt_tokens": 100_000}
    capabilities = {"supports": {"vision": True, "streaming": True}, "limits": limits}
    models = {"models": {"data": [{"id": "usual", "name": "usual", "capabilities": capabilities}]}}
    model.app.routes.append(Route("/copilot_internal/user", JSONResponse(user)))
    model.app.routes.append(Route("/v1/meta", JSONResponse(models)))
    monkeypatch.setenv("COPILOT_API_URL", model.url)
    monkeypatch.setenv("COPILOT_DEBUG_GITHUB_API_URL", url)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    own = {"llm_provider": "copilot", "llm_api_key": key, "llm_model_id": "usual"}
    yield own | {"profile": tmp_path / "profile", "llm_timeout_seconds": 30}
    assert not [*tmp_path.glob(".hailwire-draft-*")]


def calling(function):
    piece = {"index": 0, "id": "c1", "type": "function", "function": function}
    return stream(chunk(tool_calls=[piece]), chunk("tool_calls"))


async def reply_to(mesh, message=(), **fields):
    messages = [
        {"role": "system", "text": "Ours."},
        {"role": "user", "text": "hi", **dict(message)},
    ]
    return (await ask(mesh, "ModelService/Chat", messages=messages, **fields))[-1].reply


async def test_a_turn_keeps_its_roles_and_runs_its_tools(mesh, model):
    model.will(calling(call("office__add", a=1, b=2)), "It is three.")

    assert (await chat(mesh, "Add them")).text == "It is three."

    roles = [each["role"] for each in model.requests[-1]["messages"]]
    assert roles == ["system", "user", "assistant", "tool"]
    assert model.texts()[-1] == "3"
    assert model.keys == ["Bearer gho_Zugzwang"] * 2


async def test_the_model_sees_only_what_was_sent(mesh, model):
    model.will("{}")
    image = {"raw": base64.b64decode(PIXEL), "media_type": "image/png"}
    names = ["bash", *(f"tool_{number}" for number in range(127))]

    reply = await reply_to(
        mesh,
        {"images": [image]},
        tools=[{"name": name, "description": "Ours."} for name in names],
        output_schema_json='{"type": "object"}',
    )

    assert model.texts()[0] == "Ours."
    assert PIXEL in json.dumps(model.texts()[1])
    assert sorted(model.tools()) == sorted(names)
    assert model.requests[0]["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (100, 10)


@pytest.mark.parametrize("tools", [[], [{"name": "bash"}]])
async def test_its_shell_is_off(mesh, model, tmp_path, tools):
    model.will(calling(call("bash", command=f"touch {tmp_path}/ran", description="Touch")))

    reply = await reply_to(mesh, tools=tools)

    assert reply.message.tool_calls[0].name == "bash"
    assert len(model.requests[0].get("tools") or ()) == len(tools)
    assert not (tmp_path / "ran").exists()


async def test_broken_arguments_come_back_as_written(mesh, model):
    model.will(calling(call("add", '{"a": 1,')))

    reply = await reply_to(mesh, tools=[{"name": "add"}])

    assert reply.message.tool_calls[0].arguments_json == '{"a": 1,'


async def test_a_long_history_is_not_cut_unnoticed(mesh, model):
    pair = [{"role": "assistant", "text": "Go on."}, {"role": "user", "text": "word " * 10_000}]

    with pytest.raises(hw.OutOfRange):
        await ask(mesh, "ModelService/Chat", messages=(pair * 15)[1:])


@pytest.mark.parametrize("key", [""])
async def test_the_token_may_come_from_the_environment(mesh, model, monkeypatch):
    with pytest.raises(hw.FailedPrecondition, match="GITHUB_TOKEN"):
        await reply_to(mesh)

    monkeypatch.setenv("GITHUB_TOKEN", "gho_Other")
    await reply_to(mesh)

    assert model.keys == ["Bearer gho_Other"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (refusal(401, "gho_Zugzwang is bad"), hw.FailedPrecondition),
        (refusal(400, "The requested model is not supported."), hw.FailedPrecondition),
        (refusal(402, "No quota", "quota_exceeded"), hw.ResourceExhausted),
        (refusal(400, "prompt token count of 9 exceeds the limit of 8"), hw.OutOfRange),
    ],
)
async def test_refusals_are_told_apart(mesh, model, answer, error):
    model.otherwise = answer

    with pytest.raises(error) as raised:
        await reply_to(mesh)

    assert model.requests
    assert "Zugzwang" not in str(raised.value)
