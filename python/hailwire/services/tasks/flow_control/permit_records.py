"""Permits in SQL. Each row waits for a permit, holds one, or has spent one that will come back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection, bindparam, delete, exists, func, literal_column, select, update

from hailwire.cluster.membership import running_ids
from hailwire.services.tasks.storage.tables import permits, tasks
from hailwire.store.sql import insert_rows
from hailwire.store.statements import Among, Statement

GRANTS_PER_COMMIT = 500
"""For each pool, so that lifting a limit does not load all its waiters at once."""
UNDELIVERED = 0
"""The due time of a permit whose task has yet to learn that it is granted."""

_row = permits.c
_IN_POOL = _row.pool == bindparam("name")
_WAITING, _GRANTED = _row.grant_number.is_(None), _row.grant_number.is_not(None)
_IS_UNDELIVERED = _row.due_micros == literal_column(str(UNDELIVERED))
_IS_SPENT = _row.due_micros > literal_column(str(UNDELIVERED))

_LATEST = Statement(
    select(_row.grant_number, _row.key_id)
    .where(_IN_POOL, _GRANTED)
    .order_by(_row.grant_number.desc())
    .limit(1)
)
_COUNT = Statement(select(func.count()).select_from(permits).where(_IN_POOL, _GRANTED))
_HOLDERS = Statement(select(func.coalesce(_row.task_id, "")).where(_IN_POOL, _GRANTED))
_NEXT = Statement(
    select(_row.id, _row.task_id, _row.server_id, _row.partition, _row.key_id)
    .where(_IN_POOL, _WAITING, _row.key_id > bindparam("after"))
    .order_by(_row.key_id, _row.rank_micros, _row.id)
    .limit(1)
)
_BY_ID = update(permits).where(_row.id == bindparam("permit_id"))
_GRANT = Statement(
    _BY_ID.values(
        grant_number=bindparam("number"), granted_among=bindparam("size"), due_micros=UNDELIVERED
    )
)
_TRANSFER = Statement(_BY_ID.values(task_id=bindparam("holder_id")))
# A spent permit is no longer its task's or server's, or their end would lift the rate.
_SPEND = Statement(_BY_ID.values(task_id=None, server_id=None, due_micros=bindparam("micros")))
_CONFIRM = Statement(update(permits).where(Among(_row.id), _IS_UNDELIVERED).values(due_micros=None))
_RETURN = Statement(
    _BY_ID.where(_IS_UNDELIVERED, _row.granted_among == bindparam("size")).values(
        grant_number=None, due_micros=None
    )
)
_DISCARD = Statement(delete(permits).where(Among(_row.id), _IS_UNDELIVERED))
_DELETE = Statement(delete(permits).where(Among(_row.id)))
_MOVE = Statement(update(permits).where(_IN_POOL, _GRANTED).values(pool=bindparam("new_name")))
_HASTEN = Statement(
    update(permits)
    .where(_IN_POOL, _GRANTED, _row.due_micros > bindparam("micros"))
    .values(due_micros=bindparam("micros"))
)
_USAGE = Statement(
    select(func.count(), func.min(_row.due_micros)).where(_IN_POOL, _GRANTED, _IS_SPENT)
)


class Grant(NamedTuple):
    id: str
    task_id: str | None
    server_id: str | None
    partition: int
    pool: str
    pool_size: int


@dataclass(slots=True)
class Changes:
    """What one commit does to the permits."""

    asked: list[tuple[Any, ...]] = field(default_factory=list)
    confirmed: list[str] = field(default_factory=list)
    transferred: list[tuple[str, str]] = field(default_factory=list)
    spent: list[tuple[str, int]] = field(default_factory=list)
    returned: list[Grant] = field(default_factory=list)
    """Grants that go back to waiting."""
    discarded: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    moved: list[tuple[str, str]] = field(default_factory=list)
    hastened: list[tuple[str, int]] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the pools that may have a permit to grant."""

    def save(self, connection: Connection) -> list[list[Grant]]:
        """Gives the grants of each pool."""
        latest = {name: _LATEST.first(connection, name=name) or (0, "") for name in self.sizes}
        insert_rows(connection, permits, self.asked)
        for permit_id, task_id in self.transferred:
            _TRANSFER.rows(connection, permit_id=permit_id, holder_id=task_id)
        for permit_id, micros in self.spent:
            _SPEND.rows(connection, permit_id=permit_id, micros=micros)
        for statement, ids in (
            (_CONFIRM, self.confirmed),
            (_DISCARD, self.discarded),
            (_DELETE, self.deleted),
        ):
            if ids:
                statement.rows(connection, among=ids)
        for grant in self.returned:
            _RETURN.rows(connection, permit_id=grant.id, size=grant.pool_size)
        for name, new_name in self.moved:
            _MOVE.rows(connection, name=name, new_name=new_name)
        for name, micros in self.hastened:
            _HASTEN.rows(connection, name=name, micros=micros)
        return [_fill(connection, name, size, *latest[name]) for name, size in self.sizes.items()]


