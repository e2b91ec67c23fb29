"""Applies to a restored database what a newer copy has revoked or erased since the backup.

It compares the two, so it needs no log of erasures, and works on what any release stored.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

from sqlalchemy import Column, Connection, Row, Table, delete, func, inspect, select, tuple_, update

from hailwire.bus.brokers.names import queue_name
from hailwire.rpc.content import FINAL_STATES
from hailwire.services.approvals.records import approvals
from hailwire.services.bus.subscriptions import can_succeed
from hailwire.services.bus.tables import dead_letters, events, subscriptions
from hailwire.services.dreams.cursors import cursors
from hailwire.services.files import records as file_records
from hailwire.services.forgetting import pending_spaces, task_artifacts
from hailwire.services.forgetting.superseded import SupersededMemories, set_successor
from hailwire.services.items.changes import Changes
from hailwire.services.items.kinds import CONVERSATION, DREAM_CHANGE, KINDS, MEMORY, Kind
from hailwire.services.items.rows import item_of
from hailwire.services.items.tables import items, sources, spaces, versions
from hailwire.services.keys import people
from hailwire.services.keys.records import OWNER_ID, keys, lineage, public_keys
from hailwire.services.keys.server_keys import server_keys
from hailwire.services.pins import pins
from hailwire.services.registry import records as registry_records
from hailwire.services.registry.records import agents
from hailwire.services.schedules.records import schedules
from hailwire.services.spaces.time_zones import time_zones
from hailwire.services.tasks.storage import records as task_records
from hailwire.services.tasks.storage.tables import journal, labels, tasks, webhooks
from hailwire.services.toolkit_records import toolkit_records
from hailwire.store.scrubber import require_scrub
from hailwire.v1.bus_pb2 import Subscription
from hailwire.v1.event_pb2 import Event, EventBatch
from hailwire.v1.key_pb2 import Key
from hailwire.v1.task_record_pb2 import ScheduleRecord, TaskRecord

BATCH_ROWS = 400

# Rows of these go if the newer copy lacks them. Those with a name are counted for the report.
_REMOVABLE = {
    webhooks: "",
    time_zones: "",
    cursors: "",
    pins: "",
    toolkit_records: "toolkit records",
}


def mismatch(backup: Connection, newer: Connection) -> str:
    """Why `newer` cannot be a later state of the backup's installation, if it cannot."""
    owners = [[key.create_time for key in lineage(each, OWNER_ID)] for each in (backup, newer)]
    if owners[0] != owners[1]:
        return "belongs to another installation"
    # Keys are never deleted, and a space's counter only grows until the space is erased.
    lacks_keys = any(later is None for _, later in _pairs(backup, newer, keys))
    counters = _pairs(backup, newer, spaces, spaces.c.epoch, spaces.c.sequence)
    if lacks_keys or any(
        later and later.epoch == row.epoch and later.sequence < row.sequence
        for row, later in counters
    ):
        return "is older than the backup"
    return ""


def reapply_revocations(restored: Connection, newer: Connection) -> Counter[str]:
    """Gives how many things of each sort it has changed."""
    counts = Counter[str]()
    for row, later in _pairs(restored, newer, keys, keys.c.live_name, keys.c.body):
        if later and later.body != row.body:
            change = update(keys).filter_by(id=row.id)
            restored.execute(change.values(live_name=later.live_name, body=later.body))
            was, now = Key.FromString(row.body), Key.FromString(later.body)
            counts["revoked keys"] += was.revoke_time != now.revoke_time
            counts["rotated keys"] += was.rotate_time != now.rotate_time
    key_ids = set(restored.scalars(select(keys.c.id)))
    for person in people.barred(newer):  # Some first signed in after the backup.
        if person.id not in key_ids:
            body = person.SerializeToString()
            restored.execute(keys.insert().values(id=person.id, parent_id=OWNER_ID, body=body))
            key_ids.add(person.id)
            counts["revoked keys"] += 1
    halves = newer.execute(select(public_keys))
    _replace(restored, public_keys, (each for each in halves if each.key_id in key_ids))
    _replace(restored, server_keys, newer.execute(select(server_keys)))
    if inspect(newer).has_table(toolkit_records.name):  # Credentials that have been replaced.
        for row in newer.execute(select(toolkit_records)):
            if row.key_id in key_ids:
                key = {"key_id": row.key_id, "toolkit": row.toolkit, "name": row.name}
                restored.execute(delete(toolkit_records).filter_by(**key))
                restored.execute(toolkit_records.insert().values(row))
    counts["standing approvals"] = _remove_missing(restored, newer, approvals)
    counts["schedules"] = _remove_missing(restored, newer, schedules)
    for row, later in _pairs(restored, newer, schedules, schedules.c.due_micros, schedules.c.body):
        if later and _approvals_of(row) and _approvals_of(row) != _approvals_of(later):
            change = update(schedules).filter_by(space=row.space, name=row.name)
            restored.execute(change.values(due_micros=later.due_micros, body=later.body))
            counts["schedules"] += 1
    return counts


