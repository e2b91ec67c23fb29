"""The commands that have tasks start at set times."""

import shlex
import sys
from typing import Annotated, Literal

import typer

from hailwire import AlreadyExists, Mesh, NotFound
from hailwire.cli.common.connection import connected
from hailwire.cli.common.listing import (
    MAX_PAGE_SIZE,
    Limit,
    first_items,
    print_items,
    print_removed,
)
from hailwire.cli.common.output import (
    AsJson,
    one_line,
    print_fields,
    print_json,
    print_result,
    print_table,
)
from hailwire.cli.common.stdin import text_or_stdin
from hailwire.cli.tasks import approvals
from hailwire.rpc.errors import suggest
from hailwire.rpc.ids import new_id
from hailwire.v1 import schedule_pb2 as pb
from hailwire.v1.approval_pb2 import StandingApproval
from hailwire.v1.task_pb2 import ListTasksRequest
from hailwire.views.approvals import calls_of
from hailwire.views.journal import display_state
from hailwire.views.times import local_time

MODES = {
    "summary": pb.RESULT_MODE_UNSPECIFIED,
    "output": pb.RESULT_MODE_OUTPUT,
    "both": pb.RESULT_MODE_BOTH,
}
RESULTS: dict[int, str] = {
    pb.RESULT_MODE_OUTPUT: "its last tools' output",
    pb.RESULT_MODE_BOTH: "a summary, and its last tools' output",
}

app = typer.Typer(name="schedules", help="Start tasks at set times.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The schedule's.")]


@app.command("list")
@connected
async def list_schedules(mesh: Mesh, limit: Limit = 1000, as_json: AsJson = False) -> None:
    """List schedules by name."""
    method, request = "ScheduleService/ListSchedules", pb.ListSchedulesRequest()
    print_items(
        await first_items(mesh, method, request, "schedules", limit),
        as_json,
        ("SCHEDULE", "AGENT", "WHEN", "NEXT"),
        lambda each: (each.definition.name, each.definition.agent, _when(each), _next(each)[0]),
        "No schedules in this space.",
    )


