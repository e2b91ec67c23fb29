"""`hailwire tasks`, against a real server."""

import asyncio
import json
import os
import pty
import subprocess

import pytest

import hailwire as hw
from hailwire.settings import Settings
from hailwire.v1.task_pb2 import ErasePayloadsRequest
from tests.support.commands import HAILWIRE
from tests.support.journals import listed, prompt_of
from tests.support.programs import until

AGENT = '''
import asyncio
from hailwire import Agent, Unavailable
agent = Agent("shop")
tries = []

@agent.tool(needs_approval=True, untrusted=True)
def pay(to: str) -> str:
    return f"paid {to}"

@agent.tool
def wire(euros: int) -> int:
    tries.append(euros)
    if len(tries) == 1:
        raise Unavailable("the line dropped")
    return len(tries)

@agent.task
async def echo(task):
    """Say it back."""
    await task.emit(await task.step("copy", str, task.text))
    return task.data or task.text

@agent.task
async def ask(task):
    return (await task.ask("Which tea?")).text

@agent.task
async def buy(task):
    return await asyncio.gather(*(task.call("shop.pay", to=to) for to in task.text.split()))

@agent.task
async def doubt(task):
    return await task.call("shop.wire", euros=7)

@agent.task
async def parent(task):
    await task.delegate("shop.echo", "first")
    return await task.delegate(task.text)
'''


@pytest.fixture
async def shop(shell):
    (shell.folder / "shop.py").write_text(AGENT)
    await shell.serve("shop.py")
    shell.tasks = lambda *words, **options: shell.hailwire("tasks", *words, **options)
    async with hw.connect(settings=Settings(data=shell.folder / ".hailwire")) as shell.mesh:
        yield shell


async def test_start_prints_only_the_id(shop):
    waited = await shop.run(*HAILWIRE, "tasks", "start", "shop", "-", "--wait", stdin="hi")
    [task] = await listed(shop.mesh)
    assert (waited.stdout, waited.stderr) == (f"{task.id}\n", "hi\n")

    start = ["start", "shop", "--input", '{"n": 1}', "--request-id", "once", "--tokens", "5"]
    task = json.loads(await shop.tasks(*start, "--wait", "--json"))
    assert (task["resultJson"], task["allowance"]["tokens"]) == ('{"n":1}', "5")
    assert await shop.tasks(*start) == f"{task['id']}\n"


async def test_waiting_fails_with_the_task(shop):
    start = ["tasks", "start", "shop.buy", "Ada", "--tool", "other.*", "--wait"]
    assert "does not include shop.pay" in await shop.failure(*start)
    [task] = await listed(shop.mesh)
    assert "ended as failed" in await shop.failure("tasks", "watch", task.id)


async def test_show_is_a_timeline_in_which_text_cannot_act(shop):
    run = await shop.mesh.start("shop", "\x1b[2Jtea\nforged", untrusted=True)
    await run.result()

    shown = await shop.tasks("show", run.id)
    fields, timeline = shown.split("\n\n")
    events = [line.split()[3] for line in timeline.splitlines()]
    assert events == ["created", "claimed", "step", "result", "output", "completed"]
    assert "untrusted" in fields
    assert "\x1b" not in shown
    assert await shop.tasks("watch", run.id) == timeline
    later = await shop.tasks("watch", run.id, "--after", "4", "--json")
    assert [json.loads(line)["sequence"] for line in later.splitlines()] == ["5", "6"]

    await shop.mesh.send("TaskService/ErasePayloads", ErasePayloadsRequest(id=run.id))
    assert "copy#1: (erased)" in await shop.tasks("show", run.id)


async def test_a_question_is_answered_and_never_approved(shop):
    waiting = await shop.start(*HAILWIRE, "tasks", "start", "shop.ask", "--wait").says("a person")
    task_id = waiting.output.split()[0]

    assert "Which tea?" in await shop.tasks("watch", task_id, "--until-prompt")
    assert "hailwire tasks answer" in await shop.failure("tasks", "approve", task_id)
    await shop.tasks("answer", task_id, "sencha")
    assert await waiting.status() == 0
    assert waiting.output.endswith("sencha\n")
    assert "finished as completed" in await shop.failure("tasks", "approve", task_id)