def reapply_erasures(restored: Connection, newer: Connection) -> Counter[str]:
    """Gives how many things of each sort it has erased."""
    counts = Counter({"items": _erase_items(restored, newer)})
    gone = [row.id for row, later in _pairs(restored, newer, tasks) if later is None]
    task_records.remove(restored, gone)
    counts["tasks"] = len(gone)
    _erase_labels(restored, newer)
    # Only an erasure rewrites a journal entry, and it makes the entry shorter.
    size, erased = func.length(journal.c.body).label("size"), set()
    for row, later in _pairs(restored, newer, journal, size):
        if later and later.size < row.size:
            entry = {"task_id": row.task_id, "sequence": row.sequence}
            body = newer.scalar(select(journal.c.body).filter_by(**entry))
            restored.execute(update(journal).filter_by(**entry).values(body=body))
            counts["journal payloads"] += 1
            erased.add(f"{row.task_id}/{row.sequence}")
    for space in restored.scalars(select(tasks.c.space).distinct()).all() if erased else ():
        task_artifacts.erase_announcements(restored, space, erased)
    for row, later in _pairs(restored, newer, file_records.files):
        if later is None:
            file_records.remove(restored, row.space, row.id)
            counts["files"] += 1
    for table, name in _REMOVABLE.items():
        if (count := _remove_missing(restored, newer, table)) and name:
            counts[name] = count
    counts["agents"] = _erase_agents(restored, newer)
    counts += _erase_events(restored, newer)
    if inspect(newer).has_table(pending_spaces.space_erasures.name):
        for space, actor in pending_spaces.actors_by_space(newer).items():
            pending_spaces.add(restored, space, actor)
    require_scrub(restored)
    return counts


def _erase_labels(restored: Connection, newer: Connection) -> None:
    for row, later in _pairs(restored, newer, labels):
        if later is None and (body := task_records.load(restored, row.task_id)):
            record = TaskRecord.FromString(body)
            record.task.labels.pop(row.name, None)
            change = update(tasks).filter_by(id=row.task_id)
            restored.execute(change.values(body=record.SerializeToString()))
            restored.execute(delete(labels).filter_by(task_id=row.task_id, name=row.name))


def _erase_agents(restored: Connection, newer: Connection) -> int:
    # The newer copy may be of the first release, whose rows have no id.
    query = select(agents.c.name, agents.c.spaces, agents.c.config_json)
    later = {queue_name(e.name, e.spaces.split()): e.config_json for e in newer.execute(query)}
    # One with work left stays, to be paused. Or it would join again and repeat that work unasked.
    busy = {*restored.scalars(select(tasks.c.agent).where(tasks.c.state.not_in(FINAL_STATES)))}
    planned = map(ScheduleRecord.FromString, restored.scalars(select(schedules.c.body)))
    busy.update(each.authority.task.agent for each in planned)
    count = 0
    for row in restored.execute(select(agents.c.id, agents.c.name)).all():
        if row.id not in later and row.name not in busy:
            registry_records.remove(restored, row.id)
            count += 1
        elif not later.get(row.id):
            registry_records.change(restored, row.id, {"config_json": None})
    return count


def _erase_events(restored: Connection, newer: Connection) -> Counter[str]:
    """What has only moved stays: to or from the dead letters, or to a wider subscription."""
    waiting, dead_lettered = (
        (events.c.queue, events.c.body),
        (dead_letters.c.queue, dead_letters.c.event),
    )
    unhandled = {
        _copy_id(row) for each in (waiting, dead_lettered) for row in newer.execute(select(*each))
    }
    wider = [*map(Subscription.FromString, newer.scalars(select(subscriptions.c.body)))]

    def is_unhandled(row: Row[Any]) -> bool:
        return _copy_id(row) in unhandled

    def is_succeeded(row: Row[Any]) -> bool:
        old = Subscription.FromString(row.body)
        return any(new.agent == old.agent and can_succeed(new, old) for new in wider)

    remove, counts = partial(_remove_missing, restored, newer), Counter[str]()
    counts["events"] = remove(events, is_unhandled, *waiting)
    counts["dead letters"] = remove(dead_letters, is_unhandled, *dead_lettered)
    counts["subscriptions"] = remove(subscriptions, is_succeeded, subscriptions.c.body)
    return counts


