"""Finds tasks that wait for each other's permits, and fails a child so that the rest go on.

It reads only SQL, so it sees the tasks of every server. Each server fails only its own.
"""

import asyncio
import time
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection

from hailwire.cluster.partitions import NotOwner
from hailwire.rpc.errors import Aborted
from hailwire.services.tasks.flow_control import permit_records
from hailwire.services.tasks.flow_control.admission import Admission
from hailwire.services.tasks.flow_control.pools import LIMIT, Pool
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.store.bad_rows import skipping_bad_row
from hailwire.v1.task_record_pb2 import TaskRecord

CHECK_SECONDS = 2
PAUSE_FACTOR = 100
"""The pause after a long check is so many times as long, which bounds the checks' cost."""


class Blocked(NamedTuple):
    """A task that can do nothing until a permit is granted, to itself or to a task below it."""

    task_id: str
    last_sequence: int
    pool: str
    """The pool that it waits for. Empty if it waits for its children."""


Holders = dict[str, list[Blocked]]
"""By the id of a permit's holder: that task, and all that it waits for."""


class Deadlock(NamedTuple):
    holder_id: str
    """The youngest holder, whose waiting descendants are to fail."""
    victims: tuple[Blocked, ...]
    members: frozenset[Blocked]


async def break_deadlocks(
    task_store: TaskStore, admission: Admission, lifecycle: Lifecycle
) -> None:
    earlier: set[Deadlock] = set()
    seconds = 0.0
    while True:
        await asyncio.sleep(max(CHECK_SECONDS, seconds * PAUSE_FACTOR))
        found, seconds = set[Deadlock](), 0
        if admission.has_held_tasks:
            found, seconds = await task_store.store.read(_timed_find)
        # One check reads its rows at different moments. Two that agree prove that nothing moved.
        for deadlock in found & earlier:
            for victim in deadlock.victims:
                with suppress(NotOwner):
                    task = await task_store.load(victim.task_id)
                    if task and _awaited_pool(task.record) == victim.pool:
                        lifecycle.fail(task, _error(deadlock, victim))
        earlier = found


def _error(deadlock: Deadlock, victim: Blocked) -> Aborted:
    return Aborted(
        f"deadlock: task {victim.task_id} waits for the limit of {Pool.named(victim.pool).target}, "
        f"whose permits are held by tasks that wait for the permit of task {deadlock.holder_id}, "
        "which waits for this task"
    )


def _timed_find(connection: Connection) -> tuple[set[Deadlock], float]:
    start = time.monotonic()
    return _find(connection), time.monotonic() - start


def _find(connection: Connection) -> set[Deadlock]:
    stuck: dict[str, Holders] = {}
    for pool in permit_records.contended_by_parents(connection):
        with skipping_bad_row(f"a holder of the limit of {Pool.named(pool).target}"):
            if holders := _blocked_holders(connection, pool):
                stuck[pool] = holders
    awaited = {
        pool: {each.pool for tree in holders.values() for each in tree if each.pool}
        for pool, holders in stuck.items()
    }
    reach = {pool: _reachable(pool, awaited) for pool in awaited}
    # A pool that merely waits for a cycle goes on once that cycle is broken.
    cycles = {pools for pools in reach.values() if all(reach.get(each) == pools for each in pools)}
    found = set()
    for pools in cycles:
        trees = {task_id: tree for pool in pools for task_id, tree in stuck[pool].items()}
        youngest = max(trees)
        victims = tuple(each for each in trees[youngest] if each.pool)
        found.add(Deadlock(youngest, victims, frozenset().union(*trees.values())))
    return found


def _reachable(start: str, awaited: dict[str, set[str]]) -> frozenset[str]:
    found, pending = {start}, [start]
    while pending:
        new = awaited.get(pending.pop(), set()) - found
        found |= new
        pending += new
    return frozenset(found)


def _blocked_holders(connection: Connection, pool: str) -> Holders | None:
    """None if any holder may yet end by itself."""
    holders = {}
    for task_id in permit_records.holder_ids(connection, pool):
        tree = _blocked_tree(connection, task_id)
        if not tree or tree[0].pool:  # That one has yet to learn of its grant.
            return None
        holders[task_id] = tree
    return holders


def _blocked_tree(connection: Connection, task_id: str) -> list[Blocked] | None:
    """The task and all that it waits for, unless something but a permit could wake one of them."""
    tree, pending = [], [task_id]
    while pending:
        if (body := records.load(connection, pending.pop())) is None:
            return None
        record = TaskRecord.FromString(body)
        if not (pool := _awaited_pool(record)):
            if not _waits_only_for_children(record):
                return None
            pending += sorted(wait.child_id for wait in record.waits.values())
        tree.append(Blocked(record.task.id, record.task.last_sequence, pool))
    return tree


def _awaited_pool(record: TaskRecord) -> str:
    permit = record.permits.get(LIMIT)
    return permit.pool if permit and not permit.granted_among else ""


def _waits_only_for_children(record: TaskRecord) -> bool:
    return (
        record.task.is_parked
        and bool(record.waits)
        and all(wait.child_id and not wait.is_withdrawn for wait in record.waits.values())
        and not (record.wake_micros or record.queued_due_micros)
    )
