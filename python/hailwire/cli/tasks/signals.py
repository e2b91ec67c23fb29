"""The commands that send a task a signal, or let another system send one."""

from typing import Annotated

import typer

from hailwire import Mesh
from hailwire.cli.common.connection import connected
from hailwire.cli.common.output import AsJson, print_result
from hailwire.cli.common.stdin import text_or_stdin
from hailwire.cli.tasks.replies import TaskId
from hailwire.v1 import task_pb2 as pb

Name = Annotated[str, typer.Argument(metavar="NAME", help="The signal's name, such as paid.")]


@connected
async def signal(
    mesh: Mesh,
    task_id: TaskId,
    name: Name,
    data_json: Annotated[
        str, typer.Argument(metavar="JSON", help="Its data, or - for standard input.")
    ] = "",
    signal_id: Annotated[
        str, typer.Option("--id", metavar="ID", help="A repeat with this id is dropped.")
    ] = "",
    untrusted: Annotated[
        bool, typer.Option("--untrusted", help="An outsider may have written the data.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Send a task a signal, which it keeps until it receives it."""
    request = pb.SignalTaskRequest(id=task_id, name=name, signal_id=signal_id)
    request.data_json, request.is_untrusted = text_or_stdin(data_json), untrusted
    response = await mesh.send("TaskService/SignalTask", request)
    said = "Already sent" if response.is_repeat else "Sent"
    print_result(response, as_json, f"{said} {name} to {task_id}.")


@connected
async def signal_url(
    mesh: Mesh,
    task_id: TaskId,
    name: Name,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Withdraw its earlier URLs, and print a new one.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print a URL to which anyone who has it can POST this signal, with no key."""
    request = pb.GetSignalUrlRequest(id=task_id, name=name, rotates=rotate)
    response = await mesh.send("TaskService/GetSignalUrl", request)
    print_result(response, as_json, response.url)


COMMANDS = (signal, signal_url)
