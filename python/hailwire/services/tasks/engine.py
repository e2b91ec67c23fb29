"""Puts the parts of the task engine together. Code outside this package uses `api.py`."""

import asyncio
import functools
from collections.abc import Callable, Iterable
from contextlib import suppress

from hailwire.cluster.partitions import NotOwner
from hailwire.cluster.peers import Peers
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.errors import Aborted, Error, NotFound, Unavailable
from hailwire.rpc.router import Router
from hailwire.services.keys.guard import Guard
from hailwire.services.keys.keyring import Keyring
from hailwire.services.registry.directory import Deployment, Directory
from hailwire.services.tasks.deletion import removal, task_trees
from hailwire.services.tasks.dispatch.claims import Claims
from hailwire.services.tasks.dispatch.worker_entries import WorkerEntries
from hailwire.services.tasks.flow_control.deadlocks import break_deadlocks
from hailwire.services.tasks.human_input.approval_gate import ApprovalGate
from hailwire.services.tasks.human_input.policy import Policy
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.rerunning.reruns import Reruns
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.task_store import RETRY_PAUSE_SECONDS, TaskStore
from hailwire.services.tasks.waiting.signals import Signals
from hailwire.services.tasks.waiting.timers import Timers
from hailwire.services.tasks.waiting.tool_calls import Calls
from hailwire.services.tasks.waiting.waits import Waits
from hailwire.services.tools.service import ToolService
from hailwire.store.bad_rows import skipping_bad_row
from hailwire.store.store import Store
from hailwire.v1.task_pb2 import Task
from hailwire.v1.task_record_pb2 import TaskRecord


