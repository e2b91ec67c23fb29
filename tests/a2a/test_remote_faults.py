"""Remote agents that are slow, busy, forgetful or behind the times."""

import asyncio

import pytest
from starlette.responses import Response

import hailwire as hw
from tests.support.a2a_scripted import Scripted, error, stream, task
from tests.support.journals import prompt_of
from tests.support.programs import until
from tests.support.web import web_server

pytestmark = pytest.mark.slow

DONE = task("COMPLETED", "done")


@pytest.fixture
async def far():
    async with web_server((far := Scripted()).app_at):
        yield far


@pytest.fixture
def start(unstarted, far):
    async def start(silence_seconds=30, **answers):
        far.answers |= answers
        unstarted.set(remote_agents={"far": far.url}, remote_silence_seconds=silence_seconds)
        mesh = await (await unstarted.start()).connect()
        await until(lambda: mesh.discover("far"))
        return await mesh.start("far", "hi")

    return start


def asking(number):
    message = {"messageId": f"q{number}", "role": "ROLE_AGENT", "parts": [{"text": "Where?"}]}
    return task("INPUT_REQUIRED", message=message)


async def test_a_cancel_during_the_send_is_passed_down(start, far):
    far.gate = asyncio.Event()
    run = await start()
    await until(lambda: far.calls)

    await run.cancel()
    far.gate.set()

    await until(lambda: far.calls == ["SendMessage", "CancelTask"])


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (task("WORKING"), "no news for 1 s$"),
        (error(-32603, "disk is full"), "no news for 1 s; .*disk is full"),
        (Response("<html>"), "gave a bad answer"),
    ],
)
async def test_giving_up_says_why_and_cancels(start, far, answer, reason):
    run = await start(silence_seconds=1, GetTask=[answer])

    with pytest.raises(hw.TaskFailed, match=reason):
        await run.result()
    assert far.calls[-1] == "CancelTask"


@pytest.mark.parametrize(
    "answers",
    [
        {"SendMessage": [{"task": DONE}], "GetTask": [error(-32001)]},
        {"SubscribeToTask": [stream({"task": DONE})], "GetTask": [error(-32001)]},
        {"GetTask": [Response(status_code=429), Response(status_code=408), DONE]},
        {"SubscribeToTask": [Response(status_code=502)], "GetTask": [DONE]},
    ],
    ids=["stateless", "forgetful", "busy", "broken stream"],
)
async def test_the_result_still_arrives(start, answers):
    result = await (await start(**answers)).result()

    assert (result.value, [part.text for part in result.artifacts[0].parts]) == ("done", ["done"])


async def test_a_send_that_is_turned_away_leaves_no_doubt(start):
    run = await start(SendMessage=[Response(status_code=429)])

    with pytest.raises(hw.TaskFailed, match="is busy"):
        await run.result()


@pytest.mark.parametrize("stale", [asking(1), task("INPUT_REQUIRED")], ids=["same", "emptied"])
async def test_only_a_new_question_is_asked(start, far, stale):
    run = await start(GetTask=[asking(1), stale, stale, asking(2), DONE])

    for name in ("q1", "q2"):
        assert (await prompt_of(run)).message.id == name
        await run.answer("Oslo")

    assert (await run.result()).value == "done"


async def test_a_credential_goes_to_no_other_port_or_scheme(shell, far):
    add = ("agents", "add", far.url, "--header", "Authorization: Bearer k3y")
    async with web_server((other := Scripted()).app_at):
        for interface in (other.url, far.url.replace("http", "https")):
            far.interface = interface
            assert "no other scheme, host or port" in await shell.failure(*add)


async def test_adding_refuses_half_a_header_and_a_name_that_is_taken(shell, far):
    refusal = await shell.failure("agents", "add", far.url, "--header", "s3cret")
    assert "a name and a value" in refusal
    assert "s3cret" not in refusal

    assert "Added far" in await shell.hailwire("agents", "add", far.url)
    assert "Replaced far" in await shell.hailwire("agents", "add", far.url)
    async with web_server((other := Scripted()).app_at):
        assert "--name" in await shell.failure("agents", "add", other.url)
        assert "Replaced far" in await shell.hailwire("agents", "add", other.url, "--name", "far")
