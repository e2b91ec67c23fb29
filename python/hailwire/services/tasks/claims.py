"""Hands queued tasks to workers. A claim is the fence: once it has ended, it writes nothing."""

import asyncio
import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hailwire.rpc.call import IN_PROCESS, Call
from hailwire.rpc.errors import Aborted, Error, Internal, Unauthenticated, Unavailable
from hailwire.rpc.ids import new_id
from hailwire.services.keys.guard import Guard
from hailwire.services.registry.directory import Directory, Instance
from hailwire.services.tasks.allowances import overdue
from hailwire.services.tasks.inside import Inside
from hailwire.services.tasks.ledger import Ledger
from hailwire.services.tasks.live import LiveTask
from hailwire.services.tasks.queue import TaskQueue, Ticket
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.worker_pb2 import Notice

DEFAULT_CONCURRENCY = 256
MAX_TRIES = 5
MAX_SILENCES = 10


@dataclass(eq=False)
class Worker:
    instance: Instance
    claims: dict[str, "Claim"] = field(default_factory=dict)
    loading_count: int = 0
    suspect_id: str = ""
    notices: deque[Notice] = field(default_factory=deque)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def deposit(self) -> int:
        """The tries that a claim counts in advance, and gets back when it ends.

        A task can kill the server that hosts it, and then nobody is left to count the try.
        Any other task is not to blame for its server's end.
        """
        return int(self.instance.info.wire == IN_PROCESS)

    def tell(self, notice: Notice) -> None:
        self.notices.append(notice)
        self.has_news.set()


@dataclass(slots=True, eq=False)
class Claim:
    id: str
    task: LiveTask
    worker: Worker
    acting_for: str
    is_asked_back: bool = False


