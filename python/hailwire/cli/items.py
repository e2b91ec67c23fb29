"""The command that shows an item of any kind, with its history and sources."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp

from hailwire import Mesh, NotFound
from hailwire.cli.connection import connected
from hailwire.cli.listing import Version, excerpt
from hailwire.cli.output import AsJson, local_time, one_line, print_fields, print_json
from hailwire.v1.space_pb2 import GetItemsRequest, Item, ItemVersion

MAX_EARLIER_VERSIONS = 100
MAX_SOURCE_DEPTH = 20
TEXT_FIELDS = ("content", "text", "value", "name", "summary", "subject", "predicate", "object")

Id = Annotated[str, typer.Argument(metavar="ID", help="From save, list or search.")]
Source = dict[str, Any]


@connected
async def show(mesh: Mesh, item_id: Id, version: Version = 0, as_json: AsJson = False) -> None:
    """Show a memory or any other item, with its earlier versions and its sources."""
    if not (found := await _get(mesh, item_id, [version])):
        at = f" at version {version}" if version else ""
        raise NotFound(f"this space has no item {item_id!r}{at}; check the id")
    item = found[0]
    numbers = range(getattr(_inner(item), "version", 1) - 1, 0, -1)[:MAX_EARLIER_VERSIONS]
    earlier = await _get(mesh, item_id, numbers)
    sources = await _sources(mesh, [item, *earlier], {item_id}, MAX_SOURCE_DEPTH)
    if as_json:
        print_json({"item": item, "earlierVersions": earlier, "sources": sources})
        return
    history = [
        f"{old.version}  {local_time(old.update_time)}  {_text(old)}"
        for old in map(_inner, earlier)
    ]
    print_fields(
        {"kind": item.WhichOneof("kind")}
        | fields_of(_inner(item))
        | {"earlier": "\n".join(history), "sources": "\n".join(_tree(sources))}
    )


def fields_of(message: Message) -> dict[str, object]:
    """Those that are set, with the provenance among them."""
    fields: dict[str, object] = {}
    for field, value in message.ListFields():
        name = field.name.replace("_", " ")
        if isinstance(value, Timestamp):
            fields[name] = local_time(value)
        elif isinstance(value, Message):
            fields |= fields_of(value)
        elif field.enum_type and value in field.enum_type.values_by_number:
            fields[name] = field.enum_type.values_by_number[value].name.partition("_")[2].lower()
        else:
            fields[name] = ", ".join(value) if field.is_repeated else value
    return fields


async def _get(mesh: Mesh, item_id: str, versions: Iterable[int]) -> list[Item]:
    wanted = [ItemVersion(id=item_id, version=number) for number in versions]
    found: list[Item] = []
    while wanted:
        page = await mesh.send("SpaceService/GetItems", GetItemsRequest(items=wanted))
        found += page.items
        if not page.is_truncated:
            break
        wanted = [each for each in wanted if each.version < _inner(found[-1]).version]
    return found


async def _sources(mesh: Mesh, versions: list[Item], seen: set[str], depth: int) -> list[Source]:
    """Each is opened once: sources can be shared, and can form a circle."""
    traced = [each for each in map(_inner, versions) if hasattr(each, "provenance")]
    sources: list[Source] = []
    for source_id in dict.fromkeys(i for each in traced for i in each.provenance.source_ids):
        source: Source = {"id": source_id}
        if source_id in seen:
            source["omitted"] = "shown above"
        elif not depth:
            source["omitted"] = "show it to go on"
        elif found := await _get(mesh, source_id, [0]):
            seen.add(source_id)
            source |= {"item": found[0], "sources": await _sources(mesh, found, seen, depth - 1)}
        else:
            source["omitted"] = "deleted"
        sources.append(source)
    return sources


def _tree(sources: list[Source]) -> Iterable[str]:
    for source in sources:
        if item := source.get("item"):
            yield f"{source['id']}  {item.WhichOneof('kind')}  {_text(_inner(item))}"
            yield from (f"  {line}" for line in _tree(source["sources"]))
        else:
            yield f"{source['id']}  ({source['omitted']})"


def _inner(item: Item) -> Any:
    return getattr(item, item.WhichOneof("kind") or "memory")


def _text(inner: Any) -> str:
    parts = filter(None, (getattr(inner, name, "") for name in TEXT_FIELDS))
    return one_line(excerpt(" ".join(parts) or inner.id))
