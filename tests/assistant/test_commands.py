import asyncio
import json
import re

import pytest
from starlette.responses import StreamingResponse

from hailwire import Agent, OutcomeUnknown
from hailwire.cli.chat.markdown import BlockSplitter
from hailwire.cli.tasks.model_context import print_changes
from hailwire.v1.model_pb2 import ChatMessage
from tests.support.calls import ask
from tests.support.commands import HAILWIRE
from tests.support.programs import until
from tests.support.scripted_model import call, chunk, refusal, stream

CHOICES = "[a]lways?"
HOSTILE = "\x1b]0;title\x07 [red]plain[/red] [safe](https://example.com/real) <b>tag</b> &#13;"


@pytest.fixture
def shell(shell, hailwire):
    shell.env["HAILWIRE_DATA"] = str(hailwire.settings.data)
    return shell


async def chatting(shell, *options, then="\n>"):
    terminal = shell.terminal("chat", *options)
    await terminal.shows("Talking to", then)
    return terminal


def unending(text):
    async def lines():
        yield f"data: {json.dumps(chunk(content=text))}\n\n"
        await asyncio.Event().wait()

    return StreamingResponse(lines(), media_type="text/event-stream")


def mail(to, text="hi"):
    return call("office__send", to=to, text=text)


async def test_a_pipe_gets_just_the_answer(shell, model, mesh):
    (shell.folder / "notes.toml").write_text("gate = 12")
    cut = stream(chunk(content="Half an ans"), is_cut=True)
    await (await mesh.start("assistant.notify-user", "Lunch?")).result()
    model.will(call("office__add", a=1, b=2), cut, "It is **3**.\x1b[2J")

    done = await shell.run(*HAILWIRE, "chat", "--attach", "notes.toml", stdin="Add\nthese\n")

    assert (done.returncode, done.stdout) == (0, "It is **3**.\\u001b[2J\n")
    *called, tried = done.stderr.splitlines()
    assert called == ["→ office.add A: 1, B: 2", "✓ office.add done: 3"]
    assert tried.startswith("· try failed model#2")
    assert "Add\nthese" in model.texts(0)[-1]
    assert "gate = 12" in model.texts(0)[-1]
    assert len(await ask(mesh, "InboxService/WatchInbox")) == 1
    task, _ = (await ask(mesh, "TaskService/ListTasks")).tasks
    shown, whole, usage = await asyncio.gather(
        shell.hailwire("tasks", "show", task.id, "--context"),
        shell.hailwire("tasks", "show", task.id, "--context", "--json"),
        shell.hailwire("usage"),
    )
    assert (shown.count("gate = 12"), shown.count("\nCall "), shown.count("trimmed:")) == (1, 1, 0)
    last = json.loads(whole)[-1]["request"]["messages"]
    assert [each["text"] for each in last] == [text or "" for text in model.texts()]
    assert usage.splitlines()[1].split()[1] == "usual"
    assert "Total cost: unknown." in usage


async def test_a_pipe_fails_with_its_turn(shell, model):
    model.otherwise = lambda _: refusal(401, "no")

    assert "LLM_API_KEY" in await shell.failure("chat", "Hello")


async def test_a_pipe_leaves_an_approval_for_a_terminal(shell, model, office):
    model.will(mail("ada"), "It has gone.")

    piped = await shell.run(*HAILWIRE, "chat", stdin="Mail Ada\ny\n")

    assert (piped.returncode, piped.stdout, office.sent) == (1, "", [])
    assert "hailwire tasks approve" in piped.stderr
    terminal = await chatting(shell, "--resume", then=CHOICES)
    await terminal.enter("y", "It has gone.")
    assert office.sent == ["ada"]
    # The history loads in the background, so the first presses may find none.
    await until(lambda: terminal.text.endswith("> Mail Ada\n  y") or terminal.type("\x1b[A"))


