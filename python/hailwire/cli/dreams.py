"""The commands that run dreams, show what they changed and undo them."""

import difflib
import sys
from collections.abc import Iterable
from typing import Annotated

import typer
from google.protobuf.json_format import ParseDict

from hailwire import FailedPrecondition, Mesh
from hailwire.cli.connection import connected
from hailwire.cli.items import fields_of
from hailwire.cli.listing import Limit, first_items, print_items
from hailwire.cli.output import AsJson, inert, local_time, print_json
from hailwire.cli.tasks import report_prompts
from hailwire.v1 import dream_pb2 as pb
from hailwire.v1.space_pb2 import Dream, DreamChange, Item

# They differ in every change, and `hailwire memory show` has them.
BOOKKEEPING = (
    "id",
    "version",
    "create time",
    "update time",
    "dream id",
    "task id",
    "actor",
    "agent",
)

app = typer.Typer(name="dreams", help="Run, read and undo the upkeep of what is remembered.")

Id = Annotated[str, typer.Argument(metavar="ID", help="From run or the list.")]


@app.command("list")
@connected
async def list_dreams(mesh: Mesh, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List the dreams that changed something, newest first."""
    print_items(
        await first_items(mesh, "DreamService/ListDreams", pb.ListDreamsRequest(), "dreams", limit),
        as_json,
        ("DREAM", "PASS", "CHANGES", "APPLIED", "UNDONE"),
        _row,
        "No dreams in this space.",
    )


@app.command()
@connected
async def show(mesh: Mesh, dream_id: Id, as_json: AsJson = False) -> None:
    """Show a dream's changes as a diff."""
    found = await mesh.send("DreamService/GetDream", pb.GetDreamRequest(id=dream_id))
    if as_json:
        print_json(found)
    else:
        _print_dream(found)


@app.command()
@connected
async def run(
    mesh: Mesh,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Ask the model, but change nothing.")
    ] = False,
    passes: Annotated[
        list[str] | None,
        typer.Option("--pass", metavar="NAME", help="Only this, such as mining. Can be repeated."),
    ] = None,
    agent: Annotated[str, typer.Option(metavar="NAME", help="Which assistant.")] = "assistant",
    as_json: AsJson = False,
) -> None:
    """Dream now, and show the changes as a diff.

    It fails if a pass is refused; the others' changes stand. Ctrl-C leaves the dream running.
    """
    task = await mesh.start(f"{agent}.dream", metadata={"dry_run": dry_run, "passes": passes})
    await report_prompts(task)
    reports = (await task.result()).value
    if as_json:
        print_json(reports)
    elif not reports:
        print("There is nothing to change.", file=sys.stderr)
    for report in () if as_json else reports:
        if dream_id := report.get("dream_id"):
            _print_dream(await mesh.send("DreamService/GetDream", pb.GetDreamRequest(id=dream_id)))
        elif changes := report.get("changes"):
            print(inert(f"{report['pass']} would make {len(changes)} change(s)"))
            _print_changes(ParseDict(each, DreamChange()) for each in changes)
    if refused := [f"{each['pass']}: {each['refused']}" for each in reports if "refused" in each]:
        raise FailedPrecondition(f"refused, and left for the next dream: {'; '.join(refused)}")


@app.command()
@connected
async def undo(mesh: Mesh, dream_id: Id, as_json: AsJson = False) -> None:
    """Put back all that a dream changed."""
    await mesh.send("DreamService/UndoDream", pb.UndoDreamRequest(id=dream_id))
    if as_json:
        print_json({"id": dream_id})
    else:
        print(f"Undid {dream_id}.")


def _row(dream: Dream) -> tuple[object, ...]:
    applied = local_time(dream.create_time)
    return dream.id, dream.pass_name, dream.change_count, applied, "yes" * dream.is_undone


def _print_dream(found: pb.GetDreamResponse) -> None:
    dream = found.dream
    facts = f"{dream.pass_name}, {local_time(dream.create_time)}{', undone' * dream.is_undone}"
    print(inert(f"dream {dream.id} ({facts})"))
    _print_changes(found.changes)
    if absent := dream.change_count - len(found.changes):
        print(f"{absent} more change(s) have been forgotten, or did not fit.", file=sys.stderr)


def _print_changes(changes: Iterable[DreamChange]) -> None:
    for change in changes:
        item = change.after if change.HasField("after") else change.before
        kind, before, after = (
            item.WhichOneof("kind") or "",
            _lines(change.before),
            _lines(change.after),
        )
        print(f"@@ {kind} {getattr(item, kind).id}")
        matcher = difflib.SequenceMatcher(None, before, after)
        for tag, old_start, old_end, start, end in matcher.get_opcodes():
            for line in () if tag == "equal" else before[old_start:old_end]:
                print(f"-{line}")
            for line in after[start:end]:
                print(f"{' ' if tag == 'equal' else '+'}{line}")
    print()


def _lines(item: Item) -> list[str]:
    # Further lines are indented, so that no text can pass for a field.
    return [
        line
        for name, value in fields_of(item).items()
        if name not in BOOKKEEPING
        for line in inert(f"{name}: {value}").replace("\n", "\n  ").split("\n")
    ]
