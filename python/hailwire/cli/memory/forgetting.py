"""The commands that erase data permanently, after asking for confirmation."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from hailwire import Aborted, Mesh, NotFound
from hailwire.cli.common.connection import connected
from hailwire.cli.common.erasure import Yes, confirm_erasure
from hailwire.cli.common.output import AsJson, one_line, print_json, print_result, print_table
from hailwire.v1.conversation_pb2 import ForgetConversationRequest
from hailwire.v1.memory_pb2 import ForgetMemoryRequest
from hailwire.v1.provenance_pb2 import Forgotten, ForgottenItem
from hailwire.v1.space_pb2 import EraseSpaceRequest

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only show what would be erased.")]


def _forget_command(method: str, request_for: Callable[[str], Any]) -> Callable[..., None]:
    @connected
    async def forget(
        mesh: Mesh,
        ids: Annotated[list[str], typer.Argument(metavar="ID", help="From a list or search.")],
        yes: Yes = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
    ) -> None:
        """Erase for good, with where it was told, all that was derived from it, and its copies."""

        async def send_forget(each: str, preview: Forgotten | None = None) -> Forgotten:
            request = request_for(each)
            request.is_dry_run = preview is None
            request.preview_token = preview.preview_token if preview else ""
            response = await mesh.with_timeout(None).send(method, request)
            forgotten: Forgotten = response.forgotten
            return forgotten

        results, left = dict[str, Forgotten](), [*dict.fromkeys(ids)]
        while left:
            results |= {each: await send_forget(each) for each in left}
            if not (as_json and (yes or dry_run)):
                with redirect_stdout(sys.stderr if as_json else sys.stdout):
                    for each in left:
                        _print_preview(each, results[each])
            if dry_run:
                break
            await confirm_erasure("Erase all this for good?", yes)
            agreed, left = left, []
            for each in agreed:
                try:
                    results[each] = await send_forget(each, results[each])
                except NotFound:  # It went with an earlier one.
                    results[each] = Forgotten()
                except Aborted:
                    if yes:
                        raise
                    print(f"{one_line(each)} has changed, and was not erased.", file=sys.stderr)
                    left.append(each)
                    continue
                if not as_json:
                    print(f"Forgot {one_line(each)}: {_counts(results[each])}.")
        if as_json:
            print_json(results)

    return forget


forget_items = _forget_command(
    "MemoryService/ForgetMemory", lambda each: ForgetMemoryRequest(id=each)
)
forget_conversations = _forget_command(
    "ConversationService/ForgetConversation",
    lambda each: ForgetConversationRequest(conversation_id=each),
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
    await confirm_erasure(f"Erase every item, task and file of the space {name!r} for good?", yes)
    within = mesh.space(name).with_timeout(None)
    erased = await within.send("SpaceService/EraseSpace", EraseSpaceRequest(space=name))
    print_result(
        erased, as_json, f"Erased {erased.item_count} item(s) and {erased.task_count} task(s)."
    )


def _print_preview(name: str, forgotten: Forgotten) -> None:
    print(f"Forgetting {one_line(name)} erases {_counts(forgotten)}.")
    _print_items(forgotten.items)
    if unlisted := forgotten.item_count - len(forgotten.items):
        print(f"... and {unlisted} more.")
    if forgotten.task_ids:
        print(f"In the journals of: {', '.join(forgotten.task_ids)}")
    if forgotten.kept:
        print("These stay:")
        _print_items(forgotten.kept)


def _print_items(items: Sequence[ForgottenItem]) -> None:
    if rows := [(each.id, each.kind, each.reason, each.excerpt) for each in items]:
        print_table(("ID", "KIND", "WHY", "TEXT"), rows, "")


def _counts(forgotten: Forgotten) -> str:
    return f"{forgotten.item_count} item(s) and {forgotten.payload_count} journal payload(s)"