async def test_approvals_inline(shell, model, office):
    terminal = await chatting(shell)
    model.will(mail("eve", "x" * 300 + "\u202e"), "Not sent.")
    await terminal.enter("Mail Eve\ry", then=CHOICES)  # Typed ahead, so it approves nothing.
    assert "x" * 300 + "\\u202e" in terminal.text.replace("\n    │ ", "")
    await terminal.enter("n", then="(optional)")
    model.will("Yes what?")
    await terminal.enter("wrong person", "Yes what?")
    assert any("wrong person" in text for text in model.texts(1) if text)

    me, browse = "me@example.com", call("office__browse", url="https://example.com")
    model.will(browse, mail(me), mail(me, "2"), "Ok")
    await terminal.enter("Read https://example.com", "has read untrusted content", then=CHOICES)
    await terminal.enter("a", f"Always allow office.send for {me}", then="goes back):")
    await terminal.enter("t", "Type one of: recipients, task, tool", then="goes back):")
    await terminal.enter("rec", "\nOk")

    assert "Risk: An instruction planted" in terminal.text
    assert office.sent == [me, me]
    assert f"calls with to = {me}, any text, also in" in await shell.hailwire("approvals")


async def test_ctrl_c_cancels_the_turn_and_not_the_chat(shell, model, mesh):
    model.will(unending("Once upon"), mail("eve"), refusal(400, "Bad luck"), "Still here.")
    terminal = await chatting(shell)

    await terminal.enter("A story", "Once upon", then="Ctrl-C cancels")
    terminal.type("\x03")
    await terminal.shows("Cancelled.", then="\n>")
    await terminal.enter("Mail Eve", then=CHOICES)
    terminal.type("\x03")
    await terminal.shows("", then="Cancelled.\n\n>")
    await terminal.enter("Again", "Bad luck")
    await terminal.enter("One\\\rtwo\x1b\rthree", "Still here.")
    await terminal.enter("/down too short", "Rated.")
    await terminal.enter("/attach absent.txt", "cannot attach")
    terminal.type("\x04")

    assert await terminal.status() == 0
    assert model.texts()[-1].endswith("One\ntwo\nthree")
    tasks = (await ask(mesh, "TaskService/ListTasks", state="TASK_STATE_CANCELED")).tasks
    [rating] = (await ask(mesh, "FeedbackService/ListFeedback")).feedback
    assert (len(tasks), rating.is_positive, rating.comment) == (2, False, "too short")


async def test_text_is_shown_whole_and_inert(shell, model, mesh):
    await (await mesh.start("assistant.notify-user", f"Lunch? {HOSTILE}")).result()
    code = [f"line_{number}()" for number in range(60)]
    table = f"|a|b|\n|-|-|\n|{'q' * 150}|1|"
    model.will(f"{table}\n\n```python\n" + "\n\n".join(code) + f"\n```\n\n{HOSTILE}\n\nThe end")
    terminal = await chatting(shell)

    await terminal.enter("Write code", "The end")

    assert [line.strip() for line in terminal.text.splitlines() if "line_" in line] == code
    assert "[red]plain[/red] safe (https://example.com/real) <b>tag</b>" in terminal.text
    assert terminal.text.count("q") == 150
    assert "│ Message from owner: Lunch?" in terminal.text
    assert b"\x1b]" not in terminal.raw
    assert not await ask(mesh, "InboxService/WatchInbox")
    await terminal.enter("/history", "That is the end.")
    await terminal.enter("/new", "a new conversation")
    await terminal.enter("/history", "Nothing has been said")


async def test_notices_spare_the_line_being_typed_and_the_answer(shell, model, mesh, hailwire):
    async def notify(text):
        await (await mesh.start("assistant.notify-user", text)).result()

    model.will(unending("Once upon"))
    terminal = await chatting(shell)
    terminal.type("A sory\x1b[D\x1b[D\x1b[D")
    await terminal.shows("", then="> A sory")
    await notify("Lunch?")
    await terminal.shows("Lunch?", then="> A sory")
    await terminal.enter("t", "Once upon", then="Ctrl-C cancels")
    await notify("Tea?")
    terminal.type("\x03")
    await terminal.shows("Tea?", then="\n>")
    await hailwire.restart()
    mesh = await hailwire.connect()
    await notify("Supper?")
    await terminal.shows("Supper?", then="\n>")

    assert model.texts(0)[-1].endswith("A story")
    assert re.findall(r"> A \w+|Once upon|Cancelled|\w+\?", terminal.text) == [
        *("Lunch?", "> A story", "Once upon", "Cancelled", "Tea?", "Supper?")
    ]