async def test_approve_names_the_exact_call(shop):
    run = await shop.mesh.start("shop.buy", "A\u202eda Bo")

    async def both():
        prompts = (await run.get()).prompts
        return len(prompts) == 2 and sorted(prompts, key=lambda prompt: prompt.step)

    ada, bo = await until(both)
    assert f"(prompt {bo.id})\n  To: Bo\n" in await shop.tasks("show", run.id)
    assert "2 prompts are open" in await shop.failure("tasks", "approve", run.id)

    approved = await shop.tasks("approve", run.id, "--prompt", ada.id)
    assert approved == 'Approved shop.pay {"to":"A\\u202eda"}\n'
    denied = await shop.tasks("approve", run.id, "--deny", "--reason", "too dear")
    assert denied == 'Denied shop.pay {"to":"Bo"}\n'
    with pytest.raises(hw.TaskFailed, match="denied by owner: too dear"):
        await run.result()


async def test_a_retry_shows_its_risk_first_and_the_warning_after(shop):
    run = await shop.mesh.start("shop.parent", "shop.doubt")
    prompt = await prompt_of(run)

    assert "happen twice" in await shop.tasks("resolve", run.id)
    assert "happen twice" in await shop.failure("tasks", "resolve", run.id, "retry")
    assert (await prompt_of(run)).id == prompt.id

    retried = await shop.run(*HAILWIRE, "tasks", "resolve", run.id, "retry", "--yes")
    assert retried.stdout == 'Resolved call:shop.wire#1 {"euros":7} as retry.\n'
    assert "may still have its effect" in retried.stderr
    assert (await run.result()).value == 2


async def test_on_a_terminal_a_retry_asks(shop):
    run = await shop.mesh.start("shop.doubt")
    await prompt_of(run)
    command = [*HAILWIRE, "tasks", "resolve", run.id, "retry"]
    options = {"cwd": shop.folder, "env": shop.env, "capture_output": True, "text": True}
    keyboard, terminal = pty.openpty()
    shop.callback(os.close, keyboard)
    shop.callback(os.close, terminal)

    for typed, status in [(b"\n", 1), (b"y\n", 0)]:
        os.write(keyboard, typed)
        ended = await asyncio.to_thread(subprocess.run, command, stdin=terminal, **options)
        assert ended.returncode == status
        assert "happen twice" in ended.stderr
    assert (await run.result()).value == 2


async def test_done_gives_the_handler_the_result(shop):
    run = await shop.mesh.start("shop.doubt")
    await prompt_of(run)
    resolve = ["tasks", "resolve", run.id]

    assert "only with done" in await shop.failure(*resolve, "fail", "--result", "1")
    assert "INVALID_ARGUMENT" in await shop.failure(*resolve, "done", "--result", "{")
    await shop.hailwire(*resolve, "done", "--result", "41")
    assert (await run.result()).value == 41


async def test_list_cancel_and_delete(shop):
    await (await shop.mesh.start("shop")).result()
    run = await shop.mesh.start("shop.ask")
    await prompt_of(run)

    _, row = (await shop.tasks("--state", "input-required")).splitlines()
    assert (row.split()[0], row.split()[-1]) == (run.id, "question")
    assert len(json.loads(await shop.tasks("--limit", "1", "--json"))) == 1
    assert "cancel it first" in await shop.failure("tasks", "delete", run.id)
    await shop.tasks("cancel", run.id, "--reason", "closed")
    assert "closed" in (await run.get()).error.message
    await shop.tasks("delete", run.id)
    assert "NOT_FOUND" in await shop.failure("tasks", "show", run.id)


async def test_erasing_needs_a_yes(shop):
    run = await shop.mesh.start("shop.echo", "walrus")
    await run.result()

    assert "give --yes" in await shop.failure("tasks", "erase", run.id)
    assert "walrus" in await shop.tasks("show", run.id)
    await shop.tasks("erase", run.id[:-2], "--yes")
    assert "walrus" not in await shop.tasks("show", run.id)


