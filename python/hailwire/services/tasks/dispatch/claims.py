"""Hands queued tasks to workers. A claim is the fence: once it has ended, it writes nothing."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterable

from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.errors import Aborted, Error, Internal, Unauthenticated, Unavailable
from hailwire.rpc.ids import new_id
from hailwire.services.keys.guard import Guard
from hailwire.services.registry.directory import Deployment, Directory, Instance
from hailwire.services.tasks.allowances import overdue
from hailwire.services.tasks.calling_task import CallingTask
from hailwire.services.tasks.dispatch.kept_claims import KeptClaims
from hailwire.services.tasks.dispatch.queue import QueueEntry, TaskQueue
from hailwire.services.tasks.dispatch.workers import Claim, Worker
from hailwire.services.tasks.flow_control.admission import Admission
from hailwire.services.tasks.flow_control.slots import Slots
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.worker_pb2 import Notice

DEFAULT_CONCURRENCY = 256
MAX_TRIES = 5
MAX_SILENCES = 10
# Another server's worker gets a task only once this one's are running so many more.
REMOTE_HANDICAP = 64


class Claims:
    def __init__(
        self, task_store: TaskStore, directory: Directory, guard: Guard, peers: Peers
    ) -> None:
        self._peers = peers
        self._task_store = task_store
        self._directory = directory
        self._guard = guard
        self.queue = TaskQueue(task_store.partitions)
        self.admission = Admission(task_store, directory, peers, self.enqueue, self.queue.shares)
        self._slots = Slots(
            self.admission.permits, peers.server_id, task_store.clock, self.dispatch, self._load_at
        )
        self.by_id: dict[str, Claim] = {}
        self.kept = KeptClaims(task_store)
        self.refused: Hook[LiveTask, Error] = Hook()
        """The task may not run, and must fail with this error."""
        self.stopping_released: Hook[LiveTask] = Hook()
        """A task that is stopping no longer has a worker to wait for."""
        self._workers: defaultdict[str, list[Worker]] = defaultdict(list)
        """By the id of their deployment."""
        self._is_draining = False
        self._drained = asyncio.Event()
        self._dispatching: dict[str, None] = {}

    def enqueue(self, task: LiveTask) -> None:
        record = task.record
        if not record.ready_micros:
            record.ready_micros = self._ready_time(task)
            record.wake_micros, task.task.is_parked = 0, False
            self._task_store.touch(task)
            # If the partition has moved, its next owner queues the task.
            if task.partition in self._task_store.partitions.owned:
                self.queue.add(record)
            self.dispatch(task.task.agent)

    def _ready_time(self, task: LiveTask) -> int:
        """A conversation's order is rebuilt from these, whichever servers' clocks gave them."""
        previous = task.task.previous_id and self._task_store.in_memory.get(task.task.previous_id)
        if previous and previous.record.ready_micros:
            return previous.record.ready_micros
        return max(self._task_store.clock.micros(), self.queue.last_ready_micros(task.task) + 1)

    def dequeue(self, task: LiveTask) -> None:
        """For a task that parks or finishes."""
        task.record.ready_micros = task.record.try_count = task.record.silence_count = 0
        task.was_interrupted = False
        if agent := self.queue.remove(task.id):
            self.dispatch(agent)
        self.end(task)

    def put_back(self, task: LiveTask, costs_try: bool) -> None:
        if task.is_stopping:
            self.dequeue(task)
            self.stopping_released.emit(task)
        else:
            self.end(task)
            task.record.try_count += costs_try
            self.queue.put_back(task.record)

    def interrupt(self, task: LiveTask, reason: Error) -> None:
        """Has the worker stop the task. Its claim lasts until then only if it will say when."""
        if task.claim and task.claim.worker.offer.can_stop_in_order:
            task.claim.may_be_kept = False
            self._guard.recall(task.claim.acting_for)
            self.tell(task, Notice(please_stop=True))
        else:
            self.revoke(task, reason)

    def revoke(self, task: LiveTask, reason: Error) -> None:
        self.kept.drop(task.id)
        self.tell(task, Notice(revoked=reason.status))
        self.dequeue(task)

    def require_replay(self, task_id: str) -> None:
        """After an erasure, so that a waiting handler does not go on with what it had read."""
        self.kept.drop(task_id)
        if (task := self._task_store.in_memory.get(task_id)) and task.claim:
            task.claim.may_be_kept = False

    def end(self, task: LiveTask) -> None:
        if claim := task.claim:
            task.claim = None
            task.record.try_count = max(0, task.record.try_count - claim.deposit)
            del self.by_id[claim.id], claim.worker.claims[claim.id]
            self._guard.recall(claim.acting_for)
            self.note_progress(task, claim.worker)
            self.dispatch(task.task.agent)
            if self._is_draining and not self.by_id:
                self._drained.set()

    def note_progress(self, task: LiveTask, worker: Worker) -> None:
        if worker.poison_task_id == task.id:
            worker.poison_task_id = ""
            self.dispatch(task.task.agent)

    def tell(self, task: LiveTask, notice: Notice) -> None:
        """Sends a notice to the task's worker, if it has one, once what it reports is on disk."""
        if claim := task.claim or self.kept.by_task.get(task.id):
            notice.claim_id = claim.id
            self._task_store.after_commit(functools.partial(claim.worker.tell, notice))

    def held(self, claim_id: str, call: Call) -> Claim:
        claim = self.by_id.get(claim_id)
        if claim is None or not claim.worker.instance.is_behind(call):
            raise Aborted("this claim has ended; the task has finished or has another worker")
        return claim

    def join(self, worker: Worker) -> None:
        self._workers[worker.instance.deployment.id].append(worker)
        self.dispatch(worker.instance.card.name)

    def leave(self, worker: Worker) -> None:
        self._workers[worker.instance.deployment.id].remove(worker)
        self.kept.forget(worker)
        is_silent = worker.instance.has_expired
        # Its server has gone, which only a task that ran code inside that server can have caused.
        link = worker.instance.link
        is_cut_off = bool(link and link.closed.done() and not worker.instance.is_hosted)
        error = Unavailable(f"its worker {'went silent' if is_silent else 'was lost'}")
        for claim in reversed(list(worker.claims.values())):
            task = claim.task
            is_bystander = is_cut_off and not claim.has_called_hosted_agent
            task.record.silence_count += is_silent
            self._task_store.append(
                task,
                JournalEntry(kind=kinds.ENTRY_KIND_LOST, payload=kinds.Payload(error=error.status)),
            )
            self.put_back(task, costs_try=not (is_silent or is_bystander))  # It may only be asleep.

    def drain_instance(self, instance: Instance) -> bool:
        """Asks a process to give its tasks up, and says whether it still has any."""
        workers = [
            each for each in self._workers[instance.deployment.id] if each.instance is instance
        ]
        self._ask_to_yield(claim for worker in workers for claim in worker.claims.values())
        return any(map(_load_of, workers))

    def drain_outgoing(self) -> None:
        outgoing = self._task_store.partitions.outgoing
        self._ask_to_yield(each for each in self.by_id.values() if each.task.partition in outgoing)

    def resume_paused(self) -> None:
        for agent in self.queue.resume():
            self.dispatch(agent)

    def drop(self, partitions: set[int]) -> None:
        reason = Unavailable("its server had to hand it over")
        for task in [e.task for e in self.by_id.values() if e.task.partition in partitions]:
            self.tell(task, Notice(revoked=reason.status))
            lost = JournalEntry(
                kind=kinds.ENTRY_KIND_LOST, payload=kinds.Payload(error=reason.status)
            )
            self._task_store.append(task, lost)
            self.put_back(task, costs_try=False)
        for kept in [each for each in self.kept.by_task.values() if each.partition in partitions]:
            self.kept.drop(kept.task_id)
        self.queue.drop(partitions)

    def _ask_to_yield(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if not claim.is_asked_back:
                claim.is_asked_back = True
                self.tell(claim.task, Notice(please_yield=True))

    async def drain(self, grace_seconds: float) -> None:
        self._is_draining = True
        for claim in self.by_id.values():
            self.tell(claim.task, Notice(please_yield=True))
        if self.by_id:
            waiting = asyncio.ensure_future(self._drained.wait())
            await asyncio.wait([waiting], timeout=grace_seconds)
            waiting.cancel()

    def dispatch(self, agent: str) -> None:
        """Runs before the next commit, but not in the middle of the change that called for it."""
        if not self._dispatching:
            self._task_store.before_commit(self._dispatch_all)
        self._dispatching[agent] = None

    def _dispatch_all(self) -> None:
        while self._dispatching:
            agent = next(iter(self._dispatching))
            while [each for each in self._directory.named(agent) if self._dispatch_one(each)]:
                pass
            del self._dispatching[agent]
            self._slots.give_back_spare(agent)

    def _load_at(self, deployment_id: str) -> int:
        return sum(map(_load_of, self._workers[deployment_id]))

    def _dispatch_one(self, deployment: Deployment) -> bool:
        workers, most = self._workers.get(deployment.id), deployment.card.task_concurrency
        if not workers or deployment.paused or self._is_draining or self._task_store.broken.done():
            return False
        if (room := (most or DEFAULT_CONCURRENCY) - self._load_at(deployment.id)) <= 0:
            return False
        if (needs_slot := most and self._peers.is_shared) and not self._slots.has_free(deployment):
            self._slots.want(deployment, self._runnable_count(deployment, room))
            return False
        for worker in sorted(workers, key=_rank_of):
            if worker.instance in deployment.instances and (queued := self._next_for(worker)):
                if needs_slot:
                    self._slots.use(deployment)
                worker = self._worker_with_handler(queued, deployment) or worker
                workers.remove(worker)
                workers.append(worker)
                if task := self._task_store.in_memory.get(queued.task_id):
                    self._grant(task, worker)
                else:
                    worker.loading_count += 1
                    self._task_store.background.start(self._load_and_grant(queued, worker))
                return True
        return False

    def _worker_with_handler(self, queued: QueueEntry, deployment: Deployment) -> Worker | None:
        kept = self.kept.by_task.get(queued.task_id)
        if kept and not (kept.is_stalled or queued.is_poison):
            return kept.worker if kept.worker.instance in deployment.instances else None
        return None

    def _is_for(self, deployment: Deployment, space: str, deployment_id: str) -> bool:
        return self._directory.resolve(deployment.card.name, space, deployment_id) is deployment

    def _runnable_count(self, deployment: Deployment, most: int) -> int:
        agent, is_ours = deployment.card.name, functools.partial(self._is_for, deployment)
        able = [e for e in self._workers[deployment.id] if e.instance in deployment.instances]
        most_poison = min(most, sum(not each.poison_task_id for each in able))
        poison_count = self.queue.count(agent, is_ours, True, most_poison)
        return (
            poison_count + self.queue.count(agent, is_ours, False, most - poison_count)
            if able
            else 0
        )

    def _next_for(self, worker: Worker) -> QueueEntry | None:
        agent = worker.instance.card.name
        is_ours = functools.partial(self._is_for, worker.instance.deployment)
        if not worker.poison_task_id and (
            queued := self.queue.take(agent, is_ours, is_poison=True)
        ):
            worker.poison_task_id = queued.task_id
            return queued
        return self.queue.take(agent, is_ours, is_poison=False)

    async def _load_and_grant(self, queued: QueueEntry, worker: Worker) -> None:
        try:
            task = await self._task_store.load(queued.task_id)
        except Error as error:
            self._task_store.abandon(error)
            task = None
        worker.loading_count -= 1
        if (
            task
            and not queued.is_void
            and worker in self._workers[worker.instance.deployment.id]
            and not (self._is_draining or queued.partition in self._task_store.partitions.outgoing)
        ):
            self._grant(task, worker)
        else:
            worker.poison_task_id = (
                "" if worker.poison_task_id == queued.task_id else worker.poison_task_id
            )
            if not queued.is_void:  # Otherwise the task may have another by now.
                self.queue.put_back_id(queued.task_id, queued.is_poison)
        self.dispatch(queued.agent)

    def _grant(self, task: LiveTask, worker: Worker) -> None:
        record, agent = task.record, worker.instance.identity
        if refusal := self._refusal(task):
            self.note_progress(task, worker)
            self.refused.emit(task, refusal)
            return
        is_limited = (
            task.task.handler in worker.instance.deployment.limited_handlers or record.permits
        )
        if is_limited and not self.admission.may_claim(task):
            self.note_progress(task, worker)
            self.dequeue(task)
            self._task_store.touch(task)
            return
        assert task.identity is not None
        record.try_count += worker.deposit
        record.worker_key_id = agent.key_id
        # This process may have another card than the task began with. The stricter one counts.
        task.task.deployment_id = worker.instance.deployment.id
        task.task.is_model_driven |= worker.instance.card.is_model_driven
        if worker.instance.card.is_untrusted:
            self._task_store.taint(task)
        identity = task.identity.inside(CallingTask(self._task_store, task))
        acting_for = self._guard.delegate(identity, task.task.space, agent.key_id)
        # A claim's id names its server, to which the others forward what the worker writes.
        kept_id = self.kept.take(task.id, worker)
        claim_id = kept_id or new_id() + self._peers.server_id
        claim = Claim(claim_id, task, worker, acting_for, worker.deposit)
        task.claim = self.by_id[claim.id] = worker.claims[claim.id] = claim
        self._task_store.append(task, JournalEntry(kind=kinds.ENTRY_KIND_CLAIMED, actor=agent.name))
        notice = Notice(claim_id=claim.id)
        notice.claim.task.CopyFrom(task.task)
        notice.claim.acting_for = claim.acting_for
        if record.traceparent:
            notice.claim.traceparent = record.traceparent

        def announce() -> None:
            if task.is_deleted:
                return
            if not kept_id and len(task.recent) == task.saved_sequence:
                notice.claim.entries.extend(entry for entry, _ in task.recent)
            worker.tell(notice)

        self._task_store.after_commit(announce)

    def _refusal(self, task: LiveTask) -> Error | None:
        record = task.record
        if task.identity is None or task.task.caller_id in self._task_store.keyring.revoked_ids:
            return Unauthenticated(
                f"task {task.id} acts for the key {task.task.caller!r}, which has been revoked"
            )
        if record.try_count >= MAX_TRIES:
            return Internal(f"task {task.id} lost its worker {MAX_TRIES} times with no progress")
        if record.silence_count >= MAX_SILENCES:
            return Internal(
                f"task {task.id} froze its worker {MAX_SILENCES} times with no progress"
            )
        return overdue(task, self._task_store.clock)


def _load_of(worker: Worker) -> int:
    return len(worker.claims) + worker.loading_count


def _rank_of(worker: Worker) -> int:
    return _load_of(worker) + (REMOTE_HANDICAP if worker.instance.link else 0)