class Engine:
    def __init__(
        self,
        store: Store,
        keyring: Keyring,
        guard: Guard,
        directory: Directory,
        tools: ToolService,
        router: Router,
        policy: Policy,
        peers: Peers,
        on_inbox: Callable[[], None],
    ) -> None:
        self._directory = directory
        self.is_shared = peers.is_shared
        self.loops = BackgroundTasks()
        self.task_store = task_store = TaskStore(store, keyring, peers.partitions, on_inbox)
        self.claims = Claims(task_store, directory, guard, peers)
        self.admission, self._permits = self.claims.admission, self.claims.admission.permits
        self.lifecycle = Lifecycle(task_store, self.claims, directory, tools.own_grants)
        self.policy = policy
        approval_gate = ApprovalGate(task_store, self.lifecycle, policy)
        self.calls = Calls(task_store, self.lifecycle, approval_gate, self.admission, tools, router)
        self.signals = Signals(task_store, self.lifecycle)
        self.reruns = Reruns(task_store, self.lifecycle, tools)
        self.waits = Waits(task_store, self.lifecycle, self.calls, self.signals, self.reruns)
        self.worker_entries = WorkerEntries(
            task_store, self.claims, self.lifecycle, self.calls, self.waits
        )
        self.timers = Timers(task_store, self.lifecycle, self.calls, self._permits)
        task_store.loaded.add(self._resume)
        task_store.timer_saved.add(self.timers.alarm.note)
        task_store.duplicate_found.add(self._withdraw)
        task_store.tokens_used.add(self.worker_entries.charge_for_model)

    async def recover(self) -> None:
        await self._queue(self.task_store.partitions.of_tasks)
        await self._permits.recover()
        self._directory.changed.add(self._permits.note_cards)
        self._directory.changed.add(self.claims.dispatch)
        checking = functools.partial(
            break_deadlocks, self.task_store, self.admission, self.lifecycle
        )
        self.loops.start(Supervisor("deadlocks", "deadlocks are not being found").run(checking))

    async def run(self, on_working: Callable[[], None]) -> None:
        """Does what no request prompts. After a failure it only needs starting again."""
        await self._resume_all(self.task_store.partitions.of_tasks)
        await self.timers.alarm.run(on_working)

    async def take(self, partitions: set[int]) -> None:
        """Queues their tasks first, or a new task could overtake others of its conversation."""
        agents = await self._queue(partitions)
        self.task_store.partitions.add(partitions)
        for agent in agents:
            self.claims.dispatch(agent)

        async def resume() -> None:
            await self._resume_all(partitions)
            self.timers.alarm.was_set_back = True
            self.timers.alarm.note(0)
            self._permits.look_again()
            await self._try_missed_code(partitions)

        self.loops.start(Supervisor("timers", "tasks that have moved here are held up").run(resume))

    def drain_outgoing(self) -> None:
        self.claims.drain_outgoing()

    def resume_staying(self) -> None:
        self.claims.resume_paused()
        self.calls.resume_paused()

    def busy_partitions(self) -> set[int]:
        return {
            each.partition
            for each in self.task_store.in_memory.values()
            if each.claim or each.calls
        }

    async def drop(self, partitions: set[int]) -> None:
        self.task_store.partitions.remove(partitions)
        self.claims.drop(partitions)
        for task in [e for e in self.task_store.in_memory.values() if e.partition in partitions]:
            self.calls.cut_off(task)
        await self.task_store.drop(partitions)
        self.admission.forget_held(partitions)
        self.waits.drop_moved()
        self.calls.resume_paused()

    async def try_new_code(self, deployment: Deployment) -> None:
        agent, resolve, task_store = deployment.card.name, self._directory.resolve, self.task_store
        partitions = task_store.partitions.of_tasks
        for record in await task_store.store.read(
            records.with_startup_action, partitions, records.AWAIT_CODE, agent
        ):
            if resolve(agent, record.task.space, record.task.deployment_id) is deployment:
                await self._try_code_again(record.task.id)

    async def _try_missed_code(self, partitions: set[int]) -> None:
        """A process may have joined while these partitions were between owners."""
        store = self.task_store.store
        for record in await store.read(records.with_startup_action, partitions, records.AWAIT_CODE):
            task, stall_micros = record.task, record.task.update_time.ToMicroseconds()
            found = self._directory.resolve(task.agent, task.space, task.deployment_id)
            joins = (
                (e.info.register_time.ToMicroseconds() for e in found.instances) if found else ()
            )
            if max(joins, default=0) > stall_micros:
                await self._try_code_again(task.id)

    async def _try_code_again(self, task_id: str) -> None:
        with suppress(NotOwner), skipping_bad_row(f"task {task_id}"):
            if task := await self.task_store.load(task_id):
                self.lifecycle.try_code_again(task)

    async def _queue(self, partitions: set[int]) -> set[str]:
        await self.admission.count_held(partitions)
        ready = await self.task_store.store.read(
            records.with_startup_action, partitions, records.RUN
        )
        resumed = await self.task_store.store.read(
            records.with_startup_action, partitions, records.RESUME
        )
        restarting = [each for each in resumed if each.pending_end.is_restart]
        for record in restarting + sorted(ready, key=lambda each: each.ready_micros):
            self.claims.queue.add(record)
        return {each.task.agent for each in ready}

    async def _resume_all(self, partitions: set[int]) -> None:
        for record in await self.task_store.store.read(
            records.with_startup_action, partitions, records.RESUME
        ):
            with suppress(NotOwner), skipping_bad_row(f"task {record.task.id}"):
                await self.task_store.load(record.task.id)

    def note_erasure(self, task_ids: Iterable[str]) -> None:
        """Drops what the server and waiting handlers hold in memory of these tasks' content."""
        for task_id in task_ids:
            self.claims.require_replay(task_id)
            if task := self.task_store.in_memory.get(task_id):
                task.forget_recent()

    async def remove(self, task: LiveTask) -> None:
        if closing := self.lifecycle.close(task):
            await closing
        # Not otherwise, since other tasks' changes may be waiting for the space that this frees.
        if task.saved_task().state not in FINAL_STATES:
            await self.task_store.committed()
        trees = await self.task_store.store.read(task_trees.delegated_trees, [task.id])
        task_trees.require_finished(trees)
        if len(await removal.remove(self.task_store, trees)) < len(trees):
            raise Aborted(f"task {task.id} or one below it has just changed; try again")

    async def once_ended(self, task: LiveTask) -> Task:
        """For a task that was stopped here. If it moves, stopping it again might be refused."""
        with suppress(NotOwner):
            await self.lifecycle.ended(task)
        await self.task_store.committed()
        saved = task.saved_task()
        while task.has_moved and not (saved.state in FINAL_STATES or saved.is_undoing):
            await asyncio.sleep(RETRY_PAUSE_SECONDS)
            if (body := await self.task_store.store.read(records.load, task.id)) is None:
                raise NotFound(f"task {task.id} has been deleted")
            saved = TaskRecord.FromString(body).task
        return saved

    async def drain(self, grace_seconds: float) -> None:
        """Lets running steps and calls finish, so that stopping leaves no outcome unknown."""
        self.calls.is_draining = True
        self.task_store.wake_watchers()
        await asyncio.gather(
            self.claims.drain(grace_seconds), self.calls.running.wait(grace_seconds)
        )
        self.task_store.retries_commits = False

    async def close(self) -> None:
        self._directory.changed.discard(self._permits.note_cards)
        self._directory.changed.discard(self.claims.dispatch)
        self.task_store.retries_commits = False
        with suppress(Error):
            await self.task_store.committed()
        self.task_store.abandon(Unavailable("the server is shutting down"))
        await self.loops.cancel()
        await self.calls.running.cancel()
        await self.task_store.background.cancel()

    def _withdraw(self, task: LiveTask) -> None:
        self.claims.dequeue(task)
        with suppress(NotOwner):  # Its permit has been given back by then.
            self.admission.release(task)

    def _resume(self, task: LiveTask) -> None:
        task.was_interrupted = bool(task.record.ready_micros and task.record.worker_key_id)
        if task.is_stopping and not task.is_restarting:
            self.claims.dequeue(task)  # Its claim may have ended with its server.
        self.calls.resume(task)
        self.signals.resume(task)
        self.waits.resume(task)
        self.reruns.resume(task)
        self.lifecycle.close(task)
        self.lifecycle.finish_stopping(task)