async def test_tasks_are_found_by_label_and_by_the_start_of_an_id(shop):
    options = "--label", "customer=c7", "--label", "note=a=b", "--priority", "3"
    task_id = (await shop.tasks("start", "shop.ask", *options)).strip()
    other = await shop.mesh.space("other").start("shop.ask", labels={"customer": "c7"})
    await shop.mesh.start("shop.echo")
    wanted = "list", "--label", "customer=c7", "--agent", "shop.ask", "--newer-than", "1h"

    [row] = (await shop.tasks(*wanted)).splitlines()[1:]
    assert (row.split()[0], row.endswith("customer=c7, note=a=b")) == (task_id, True)
    everywhere = json.loads(await shop.tasks(*wanted, "--all-spaces", "--json"))
    assert {each["id"] for each in everywhere} == {task_id, other.id}
    assert json.loads(await shop.tasks("show", task_id[:16], "--json"))["task"]["priority"] == 3
    assert "type more of it" in await shop.failure("tasks", "cancel", task_id[:2])
    assert "NAME=VALUE" in await shop.failure("tasks", "list", "--label", "c7")


async def test_prune_takes_only_old_finished_top_level_tasks(shop):
    finished = await shop.mesh.start("shop.parent", "shop.echo")
    unfinished = await shop.mesh.start("shop.parent", "shop.ask")
    await finished.result()
    await prompt_of(unfinished)

    assert "such as" in await shop.failure("tasks", "prune", "--older-than", "30")
    assert await shop.tasks("prune", "--older-than", "1h") == "Deleted 0 task(s).\n"
    assert "Would delete 1 " in await shop.tasks("prune", "--older-than", "0s", "--dry-run")
    assert json.loads(await shop.tasks("prune", "--older-than", "0s", "--json")) == [finished.id]
    assert [task.root_id for task in await listed(shop.mesh)] == [unfinished.id] * 3


async def test_agents_and_tools_show_what_tasks_need(shop):
    assert "Say it back." in await shop.hailwire("agents", "show", "shop")
    assert "needs approval, untrusted" in await shop.hailwire("tools", "show", "shop.pay")
    assert "approval" not in await shop.hailwire("tools", "show", "shop.wire")


@pytest.mark.slow
async def test_retry_takes_a_task_or_filters(shop):
    limited = {"allowance": hw.Allowance(tools=[]), "labels": {"batch": "1"}}
    runs = [await shop.mesh.start("shop.buy", "Ada", **limited) for _ in range(3)]
    for run in runs:
        await run.wait()
    await shop.mesh.send("TaskService/ErasePayloads", ErasePayloadsRequest(id=runs[2].id))

    assert "either a task or filters" in await shop.failure("tasks", "retry")
    assert await shop.tasks("retry", runs[0].id[:12]) == f"Retrying {runs[0].id}.\n"
    await runs[0].wait()
    # The erased task has lost its labels.
    assert "Would retry 2" in await shop.tasks("retry", "--label", "batch=1", "--dry-run")
    done = await shop.run(*HAILWIRE, "tasks", "retry", "--agent", "shop")

    assert (done.returncode, done.stdout.endswith("Retrying 2 task(s).\n")) == (1, True)
    assert done.stderr.startswith(f"Skipped {runs[2].id}: ")
    retries = [[each.kind async for each in run].count("retried") for run in runs]
    assert retries == [2, 1, 0]


@pytest.mark.slow
async def test_fork_lists_the_effects_and_asks(shop):
    await (run := await shop.mesh.start("shop", "tea")).result()

    refused = await shop.run(*HAILWIRE, "tasks", "fork", run.id, "copy")
    assert "  copy#1 (unsafe)\n" in refused.stderr
    assert ("give --yes" in refused.stderr, len(await listed(shop.mesh))) == (True, 1)
    fork_id = (await shop.run(*HAILWIRE, "tasks", "fork", run.id, "copy", "--yes")).stdout.strip()

    assert (await shop.mesh.task(fork_id).result()).output == "tea"
    assert f"from {run.id} by owner" in await shop.tasks("show", fork_id)
