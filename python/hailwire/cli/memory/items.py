"""The command that shows an item of any kind, with its history and sources."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from hailwire import Mesh, NotFound
from hailwire.cli.common.connection import connected
from hailwire.cli.common.listing import Version, truncate
from hailwire.cli.common.output import AsJson, one_line, print_fields, print_json
from hailwire.views.items import (
    Source,
    fields_of,
    history_of,
    text_of_item,
    unwrap_item,
    versions_of,
)
from hailwire.views.times import local_time

MAX_EARLIER_VERSIONS = 100

Id = Annotated[str, typer.Argument(metavar="ID", help="From save, list or search.")]


@connected
async def show(mesh: Mesh, item_id: Id, version: Version = 0, as_json: AsJson = False) -> None:
    """Show a memory or any other item, with its earlier versions and its sources."""
    if not (found := await versions_of(mesh, item_id, [version])):
        at = f" at version {version}" if version else ""
        raise NotFound(f"this space has no item {item_id!r}{at}; check the id")
    item = found[0]
    earlier, sources = await history_of(mesh, item, MAX_EARLIER_VERSIONS)
    if as_json:
        print_json({"item": item, "earlierVersions": earlier, "sources": sources})
        return
    history = [
        f"{old.version}  {local_time(old.update_time)}  {_text(old)}"
        for old in map(unwrap_item, earlier)
    ]
    print_fields(
        {"kind": item.WhichOneof("kind")}
        | fields_of(unwrap_item(item))
        | {"earlier": "\n".join(history), "sources": "\n".join(_tree(sources))}
    )


def _tree(sources: list[Source]) -> Iterable[str]:
    for source in sources:
        if item := source.get("item"):
            yield f"{source['id']}  {item.WhichOneof('kind')}  {_text(unwrap_item(item))}"
            yield from (f"  {line}" for line in _tree(source["sources"]))
        else:
            yield f"{source['id']}  ({source['omitted']})"


def _text(inner: Any) -> str:
    return one_line(truncate(text_of_item(inner)))
