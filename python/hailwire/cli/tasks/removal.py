"""The commands that end tasks and remove them."""

from typing import Annotated

import typer

from hailwire import Mesh
from hailwire.cli.common.connection import connected
from hailwire.cli.common.erasure import Yes, confirm_erasure
from hailwire.cli.common.output import AsJson, print_result
from hailwire.cli.tasks.filters import with_task_filter
from hailwire.cli.tasks.replies import TaskId
from hailwire.v1 import task_pb2 as pb


@connected
async def cancel(
    mesh: Mesh,
    task_id: TaskId,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For the journal.")] = "",
    force: Annotated[
        bool, typer.Option("--force", help="End it at once, and give up its compensations.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Cancel a task and all below it. Steps that have an undo are compensated."""
    request = pb.CancelTaskRequest(id=task_id, reason=reason, is_forced=force)
    response = await mesh.send("TaskService/CancelTask", request)
    undoing = " It is undoing its steps, and ends after that." * response.task.is_undoing
    print_result(response.task, as_json, f"Cancelled {task_id}.{undoing}")


@connected
async def delete(
    mesh: Mesh,
    task_ids: Annotated[list[str], typer.Argument(metavar="TASK", help="From the list.")],
) -> None:
    """Remove finished tasks and those they delegated to."""
    for each in task_ids:
        await mesh.task(each).delete()
        print(f"Deleted {each}.")


@connected
@with_task_filter
async def prune(
    mesh: Mesh,
    matching: pb.ListTasksRequest,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove old finished tasks. --older-than is required.

    A task that was delegated to goes only with its top-level task. A spawned one counts as
    top-level. What an unfinished task needs is kept.
    """
    if not matching.HasField("before_time"):
        raise typer.BadParameter("say which tasks are old, such as with --older-than 30d")
    request, task_ids = pb.PruneTasksRequest(filter=matching, is_dry_run=dry_run), []
    while True:
        batch = await mesh.send("TaskService/PruneTasks", request)
        task_ids += batch.task_ids
        if not batch.next_page_token:
            break
        request.filter.page_token = batch.next_page_token
    print_result(
        task_ids, as_json, f"{'Would delete' if dry_run else 'Deleted'} {len(task_ids)} task(s)."
    )


@connected
async def erase(mesh: Mesh, task_id: TaskId, yes: Yes = False, as_json: AsJson = False) -> None:
    """Erase the content of a task and of its forks for good."""
    await confirm_erasure(f"Erase the content of {task_id} and of its forks for good?", yes)
    erased = await mesh.send("TaskService/ErasePayloads", pb.ErasePayloadsRequest(id=task_id))
    print_result(erased, as_json, f"Erased {erased.erased_count} payload(s).")


COMMANDS = (cancel, delete, prune, erase)
