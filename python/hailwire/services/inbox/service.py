"""An inbox entry points into a journal, so it is committed and erased with that journal."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, select, update

from hailwire.cluster.partitions import COORDINATOR
from hailwire.cluster.peers import Peers, cluster_method
from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.content import FINAL_STATES, text_of
from hailwire.rpc.method import method_at
from hailwire.rpc.schemas.json_text import dump_json, string_in
from hailwire.services.bus.service import BusService
from hailwire.services.bus.subscriptions import INBOX_TOPIC
from hailwire.services.inbox.feed import InboxFeed
from hailwire.services.tasks.service import is_visible
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.tables import TO_ANNOUNCE, TO_SHOW, inbox, journal, tasks
from hailwire.store.bad_rows import skipping_bad_row
from hailwire.store.statements import Statement
from hailwire.store.store import Store
from hailwire.v1 import inbox_pb2 as pb
from hailwire.v1.bus_pb2 import NewEvent, PublishEventsRequest
from hailwire.v1.cluster_pb2 import NoteInboxRequest, NoteInboxResponse
from hailwire.v1.journal_pb2 import ENTRY_KIND_RETRIED, JournalEntry
from hailwire.v1.task_record_pb2 import TaskRecord

MAX_CHARACTERS = 20_000
BATCH = 200
MAX_ENTRIES = 1000
"""Of one key's finished tasks in one space. So no key crowds out another, nor any open prompt."""
POLL_SECONDS = 1
# While announcements are held up, each look reads all that wait, so looks must be further apart.
PAUSE_SECONDS_PER_ROW = 2e-5

NOTE_INBOX = cluster_method("NoteInbox")
_PUBLISH = method_at("/hailwire.v1.BusService/PublishEvents")
_SERVER = Identity("", "server", Patterns([f"publish:{INBOX_TOPIC}"]), Patterns(["*"]))
_KEEP_DUTIES = Statement(
    update(inbox)
    .filter_by(task_id=bindparam("id"), sequence=bindparam("at"))
    .values(duties=inbox.c.duties.bitwise_and(bindparam("kept")))
)
_REMOVE_DISCHARGED = Statement(delete(inbox).filter_by(duties=0))


class InboxService:
    def __init__(self, store: Store, peers: Peers, bus: BusService) -> None:
        self._store = store
        self._peers = peers
        self._bus = bus
        self._feed = InboxFeed()
        self._collected: set[Any] = set()
        """The rows that were unannounced at the last look."""
        self._to_announce: deque[Any] = deque()
        self._has_new_entries = asyncio.Event()
        self._hints, self._owes_hint = BackgroundTasks(), False
        peers.serve_as_owner(NOTE_INBOX, self._take_hint)

    async def watch_inbox(
        self, request: pb.WatchInboxRequest, call: Call
    ) -> AsyncIterator[pb.WatchInboxResponse]:
        feed, rows = self._feed, None
        scanned: set[tuple[str, int]] = set()
        while True:
            notifier, count = feed.notifier.next, feed.count
            if rows is None:  # At first, or after falling far behind, which may repeat some.
                rows = await self._store.read(_unshown, call.space)
                scanned = set(rows)
            for task_id, sequence in rows:
                entry = None
                with skipping_bad_row(_name(task_id, sequence)):
                    if await self._may_see(task_id, call):
                        entry = await self._entry(task_id, sequence)
                if not entry:
                    continue
                if entry.is_untrusted and call.identity.task:
                    call.identity.task.taint()
                yield pb.WatchInboxResponse(entry=entry)
            if not request.follows:
                return
            await notifier.wait()
            rows = feed.since(count, call.space)
            rows = rows and [row for row in rows if row not in scanned]

    async def dismiss_inbox_entry(
        self, request: pb.DismissInboxEntryRequest, call: Call
    ) -> pb.DismissInboxEntryResponse:
        if await self._may_see(request.task_id, call):
            await self._store.write(_discharge, [(request.task_id, request.sequence)], TO_SHOW)
        return pb.DismissInboxEntryResponse()

    def note_entries(self) -> None:
        """This server has committed some."""
        self._has_new_entries.set()
        self._owes_hint = COORDINATOR not in self._peers.partitions.owned
        if self._owes_hint and not self._hints.tasks:
            self._hints.start(self._hint())

    async def collect(self) -> None:
        """Finds the entries that any server has committed, for watchers and for `announce`."""
        while True:
            self._has_new_entries.clear()
            rows = await self._store.read(_unannounced)
            new, self._collected = [row for row in rows if row not in self._collected], set(rows)
            if new:
                self._to_announce += new
                self._feed.add(new)
            await asyncio.sleep(len(rows) * PAUSE_SECONDS_PER_ROW)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if self._peers.is_shared else None):
                    await self._has_new_entries.wait()

    async def announce(self) -> None:
        while True:
            while not self._to_announce:
                await self._feed.notifier.next.wait()
            rows, spaces = [*itertools.islice(self._to_announce, BATCH)], set()
            for task_id, sequence, space in rows:
                with skipping_bad_row(_name(task_id, sequence)):
                    if entry := await self._entry(task_id, sequence):
                        await self._publish(entry, space)
                        spaces.add(space)
            for space in spaces:
                if surplus := await self._store.read(_surplus, space):
                    await self._store.write(_discharge, surplus, TO_SHOW)
            await self._store.write(_discharge, [row[:2] for row in rows], TO_ANNOUNCE)
            for _ in rows:
                self._to_announce.popleft()

    async def close(self) -> None:
        await self._hints.cancel()

    async def _hint(self) -> None:
        while self._owes_hint:
            self._owes_hint = False
            await self._peers.ask_owners(NOTE_INBOX, NoteInboxRequest(), [COORDINATOR])

    async def _take_hint(self, request: NoteInboxRequest, call: Call) -> NoteInboxResponse:
        self._has_new_entries.set()
        return NoteInboxResponse()

    async def _publish(self, entry: pb.InboxEntry, space: str) -> None:
        event = NewEvent(topic=INBOX_TOPIC, id=f"{entry.task_id}/{entry.sequence}")
        event.data_json = dump_json(entry).decode()
        call = Call(_PUBLISH, space, caller=_SERVER.name, identity=_SERVER)
        await self._bus.publish_events(PublishEventsRequest(events=[event]), call)

    async def _may_see(self, task_id: str, call: Call) -> bool:
        lineage, calling = await self._store.peek(_lineage, task_id), call.identity.task
        if not (lineage and is_visible(lineage[0].task, call)):
            return False
        return not calling or calling.may_reach(each.task.id for each in lineage)

    async def _entry(self, task_id: str, sequence: int) -> pb.InboxEntry | None:
        """From SQL, whichever server has the task. One that has nothing left to tell is dropped."""
        body, found = await self._store.peek(_stored, task_id, sequence)
        record = TaskRecord.FromString(body or b"")
        task = record.task
        open_ids = "", *(prompt.id for prompt in task.prompts)
        is_gone = not (body and found) or found[0].is_erased or found[0].kind == ENTRY_KIND_RETRIED
        if is_gone or found[0].prompt.id not in open_ids:
            await self._store.write(_discharge, [(task_id, sequence)], TO_SHOW | TO_ANNOUNCE)
            return None
        entry, payload = found[0], found[0].payload
        result = payload.json if (text := string_in(payload.json)) is None else text
        said = payload.error.message or text_of(payload.message.parts)
        return pb.InboxEntry(
            task_id=task.id,
            sequence=sequence,
            title=record.inbox_title,
            text="\n".join(filter(None, [said, result]))[:MAX_CHARACTERS],
            state=entry.state,
            prompt_id=entry.prompt.id,
            conversation_id=task.conversation_id,
            is_untrusted=task.is_untrusted,
            create_time=entry.time,
        )


