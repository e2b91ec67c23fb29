"""The commands for the inbox, which holds the results and prompts of unattended tasks."""

import asyncio
import sys
from contextlib import suppress
from typing import Annotated

import typer

from hailwire import Mesh, NotFound
from hailwire.cli.common.connection import connected
from hailwire.cli.common.output import AsJson, escape_controls, one_line, print_json, print_result
from hailwire.cli.tasks.replies import approval_lines, reply_command
from hailwire.rpc.content import state_name
from hailwire.v1.inbox_pb2 import DismissInboxEntryRequest, InboxEntry, WatchInboxRequest
from hailwire.v1.inbox_pb2_grpc import InboxServiceStub
from hailwire.v1.journal_pb2 import PROMPT_KIND_UNDO_FAILED
from hailwire.views.journal import visible
from hailwire.views.prompts import UNDO_CHOICES
from hailwire.views.questions import Question, open_questions
from hailwire.views.times import local_time

DISMISSED_AT_ONCE = 100  # They share a commit.

app = typer.Typer(name="inbox", help="Read what happened while you were away.")


@app.command("list")
@connected
async def list_entries(mesh: Mesh, as_json: AsJson = False) -> None:
    """Show the results, failures and prompts that wait, oldest first. They stay in the inbox."""
    entries = await list_inbox(mesh)
    if as_json:
        print_json(entries)
        return
    if not entries:
        print("The inbox is empty.", file=sys.stderr)
    shown_ids: set[str] = set()
    questions = await questions_for(mesh, entries)
    for entry in entries:
        if entry.prompt_id in shown_ids:  # With the rest of its batch.
            continue
        question = questions.get(entry.prompt_id)
        shown_ids.update(question.ids if question else ())
        print(f"{entry.task_id}  {heading(entry)}\n{body(entry, question)}\n")


@app.command("dismiss")
@connected
async def dismiss_entries(
    mesh: Mesh,
    task_ids: Annotated[
        list[str] | None, typer.Argument(metavar="TASK", help="From the list.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the inbox.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove some tasks' entries. A task that waits for a reply goes on waiting."""
    if bool(task_ids) == everything:
        raise typer.BadParameter("give either a TASK or --all")
    entries = [each for each in await list_inbox(mesh) if not task_ids or each.task_id in task_ids]
    if absent := set(task_ids or ()) - {each.task_id for each in entries}:
        raise NotFound(f"the inbox has nothing from task {min(absent)!r}; check the id")
    for start in range(0, len(entries), DISMISSED_AT_ONCE):
        batch = entries[start : start + DISMISSED_AT_ONCE]
        await asyncio.gather(*(dismiss(mesh, entry) for entry in batch))
    print_result(entries, as_json, f"Dismissed {len(entries)}.")


async def list_inbox(mesh: Mesh) -> list[InboxEntry]:
    stream = InboxServiceStub(mesh.channel).WatchInbox(WatchInboxRequest())
    return [response.entry async for response in stream]


async def dismiss(mesh: Mesh, entry: InboxEntry) -> None:
    request = DismissInboxEntryRequest(task_id=entry.task_id, sequence=entry.sequence)
    await mesh.send("InboxService/DismissInboxEntry", request)


async def questions_for(mesh: Mesh, entries: list[InboxEntry]) -> dict[str, Question]:
    """The questions that the entries' tasks still ask, by prompt id. Each task is read once."""
    questions: dict[str, Question] = {}
    for task_id in {entry.task_id for entry in entries if entry.prompt_id}:
        with suppress(NotFound):
            questions |= await open_questions(mesh, task_id)
    return questions


def body(entry: InboxEntry, question: Question | None) -> str:
    if question is None:
        return _quoted(entry)
    if question.is_approval:
        return "\n".join(approval_lines(entry.task_id, question))
    help_text = f"{UNDO_CHOICES}\n" * (question.first.kind == PROMPT_KIND_UNDO_FAILED)
    command = reply_command(entry.task_id, question.first)
    return f"{_quoted(entry)}\n{help_text}Reply with: {command}"


def heading(entry: InboxEntry) -> str:
    facts = f"{state_name(entry.state)}, {local_time(entry.create_time)}"
    return f"{one_line(entry.title)} ({facts}{', untrusted' * entry.is_untrusted})"


def _quoted(entry: InboxEntry) -> str:
    """The entry's text behind a margin, so that it cannot be mistaken for the command's output."""
    lines = escape_controls(entry.text).split("\n")
    return "\n".join(f"│ {visible(line) if entry.prompt_id else line}" for line in lines)
