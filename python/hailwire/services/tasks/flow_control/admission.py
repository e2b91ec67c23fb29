"""Holds back the tasks and calls that a limit or a rate has no permit for yet."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hailwire.cluster.partitions import NotOwner
from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.fair_quota import FairQuota
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.errors import ResourceExhausted
from hailwire.services.registry.directory import Deployment, Directory
from hailwire.services.tasks.dispatch.queue import rank_micros
from hailwire.services.tasks.flow_control import permit_records, pools
from hailwire.services.tasks.flow_control.permit_records import Grant
from hailwire.services.tasks.flow_control.permits import Permits
from hailwire.services.tasks.flow_control.pools import CALL_RATE, LIMIT, START_RATE, Pool
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.store.bad_rows import skipping_bad_row

PATIENCE_SECONDS = 2
"""The longest that a call waits for a rate, unless it is a task's and so can wait durably."""
DIRECT_PRIORITY = 1
"""Of such a call, since its caller is waiting."""

_CALL = f"{CALL_RATE} "


class Admission:
    def __init__(
        self,
        task_store: TaskStore,
        directory: Directory,
        peers: Peers,
        enqueue: Callable[[LiveTask], None],
        backlog: FairQuota,
    ) -> None:
        self._task_store = task_store
        self._directory = directory
        self.permits = Permits(task_store, directory, peers, self._deliver)
        self._enqueue = enqueue
        self._backlog = backlog
        """A task that is held from beginning counts in it as a queued one does."""
        self._held: Counter[tuple[int, str, str]] = Counter()
        """How many those are, by partition, key and space."""
        self.call_permitted: Hook[LiveTask, str] = Hook()
        """The tool call of this step has got the permit that it waited for."""

    @property
    def has_held_tasks(self) -> bool:
        return bool(self._held)

    async def count_held(self, partitions: set[int]) -> None:
        """For partitions that this server is taking."""
        rows = await self._task_store.store.read(permit_records.waiting_tasks, partitions)
        self.forget_held(partitions)
        for name, partition, key_id, space, count in rows:
            if Pool.named(name).kind != CALL_RATE:
                self._held[partition, key_id, space] += count
                self._backlog.take(key_id, space, count)

    def forget_held(self, partitions: set[int]) -> None:
        for group in [each for each in self._held if each[0] in partitions]:
            self._backlog.give_back(*group[1:], self._held.pop(group))

    def admit(self, task: LiveTask) -> None:
        """Queues a task that has yet to run, now or once it has its permits."""
        if self._may_begin(task):
            self._enqueue(task)

    def may_claim(self, task: LiveTask) -> bool:
        """The card may have changed since the task was queued. Its start counts from now."""
        permits = task.record.permits
        is_held = LIMIT in permits and not permits[LIMIT].granted_among  # As after a retry.
        if task.record.worker_key_id and not (is_held or START_RATE in permits):
            return True
        if not self._may_begin(task):
            return False
        self._spend(task, START_RATE)
        return True

    def may_call(self, task: LiveTask, step: str, tool: str) -> bool:
        """If not, the call is attempted again once it has its permit."""
        info = task.task
        found = self._directory.resolve(tool.partition(".")[0], info.space, info.deployment_id)
        if not self._has(task, _CALL + step, pools.call_pool(found, tool) if found else None):
            return False
        self._spend(task, _CALL + step)
        return True

    def has_held(self, task: LiveTask, step: str) -> bool:
        return _CALL + step in task.record.permits

    def release_call(self, task: LiveTask, step: str) -> None:
        self._give_back(task, _CALL + step)

    def release(self, task: LiveTask) -> None:
        """For a task that has ended."""
        if task.task.child_count and (permit := task.record.permits.get(LIMIT)):
            self.permits.end_loan(Pool.named(permit.pool).lent_by(task.id))
        for purpose in list(task.record.permits):
            self._give_back(task, purpose)

    def hand_over(self, task: LiveTask, successor: LiveTask) -> None:
        if permit := task.record.permits.get(LIMIT):
            successor.record.permits[LIMIT].CopyFrom(permit)
            self.permits.transfer(permit.id, successor.id)
            del task.record.permits[LIMIT]

    async def wait_for_rate(self, deployment: Deployment, tool: str, call: Call) -> None:
        """Returns once a call that cannot wait durably may go, or refuses it."""
        if not (pool := pools.call_pool(deployment, tool)):
            return None
        rate, clock = deployment.call_rates[tool], self._task_store.clock
        patience: float = PATIENCE_SECONDS
        if call.deadline is not None:  # The other half is for the tool.
            patience = min(patience, (call.deadline - time.monotonic()) / 2)
        spent_count, due_micros = await self._task_store.store.peek(permit_records.usage, pool.name)
        seconds = (due_micros - clock.micros()) / 1e6
        if spent_count < rate.count or seconds <= patience:
            rank = rank_micros(clock.micros(), DIRECT_PRIORITY)
            granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()

            def go(permit_id: str) -> None:
                self.permits.spend(permit_id, pool)
                granted.set_result(None)

            permit_id = self.permits.ask_for_server(pool, call.identity.key_id, rank, go)
            try:
                await asyncio.wait([granted], timeout=patience)
            finally:
                if not granted.done():
                    self.permits.give_back(permit_id, pool)
            if granted.done():
                return await self._task_store.committed()
            seconds -= patience
        raise ResourceExhausted.for_now(
            f"{tool} takes only {rate.count} calls in {rate.period_seconds} s",
            max(seconds, rate.period_seconds / rate.count),
        )

    def _may_begin(self, task: LiveTask) -> bool:
        info = task.task
        if not (found := self._directory.resolve(info.agent, info.space, info.deployment_id)):
            return True
        if not self._has(task, LIMIT, _or_lent(pools.limit_pool(found, info), task)):
            self._give_back(task, START_RATE)  # The limit's holders may be waiting for it.
            return False
        return self._has(task, START_RATE, pools.start_pool(found, info))

    def _has(self, task: LiveTask, purpose: str, pool: Pool | None) -> bool:
        """Asks for the permit if the task has not yet, or has one that the card has outdated."""
        info, permits = task.task, task.record.permits
        if permit := permits.get(purpose):
            size = pool.size(self._directory) if pool and permit.pool == pool.name else -1
            if permit.granted_among <= size:
                return permit.granted_among > 0
            self._give_back(task, purpose)
        if pool:
            is_call = pool.kind == CALL_RATE
            since = (
                self._task_store.clock.micros() if is_call else info.create_time.ToMicroseconds()
            )
            rank, permit = rank_micros(since, info.priority), permits[purpose]
            permit.id = self.permits.ask(pool, task, rank)
            permit.pool = pool.name
            if not is_call:
                self._held[task.partition, info.caller_id, info.space] += 1
                self._backlog.take(info.caller_id, info.space)
            self._note_change(task)
        return not pool

    def _give_back(self, task: LiveTask, purpose: str) -> None:
        self._end(task, purpose, self.permits.give_back)

    def _spend(self, task: LiveTask, purpose: str) -> None:
        self._end(task, purpose, self.permits.spend)

    def _end(self, task: LiveTask, purpose: str, how: Callable[[str, Pool], None]) -> None:
        if permit := task.record.permits.get(purpose):
            how(permit.id, Pool.named(permit.pool))
            if not permit.granted_among:
                self._end_hold(task, purpose)
            del task.record.permits[purpose]
            self._note_change(task)

    def _end_hold(self, task: LiveTask, purpose: str) -> None:
        group = task.partition, task.task.caller_id, task.task.space
        if not purpose.startswith(_CALL) and group in self._held:
            self._backlog.give_back(*group[1:])
            self._held[group] -= 1
            if not self._held[group]:
                del self._held[group]

    def _note_change(self, task: LiveTask) -> None:
        awaited = (each for each in task.record.permits.values() if not each.granted_among)
        if permit := next(awaited, None):
            task.task.held_by.CopyFrom(Pool.named(permit.pool).hold)
        else:
            task.task.ClearField("held_by")
        self._task_store.touch(task)

    async def _deliver(self, grants: list[Grant]) -> None:
        epoch = (partitions := self._task_store.partitions).epoch
        task_ids = list({each.task_id for each in grants if each.task_id})
        loaded = await asyncio.gather(*map(self._load, task_ids))
        by_id: dict[Any, LiveTask | None] = dict(zip(task_ids, loaded, strict=True))
        purposes = {
            permit.id: purpose
            for task in filter(None, loaded)
            for purpose, permit in task.record.permits.items()
            if not permit.granted_among
        }
        for grant in grants:
            if epoch != partitions.epoch or grant.partition not in partitions.owned:
                self.permits.look_again()  # A partition has moved, perhaps the task's.
            elif (task := by_id.get(grant.task_id)) and (purpose := purposes.get(grant.id)):
                task.record.permits[purpose].granted_among = grant.pool_size
                self.permits.confirm(grant.id)
                self._end_hold(task, purpose)
                self._note_change(task)
                self._go_on(task, purpose)
            else:
                self.permits.discard(grant)

    def _go_on(self, task: LiveTask, purpose: str) -> None:
        if not purpose.startswith(_CALL):
            if not task.is_stopping:  # Its compensations, if any, will queue it.
                self.admit(task)
        elif not task.record.waits[step := purpose.removeprefix(_CALL)].is_sent:
            self.call_permitted.emit(task, step)

    async def _load(self, task_id: str) -> LiveTask | None:
        with suppress(NotOwner), skipping_bad_row(f"task {task_id}"):
            return await self._task_store.load(task_id)
        return None


def _or_lent(pool: Pool | None, task: LiveTask) -> Pool | None:
    """A task that waits for this one lends it its permit, or each would wait for the other."""
    while pool and task.record.parent_step and task.parent:
        task = task.parent
        permit = task.record.permits.get(LIMIT)
        if permit and Pool.named(permit.pool).lent_by("") == pool:
            return pool.lent_by(task.id)
    return pool
