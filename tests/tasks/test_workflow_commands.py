"""How the command line shows signals, tries, undo and restarts."""

import json
import re

import pytest

import hailwire as hw
from hailwire.settings import Settings
from tests.support import workflows
from tests.support.commands import HAILWIRE
from tests.support.journals import prompt_of

pytestmark = pytest.mark.slow


@pytest.fixture
async def mesh(shell):
    await shell.serve(workflows.__file__)
    async with hw.connect(settings=Settings(data=shell.folder / ".hailwire")) as mesh:
        yield mesh


async def test_the_timeline_tells_of_signals_tries_and_undo(shell, mesh):
    run = await mesh.start("flows.trip", "wait")
    await run.signal("paid", workflows.MARKUP)
    await run.signal("piad")
    await prompt_of(run)

    shown = await shell.hailwire("tasks", "show", run.id)

    for line in (
        r"signal +paid from owner: \"<b>bold</b>\\u001b",
        r"unreceived signals:? +piad\n",
        r"waiting +for the signal paid for up to 60 s",
        r"try failed flows.quote#1 \(try 1, next at [\d :-]+\): .*quote desk is shut",
        r"try failed charge#1 \(try 1, next at [\d :-]+\): .*bank is shut",
        r"try failed charge#1 \(try 2\)",
        r"undoing +book#2, book#1 because: .*bank is shut",
        r"undone +book#2",
        r"not undone book#1: the hotel refuses",
    ):
        assert re.search(line, shown), (line, shown)
    assert "\x1b" not in shown
    for text in (shown, await shell.hailwire("inbox", "list")):
        assert ("if you have undone the step" in text, "retry|done|fail" in text) == (True, True)
    await shell.hailwire("tasks", "resolve", run.id, "retry")
    await prompt_of(run)
    await shell.hailwire("tasks", "resolve", run.id, "done")
    assert "bank is shut" in await shell.failure("tasks", "watch", run.id)


async def test_a_restarted_task_never_looks_finished(shell, mesh):
    run = await mesh.start("flows.rounds", "hi")

    watched = await shell.hailwire("tasks", "watch", run.id, "--until-prompt")

    latest, first = await run.get(), await run.get(latest=False)
    assert re.search(f"restarted +as task {latest.id}.*Round 1", watched, re.DOTALL)
    after = ["--after", first.last_sequence, "--until-prompt"]
    assert "Round 1?" in await shell.hailwire("tasks", "watch", run.id, *after)
    shown = json.loads(await shell.hailwire("tasks", "show", run.id, "--json"))
    assert shown["task"]["state"] == "TASK_STATE_INPUT_REQUIRED"
    exact = await shell.hailwire("tasks", "show", run.id, "--exact")
    assert re.search(f"state:? +restarted.*goes on as:? +{latest.id}", exact, re.DOTALL)
    assert "completed" not in await shell.hailwire("tasks", "list")


async def test_a_chat_follows_restarts_and_settles_a_compensation(shell, mesh):
    piped = await shell.run(*HAILWIRE, "chat", "--agent", "flows.rounds", "hi")
    assert piped.stderr.startswith("Round 1?")
    terminal = shell.terminal("chat", "--agent", "flows.rounds")
    await terminal.shows("", "\n>")
    await terminal.enter("hi", "Round 1?", then="Answer:")
    await terminal.enter("stop", "round 1")

    terminal = shell.terminal("chat", "--agent", "flows.trip")
    await terminal.shows("", "\n>")
    await terminal.enter("go", "could not undo book#1", then="[f]ail?")
    await terminal.enter("done", "The turn ended as failed")