async def test_a_scheduled_runs_approval_is_settled_in_chat(shell, model, mesh, office):
    model.will(mail("ada"), "Mailed.")
    plan = {"agent": "assistant", "cron": "@yearly", "description": "Mail Ada"}
    await ask(mesh, "ScheduleService/SaveSchedule", name="post", **plan)
    terminal = await chatting(shell)

    await ask(mesh, "ScheduleService/RunSchedule", name="post")
    await terminal.shows("  To: ada\n  Text: hi\nReply with: hailwire tasks approve", then="\n>")
    await terminal.enter("/reply", "undone.\n  To: ada", then=CHOICES)
    assert len(await ask(mesh, "InboxService/WatchInbox")) == 1
    assert office.sent == []
    await terminal.enter("y", "│ Mailed.")

    assert office.sent == ["ada"]
    assert not await ask(mesh, "InboxService/WatchInbox")


async def test_a_restart_in_the_middle_of_an_answer(shell, model, hailwire):
    model.will(unending("First try.\n\nLost words"), "Second try.")
    terminal = await chatting(shell)
    await terminal.enter("A story", "Lost words", then="Ctrl-C cancels")

    await hailwire.restart()

    await terminal.shows("Second try.", then="\n>")
    assert "cut off" in terminal.text
    assert "Lost words" not in terminal.text


async def test_questions_and_unknown_outcomes_inline(shell, hailwire):
    clerk = Agent("clerk")

    @clerk.tool
    async def pay() -> str:
        raise OutcomeUnknown("the line went dead")

    @clerk.task
    async def order(task):
        return f"{(await task.ask('Which tea?')).text}, {await task.call('clerk.pay')}"

    await hailwire.run(clerk)
    terminal = await chatting(shell, "--agent", "clerk")

    await terminal.enter("Tea", "Which tea?", then="Answer:")
    await terminal.enter("green", then="[f]ail?")
    await terminal.enter("d", then="(optional):")
    await terminal.enter('"paid"', "green, paid")


async def test_standing_approvals_are_typed_listed_and_revoked(shell):
    added = await shell.hailwire("approvals", "add", "office.add", "--pin", "a=1", "--json")
    approval = json.loads(added)

    assert json.loads(approval["pinnedJson"]) == {"a": 1}
    assert "not 'too'" in await shell.failure("approvals", "add", "office.send", "--pin", "too=me")
    await shell.hailwire("approvals", "revoke", approval["id"])
    assert await shell.hailwire("approvals") == ""


def test_context_notes_what_was_trimmed(capsys):
    old, kept, new = (ChatMessage(role="user", text=text) for text in ("old", "kept", "new"))

    print_changes([old, kept], [kept, new])

    assert capsys.readouterr().out.split()[:4] == ["user:", "new", "trimmed:", "1"]


def test_blocks_end_only_outside_code_and_list_items():
    expected = ["One\n\n", "````\n```\n\nx\n````\n\n", "- a\n\n  b\n\n"]
    blocks = BlockSplitter()

    assert [block for each in "".join(expected) + "End" for block in blocks.add(each)] == expected
    assert blocks.take() == "End"


@pytest.mark.slow
async def test_a_chat_says_that_its_agent_is_paused(shell, model):
    await shell.hailwire("agents", "pause", "office", "assistant")
    model.will("Back again.")

    terminal = await chatting(shell)
    await terminal.enter("Hello", then="Waiting for the agent")

    assert "assistant is paused" in terminal.text
    await shell.hailwire("agents", "resume", "office", "assistant")
    await terminal.shows("Back again.")


@pytest.mark.slow
async def test_a_guest_is_told_that_there_is_no_history(shell, hailwire):
    grants = ["task:assistant", "method:ModelService/*", "method:FileService/*"]

    terminal = await chatting(shell, "--key", await hailwire.new_key(grants))
    await terminal.enter("/history", "lacks the grant")

    assert "Each message stands alone" in terminal.text
    assert "Nothing has been said" not in terminal.text