def _name(task_id: str, sequence: int) -> str:
    return f"the inbox entry {task_id}/{sequence}"


def _lineage(connection: Connection, task_id: str) -> list[TaskRecord]:
    found: list[TaskRecord] = []
    while task_id and (body := records.load(connection, task_id)):
        found.append(TaskRecord.FromString(body))
        task_id = found[-1].task.parent_id
    return found


def _stored(
    connection: Connection, task_id: str, sequence: int
) -> tuple[bytes | None, list[JournalEntry]]:
    body = records.load(connection, task_id)
    return body, records.entries(connection, task_id, sequence - 1, sequence, None)


def _unshown(connection: Connection, space: str) -> list[Any]:
    """Oldest first, so that a reader who wants a few makes the server load only their tasks."""
    is_entry = (journal.c.task_id == inbox.c.task_id) & (journal.c.sequence == inbox.c.sequence)
    query = (
        select(inbox.c.task_id, inbox.c.sequence, journal.c.body)
        .join(journal, is_entry)
        .where(inbox.c.space == space, inbox.c.duties != TO_ANNOUNCE)
    )
    timed = []
    for task_id, sequence, body in connection.execute(query):
        with skipping_bad_row(_name(task_id, sequence)):
            time = JournalEntry.FromString(body).time
            timed.append((time.seconds, time.nanos, task_id, sequence))
    return [row[2:] for row in sorted(timed)]


def _unannounced(connection: Connection) -> list[Any]:
    changed = select(tasks.c.update_micros).where(tasks.c.id == inbox.c.task_id).scalar_subquery()
    query = select(inbox.c.task_id, inbox.c.sequence, inbox.c.space)
    query = query.where(inbox.c.duties >= TO_ANNOUNCE).order_by(changed, inbox.c.sequence)
    return [tuple(row) for row in connection.execute(query)]


def _surplus(connection: Connection, space: str) -> list[Any]:
    newest_first = tasks.c.update_micros.desc(), inbox.c.sequence.desc()
    place = func.row_number().over(partition_by=tasks.c.caller_id, order_by=newest_first)
    ranked = (
        select(inbox.c.task_id, inbox.c.sequence, place.label("place"))
        .join(tasks, tasks.c.id == inbox.c.task_id)
        .where(inbox.c.space == space, inbox.c.duties != TO_ANNOUNCE)
        .where(tasks.c.state.in_(FINAL_STATES))
        .subquery()
    )
    oldest = select(ranked.c.task_id, ranked.c.sequence).where(ranked.c.place > MAX_ENTRIES)
    return [*connection.execute(oldest)]


def _discharge(connection: Connection, rows: list[Any], duties: int) -> None:
    kept = (TO_SHOW | TO_ANNOUNCE) - duties
    for task_id, sequence in rows:
        _KEEP_DUTIES.rows(connection, id=task_id, at=sequence, kept=kept)
    _REMOVE_DISCHARGED.rows(connection)
