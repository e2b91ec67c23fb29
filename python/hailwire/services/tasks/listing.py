"""Lists of tasks. Each range of an index is read no further than a page."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Integer,
    Select,
    Text,
    bindparam,
    func,
    select,
    tuple_,
    union_all,
)

from hailwire.rpc.authority import Identity
from hailwire.rpc.errors import DataLoss
from hailwire.services.tasks.records import readable
from hailwire.services.tasks.tables import tasks
from hailwire.store.statements import Among, Statement
from hailwire.v1.journal_pb2 import TaskState
from hailwire.v1.task_pb2 import ListTasksRequest, Task

MAX_COUNT = 10_000

_ORDER = (tasks.c.update_micros, tasks.c.id)
_SIZE = bindparam("size", type_=Integer)
_BODIES = Statement(select(tasks.c.id, tasks.c.body).where(Among(tasks.c.id)))


@dataclass(frozen=True)
class Range:
    """What one statement reads."""

    matching: dict[str, Any]
    """Values of columns. Without an agent, it is of any agent in `among`."""
    among: list[str]
    since_micros: int
    before: tuple[int, str]

    def values(self, before: tuple[int, str] | None, size: int) -> dict[str, Any]:
        micros, task_id = min(self.before, before or self.before)
        bounds = {"since": self.since_micros, "before": micros, "before_id": task_id, "size": size}
        return self.matching | bounds | ({"among": self.among} if self.among else {})


def ranges(
    space: str, agents: Sequence[str], caller: Identity, request: ListTasksRequest
) -> list[Range]:
    since = request.since_time.ToMicroseconds()
    before = request.before_time.ToMicroseconds() if request.HasField("before_time") else 2**63 - 1
    asked = {"space": space} | {
        name: getattr(request, name)
        for name in ("state", "conversation_id", "parent_id")
        if getattr(request, name)
    }
    overseen: list[str] = []
    others: list[str] = []
    for agent in agents:
        sees_all = not request.only_own and f"oversee:{agent}" in caller.grants
        (overseen if sees_all else others).append(agent)
    groups = [(asked, overseen), (asked | {"caller_id": caller.key_id}, others)]
    if request.conversation_id or request.parent_id:
        return [Range(matching, names, since, (before, "")) for matching, names in groups if names]
    return [
        Range(matching | {"agent": name}, [], since, (before, ""))
        for matching, names in groups
        for name in names
    ]


def page(
    connection: Connection, ranges: list[Range], before: tuple[int, str] | None, size: int
) -> list[Task]:
    found: list[Any] = []
    for each in ranges:
        found += _newest_of(*each.matching).rows(connection, **each.values(before, size))
    ids = [task_id for _, task_id in sorted(found, reverse=True)[:size]]
    bodies = dict(_BODIES.rows(connection, among=ids))
    by_id = {record.task.id: record.task for record in readable(bodies.items())}
    return [by_id.get(each) or _damaged(connection, each) for each in ids if each in bodies]


def _damaged(connection: Connection, task_id: str) -> Task:
    """What the other columns say of a task whose record cannot be read."""
    columns = tasks.c.space, tasks.c.agent, tasks.c.state, tasks.c.update_micros
    task = Task(id=task_id, error=DataLoss(f"the record of task {task_id} is damaged").status)
    for row in connection.execute(select(*columns).filter_by(id=task_id)):
        task.space, task.agent, task.state = row.space, row.agent, row.state
        task.update_time.FromMicroseconds(row.update_micros)
    return task


def count(connection: Connection, ranges: list[Range]) -> int:
    total = 0
    for each in ranges:
        values = each.values(None, MAX_COUNT - total)
        total += _count_of(*each.matching).first(connection, **values)[0]
    return total


@functools.cache
def _newest_of(*columns: str) -> Statement:
    """The newest of each state. To merge them in SQL would take a temporary table for each."""
    order = [column.desc() for column in _ORDER]
    pages = (each.order_by(*order).limit(_SIZE).subquery() for each in _index_ranges(columns))
    return Statement(union_all(*map(select, pages)))


@functools.cache
def _count_of(*columns: str) -> Statement:
    counted = union_all(*_index_ranges(columns)).limit(_SIZE).subquery()
    return Statement(select(func.count()).select_from(counted))


def _index_ranges(columns: Sequence[str]) -> list[Select[Any, Any]]:
    before = tuple_(bindparam("before", type_=BigInteger), bindparam("before_id", type_=Text))
    query = select(*_ORDER).where(
        tasks.c.update_micros >= bindparam("since"),
        tuple_(*_ORDER) < before,
        *(tasks.c[name] == bindparam(name) for name in columns if name != "state"),
    )
    if "agent" not in columns:  # The sums keep SQLite on the narrow index.
        query = query.where(Among(tasks.c.agent + ""))
        return [
            query.where(tasks.c.state + 0 == bindparam("state")) if "state" in columns else query
        ]
    states: list[Any] = [bindparam("state")] if "state" in columns else TaskState.values()[1:]
    return [query.where(tasks.c.state == each) for each in states]