def _copy_id(row: Any) -> tuple[str, str, str]:
    """Of one queue's copy of an event, whether that waits or is a dead letter."""
    is_dead = hasattr(row, "event")
    event = Event.FromString(row.event) if is_dead else EventBatch.FromString(row.body).events[0]
    return row.queue, event.space, event.id


def _erase_items(restored: Connection, newer: Connection) -> int:
    count = 0
    is_live = items.c.body.is_not(None).label("is_live")
    for row, later in _pairs(restored, newer, items, items.c.kind, is_live):
        kind, space = KINDS[row.kind], row.space
        if later and later.is_live:
            is_erased = kind is CONVERSATION and _was_begun_again(restored, newer, space, row.id)
        elif later:
            has_text = row.is_live or _has_versions(restored, space, row.id)
            is_erased = has_text and not _is_kept_by_a_dream(newer, space, row.id)
        else:
            is_erased = True
        if not is_erased:
            continue
        changes = Changes(restored, space)
        if kind is MEMORY and row.is_live:
            _bring_back_replaced(changes, newer, _item(restored, kind, space, row.id))
        changes.remove(kind, row.id, leaves_tombstone=bool(later) and kind is not CONVERSATION)
        if later is None:
            restored.execute(delete(items).filter_by(space=space, id=row.id))
        count += row.is_live
    return count


def _was_begun_again(restored: Connection, newer: Connection, space: str, item_id: str) -> bool:
    """The caller chooses a conversation's id, so a forgotten one's can be in use again."""
    was, now = (_item(each, CONVERSATION, space, item_id) for each in (restored, newer))
    return bool(was.create_time != now.create_time)


def _is_kept_by_a_dream(newer: Connection, space: str, item_id: str) -> bool:
    """A dream only hides what it merges, and the result is not in the backup."""
    derived = select(sources.c.id).filter_by(space=space, source_id=item_id)
    changes = select(items.c.id).filter_by(space=space, kind=DREAM_CHANGE.number)
    live = changes.where(items.c.id.in_(derived), items.c.body.is_not(None))
    return newer.scalar(live.limit(1)) is not None


def _bring_back_replaced(changes: Changes, newer: Connection, removed: Any) -> None:
    """As its removal did, or the memories that it merged or corrected would stay hidden."""
    succession = SupersededMemories(changes.connection, changes.space)
    for old, successor_id, _ in succession.replaced_by({removed.id: removed}):
        later = _item(newer, MEMORY, changes.space, old.id)
        if later and later.superseded_by != removed.id:
            set_successor(changes, old, successor_id if later.superseded_by else "")


def _has_versions(connection: Connection, space: str, item_id: str) -> bool:
    kept = select(versions.c.id).filter_by(space=space, id=item_id)
    return connection.scalar(kept.limit(1)) is not None


def _item(connection: Connection, kind: Kind, space: str, item_id: str) -> Any:
    body = connection.scalar(select(items.c.body).filter_by(space=space, id=item_id))
    return None if body is None else item_of(kind, body)


def _approvals_of(schedule: Row[Any]) -> list[Any]:
    return list(ScheduleRecord.FromString(schedule.body).schedule.definition.approvals)


def _replace(restored: Connection, table: Table, rows: Iterable[Row[Any]]) -> None:
    restored.execute(delete(table))
    for row in rows:
        restored.execute(table.insert().values(row))


def _remove_missing(
    restored: Connection,
    newer: Connection,
    table: Table,
    stays: Callable[[Row[Any]], bool] = lambda _: False,
    *columns: Any,
) -> int:
    """`stays` gets a row's key and these columns."""
    pairs = _pairs(restored, newer, table, *columns)
    gone = [row for row, later in pairs if later is None and not stays(row)]
    for row in gone:
        named = zip(table.primary_key, row, strict=False)
        restored.execute(delete(table).where(*(column == value for column, value in named)))
    return len(gone)


def _pairs(
    older: Connection, newer: Connection, table: Table, *columns: Any
) -> Iterator[tuple[Row[Any], Row[Any] | None]]:
    """Each row's key and these columns, with the newer copy's. The caller may write meanwhile."""
    key: Sequence[Column[Any]] = list(table.primary_key)
    query = select(*key, *columns)
    page = first = query.order_by(*key).limit(BATCH_ROWS)
    while rows := older.execute(page).all():
        wanted = [tuple(islice(row, len(key))) for row in rows]
        # SQLite uses no index for a list of tuples, but does for a list for each column.
        each_in = (column.in_({each[n] for each in wanted}) for n, column in enumerate(key))
        found = {tuple(islice(row, len(key))): row for row in newer.execute(query.where(*each_in))}
        yield from zip(rows, map(found.get, wanted), strict=True)
        page = first.where(tuple_(*key) > wanted[-1])
