"""Changes to memories, as functions for `Store.write`.

Each begins by taking the space's next sequence number. That locks the counter row until the
commit, so what it reads next is current, and changes commit in sequence order on any number of
servers. A refusal is returned, since raising would make the store run its whole batch again.
"""

from collections.abc import Mapping

from sqlalchemy import Connection, bindparam, insert, select, update

from hailwire.rpc.errors import Aborted, Error, NotFound
from hailwire.services.memory.reads import get_memory, unknown_memory
from hailwire.services.memory.tables import memories, sequences
from hailwire.store.sql import upsert
from hailwire.v1.memory_pb2 import Memory, UpdateMemoryRequest

Terms = Mapping[str, bytes]
"""Values for the `content_terms` and `tag_terms` columns."""

_ADVANCE = (
    update(sequences)
    .where(sequences.c.space == bindparam("in_space"))
    .values(sequence=sequences.c.sequence + 1)
    .returning(sequences.c.sequence)
)
_BY_REQUEST = select(memories.c.body).where(
    memories.c.space == bindparam("space"), memories.c.request_id == bindparam("request_id")
)
_INSERT = insert(memories)
_UPDATE = update(memories).where(
    memories.c.space == bindparam("in_space"), memories.c.id == bindparam("with_id")
)
_TOMBSTONE = dict.fromkeys(["position", "tag_terms", "content_terms", "body"])


def save_memory(
    connection: Connection, space: str, memory: Memory, request_id: str, terms: Terms
) -> Memory | Error:
    sequence = _next_sequence(connection, space)
    row = {"space": space, "request_id": request_id or None}
    if request_id and (first := connection.execute(_BY_REQUEST, row).first()):
        if first.body is None:
            return NotFound(f"the memory that request {request_id!r} saved has been deleted")
        return Memory.FromString(first.body)
    place = {"id": memory.id, "sequence": sequence, "position": sequence}
    connection.execute(_INSERT, {**row, **place, **terms, "body": memory.SerializeToString()})
    return memory


def update_memory(
    connection: Connection, space: str, request: UpdateMemoryRequest, terms: Terms
) -> Memory | Error:
    """Changes the fields that `terms` has terms for."""
    sequence = _next_sequence(connection, space)
    memory = get_memory(connection, space, request.id)
    if memory is None:
        return unknown_memory(request.id)
    if request.version not in (0, memory.version):
        return Aborted(
            f"memory {request.id!r} is at version {memory.version}, not {request.version}; "
            "read it again"
        )
    if "content_terms" in terms:
        memory.content = request.content
    if "tag_terms" in terms:
        memory.tags[:] = request.tags
    memory.version += 1
    memory.update_time.GetCurrentTime()
    row = {"in_space": space, "with_id": request.id, "sequence": sequence}
    connection.execute(_UPDATE, {**row, **terms, "body": memory.SerializeToString()})
    return memory


def delete_memory(connection: Connection, space: str, memory_id: str) -> bool:
    """False if the space never had it."""
    row = {"in_space": space, "with_id": memory_id, "sequence": _next_sequence(connection, space)}
    return connection.execute(_UPDATE, {**row, **_TOMBSTONE}).rowcount > 0


def _next_sequence(connection: Connection, space: str) -> int:
    while (sequence := connection.scalar(_ADVANCE, {"in_space": space})) is None:
        start = upsert(connection, sequences).on_conflict_do_nothing()
        connection.execute(start, {"space": space, "sequence": 0})
    return int(sequence)
