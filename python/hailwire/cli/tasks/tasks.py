"""The commands that start tasks and look at them."""

import sys
from typing import Annotated

import typer

from hailwire import Allowance, Mesh, Run
from hailwire.cli.common.connection import connected
from hailwire.cli.common.durations import parse_seconds
from hailwire.cli.common.listing import Limit, first_items, print_items
from hailwire.cli.common.output import AsJson, escape_controls, print_fields, print_json
from hailwire.cli.common.stdin import text_or_stdin
from hailwire.cli.common.tool_arguments import check_input_keys
from hailwire.cli.tasks import removal, replay_check, replies, reruns, signals
from hailwire.cli.tasks.filters import parse_labels, with_task_filter
from hailwire.cli.tasks.model_context import print_context
from hailwire.cli.tasks.replies import TaskId, print_question, reply_command
from hailwire.cli.tasks.timeline import print_entry
from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.signals import unreceived_signals
from hailwire.v1 import task_pb2 as pb
from hailwire.v1.message_pb2 import ROLE_USER, Message, Part
from hailwire.views.blockers import hold_of
from hailwire.views.journal import display_state, prompt_kind, read_journal
from hailwire.views.prompts import load_prompt_content
from hailwire.views.questions import questions_of
from hailwire.views.task_filter import describe_labels
from hailwire.views.times import local_time

app = typer.Typer(name="tasks", help="Start durable tasks, follow them and reply to them.")


@app.command()
@connected
async def start(
    mesh: Mesh,
    agent: Annotated[
        str, typer.Argument(metavar="AGENT", help="Such as orders, or orders.HANDLER.")
    ],
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What to do, or - for standard input.")
    ] = "",
    data_json: Annotated[
        str, typer.Option("--input", metavar="JSON", help="The handler's input, or its task.data.")
    ] = "",
    conversation: Annotated[
        str, typer.Option(metavar="ID", help="Tasks with the same one run in order.")
    ] = "",
    request_id: Annotated[
        str, typer.Option(metavar="ID", help="A repeat gives the same task.")
    ] = "",
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", metavar="NAME=VALUE", help="To find it by. Can be repeated."),
    ] = None,
    priority: Annotated[
        int, typer.Option(metavar="N", min=-100, max=100, help="Higher ones run sooner.")
    ] = 0,
    tools: Annotated[
        list[str] | None,
        typer.Option("--tool", metavar="PATTERN", help="Allow only these tools. Can be repeated."),
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=2**63, help="Fail it past this many.")
    ] = None,
    within: Annotated[
        str, typer.Option(metavar="TIME", help="Fail it if it takes longer, such as 90m.")
    ] = "",
    untrusted: Annotated[
        bool, typer.Option("--untrusted", help="An outsider may have written the message.")
    ] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for its end, and fail unless it completes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Start a task and print its id.

    With --wait, its prompts and its result go to standard error. --json prints the whole task in
    place of the id. Ctrl-C leaves the task running.

    \b
      id=$(hailwire tasks start orders "green tea")
    """
    message = Message(role=ROLE_USER)
    if text:
        message.parts.append(Part(text=text_or_stdin(text)))
    if data_json:
        message.parts.append(Part(data_json=text_or_stdin(data_json)))
    if message.parts:
        await check_input_keys(mesh, agent, message.parts[-1].data_json or message.parts[-1].text)
    seconds = parse_seconds(within, "--within") if within else None
    run = await mesh.start(
        agent,
        message,
        conversation=conversation,
        request_id=request_id,
        allowance=Allowance(tools=tools or None, tokens=tokens, seconds=seconds),
        untrusted=untrusted,
        labels=parse_labels(labels),
        priority=priority,
    )
    if not as_json:
        print(run.id)
    if wait:
        await report_prompts(run)
    if as_json:
        print_json(await run.get())
    if wait and (said := (await run.result()).text) and not as_json:
        print(escape_controls(said), file=sys.stderr)


@app.command("list")
@connected
@with_task_filter
async def list_tasks(
    mesh: Mesh, matching: pb.ListTasksRequest, limit: Limit = 50, as_json: AsJson = False
) -> None:
    """List tasks, the latest change first. A task must pass every filter."""
    spaces = ("SPACE",) * matching.all_spaces
    print_items(
        await first_items(mesh, "TaskService/ListTasks", matching, "tasks", limit),
        as_json,
        ("TASK", "HANDLER", "STATE", "CHANGED", "NEEDS", "LABELS", *spaces),
        lambda task: _row(task) + (task.space,) * len(spaces),
        "No tasks.",
    )


@app.command()
@connected
async def show(
    mesh: Mesh,
    task_id: TaskId,
    context: Annotated[
        bool, typer.Option("--context", help="Show what an assistant's model saw instead.")
    ] = False,
    exact: Annotated[
        bool, typer.Option("--exact", help="If it has restarted, show it and not its successor.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show a task, its journal and what it waits for.

    Long content is cut short; --json has all of it. --context shows the first model call in full
    and then what each later one added; with --json, every request is whole.
    """
    if context:
        await print_context(mesh, task_id, as_json)
        return
    task = await mesh.task(task_id).get(latest=not exact)
    entries = await read_journal(mesh, task.id, task.last_sequence)
    for prompt in task.prompts:
        await load_prompt_content(mesh, task.id, prompt)
    if as_json:
        print_json({"task": task, "entries": entries})
        return
    unreceived = dict.fromkeys(each.target for each in unreceived_signals(entries))
    print_fields(
        {
            "task": task.id,
            "handler": f"{task.agent}.{task.handler}",
            "state": display_state(task) + (", parked" if task.is_parked else ""),
            "waits for": hold_of(task),
            "unreceived signals": ", ".join(unreceived),
            "caller": task.caller,
            "labels": describe_labels(task),
            "priority": task.priority or "",
            "conversation": task.conversation_id,
            "parent": task.parent_id,
            "forked from": task.forked_from_id,
            "began as": task.first_id,
            "continues": task.previous_id and f"{task.previous_id} (show it with --exact)",
            "goes on as": task.next_id,
            "children": task.child_count or "",
            "tokens": task.token_count or "",
            "untrusted": "it has read what an outsider may have written" * task.is_untrusted,
        }
    )
    print()
    for entry in entries:
        print_entry(entry)
    for question in questions_of(task.prompts):
        print()
        print_question(task.id, question)