def _fill(connection: Connection, name: str, size: int, number: int, key_id: str) -> list[Grant]:
    """The keys take turns, beginning after the one that got the pool's latest grant."""
    grants = []
    for _ in range(min(size - _COUNT.first(connection, name=name)[0], GRANTS_PER_COMMIT)):
        waiter = _NEXT.first(connection, name=name, after=key_id)
        if not (waiter := waiter or (key_id and _NEXT.first(connection, name=name, after=""))):
            break
        (permit_id, task_id, server_id, partition, key_id), number = waiter, number + 1
        _GRANT.rows(connection, permit_id=permit_id, number=number, size=size)
        grants.append(Grant(permit_id, task_id, server_id, partition, name, size))
    return grants


def soonest(
    connection: Connection, server_id: str, partitions: set[int], now: int, count: int
) -> list[tuple[int, Grant]]:
    """Those in this server's charge that are due, and then the next, each with its time."""
    is_ours = (_row.server_id == server_id) | (
        _row.server_id.is_(None) & _row.partition.in_(partitions)
    )
    later = select(func.min(_row.due_micros)).where(is_ours, _row.due_micros > now)
    until = func.coalesce(later.correlate(None).scalar_subquery(), now)
    grant = _row.id, _row.task_id, _row.server_id, _row.partition, _row.pool, _row.granted_among
    query = select(_row.due_micros, *grant).where(is_ours, _row.due_micros <= until)
    query = query.order_by(_row.due_micros, _row.grant_number).limit(count)
    return [(micros, Grant(*rest)) for micros, *rest in connection.execute(query)]


def asking_servers(connection: Connection) -> set[str]:
    query = select(_row.server_id).where(_row.server_id.is_not(None)).distinct()
    return set(connection.scalars(query))


def abandoned(connection: Connection, is_shared: bool, server_ids: set[str]) -> list[Any]:
    """The id and pool of each permit of those of these servers that are no longer running."""
    gone = server_ids.difference(running_ids(connection) if is_shared else ())
    return of_servers(connection, gone)


def of_servers(connection: Connection, server_ids: set[str]) -> list[Any]:
    query = select(_row.id, _row.pool).where(_row.server_id.in_(server_ids))
    return list(connection.execute(query))


def usage(connection: Connection, name: str) -> tuple[int, int]:
    """How many of a pool's permits are spent, and when the first comes back."""
    count, micros = _USAGE.first(connection, name=name)
    return count, micros or 0


def busy_pools(connection: Connection) -> list[str]:
    """Those with waiters or spent permits."""
    waiting, spent = (select(_row.pool).where(each) for each in (_WAITING, _IS_SPENT))
    return list(connection.scalars(waiting.union(spent)))


def contended_by_parents(connection: Connection) -> list[str]:
    """The pools that have waiters, and a holder that has children."""
    waiter = permits.alias().c
    query = select(_row.pool).where(
        _GRANTED,
        _row.task_id.is_not(None),
        exists().where(tasks.c.parent_id == _row.task_id),
        exists().where(waiter.pool == _row.pool, waiter.grant_number.is_(None)),
    )
    return list(connection.scalars(query.distinct()))


def holder_ids(connection: Connection, name: str) -> list[str]:
    return _HOLDERS.column(connection, name=name)


def waiting_tasks(connection: Connection, partitions: set[int]) -> list[Any]:
    """Each row is a pool, a partition, a key, a space and how many of their tasks wait."""
    group = _row.pool, _row.partition, _row.key_id, tasks.c.space
    query = select(*group, func.count()).join_from(permits, tasks, _row.task_id == tasks.c.id)
    query = query.where(_row.partition.in_(partitions))
    return list(connection.execute(query.where(_WAITING | _IS_UNDELIVERED).group_by(*group)))