@app.command()
@connected
async def add(
    mesh: Mesh,
    name: Name,
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What to do, or - for standard input.")
    ] = "",
    cron: Annotated[
        str, typer.Option(metavar="FIELDS", help="Five fields, or six with the seconds first.")
    ] = "",
    at: Annotated[
        str, typer.Option(metavar="TIME", help="For one run, such as 2027-03-01T09:00.")
    ] = "",
    zone: Annotated[
        str, typer.Option(metavar="NAME", help="Such as Europe/Oslo. Default: the space's.")
    ] = "",
    agent: Annotated[
        str, typer.Option(metavar="NAME", help="Such as orders, or orders.HANDLER.")
    ] = "assistant",
    once: Annotated[bool, typer.Option("--once", help="Remove it after its first run.")] = False,
    patrol: Annotated[
        bool, typer.Option("--patrol", help="Report only when there is something to say.")
    ] = False,
    result: Annotated[
        Literal["summary", "output", "both"],
        typer.Option(help="The assistant's summary, its last tools' output unchanged, or both."),
    ] = "summary",
    approve: Annotated[
        list[str] | None,
        typer.Option(metavar="CALL", help="A tool that its runs may call. Can be repeated."),
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Take the place of a schedule of this name.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Add a schedule, and show its next times. Results go to the inbox.

    A CALL is a tool's name, then any NAME=VALUE to pin and any NAME to leave free. It may
    also have --folder ARG=PATH, --site ARG=URL and --recipient ARG=ADDRESS, as in
    `hailwire approvals add`.

    \b
      hailwire schedules add briefing "Mail me the news" --cron "30 7 * * 1-5" \\
        --approve "mail.send --recipient to=me@example.com subject body"
    """
    if bool(cron) == bool(at):
        raise typer.BadParameter("give either --cron or --at")
    request = pb.SaveScheduleRequest(
        name=name,
        description=text_or_stdin(text),
        cron=cron,
        local_time=at,
        timezone_id=zone,
        run_once=once,
        is_patrol=patrol,
        result_mode=MODES[result],
        agent=agent,
        approvals=[await _approval(mesh, each) for each in approve or ()],
        keeps_existing=not replace,
        request_id=new_id(),
    )
    saved = await mesh.send("ScheduleService/SaveSchedule", request)
    if saved.schedule.definition.request_id != request.request_id:
        raise AlreadyExists(f"there is already a schedule named {name!r}; pass --replace")
    _print_schedule(saved.schedule, as_json)
    if saved.notice:
        print(one_line(saved.notice), file=sys.stderr if as_json else sys.stdout)


@app.command()
@connected
async def show(mesh: Mesh, name: Name, limit: Limit = 10, as_json: AsJson = False) -> None:
    """Show a schedule, its next times and its latest runs."""
    if not (schedule := (await _by_name(mesh, name=name)).get(name)):
        others = await _by_name(mesh, page_size=MAX_PAGE_SIZE)
        raise NotFound(f"this space has no schedule {name!r}{suggest(name, others)}")
    request = ListTasksRequest(conversation_id=schedule.conversation_id)
    tasks = await first_items(mesh, "TaskService/ListTasks", request, "tasks", limit)
    runs = [task for task in tasks if not task.parent_id]
    if as_json:
        print_json({"schedule": schedule, "runs": runs})
        return
    _print_schedule(schedule, as_json)
    print()
    rows = ((run.id, local_time(run.create_time), display_state(run)) for run in runs)
    print_table(("TASK", "STARTED", "STATE"), rows, "It has not run yet.")


@app.command()
@connected
async def pause(mesh: Mesh, name: Name, as_json: AsJson = False) -> None:
    """Skip a schedule's times until it is resumed."""
    await _pause(mesh, pb.PauseScheduleRequest(name=name), as_json)


@app.command()
@connected
async def resume(mesh: Mesh, name: Name, as_json: AsJson = False) -> None:
    """Let a paused schedule go on."""
    await _pause(mesh, pb.PauseScheduleRequest(name=name, resumes=True), as_json)


@app.command()
@connected
async def run(mesh: Mesh, name: Name, as_json: AsJson = False) -> None:
    """Start a schedule's task now, and print its id. Its times stay as they are."""
    started = await mesh.send("ScheduleService/RunSchedule", pb.RunScheduleRequest(name=name))
    print_result(started, as_json, started.task_id)


@app.command()
@connected
async def remove(mesh: Mesh, name: Name, as_json: AsJson = False) -> None:
    """Remove a schedule. A run that has begun goes on."""
    await mesh.send("ScheduleService/DeleteSchedule", pb.DeleteScheduleRequest(name=name))
    print_removed("name", name, as_json)


async def _by_name(mesh: Mesh, name: str = "", page_size: int = 0) -> dict[str, pb.Schedule]:
    """One page of the schedules."""
    request = pb.ListSchedulesRequest(name=name, page_size=page_size)
    page = await mesh.send("ScheduleService/ListSchedules", request)
    return {each.definition.name: each for each in page.schedules}


async def _pause(mesh: Mesh, request: pb.PauseScheduleRequest, as_json: bool) -> None:
    schedule = (await mesh.send("ScheduleService/PauseSchedule", request)).schedule
    if as_json:
        print_json(schedule)
    elif schedule.is_paused:
        print(f"Paused {one_line(request.name)}.")
    else:
        print(f"Resumed {one_line(request.name)}. Next: {_next(schedule)[0]}")


async def _approval(mesh: Mesh, call: str) -> StandingApproval:
    try:
        tool, *words = shlex.split(call)
    except ValueError:
        raise typer.BadParameter(f"--approve {call!r} is empty, or has an open quote") from None
    pins: list[str] = []
    free: list[str] = []
    places: dict[str, list[str]] = {"--folder": [], "--site": [], "--recipient": []}
    for word in (rest := iter(words)):
        option, _, value = word.partition("=")
        if option in places:
            places[option].append(value or next(rest, ""))
        elif word.startswith("--"):
            raise typer.BadParameter(f"--approve takes {', '.join(places)}, not {option}")
        else:
            (pins if "=" in word else free).append(word)
    limits = [*approvals.limits_from(*places.values())]
    if free and not (pins or limits):
        raise typer.BadParameter(
            f"--approve leaves {free[0]!r} free only beside a NAME=VALUE or a limit"
        )
    return await approvals.build_approval(mesh, tool, pins, free, limits)


def _print_schedule(schedule: pb.Schedule, as_json: bool) -> None:
    if as_json:
        print_json(schedule)
        return
    plan = schedule.definition
    print_fields(
        {
            "schedule": plan.name,
            "agent": plan.agent,
            "text": plan.description,
            "when": _when(schedule),
            "patrol": "it reports only when there is something to say" * plan.is_patrol,
            "result": RESULTS.get(plan.result_mode, ""),
            "approved": "\n".join(f"{e.tool}: {calls_of(e)}" for e in plan.approvals),
            "by": schedule.creator,
            "next": "\n".join(_next(schedule)),
        }
    )


def _when(schedule: pb.Schedule) -> str:
    plan = schedule.definition
    zone = plan.timezone_id or "the space's zone"
    return f"{plan.cron or plan.local_time} in {zone}{', once' * plan.run_once}"


def _next(schedule: pb.Schedule) -> list[str]:
    if schedule.is_paused:
        return [f"paused: {schedule.fault}" if schedule.fault else "paused"]
    return [*schedule.next_times] or ["never"]