@app.command()
@connected
async def watch(
    mesh: Mesh,
    task_id: TaskId,
    after: Annotated[
        int, typer.Option(metavar="N", min=0, max=2**63, help="Skip the entries up to this one.")
    ] = 0,
    until_prompt: Annotated[
        bool, typer.Option("--until-prompt", help="Also stop at a prompt that is open.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a task's journal as it grows, to its end.

    It carries on through a restart of the server or of the task, and fails if the task ends
    without completing.
    """
    run = mesh.task(task_id)
    async for update in run.follow(after):
        if as_json:
            print_json(update.entry, indent=None)
        else:
            print_entry(update.entry)
        if update.needs_input and not as_json:
            print(f"Reply with: {reply_command(task_id, update.prompt)}", file=sys.stderr)
        if update.needs_input and until_prompt:
            return
    await run.result()


for command in (
    *replies.COMMANDS,
    *signals.COMMANDS,
    *reruns.COMMANDS,
    *removal.COMMANDS,
    replay_check.check,
):
    app.command()(command)


async def report_prompts(run: Run) -> None:
    if (await run.wait()).state in FINAL_STATES:
        return
    async for update in run:
        if update.needs_input:
            print(f"It waits for a person: hailwire tasks show {run.id}", file=sys.stderr)


def _row(task: pb.Task) -> tuple[str, ...]:
    needs = ", ".join(dict.fromkeys(map(prompt_kind, task.prompts))) or hold_of(task)
    handler = f"{task.agent}.{task.handler}"
    changed = local_time(task.update_time)
    return task.id, handler, display_state(task), changed, needs, describe_labels(task)
