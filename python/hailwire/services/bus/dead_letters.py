"""Dead letters in SQL."""

from sqlalchemy import Connection, delete, insert, select

from hailwire.rpc.errors import NotFound
from hailwire.rpc.ids import new_id
from hailwire.services.bus.sql_queues import add_event
from hailwire.services.bus.tables import dead_letters
from hailwire.v1.bus_pb2 import DeadLetter
from hailwire.v1.event_pb2 import Event, EventBatch


def add(connection: Connection, agent: str, queue: str, event: Event, reason: str) -> None:
    summary = DeadLetter(id=new_id(), agent=agent, reason=reason, event=event)
    summary.create_time.GetCurrentTime()
    summary.event.ClearField("payload")
    row = {"space": event.space, "id": summary.id, "agent": agent, "queue": queue}
    bodies = {"summary": summary.SerializeToString(), "event": event.SerializeToString()}
    connection.execute(insert(dead_letters), row | bodies)


def page(connection: Connection, space: str, agent: str, after: str, size: int) -> list[DeadLetter]:
    query = select(dead_letters.c.summary).filter_by(space=space).where(dead_letters.c.id > after)
    query = query.filter_by(agent=agent) if agent else query
    summaries = connection.scalars(query.order_by(dead_letters.c.id).limit(size))
    return [*map(DeadLetter.FromString, summaries)]


def get(connection: Connection, space: str, letter_id: str) -> tuple[DeadLetter, str]:
    """The letter, and the queue that it came from."""
    row = connection.execute(select(dead_letters).filter_by(space=space, id=letter_id)).first()
    if row is None:
        raise _unknown(letter_id)
    letter = DeadLetter.FromString(row.summary)
    letter.event.ParseFromString(row.event)
    return letter, row.queue


def remove(connection: Connection, space: str, letter_id: str) -> bytes:
    removal = delete(dead_letters).filter_by(space=space, id=letter_id)
    event: bytes | None = connection.scalar(removal.returning(dead_letters.c.event))
    if event is None:
        raise _unknown(letter_id)
    return event


def redrive(space: str, letter_id: str, queue: str, connection: Connection) -> None:
    batch = EventBatch(events=[Event.FromString(remove(connection, space, letter_id))])
    add_event(connection, queue, batch.SerializeToString())


def _unknown(letter_id: str) -> NotFound:
    return NotFound(f"this space has no dead letter {letter_id!r}")
