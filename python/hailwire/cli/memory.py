import sys
from typing import Annotated

import typer

from hailwire import Mesh
from hailwire.cli.connection import connected
from hailwire.cli.output import AsJson, local_time, print_fields, print_json, print_table
from hailwire.cli.stdin import text_or_stdin
from hailwire.v1 import memory_pb2 as messages
from hailwire.v1.memory_pb2_grpc import MemoryServiceStub

MAX_PAGE_SIZE = 1000
MAX_UINT32 = 2**32 - 1
EXCERPT_CHARACTERS = 200

app = typer.Typer(name="memory", help="Save, change and search memories.")

Id = Annotated[str, typer.Argument(metavar="ID", help="From save, list or search.")]
Tags = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="A label; repeat it for more.")
]
Limit = Annotated[int, typer.Option(metavar="N", min=1, max=MAX_UINT32, help="The most to show.")]
CONTENT = typer.Argument(metavar="TEXT", help="The content, or - to read standard input.")


@app.command()
@connected
async def save(
    mesh: Mesh,
    content: Annotated[str, CONTENT],
    tags: Tags = None,
    request_id: Annotated[
        str, typer.Option(metavar="ID", help="A repeat with the same id saves nothing new.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Save a memory and print its id."""
    saved = await MemoryServiceStub(mesh.channel).SaveMemory(
        messages.SaveMemoryRequest(content=text_or_stdin(content), tags=tags, request_id=request_id)
    )
    if as_json:
        print_json(saved.memory)
    else:
        print(saved.memory.id)


@app.command()
@connected
async def get(mesh: Mesh, memory_id: Id, as_json: AsJson = False) -> None:
    """Show one memory in full."""
    found = await MemoryServiceStub(mesh.channel).GetMemory(messages.GetMemoryRequest(id=memory_id))
    _print_memory(found.memory, as_json)


@app.command()
@connected
async def update(
    mesh: Mesh,
    memory_id: Id,
    content: Annotated[str | None, CONTENT] = None,
    tags: Tags = None,
    no_tags: Annotated[bool, typer.Option("--no-tags", help="Remove every tag.")] = False,
    if_version: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_UINT32, help="Fail unless it is at this version."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replace a memory's content, its tags, or both."""
    if tags and no_tags:
        raise typer.BadParameter("give --tag or --no-tags, not both")
    request = messages.UpdateMemoryRequest(id=memory_id, tags=tags, version=if_version or 0)
    if content is not None:
        request.content = text_or_stdin(content)
        request.update_mask.paths.append("content")
    if tags or no_tags:
        request.update_mask.paths.append("tags")
    if not request.update_mask.paths:
        raise typer.BadParameter("nothing to change: give new text, --tag or --no-tags")
    updated = await MemoryServiceStub(mesh.channel).UpdateMemory(request)
    _print_memory(updated.memory, as_json)


@app.command()
@connected
async def delete(mesh: Mesh, memory_id: Id, as_json: AsJson = False) -> None:
    """Remove a memory."""
    await MemoryServiceStub(mesh.channel).DeleteMemory(messages.DeleteMemoryRequest(id=memory_id))
    if as_json:
        print_json({"id": memory_id})
    else:
        print(f"Deleted {memory_id}.")


@app.command("list")
@connected
async def list_memories(mesh: Mesh, limit: Limit = 50, as_json: AsJson = False) -> None:
    """List memories, newest first."""
    memories: list[messages.Memory] = []
    request = messages.ListMemoriesRequest()
    while len(memories) < limit:
        request.page_size = min(limit - len(memories), MAX_PAGE_SIZE)
        page = await MemoryServiceStub(mesh.channel).ListMemories(request)
        memories += page.memories
        request.page_token = page.next_page_token
        if not request.page_token:
            break
    if as_json:
        print_json(memories)
    else:
        rows = [(each.id, local_time(each.create_time), *_cells(each)) for each in memories]
        print_table(("ID", "SAVED", "TAGS", "CONTENT"), rows, "No memories in this space.")
    if request.page_token:
        print(f"These are the newest {limit}; raise --limit for more.", file=sys.stderr)


@app.command()
@connected
async def search(
    mesh: Mesh,
    words: Annotated[list[str], typer.Argument(metavar="WORD", help="Plain words or a question.")],
    limit: Limit = 8,
    as_json: AsJson = False,
) -> None:
    """Find the memories that best match some words."""
    found = await MemoryServiceStub(mesh.channel).SearchMemories(
        messages.SearchMemoriesRequest(query=" ".join(words), limit=limit)
    )
    if as_json:
        print_json(list(found.results))
    else:
        rows = [(hit.memory.id, f"{hit.score:.2f}", *_cells(hit.memory)) for hit in found.results]
        print_table(("ID", "SCORE", "TAGS", "CONTENT"), rows, "No memory matches.")


def _cells(memory: messages.Memory) -> tuple[str, str]:
    cut = len(memory.content) > EXCERPT_CHARACTERS
    return ", ".join(memory.tags), memory.content[:EXCERPT_CHARACTERS] + ("..." if cut else "")


def _print_memory(memory: messages.Memory, as_json: bool) -> None:
    if as_json:
        print_json(memory)
        return
    print_fields(
        {
            "id": memory.id,
            "version": memory.version,
            "saved": local_time(memory.create_time),
            "changed": local_time(memory.update_time) if memory.version > 1 else "",
            "tags": ", ".join(memory.tags),
            "content": memory.content,
        }
    )
