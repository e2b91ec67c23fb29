"""Changes to one space's items, inside a function for `Store.write`."""

import time
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

from sqlalchemy import Connection, bindparam, delete, exists, select, update

from hailwire.rpc.errors import Aborted, FailedPrecondition, NotFound
from hailwire.rpc.ids import new_id
from hailwire.rpc.request_ids import RequestId
from hailwire.rpc.schemas.field_rules import check_rules
from hailwire.services.items import reads, reinforcements
from hailwire.services.items.decay import MAX_REINFORCEMENTS
from hailwire.services.items.kinds import CONVERSATION, MEMORY, WORKING_ENTRY, Kind
from hailwire.services.items.rows import (
    Content,
    Reading,
    content_of,
    copy_of,
    item_of,
    source_ids_of,
)
from hailwire.services.items.tables import items, sources, spaces, versions
from hailwire.store.sql import insert_rows
from hailwire.store.statements import Statement
from hailwire.v1.memory_pb2 import Memory
from hailwire.v1.provenance_pb2 import Provenance

_ADVANCE = Statement(
    lambda insert: (
        insert(spaces)
        .values(space=bindparam("name"), sequence=bindparam("count"), epoch=bindparam("new_epoch"))
        .on_conflict_do_update(
            index_elements=["space"], set_={"sequence": spaces.c.sequence + bindparam("count")}
        )
        .returning(spaces.c.sequence)
    )
)
_ITEM = (items.c.space == bindparam("in_space")) & (items.c.id == bindparam("with_id"))
_CHANGE = (
    update(items).where(_ITEM).values({n: bindparam(n) for n in ("sequence", *Content._fields)})
)
_REWRITE = Statement(_CHANGE)
_REWRITE_AND_MOVE = Statement(_CHANGE.values(position=bindparam("new_position")))
_VECTOR = Statement(select(items.c.vector_model, items.c.vector).where(_ITEM))
_DELETE = Statement(delete(items).where(_ITEM))
_DELETE_VERSIONS = Statement(
    delete(versions).filter_by(space=bindparam("in_space"), id=bindparam("with_id"))
)
_onward = sources.alias()
# A link stays while it leads on to something, so that forgetting still gets there.
_DELETE_SOURCES = Statement(
    delete(sources)
    .filter_by(space=bindparam("in_space"), id=bindparam("with_id"))
    .where(
        ~exists().where(
            _onward.c.space == bindparam("in_space"), _onward.c.source_id == bindparam("with_id")
        )
    )
)


