"""The copies that tasks keep outside items and journals: files, schedules and inbox events."""

from collections.abc import Collection, Iterable, Iterator

from pydantic_core import from_json, to_json
from sqlalchemy import Connection, select, update

from hailwire.services.bus.subscriptions import INBOX_TOPIC
from hailwire.services.bus.tables import dead_letters, events
from hailwire.services.files.records import files, parts
from hailwire.services.schedules import records as schedules
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.v1.bus_pb2 import DeadLetter
from hailwire.v1.event_pb2 import Event, EventBatch
from hailwire.v1.file_pb2 import File

SEARCHED_BYTES = 4 * 2**20
ERASED = "(erased)"


def files_of(connection: Connection, space: str, task_ids: Collection[str]) -> dict[str, File]:
    """Those that these tasks wrote or were started with, by id."""
    attached = StoredTasks(connection).attachment_ids(task_ids)
    rows = connection.execute(select(files).filter_by(space=space)) if task_ids else ()
    found = (File.FromString(r.body) for r in rows if r.task_id in task_ids or r.id in attached)
    # An assistant's turns in all conversations share its prompt, which they need to resume.
    return {f.id: f for f in found if not (f.is_shared or f.name == f"{f.agent}-prompt.json")}


def attached_elsewhere(
    connection: Connection, space: str, conversation_id: str, candidates: Iterable[File]
) -> set[str]:
    """The ids of the uploads among them that a message of another conversation still has."""
    if not (file_ids := {file.id for file in candidates if not file.agent}):
        return set()
    attached = StoredTasks(connection).attachment_ids_outside(space, conversation_id)
    return file_ids.intersection(attached)


def start_of(connection: Connection, file: File) -> bytes:
    begins = parts.c.end_bytes <= SEARCHED_BYTES
    query = select(parts.c.data).filter_by(file_id=file.id).where(begins)
    return b"".join(connection.scalars(query.order_by(parts.c.end_bytes)))


def schedules_of(
    connection: Connection, space: str, task_ids: Collection[str]
) -> Iterator[schedules.Row]:
    """One with no instructions, such as the next dream, holds nothing of its task."""
    count = schedules.MAX_PER_SPACE if task_ids else 0
    for row in schedules.starting_at(connection, space, "", count):
        if row.record.saving_task_id in task_ids and row.record.schedule.definition.description:
            yield row


def erase_announcements(connection: Connection, space: str, event_ids: Collection[str]) -> None:
    """Only the text goes, so that the queues' counts stay right."""

    def blank(event: Event) -> bool:
        if (event.space, event.topic) != (space, INBOX_TOPIC) or event.id not in event_ids:
            return False
        entry = from_json(event.data_json or "null")
        event.data_json = to_json(entry | {"text": ERASED} if type(entry) is dict else {}).decode()
        return True

    for row in connection.execute(select(events.c.id, events.c.body)).all():
        batch = EventBatch.FromString(row.body)
        if sum(map(blank, batch.events)):
            body = batch.SerializeToString()
            connection.execute(update(events).filter_by(id=row.id).values(body=body))
    for row in connection.execute(select(dead_letters).filter_by(space=space)).all():
        if blank(event := Event.FromString(row.event)):
            summary = DeadLetter.FromString(row.summary)
            summary.reason = ERASED
            bodies = {"event": event.SerializeToString(), "summary": summary.SerializeToString()}
            letter = update(dead_letters).filter_by(space=space, id=row.id)
            connection.execute(letter.values(bodies))
