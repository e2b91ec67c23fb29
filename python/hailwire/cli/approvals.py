"""The commands for standing approvals."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from hailwire import Mesh, NotFound
from hailwire.cli.arguments import parse_arguments
from hailwire.cli.connection import connected
from hailwire.cli.listing import Limit, first_items, print_items, print_removed
from hailwire.cli.output import AsJson, print_result
from hailwire.cli.tools import ToolName
from hailwire.rpc.errors import suggest
from hailwire.v1 import approval_pb2 as pb
from hailwire.views.journal import visible
from hailwire.views.schemas import Schema
from hailwire.views.times import local_time
from hailwire.views.tools import tools_near

app = typer.Typer(name="approvals", help="Let the assistant call a tool without asking each time.")


@app.command("list")
@connected
async def list_approvals(mesh: Mesh, limit: Limit = 1000, as_json: AsJson = False) -> None:
    """List standing approvals, oldest first."""
    method, request = "ApprovalService/ListApprovals", pb.ListApprovalsRequest()
    print_items(
        await first_items(mesh, method, request, "approvals", limit),
        as_json,
        ("APPROVAL", "TOOL", "CALLS", "BY", "MADE"),
        lambda each: (each.id, each.tool, calls(each), each.creator, local_time(each.create_time)),
        "No standing approvals in this space.",
    )


@app.command()
@connected
async def add(
    mesh: Mesh,
    tool: ToolName,
    pin: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="A call must have just this. Can be repeated."),
    ] = None,
    free: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="An optional argument that it may have too."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Approve calls of a tool in advance.

    With --pin, a call may have only the pinned, the required and the --free arguments. Without,
    the approval does not count in a task that has read what an outsider may have written.

    \b
      hailwire approvals add mail.send --pin to=me@example.com --free subject
    """
    if free and not pin:
        raise typer.BadParameter("--free goes only with --pin")
    approval = await create(mesh, await checked(mesh, tool, pin or [], free or []))
    print_result(approval, as_json, describe(approval))


@app.command()
@connected
async def revoke(
    mesh: Mesh,
    approval_id: Annotated[str, typer.Argument(metavar="ID", help="From the list.")],
    as_json: AsJson = False,
) -> None:
    """End a standing approval at once."""
    await mesh.send("ApprovalService/RevokeApproval", pb.RevokeApprovalRequest(id=approval_id))
    print_removed("id", approval_id, as_json)


async def checked(mesh: Mesh, tool: str, pin: list[str], free: list[str]) -> pb.StandingApproval:
    """A mistyped tool or argument would make an approval that never counts."""
    if tool not in (tools := await tools_near(mesh, tool)):
        raise NotFound(f"no tool {tool!r} can be called now{suggest(tool, tools)}")
    schema = Schema.of_arguments(tools[tool])
    pins = parse_arguments(pin, schema)
    for name in (*pins, *free):
        if schema.names and name not in schema.names:
            raise typer.BadParameter(f"{tool} takes {', '.join(schema.names)}, not {name!r}")
    return drafted(tool, pins, free)


def drafted(tool: str, pins: Mapping[str, Any], free: Sequence[str]) -> pb.StandingApproval:
    pinned_json = json.dumps(pins, ensure_ascii=False) if pins else ""
    return pb.StandingApproval(tool=tool, pinned_json=pinned_json, free_arguments=free)


async def create(mesh: Mesh, approval: pb.StandingApproval) -> pb.StandingApproval:
    request = pb.CreateApprovalRequest(approval=approval)
    response: pb.CreateApprovalResponse = await mesh.send("ApprovalService/CreateApproval", request)
    return response.approval


def describe(approval: pb.StandingApproval) -> str:
    return (
        f"Approved {approval.tool}: {calls(approval)}.\n"
        f"To end that: hailwire approvals revoke {approval.id}"
    )


def calls(approval: pb.StandingApproval) -> str:
    if not json.loads(approval.pinned_json or "{}"):
        return "any call, except in untrusted tasks"
    free = "".join(f", any {name}" for name in approval.free_arguments)
    return visible(f"calls with {approval.pinned_json}{free}")
