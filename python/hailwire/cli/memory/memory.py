from typing import Annotated, Any

import typer

from hailwire import Mesh
from hailwire.cli.common.connection import connected
from hailwire.cli.common.listing import (
    MAX_UINT32,
    Limit,
    Words,
    first_items,
    print_items,
    print_removed,
    truncate,
)
from hailwire.cli.common.output import AsJson, print_fields, print_json, print_result
from hailwire.cli.common.stdin import text_or_stdin
from hailwire.cli.memory import export_import, forgetting, items
from hailwire.cli.memory.memory_options import (
    CONTENT,
    Category,
    Importance,
    Sources,
    Tags,
    Time,
    with_memory_filter,
)
from hailwire.v1 import memory_pb2 as pb
from hailwire.views.items import fields_of
from hailwire.views.times import local_time

COLUMNS = ("CATEGORY", "TAGS", "CONTENT")

app = typer.Typer(name="memory", help="Save, search, forget, export and import memories.")
app.command("show")(items.show)
app.command("forget")(forgetting.forget_items)
app.command("export")(export_import.export_items)
app.command("import")(export_import.import_items)
app.command("erase-space")(forgetting.erase_space)


@app.command()
@connected
async def save(
    mesh: Mesh,
    content: Annotated[str, CONTENT],
    tags: Tags = None,
    category: Category = None,
    importance: Importance = None,
    time: Time = None,
    supersedes: Annotated[
        str, typer.Option(metavar="ID", help="The memory that this makes out of date.")
    ] = "",
    sources: Sources = None,
    request_id: Annotated[
        str, typer.Option(metavar="ID", help="A repeat with the same id saves nothing new.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Save a memory and print its id."""
    request = pb.SaveMemoryRequest(
        content=text_or_stdin(content),
        tags=tags,
        category=category or "",
        importance=importance,
        event_time=time,
        supersedes=supersedes,
        source_ids=sources,
        request_id=request_id,
    )
    saved = await mesh.send("MemoryService/SaveMemory", request)
    print_result(saved.memory, as_json, saved.memory.id)


@app.command()
@connected
async def update(
    mesh: Mesh,
    memory_id: items.Id,
    content: Annotated[str | None, CONTENT] = None,
    tags: Tags = None,
    no_tags: Annotated[bool, typer.Option("--no-tags", help="Remove every tag.")] = False,
    category: Category = None,
    importance: Importance = None,
    time: Time = None,
    sources: Sources = None,
    if_version: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=MAX_UINT32, help="Fail unless it is at this version."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replace the parts of a memory that you give. The earlier version is kept."""
    if tags and no_tags:
        raise typer.BadParameter("give --tag or --no-tags, not both")
    changes: dict[str, Any] = {
        "content": content and text_or_stdin(content),
        "tags": [] if no_tags else tags or None,
        "category": category,
        "importance": importance,
        "event_time": time,
    }
    request = pb.UpdateMemoryRequest(
        id=memory_id, version=if_version or 0, source_ids=sources, **changes
    )
    request.update_mask.paths.extend(name for name, value in changes.items() if value is not None)
    if not request.update_mask.paths:
        raise typer.BadParameter("nothing to change: give new text, or an option such as --tag")
    updated = await mesh.send("MemoryService/UpdateMemory", request)
    if as_json:
        print_json(updated.memory)
    else:
        print_fields(fields_of(updated.memory))


@app.command()
@connected
async def delete(mesh: Mesh, memory_id: items.Id, as_json: AsJson = False) -> None:
    """Remove a memory, but not what was derived from it."""
    await mesh.send("MemoryService/DeleteMemory", pb.DeleteMemoryRequest(id=memory_id))
    print_removed("id", memory_id, as_json)


@app.command("list")
@connected
@with_memory_filter
async def list_memories(
    mesh: Mesh,
    only: pb.MemoryFilter,
    limit: Limit = 50,
    as_json: AsJson = False,
) -> None:
    """List memories, newest first."""
    request = pb.ListMemoriesRequest(filter=only)
    print_items(
        await first_items(mesh, "MemoryService/ListMemories", request, "memories", limit),
        as_json,
        ("ID", "SAVED", *COLUMNS),
        lambda memory: (memory.id, local_time(memory.create_time), *_cells(memory)),
        "No memory matches." if only.ByteSize() else "No memories in this space.",
    )


@app.command()
@connected
@with_memory_filter
async def search(
    mesh: Mesh,
    words: Words,
    only: pb.MemoryFilter,
    limit: Limit = 8,
    as_json: AsJson = False,
) -> None:
    """Find the memories that best match some words."""
    request = pb.SearchMemoriesRequest(query=" ".join(words), limit=limit, filter=only)
    print_items(
        (await mesh.send("MemoryService/SearchMemories", request)).results,
        as_json,
        ("ID", "SCORE", *COLUMNS),
        lambda hit: (hit.memory.id, f"{hit.score:.2f}", *_cells(hit.memory)),
        "No memory matches.",
    )


@app.command()
@connected
async def categories(mesh: Mesh, limit: Limit = 1000, as_json: AsJson = False) -> None:
    """List the categories in use, by name."""
    request = pb.ListCategoriesRequest()
    print_items(
        await first_items(mesh, "MemoryService/ListCategories", request, "categories", limit),
        as_json,
        ("CATEGORY", "MEMORIES"),
        lambda category: (category.name, category.memory_count),
        "No categories in this space.",
    )


def _cells(memory: pb.Memory) -> tuple[str, str, str]:
    mark = "(superseded) " if memory.superseded_by else ""
    return memory.category, ", ".join(memory.tags), mark + truncate(memory.content)
