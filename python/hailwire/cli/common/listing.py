"""What the commands that list and search have in common."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

import typer

from hailwire import Mesh
from hailwire.cli.common.output import one_line, print_json, print_result, print_table

MAX_PAGE_SIZE = 1000
MAX_UINT32 = 2**32 - 1
SHOWN_CHARACTERS = 200

Limit = Annotated[int, typer.Option(metavar="N", min=1, max=MAX_UINT32, help="The most to show.")]
Words = Annotated[list[str], typer.Argument(metavar="WORD", help="Plain words or a question.")]
Version = Annotated[
    int, typer.Option(metavar="N", min=0, max=MAX_UINT32, help="Default: the latest.")
]


async def first_items(mesh: Mesh, method: str, request: Any, field: str, limit: int) -> list[Any]:
    """The items in this field of the first pages. Says so if there are more."""
    items: list[Any] = []
    while len(items) < limit:
        request.page_size = min(limit - len(items), MAX_PAGE_SIZE)
        page = await mesh.send(method, request)
        items += getattr(page, field)
        if not page.next_page_token:
            return items
        request.page_token = page.next_page_token
    print(f"There are more than {limit}; raise --limit.", file=sys.stderr)
    return items


def print_items(
    items: Iterable[Any],
    as_json: bool,
    headings: Sequence[str],
    row: Callable[[Any], Sequence[object]],
    if_empty: str,
) -> None:
    if as_json:
        print_json(list(items))
    else:
        print_table(headings, map(row, items), if_empty)


def truncate(text: str) -> str:
    return text[:SHOWN_CHARACTERS] + ("..." if len(text) > SHOWN_CHARACTERS else "")


def print_removed(key: str, value: str, as_json: bool) -> None:
    print_result({key: value}, as_json, f"Deleted {one_line(value)}.")
