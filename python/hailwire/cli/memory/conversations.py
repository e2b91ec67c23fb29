from typing import Annotated

import typer

from hailwire import Mesh, NotFound
from hailwire.cli.common.connection import connected
from hailwire.cli.common.listing import MAX_UINT32, Limit, Words, first_items, print_items, truncate
from hailwire.cli.common.output import AsJson, escape_controls, one_line, print_json
from hailwire.cli.memory.forgetting import forget_conversations
from hailwire.v1 import conversation_pb2 as pb
from hailwire.v1.message_pb2 import ROLE_AGENT, ROLE_USER
from hailwire.views.times import local_time

ROLE_NAMES = {ROLE_USER: "user", ROLE_AGENT: "agent"}

app = typer.Typer(name="conversations", help="Read, search and forget conversations.")
app.command("forget")(forget_conversations)


@app.command("list")
@connected
async def list_conversations(mesh: Mesh, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List conversations, the latest to grow first."""
    method, request = "ConversationService/ListConversations", pb.ListConversationsRequest()
    print_items(
        await first_items(mesh, method, request, "conversations", limit),
        as_json,
        ("CONVERSATION", "TURNS", "CHANGED", "TITLE"),
        lambda each: (each.id, each.turn_count, local_time(each.update_time), each.title),
        "No conversations in this space.",
    )


@app.command()
@connected
async def show(
    mesh: Mesh,
    conversation: Annotated[str, typer.Argument(metavar="ID", help="From list or search.")],
    start: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_UINT32, help="The turn to start at.")
    ] = 1,
    limit: Limit = 1000,
    as_json: AsJson = False,
) -> None:
    """Show a conversation's turns in order."""
    request = pb.ListTurnsRequest(
        conversation_id=conversation, start_number=start, omits_details=not as_json
    )
    turns = await first_items(mesh, "ConversationService/ListTurns", request, "turns", limit)
    if not turns and start == 1:
        raise NotFound(f"this space has no conversation {conversation!r}; check the id")
    if as_json:
        print_json(turns)
        return
    for turn in turns:
        print(f"{turn.number}  {_speaker(turn)}  {local_time(turn.create_time)}  {turn.id}")
        # Indented, so that no turn's text can pass for the heading of another.
        print("    " + escape_controls(turn.content).replace("\n", "\n    "))


@app.command()
@connected
async def search(
    mesh: Mesh,
    words: Words,
    conversation: Annotated[str, typer.Option(metavar="ID", help="Only in this one.")] = "",
    limit: Limit = 8,
    as_json: AsJson = False,
) -> None:
    """Find the turns that best match some words."""
    request = pb.SearchTurnsRequest(
        query=" ".join(words), limit=limit, conversation_id=conversation
    )
    print_items(
        (await mesh.send("ConversationService/SearchTurns", request)).results,
        as_json,
        ("CONVERSATION", "TURN", "SCORE", "SPEAKER", "CONTENT"),
        _hit_row,
        "No turn matches.",
    )


def _hit_row(hit: pb.TurnResult) -> tuple[object, ...]:
    turn, score = hit.turn, f"{hit.score:.2f}"
    return turn.conversation_id, turn.number, score, _speaker(turn), truncate(turn.content)


def _speaker(turn: pb.Turn) -> str:
    return one_line(turn.speaker) or ROLE_NAMES.get(turn.role, "-")