class Changes:
    """Making one locks the space's counter until the commit.

    So what it reads is current, and changes commit in sequence order.
    """

    def __init__(
        self,
        connection: Connection,
        space: str,
        author: Provenance | None = None,
        readings: Mapping[str, Reading] = MappingProxyType({}),
        is_approved: bool = False,
        now_micros: int = 0,
    ) -> None:
        self.now_micros = now_micros or time.time_ns() // 1000
        self.connection = connection
        self.space = space
        self.author = author or Provenance()
        self._is_approved = is_approved
        self._readings = readings
        self.deleted: dict[str, reads.Stored] = {}
        """What a caller has deleted, by id, if a dream may have read it."""
        self._spare = self.reserve(2)

    def reserve(self, count: int) -> list[int]:
        """Sequence numbers, the last first."""
        last = _ADVANCE.first(self.connection, name=self.space, count=count, new_epoch=new_id())[0]
        return list(range(last, last - count, -1))

    def provenance(
        self, source_ids: Iterable[str], is_untrusted: bool = False, heeds_task: bool = True
    ) -> Provenance:
        provenance: Provenance = copy_of(self.author)
        provenance.source_ids.extend(dict.fromkeys(source_ids))
        provenance.is_untrusted = is_untrusted or (heeds_task and provenance.is_untrusted)
        for source_id in provenance.source_ids:
            stored = reads.by_id(self.connection, self.space, source_id)
            if not (stored and stored.item):
                raise NotFound(
                    f"source_ids: this space has no item {source_id!r}; nothing was saved"
                )
            provenance.is_untrusted |= stored.kind is not CONVERSATION and (
                stored.item.provenance.is_untrusted
            )
        return provenance

    def may_change(self, old: Any, by: Provenance | None = None) -> bool:
        return may_change(old, (by or self.author).is_untrusted, self._is_approved)

    def require_may_change(self, kind: Kind, old: Any, by: Provenance | None = None) -> None:
        if not self.may_change(old, by):
            raise protected(kind)

    def twin_of(self, kind: Kind, item: Any) -> Any:
        """The stored item of the same name, if any."""
        return reads.by_name(self.connection, self.space, kind, kind.name_of(item))

    def add(self, kind: Kind, item: Any, request_id: RequestId | None = None) -> Any:
        """Gives it any id, time and version that it lacks."""
        complete(item)
        if kind is MEMORY:
            item.last_seen_time.FromMicroseconds(self.now_micros)
        sequence, item_id = self._next_sequence(), kind.id_of(item)
        scoped = request_id.scoped if request_id else ""
        place = (self.space, item_id, kind.number, scoped or None, sequence, sequence)
        insert_rows(self.connection, items, [(*place, *content_of(kind, item, self._readings))])
        self.link(item_id, source_ids_of(kind, item))
        return item

    def add_receipt(self, kind: Kind, request_id: RequestId, item_id: str) -> None:
        """Lets a request that added nothing be recognised when it comes again."""
        sequence, own_id = self._next_sequence(), f"receipt/{new_id()}"
        place = (self.space, own_id, kind.number, request_id.scoped, sequence, sequence)
        content = Content(bulk=f"{item_id}\n{request_id.task_id}".encode())
        insert_rows(self.connection, items, [(*place, *content)])

    def revise(
        self, kind: Kind, old: Any, new: Any, provenance: Provenance, keeps_mark: bool = True
    ) -> Any:
        """Makes `new` the next version, unless it is just like `old` and has no new source."""
        has_new_source = not set(provenance.source_ids) <= set(old.provenance.source_ids)
        if new == old and not (has_new_source and self.may_change(old, provenance)):
            return old
        self.require_may_change(kind, old, provenance)
        new.provenance.CopyFrom(provenance)
        new.provenance.is_untrusted |= keeps_mark and old.provenance.is_untrusted
        new.version += 1
        new.update_time.GetCurrentTime()
        check_rules(new)  # A merge can pass a limit that neither side did.
        insert_rows(
            self.connection, versions, [(self.space, old.id, old.version, old.SerializeToString())]
        )
        self.rewrite(kind, new, old)
        self.link(new.id, source_ids_of(kind, new) - {new.id})
        return new

    def reinforce(self, old: Memory, by: Provenance, least_count: int = 0) -> Memory:
        """Notes that a memory was saved again. An untrusted save leaves a trusted one alone."""
        self.link(old.id, reinforcements.links_for(by))
        if by.is_untrusted and not old.provenance.is_untrusted:
            return old
        new: Memory = copy_of(old)
        count = max(old.reinforcement_count + 1, least_count)
        new.reinforcement_count = min(count, MAX_REINFORCEMENTS)
        new.last_seen_time.FromMicroseconds(self.now_micros)
        self.rewrite(MEMORY, new, old)
        return new

    def rewrite(self, kind: Kind, item: Any, old: Any = None) -> None:
        """In place, with no new version."""
        content, row = content_of(kind, item, self._readings), self._row(kind.id_of(item))
        if old and kind.is_embedded and kind.searched_text(old) == kind.searched_text(item):
            model, vector = _VECTOR.first(self.connection, **row)
            content = content._replace(vector_model=model, vector=vector)
        row |= {"sequence": self._next_sequence(), **content._asdict()}
        if kind is CONVERSATION:
            _REWRITE_AND_MOVE.rows(self.connection, new_position=row["sequence"], **row)
        else:
            _REWRITE.rows(self.connection, **row)

    def delete(self, kind: Kind, item: Any, by: Provenance | None = None) -> None:
        """Removes it at a caller's wish."""
        self.require_may_change(kind, item, by)
        self.remove(kind, item.id)
        if kind is not WORKING_ENTRY:
            self.deleted[item.id] = reads.Stored(kind, item)

    def remove(self, kind: Kind, item_id: str, leaves_tombstone: bool = False) -> None:
        row = self._row(item_id)
        if leaves_tombstone or kind.leaves_tombstone:
            self.retire(item_id)
        else:
            _DELETE.rows(self.connection, **row)
        _DELETE_VERSIONS.rows(self.connection, **row)
        _DELETE_SOURCES.rows(self.connection, **row)

    def retire(self, item_id: str) -> None:
        """Hides it, and keeps its versions and sources for `restore`."""
        blank = Content()._asdict()
        _REWRITE.rows(
            self.connection, sequence=self._next_sequence(), **self._row(item_id), **blank
        )

    def restore(self, kind: Kind, earlier: Any) -> None:
        """Makes an earlier version the latest, as if none had followed it."""
        own = {"space": self.space, "id": earlier.id}
        later = versions.c.version >= getattr(earlier, "version", 0)
        self.connection.execute(delete(versions).filter_by(**own).where(later))
        told_again = sources.c.source_id.startswith(reinforcements.PREFIX)
        self.connection.execute(delete(sources).filter_by(**own).where(~told_again))
        self.rewrite(kind, earlier)
        kept = self.connection.scalars(select(versions.c.body).filter_by(**own))
        for each in (earlier, *(item_of(kind, body) for body in kept.all())):
            self.link(earlier.id, source_ids_of(kind, each) - {earlier.id})

    def link(self, item_id: str, source_ids: Iterable[str]) -> None:
        links = [(self.space, source_id, item_id) for source_id in source_ids]
        insert_rows(self.connection, sources, links, or_skip=True)

    def _next_sequence(self) -> int:
        self._spare = self._spare or self.reserve(100)
        return self._spare.pop()

    def _row(self, item_id: str) -> dict[str, Any]:
        return {"in_space": self.space, "with_id": item_id}


def may_change(old: Any, is_untrusted: bool, is_approved: bool) -> bool:
    """An untrusted write replaces, merges into, hides or marks a trusted item only if approved."""
    return is_approved or not is_untrusted or old.provenance.is_untrusted


def protected(kind: Kind) -> FailedPrecondition:
    return FailedPrecondition(
        f"an untrusted call cannot change or remove a trusted {kind.name.replace('_', ' ')} "
        "unless a person approves that call; nothing has changed"
    )


def complete(item: Any) -> None:
    item.id = item.id or new_id()
    if not item.HasField("create_time"):
        item.create_time.GetCurrentTime()
    if hasattr(item, "version"):
        item.version = item.version or 1
        if not item.HasField("update_time"):
            item.update_time.CopyFrom(item.create_time)


def require_version(kind: Kind, name: str, current: int, expected: int) -> None:
    if expected not in (0, current):
        raise Aborted(
            f"{kind.name} {name!r} is at version {current}, not {expected}; read it again"
        )


def delete_by_id(changes: Changes, kind: Kind, item_id: str) -> None:
    stored = reads.by_id(changes.connection, changes.space, item_id)
    if not (stored and stored.kind is kind):
        raise reads.unknown(kind.name, item_id)
    if stored.item:
        changes.delete(kind, stored.item)
    else:  # A dream may have retired it, which keeps its versions.
        changes.remove(kind, item_id)
        changes.deleted[item_id] = stored
