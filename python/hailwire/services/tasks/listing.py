"""Lists of tasks. Each range of an index is read no further than a page."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Select, func, select, tuple_, union_all

from hailwire.rpc.authority import Identity
from hailwire.services.tasks.tables import tasks
from hailwire.v1.journal_pb2 import TaskState
from hailwire.v1.task_pb2 import ListTasksRequest, Task
from hailwire.v1.task_record_pb2 import TaskRecord

MAX_SELECTS = 400
MAX_COUNT = 10_000

_ORDER = (tasks.c.update_micros, tasks.c.id)


def ranges(
    space: str, agents: Sequence[str], caller: Identity, request: ListTasksRequest
) -> list[Select[Any, Any]]:
    query = select(*_ORDER).filter_by(space=space)
    overseen = [each for each in agents if f"oversee:{each}" in caller.grants]
    is_own = tasks.c.caller_id == caller.key_id
    if request.only_own or not overseen:
        query = query.where(is_own)
    elif len(overseen) < len(agents):
        query = query.where(is_own | (tasks.c.agent + "").in_(overseen))
    if request.HasField("since_time"):
        query = query.where(tasks.c.update_micros >= request.since_time.ToMicroseconds())
    if request.HasField("before_time"):
        query = query.where(tasks.c.update_micros < request.before_time.ToMicroseconds())
    states = [request.state] if request.state else TaskState.values()[1:]
    narrow = {
        name: getattr(request, name)
        for name in ("conversation_id", "parent_id")
        if getattr(request, name)
    }
    if narrow:  # The sums keep SQLite on the narrow index.
        return [
            query.filter_by(**narrow).where(
                (tasks.c.state + 0).in_(states), (tasks.c.agent + "").in_(agents)
            )
        ]
    return [query.filter_by(agent=agent, state=state) for agent in agents for state in states]


def page(
    connection: Connection,
    queries: list[Select[Any, Any]],
    before: tuple[int, str] | None,
    size: int,
) -> list[Task]:
    found: list[Any] = []
    for start in range(0, len(queries), MAX_SELECTS):
        some = [
            each.where(tuple_(*_ORDER) < before) if before else each
            for each in queries[start : start + MAX_SELECTS]
        ]
        merged = union_all(
            *(select(_newest(each, _ORDER, size).subquery()) for each in some)
        ).subquery()
        found += map(tuple, connection.execute(_newest(select(merged), merged.c, size)))
    ids = [task_id for _, task_id in sorted(found, reverse=True)[:size]]
    bodies = dict(
        connection.execute(select(tasks.c.id, tasks.c.body).where(tasks.c.id.in_(ids))).all()
    )
    return [TaskRecord.FromString(bodies[each]).task for each in ids if each in bodies]


def count(connection: Connection, queries: list[Select[Any, Any]]) -> int:
    total = 0
    for query in queries:
        total += (
            connection.scalar(
                select(func.count()).select_from(query.limit(MAX_COUNT - total).subquery())
            )
            or 0
        )
    return total


def _newest(query: Select[Any, Any], order: Any, size: int) -> Select[Any, Any]:
    return query.order_by(*(column.desc() for column in order)).limit(size)
