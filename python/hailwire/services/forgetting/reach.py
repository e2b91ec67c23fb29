"""Works out all that forgetting something reaches, and erases it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, bindparam, select

from hailwire.rpc.ids import digest
from hailwire.services.forgetting.quotes import quotes_of
from hailwire.services.items import reads
from hailwire.services.items.changes import Changes
from hailwire.services.items.items import whole_kind
from hailwire.services.items.kinds import CONVERSATION, TURN, WORKING_ENTRY, Kind
from hailwire.services.items.rows import item_of
from hailwire.services.items.tables import sources, versions
from hailwire.services.tasks import records, redaction
from hailwire.services.tasks.tables import citations, tasks
from hailwire.store.statements import Statement
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.provenance_pb2 import Forgotten

MAX_LISTED = 1000
EXCERPT_CHARACTERS = 100

_DERIVED = Statement(
    select(sources.c.id).filter_by(space=bindparam("space"), source_id=bindparam("id"))
)
_VERSIONS = Statement(
    select(versions.c.body).filter_by(space=bindparam("space"), id=bindparam("id"))
)
_READERS = Statement(
    select(tasks.c.id, tasks.c.conversation_id, tasks.c.parent_id, tasks.c.space)
    .join_from(citations, tasks, citations.c.task_id == tasks.c.id)
    .where(citations.c.source_id == bindparam("id"))
)
_PARENT = Statement(select(tasks.c.parent_id).filter_by(id=bindparam("id")))
_CHILDREN = Statement(select(tasks.c.id).filter_by(parent_id=bindparam("id")))


class Reach:
    def __init__(
        self, connection: Connection, space: str, item_id: str, conversation_id: str
    ) -> None:
        """Starts from an item, or from a conversation with its turns and tasks."""
        self._connection = connection
        self._space = space
        self.items: dict[str, reads.Stored] = {}
        self.copies: dict[str, reads.Stored] = {}
        self.quotes_by_task: dict[str, set[bytes]] = {}
        self._payloads: dict[str, list[JournalEntry]] = {}
        turn_ids = [turn.id for turn in self._turns(conversation_id)] if conversation_id else []
        self._add_derived([item_id, *turn_ids])
        own_tasks = self._tasks_of(conversation_id) if conversation_id else []
        for task_id in own_tasks:
            self._payloads[task_id] = list(redaction.with_payloads(connection, task_id))
        self._add_copies(conversation_id)

    def erase(self, changes: Changes) -> None:
        for item_id, stored in (self.items | self.copies).items():
            changes.remove(stored.kind, item_id)
        for task_id, entries in self._payloads.items():
            for entry in entries:
                redaction.erase(self._connection, task_id, entry)

    @property
    def task_ids(self) -> list[str]:
        return [task_id for task_id, entries in self._payloads.items() if entries]

    def listed(self) -> list[tuple[str, reads.Stored]]:
        return [each for each in (self.items | self.copies).items() if each[1].item]

    def report(self, with_excerpts: bool) -> Forgotten:
        listed = self.listed()
        report = Forgotten(item_count=len(listed), task_ids=self.task_ids[:MAX_LISTED])
        report.payload_count = sum(map(len, self._payloads.values()))
        for item_id, (kind, item) in listed[:MAX_LISTED]:
            excerpt = kind.text_of(item)[:EXCERPT_CHARACTERS] if with_excerpts else ""
            is_copy = item_id in self.copies
            report.items.add(id=item_id, kind=kind.name, excerpt=excerpt, is_copy=is_copy)
        return report

    def _add_derived(self, item_ids: list[str]) -> None:
        seen = set(item_ids)
        for item_id in item_ids:
            if stored := reads.by_id(self._connection, self._space, item_id):
                self.items[item_id] = stored
            derived = _DERIVED.column(self._connection, space=self._space, id=item_id)
            item_ids += [each for each in derived if each not in seen]
            seen.update(derived)

    def _add_copies(self, skipped_conversation_id: str) -> None:
        """Content passes freely within a conversation or a family of tasks, so each is one unit."""
        by_conversation, by_family = self._quotes_by_unit()
        by_conversation.pop(skipped_conversation_id, None)
        for conversation_id, quotes in by_conversation.items():
            self._add_quoting(TURN, self._turns(conversation_id), quotes)
            self.quotes_by_task |= dict.fromkeys(self._tasks_of(conversation_id), quotes)
        for top_id, quotes in by_family.items():
            self.quotes_by_task |= dict.fromkeys(self._family(top_id), quotes)
        for task_id, quotes in self.quotes_by_task.items():
            self._payloads[task_id] = redaction.quoting(self._connection, task_id, quotes)
        for entry in self._named(WORKING_ENTRY, b"") if self.quotes_by_task else ():
            quotes = self.quotes_by_task.get(entry.provenance.task_id, set())
            self._add_quoting(WORKING_ENTRY, [entry], quotes)

    def _quotes_by_unit(self) -> tuple[dict[str, set[bytes]], dict[str, set[bytes]]]:
        by_source: defaultdict[str, set[bytes]] = defaultdict(set)
        by_conversation: defaultdict[str, set[bytes]] = defaultdict(set)
        by_family: defaultdict[str, set[bytes]] = defaultdict(set)
        for item_id, (kind, item) in self.items.items():
            if kind is not CONVERSATION:
                earlier = _VERSIONS.column(self._connection, space=self._space, id=item_id)
                held = [item_of(kind, body) for body in earlier] + ([item] if item else [])
                by_source[item_id] = quotes = quotes_of(kind, item_id, held)
                by_source[whole_kind(self._space, kind)] |= quotes
                if kind is TURN and item:
                    by_conversation[item.conversation_id] |= quotes
        for source_id, quotes in by_source.items():
            readers = _READERS.rows(self._connection, id=source_id)
            own = [reader for reader in readers if reader[3] == self._space]
            for conversation_id in {reader[1] for reader in own} - {None}:
                by_conversation[conversation_id] |= quotes
            for task_id, conversation_id, parent_id, _ in own:
                if not conversation_id:
                    by_family[self._top_of(parent_id or task_id)] |= quotes
        return by_conversation, by_family

    def _add_quoting(self, kind: Kind, candidates: Iterable[Any], quotes: set[bytes]) -> None:
        for item in candidates:
            if item.id not in self.items and any(
                map(item.SerializeToString().__contains__, quotes)
            ):
                self.copies[item.id] = reads.Stored(kind, item)

    def _turns(self, conversation_id: str) -> Iterable[Any]:
        return self._named(TURN, digest(conversation_id))

    def _named(self, kind: Kind, prefix: bytes) -> Iterable[Any]:
        positions = reads.named(self._connection, self._space, kind, reads.starting_with(prefix))
        return (item for _, item in reads.at(self._connection, self._space, kind, positions))

    def _tasks_of(self, conversation_id: str) -> list[str]:
        return [row[0] for row in records.states(self._connection, self._space, conversation_id)]

    def _top_of(self, task_id: str) -> str:
        while (row := _PARENT.first(self._connection, id=task_id)) and row[0]:
            task_id = row[0]
        return task_id

    def _family(self, top_id: str) -> list[str]:
        family = [top_id]
        for task_id in family:
            family += _CHILDREN.column(self._connection, id=task_id)
        return family