class Claims:
    def __init__(self, ledger: Ledger, directory: Directory, guard: Guard) -> None:
        self._ledger = ledger
        self._directory = directory
        self._guard = guard
        self.queue = TaskQueue()
        self.by_id: dict[str, Claim] = {}
        self.fail: Callable[[LiveTask, Error], None]
        self._workers: defaultdict[str, list[Worker]] = defaultdict(list)
        self._is_draining = False
        self._drained = asyncio.Event()
        self._dispatching: dict[str, None] = {}

    def enqueue(self, task: LiveTask) -> None:
        record = task.record
        if not record.ready_micros:
            record.ready_micros, task.task.is_parked = time.time_ns() // 1000, False
            self._ledger.touch(task)
            self.queue.add(record)
            self.dispatch(task.task.agent)

    def dequeue(self, task: LiveTask) -> None:
        """For a task that parks or finishes."""
        task.record.ready_micros = task.record.try_count = task.record.silence_count = 0
        if agent := self.queue.remove(task.id):
            self.dispatch(agent)
        self.end(task)

    def put_back(self, task: LiveTask, costs_try: bool) -> None:
        self.end(task)
        task.record.try_count += costs_try
        self.queue.put_back(task.record)

    def end(self, task: LiveTask) -> None:
        if claim := task.claim:
            task.claim = None
            task.record.try_count = max(0, task.record.try_count - claim.worker.deposit)
            del self.by_id[claim.id], claim.worker.claims[claim.id]
            self._guard.recall(claim.acting_for)
            self.note_progress(task, claim.worker)
            self.dispatch(task.task.agent)
            if self._is_draining and not self.by_id:
                self._drained.set()

    def note_progress(self, task: LiveTask, worker: Worker) -> None:
        if worker.suspect_id == task.id:
            worker.suspect_id = ""
            self.dispatch(task.task.agent)

    def tell(self, task: LiveTask, notice: Notice) -> None:
        """Sends news to the task's worker, if it has one, once the news is on disk."""
        if claim := task.claim:
            notice.claim_id = claim.id
            self._ledger.after_commit(functools.partial(claim.worker.tell, notice))

    def held(self, claim_id: str, call: Call) -> Claim:
        claim = self.by_id.get(claim_id)
        if claim is None or not claim.worker.instance.is_behind(call):
            raise Aborted("this claim has ended; the task has finished or has another worker")
        return claim

    def join(self, worker: Worker) -> None:
        self._workers[worker.instance.card.name].append(worker)
        self.dispatch(worker.instance.card.name)

    def leave(self, worker: Worker) -> None:
        self._workers[worker.instance.card.name].remove(worker)
        is_silent = worker.instance.has_expired
        error = Unavailable(f"its worker {'went silent' if is_silent else 'was lost'}")
        for claim in reversed(list(worker.claims.values())):
            task = claim.task
            task.record.silence_count += is_silent
            self._ledger.append(
                task,
                JournalEntry(kind=kinds.ENTRY_KIND_LOST, payload=kinds.Payload(error=error.status)),
            )
            self.put_back(task, costs_try=not is_silent)  # It may only be asleep.

    def ask_back(self, instance: Instance) -> bool:
        """Asks a process to give its tasks up, and says whether it still has any."""
        workers = [each for each in self._workers[instance.card.name] if each.instance is instance]
        for claim in (claim for worker in workers for claim in worker.claims.values()):
            if not claim.is_asked_back:
                claim.is_asked_back = True
                self.tell(claim.task, Notice(please_yield=True))
        return any(map(_load_of, workers))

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
            self._ledger.before_commit(self._dispatch_all)
        self._dispatching[agent] = None

    def _dispatch_all(self) -> None:
        while self._dispatching:
            agent = next(iter(self._dispatching))
            while self._dispatch_one(agent):
                pass
            del self._dispatching[agent]

    def _dispatch_one(self, agent: str) -> bool:
        workers, entry = self._workers.get(agent), self._directory.entries.get(agent)
        if (
            not workers
            or not entry
            or entry.paused
            or self._is_draining
            or self._ledger.broken.done()
        ):
            return False
        if sum(map(_load_of, workers)) >= (entry.card.task_concurrency or DEFAULT_CONCURRENCY):
            return False
        for worker in sorted(workers, key=_load_of):
            if worker.instance in entry.instances and (ticket := self._ticket_for(worker)):
                workers.remove(worker)
                workers.append(worker)
                if task := self._ledger.in_memory.get(ticket.task_id):
                    self._grant(task, worker)
                else:
                    worker.loading_count += 1
                    self._ledger.chores.start(self._load_and_grant(ticket, worker))
                return True
        return False

    def _ticket_for(self, worker: Worker) -> Ticket | None:
        agent, spaces = worker.instance.card.name, worker.instance.identity.spaces
        if not worker.suspect_id and (ticket := self.queue.take(agent, spaces, is_suspect=True)):
            worker.suspect_id = ticket.task_id
            return ticket
        return self.queue.take(agent, spaces, is_suspect=False)

    async def _load_and_grant(self, ticket: Ticket, worker: Worker) -> None:
        try:
            task = await self._ledger.load(ticket.task_id)
        except Error as error:
            self._ledger.abandon(error)
            return
        worker.loading_count -= 1
        if (
            task
            and not ticket.is_void
            and worker in self._workers[ticket.agent]
            and not self._is_draining
        ):
            self._grant(task, worker)
        else:
            worker.suspect_id = "" if worker.suspect_id == ticket.task_id else worker.suspect_id
            self.queue.put_back_ticket(ticket.task_id, ticket.is_suspect)
        self.dispatch(ticket.agent)

    def _grant(self, task: LiveTask, worker: Worker) -> None:
        record, agent = task.record, worker.instance.identity
        if refusal := self._refusal(task):
            self.note_progress(task, worker)
            self.fail(task, refusal)
            return
        assert task.identity is not None
        record.try_count += worker.deposit
        record.worker_key_id = agent.key_id
        inside = task.identity.inside(Inside(self._ledger, task))
        claim = Claim(
            new_id(), task, worker, self._guard.lend(inside, task.task.space, agent.key_id)
        )
        task.claim = self.by_id[claim.id] = worker.claims[claim.id] = claim
        self._ledger.append(task, JournalEntry(kind=kinds.ENTRY_KIND_CLAIMED, actor=agent.name))
        notice = Notice(claim_id=claim.id)
        notice.claim.task.CopyFrom(task.task)
        notice.claim.acting_for = claim.acting_for
        if record.traceparent:
            notice.claim.traceparent = record.traceparent

        def announce() -> None:
            if len(task.recent) == task.saved_sequence:
                notice.claim.entries.extend(entry for entry, _ in task.recent)
            worker.tell(notice)

        self._ledger.after_commit(announce)

    def _refusal(self, task: LiveTask) -> Error | None:
        record = task.record
        if task.identity is None or task.task.caller_id in self._ledger.keyring.revoked_ids:
            return Unauthenticated(
                f"task {task.id} acts for the key {task.task.caller!r}, which has been revoked"
            )
        if record.try_count >= MAX_TRIES:
            return Internal(f"task {task.id} lost its worker {MAX_TRIES} times with no progress")
        if record.silence_count >= MAX_SILENCES:
            return Internal(
                f"task {task.id} froze its worker {MAX_SILENCES} times with no progress"
            )
        return overdue(task)


def _load_of(worker: Worker) -> int:
    return len(worker.claims) + worker.loading_count
