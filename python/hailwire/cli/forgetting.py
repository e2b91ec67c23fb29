"""The commands that erase for good, and ask first."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Annotated, Any

import typer

from hailwire import Mesh, NotFound
from hailwire.cli.connection import connected
from hailwire.cli.output import AsJson, one_line, print_json, print_result, print_table
from hailwire.cli.stdin import agrees_to
from hailwire.settings import SetupError
from hailwire.v1.conversation_pb2 import ForgetConversationRequest
from hailwire.v1.memory_pb2 import ForgetMemoryRequest
from hailwire.v1.provenance_pb2 import Forgotten
from hailwire.v1.space_pb2 import EraseSpaceRequest

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be erased.")]


def _forget_command(method: str, request_for: Callable[[str, bool], Any]) -> Callable[..., None]:
    @connected
    async def forget(
        mesh: Mesh,
        ids: Annotated[list[str], typer.Argument(metavar="ID", help="From a list or search.")],
        yes: Yes = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
    ) -> None:
        """Erase for good, with all that was derived from it and its copies in journals."""

        async def reach(each: str, is_dry_run: bool) -> Forgotten:
            response = await mesh.with_timeout(None).send(method, request_for(each, is_dry_run))
            forgotten: Forgotten = response.forgotten
            return forgotten

        reached = {each: await reach(each, True) for each in ids}
        if not (as_json and (yes or dry_run)):
            with redirect_stdout(sys.stderr if as_json else sys.stdout):
                for each, forgotten in reached.items():
                    _print_preview(each, forgotten)
        if not dry_run:
            await _confirm("Erase all this for good?", yes)
            for each in reached:
                reached[each] = Forgotten()
                with suppress(NotFound):  # It went with an earlier one.
                    reached[each] = await reach(each, False)
                if not as_json:
                    print(f"Forgot {one_line(each)}: {_counts(reached[each])}.")
        if as_json:
            print_json(reached)

    return forget


forget_items = _forget_command(
    "MemoryService/ForgetMemory", lambda each, dry: ForgetMemoryRequest(id=each, is_dry_run=dry)
)
forget_conversations = _forget_command(
    "ConversationService/ForgetConversation",
    lambda each, dry: ForgetConversationRequest(conversation_id=each, is_dry_run=dry),
)


@connected
async def erase_space(
    mesh: Mesh,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The space.")],
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Cancel a space's tasks, and erase them and all else in it for good."""
    if mesh.space_name not in ("", name):
        raise typer.BadParameter("--space names another space; leave it out")
    await _confirm(f"Erase every item, task and file of the space {name!r} for good?", yes)
    within = mesh.space(name).with_timeout(None)
    erased = await within.send("SpaceService/EraseSpace", EraseSpaceRequest(space=name))
    print_result(
        erased, as_json, f"Erased {erased.item_count} item(s) and {erased.task_count} task(s)."
    )


async def _confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise SetupError("nothing was erased: with no terminal to ask on, give --yes")
    if not await agrees_to(question):
        print("Nothing was erased.", file=sys.stderr)
        raise typer.Exit(1)


def _print_preview(name: str, forgotten: Forgotten) -> None:
    print(f"Forgetting {one_line(name)} erases {_counts(forgotten)}.")
    rows = [(i.id, i.kind + " (quotes it)" * i.is_copy, i.excerpt) for i in forgotten.items]
    if rows:
        print_table(("ID", "KIND", "TEXT"), rows, "")
    if unlisted := forgotten.item_count - len(rows):
        print(f"... and {unlisted} more.")
    if forgotten.task_ids:
        print(f"In the journals of: {', '.join(forgotten.task_ids)}")


def _counts(forgotten: Forgotten) -> str:
    return f"{forgotten.item_count} item(s) and {forgotten.payload_count} journal payload(s)"
