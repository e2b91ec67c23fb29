"""The real SDK, with a stand-in for its runtime."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

import hailwire as hw
from hailwire.services.models import service
from tests.support.calls import ask
from tests.support.programs import until

HELLO = [{"role": "user", "text": "hi"}]


@pytest.fixture
def timeout_seconds():
    return 30


@pytest.fixture
def backend_settings(timeout_seconds, tmp_path, monkeypatch):
    monkeypatch.setenv("COPILOT_CLI_PATH", str(Path(__file__).with_name("copilot_runtime.py")))
    monkeypatch.setenv("SCRIPT", str(tmp_path / "script.json"))
    own = {"llm_provider": "copilot", "llm_api_key": "gho_Zugzwang", "llm_model_id": "usual"}
    return own | {"profile": tmp_path / "profile", "llm_timeout_seconds": timeout_seconds}


@pytest.fixture
def will(tmp_path):
    return lambda *events: (tmp_path / "script.json").write_text(json.dumps(events))


@pytest.fixture
def seen(tmp_path):
    return lambda: json.loads((tmp_path / "seen.json").read_text())


def delta(text):
    return "assistant.message_delta", {"messageId": "m", "deltaContent": text}


def message(text, **fields):
    return "assistant.message", {"messageId": "m", "content": text, **fields}


def failure(kind, text, **fields):
    return "session.error", {"errorType": kind, "message": text, **fields}


def assert_nothing_is_left(seen):
    assert not Path(seen["environment"]["COPILOT_HOME"]).exists()
    with pytest.raises(ProcessLookupError):
        os.kill(seen["pid"], 0)


async def test_a_reply_has_its_text_calls_and_usage(mesh, will, seen):
    calls = [{"toolCallId": "c1", "name": "add", "arguments": {"a": 1}}]
    will(
        *(delta("Let"), delta(" me")),
        ("assistant.usage", {"model": "usual", "inputTokens": 100, "outputTokens": 10}),
        message("Let me", chunkIndex=0, chunkCount=2),
        message("", chunkIndex=1, chunkCount=2, toolRequests=calls),
    )

    *deltas, last = await ask(mesh, "ModelService/Chat", messages=HELLO, tools=[{"name": "add"}])

    assert [each.text_delta for each in deltas] == ["Let", " me"]
    assert last.reply.message.text == "Let me"
    assert last.reply.message.tool_calls[0].arguments_json == '{"a": 1}'
    assert (last.reply.usage.input_tokens, last.reply.usage.output_tokens) == (100, 10)
    assert_nothing_is_left(seen())


async def test_copilot_gets_the_history_and_none_of_its_powers(mesh, will, seen, monkeypatch):
    monkeypatch.setenv("LLM_HIGH_API_KEY", "another provider's")
    will(message("Three."))
    called = {"role": "assistant", "tool_calls": [{"id": "c1", "name": "add"}]}
    answered = {"role": "tool", "tool_call_id": "c1", "text": "3"}
    messages = [{"role": "system", "text": "Ours."}, *HELLO, called, answered]

    await ask(mesh, "ModelService/Chat", messages=messages)

    kinds = [each["type"] for each in seen()["log"]]
    assert kinds[1:] == ["user.message", "assistant.message", "tool.execution_complete"]
    session = seen()["session.resume"]
    assert session["systemMessage"] == {"mode": "replace", "content": "Ours."}
    assert session["availableTools"] == ["custom:*"]
    assert session["disabledMcpServers"] == ["github-mcp-server"]
    assert session["enableSkills"] is session["enableConfigDiscovery"] is False
    assert seen()["environment"]["COPILOT_SDK_AUTH_TOKEN"] == "gho_Zugzwang"
    assert "LLM_HIGH_API_KEY" not in seen()["environment"]


async def test_a_token_in_dotenv_reaches_the_runtime(mesh, will, seen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_TOKEN", raising=False)
    (tmp_path / ".env").write_text("GITHUB_TOKEN=gho_Other\nBRAVE_API_KEY=private")
    will(message("Hello."))

    await ask(mesh, "ModelService/Chat", messages=HELLO)

    assert seen()["environment"]["GITHUB_TOKEN"] == "gho_Other"
    assert "BRAVE_API_KEY" not in seen()["environment"]


@pytest.mark.parametrize(
    ("events", "error"),
    [
        ([failure("authentication", "gho_Zugzwang is bad")], hw.FailedPrecondition),
        ([failure("context_limit", "Too long")], hw.OutOfRange),
        ([failure("quota", "Spent")], hw.ResourceExhausted),
        ([failure("rate_limit", "Slow down")], hw.ResourceExhausted),
        ([failure("query", "gho_Zugzwang broke it", statusCode=500)], hw.Unavailable),
        ([delta("Half"), ("model.call_failure", {"source": "top_level"})], hw.Unavailable),
        ([("exit", 1)], hw.Unavailable),
    ],
)
async def test_faults_are_told_apart(mesh, will, seen, monkeypatch, caplog, events, error):
    monkeypatch.setattr(service, "BUSY_ROUNDS", 1)
    will(*events)

    with pytest.raises(error) as raised:
        await ask(mesh, "ModelService/Chat", messages=HELLO)

    assert "Zugzwang" not in str(raised.value) + caplog.text
    assert_nothing_is_left(seen())


@pytest.mark.parametrize("timeout_seconds", [0.5])
async def test_silence_ends_in_a_timeout(mesh, will):
    will()

    with pytest.raises(hw.DeadlineExceeded, match="did not answer"):
        await ask(mesh, "ModelService/Chat", messages=HELLO)


async def test_a_cancelled_call_leaves_nothing(mesh, will, seen, tmp_path):
    will()
    asking = asyncio.create_task(ask(mesh, "ModelService/Chat", messages=HELLO))
    await until(lambda: (tmp_path / "seen.json").exists() and (tmp_path / "seen.json").read_text())

    asking.cancel()

    await until(lambda: not Path(seen()["environment"]["COPILOT_HOME"]).exists())
    assert_nothing_is_left(seen())


@pytest.mark.slow
async def test_the_chat_that_a_kill_left_goes_at_the_next_start(
    hailwire, mesh, will, seen, tmp_path, monkeypatch
):
    (during := tmp_path / "during").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(during))
    will()
    asking = asyncio.create_task(ask(mesh, "ModelService/Chat", messages=HELLO))
    await until(lambda: (tmp_path / "seen.json").exists() and (tmp_path / "seen.json").read_text())
    # A kill leaves the same files, with no lock on them.
    left = shutil.copytree(during, tmp_path / "left")
    asking.cancel()
    await until(lambda: not Path(seen()["environment"]["COPILOT_HOME"]).exists())
    await hailwire.stop()
    assert [*left.rglob("*.jsonl")]
    monkeypatch.setattr(tempfile, "tempdir", str(left))

    await hailwire.start()

    assert not [*left.rglob("*.jsonl")]


async def test_a_missing_extra_is_named(mesh, monkeypatch):
    monkeypatch.setitem(sys.modules, "copilot", None)
    monkeypatch.delitem(sys.modules, "hailwire.services.models.copilot_provider", raising=False)

    with pytest.raises(hw.FailedPrecondition, match=r"hailwire\[copilot\]"):
        await ask(mesh, "ModelService/Chat", messages=HELLO)
