"""Who wants a task's updates posted to them, in SQL. A row goes when its task does."""

from dataclasses import asdict, dataclass

from sqlalchemy import Connection, delete, func, insert, select, update

from hailwire.rpc.errors import ResourceExhausted
from hailwire.services.tasks.tables import webhooks

MAX_PER_TASK = 10


@dataclass(slots=True)
class Webhook:
    task_id: str
    id: str
    key_id: str
    space: str
    agent: str
    after_sequence: int | None
    """The last entry that has been posted. None once there will be no more."""
    sealed: bytes


def save(connection: Connection, webhook: Webhook) -> None:
    remove(connection, webhook.task_id, webhook.id)
    others = select(func.count()).select_from(webhooks).filter_by(task_id=webhook.task_id)
    if connection.scalar(others) == MAX_PER_TASK:
        raise ResourceExhausted(f"a task has at most {MAX_PER_TASK} push notification settings")
    connection.execute(insert(webhooks), asdict(webhook))


def advance(connection: Connection, task_id: str, webhook_id: str, sequence: int | None) -> None:
    connection.execute(
        update(webhooks).filter_by(task_id=task_id, id=webhook_id).values(after_sequence=sequence)
    )


def remove(connection: Connection, task_id: str, webhook_id: str) -> None:
    connection.execute(delete(webhooks).filter_by(task_id=task_id, id=webhook_id))


def of_task(connection: Connection, task_id: str) -> list[Webhook]:
    rows = connection.execute(select(webhooks).filter_by(task_id=task_id).order_by(webhooks.c.id))
    return [Webhook(*row) for row in rows]


def unfinished(connection: Connection) -> list[Webhook]:
    return [
        Webhook(*row)
        for row in connection.execute(select(webhooks).where(webhooks.c.after_sequence > 0))
    ]
