"""Reads of memories, as functions for `Store.read`."""

from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import Connection, bindparam, select

from hailwire.rpc.errors import NotFound
from hailwire.rpc.paging import fill_page, page_token
from hailwire.services.memory.tables import memories
from hailwire.v1.memory_pb2 import (
    ListMemoriesResponse,
    Memory,
    MemoryResult,
    SearchMemoriesResponse,
)

# Bodies can be large, so they are read a few at a time, until the response is full.
BODIES_PER_READ = 32

_IN_SPACE = memories.c.space == bindparam("space")
_ONE = select(memories.c.body).where(_IN_SPACE, memories.c.id == bindparam("id"))
_SEVERAL = select(memories.c.id, memories.c.body).where(
    _IN_SPACE, memories.c.id.in_(bindparam("ids", expanding=True))
)
_NEWEST = (
    select(memories.c.id, memories.c.position)
    .where(_IN_SPACE, memories.c.position < bindparam("before"))
    .order_by(memories.c.position.desc())
    .limit(bindparam("limit"))
)


def unknown_memory(memory_id: str) -> NotFound:
    return NotFound(f"this space has no memory {memory_id!r}; check the id and the space")


def get_memory(connection: Connection, space: str, memory_id: str) -> Memory | None:
    body = connection.scalar(_ONE, {"space": space, "id": memory_id})
    return None if body is None else Memory.FromString(body)


def list_memories(
    connection: Connection, space: str, before: int, page_size: int
) -> ListMemoriesResponse:
    newest = connection.execute(_NEWEST, {"space": space, "before": before, "limit": page_size + 1})
    positions = dict(newest.all())
    ids = list(positions)
    page, full = fill_page(_load(connection, space, ids[:page_size]), page_size)
    # A page may have lost memories to deletes just now, so its length does not show the end.
    last = page[-1].id if full else ids[-2] if len(ids) > page_size else None
    token = page_token(positions[last]) if last else ""
    return ListMemoriesResponse(memories=page, next_page_token=token)


def load_results(
    connection: Connection, space: str, scores: Mapping[str, float]
) -> SearchMemoriesResponse:
    found = _load(connection, space, list(scores))
    results = (MemoryResult(memory=memory, score=scores[memory.id]) for memory in found)
    return SearchMemoriesResponse(results=fill_page(results, len(scores))[0])


def _load(connection: Connection, space: str, ids: Sequence[str]) -> Iterator[Memory]:
    """Those that still exist, in the order given."""
    for start in range(0, len(ids), BODIES_PER_READ):
        some = ids[start : start + BODIES_PER_READ]
        bodies = dict(connection.execute(_SEVERAL, {"space": space, "ids": some}).all())
        yield from map(Memory.FromString, filter(None, map(bodies.get, some)))
