"""Loads tasks and commits their changes.

Changes are made in memory with no await between them, and all that are waiting share one
transaction, so a change to several tasks is atomic. A commit that meets a full disk or a lock
timeout has written nothing, so its changes wait. If one fails otherwise, memory may be ahead of the
disk for good: the store is marked broken, and the engine restarts from disk as after a crash.
"""

import asyncio
import itertools
import logging
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar, TypeVarTuple

from sqlalchemy import Connection
from sqlalchemy.exc import IntegrityError

from hailwire.cluster.partitions import NotOwner, Partitions
from hailwire.rpc.auth.identity import Identity, grants_of
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.errors import Error, ResourceExhausted, Unauthenticated, Unavailable
from hailwire.services.keys.keyring import Keyring
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.waiting.wait_queue import READ_KINDS, WaitQueue
from hailwire.store.faults import LockTimeout
from hailwire.store.inserts import Inserts
from hailwire.store.store import Store
from hailwire.store.writer import LINGER_SECONDS
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_record_pb2 import TaskRecord, TaskWait

KEPT_IN_MEMORY = 512
RETRY_PAUSE_SECONDS = 0.5

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
_OtherWrite = tuple[Callable[[Connection], Any], Callable[[Any], object] | None]

log = logging.getLogger(__name__)


class TaskStore:
    def __init__(
        self, store: Store, keyring: Keyring, partitions: Partitions, on_inbox: Callable[[], None]
    ) -> None:
        """`on_inbox` is called after each commit that has inbox entries."""
        self._on_inbox = on_inbox
        self.store = store
        self.partitions = partitions
        self.clock = store.clock
        self.keyring = keyring
        self.background = BackgroundTasks()
        self._loop = asyncio.get_running_loop()
        self.broken: asyncio.Future[Error] = self._loop.create_future()
        self.loaded: Hook[LiveTask] = Hook()
        self.duplicate_found: Hook[LiveTask] = Hook()
        """A new task is dropped, since another server has saved its id first."""
        self.tokens_used: Hook[LiveTask, int, int] = Hook()
        self.timer_saved: Hook[int] = Hook()
        """With the time at which the timer is due, in microseconds."""
        # A task stays for as long as a claim, call, child, watcher or uncommitted change holds it.
        self.in_memory: weakref.WeakValueDictionary[str, LiveTask] = weakref.WeakValueDictionary()
        self._latest: deque[LiveTask] = deque(maxlen=KEPT_IN_MEMORY)
        self._loading: dict[str, asyncio.Task[LiveTask | None]] = {}
        self._removals: dict[str, asyncio.Future[None]] = {}
        self._changed: dict[LiveTask, list[JournalEntry]] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._actions: list[Callable[[], object]] = []
        self._other_writes: list[_OtherWrite] = []
        self._last_changes: list[Callable[[], None]] = []
        self._is_flushing = False
        self.is_locked_out = False
        self.retries_commits = True
        """False once the server is stopping, which a full disk or a lock must not hold up."""

    @property
    def is_busy(self) -> bool:
        return self._is_flushing or bool(self._changed or self._loading or self.background.tasks)

    async def load(self, task_id: str, otherwise: tuple[str, str] | None = None) -> LiveTask | None:
        """Raises NotOwner for another server's task.

        `otherwise` is the id and caller's id of a task to look for in the same read.
        """
        if not (task := self.in_memory.get(task_id)):
            if task_id not in self._loading:
                load = self._loading[task_id] = asyncio.create_task(self._load(task_id, otherwise))
                # Its callers may all have hung up by the time that it fails.
                load.add_done_callback(lambda _: load.cancelled() or load.exception())
            task = await asyncio.shield(self._loading[task_id]) or self.in_memory.get(task_id)
        if task is None or task.is_deleted:
            return None
        if task.has_moved or task.partition not in self.partitions.owned:
            raise NotOwner.of(task.partition)
        return task

    def add(self, task: LiveTask) -> None:
        self.in_memory[task.id] = task
        self._latest.append(task)

    def forget(self, task_id: str) -> None:
        if task := self.in_memory.pop(task_id, None):
            task.is_deleted = True
            task.forget_recent()

    @asynccontextmanager
    async def holding_loads(self, task_ids: Collection[str]) -> AsyncIterator[None]:
        """Meanwhile none of them is read from disk, so none can be saved again half removed."""
        begun: tuple[Mapping[str, asyncio.Future[Any]], ...] = self._removals, self._loading
        while busy := {by_id[each] for by_id in begun for each in task_ids if each in by_id}:
            await asyncio.wait(busy)
        over: asyncio.Future[None] = self._loop.create_future()
        self._removals.update(dict.fromkeys(task_ids, over))
        try:
            yield
        finally:
            for each in task_ids:
                self._removals.pop(each, None)
            over.set_result(None)

    def forget_space(self, space: str, partitions: set[int]) -> None:
        for task in list(self.in_memory.values()):
            if task.task.space == space and task.partition in partitions:
                self.forget(task.id)

    async def drop(self, partitions: set[int]) -> None:
        """For partitions that are no longer owned. Returns once their last change is on disk."""
        while any(task.partition in partitions for task in self._changed):
            await self.committed()
        moved = [each for each in self.in_memory.values() if each.partition in partitions]
        for task in moved:
            del self.in_memory[task.id]
            task.has_moved = True
            task.wake_watchers()
        await self.committed()
        for task in moved:  # A slow watcher may hold it, and only its owner hears of an erasure.
            task.forget_recent()

    def touch(self, task: LiveTask, is_urgent: bool = True) -> list[JournalEntry]:
        """Has the record saved with the next commit, which it hastens only if it is urgent."""
        task.require_owned()
        if is_urgent:
            self._flush_soon()
        elif task not in self._changed:
            self._loop.call_later(LINGER_SECONDS, self._flush_soon)
        return self._changed.setdefault(task, [])

    def taint(self, live: LiveTask) -> None:
        if not live.task.is_untrusted:
            live.task.is_untrusted = True
            self.touch(live)

    def cite(self, live: LiveTask, source_ids: Iterable[str]) -> None:
        """They are saved no later than the entries that could quote them."""
        live.unsaved_citations.update(source_ids)

    def append(self, live: LiveTask, entry: JournalEntry, is_urgent: bool = True) -> JournalEntry:
        task = live.task
        now = entry.time
        now.seconds, now.nanos = divmod(self.clock.nanos() // 1000 * 1000, 10**9)
        entry.sequence = task.last_sequence = task.last_sequence + 1
        if entry.kind != kinds.ENTRY_KIND_FINISHED:
            entry.state = _state_of(live)
        if entry.state != task.state:
            task.state = entry.state
            task.update_time.CopyFrom(entry.time)
        if entry.source_ids:
            self.cite(live, (each for each in entry.source_ids if each.isprintable()))
        self.touch(live, is_urgent).append(entry)
        return entry

    def set_timer(self, wait: TaskWait, wait_ms: int) -> None:
        wait.set_micros, wait.due_micros = self.clock.micros(), self.clock.micros_after(wait_ms)

    def committed(self) -> asyncio.Future[None]:
        """Done once every change so far is on disk."""
        self._waiters.append(waiter := self._loop.create_future())
        self._flush_soon()
        return waiter

    def also_write(
        self, write: Callable[[Connection], Any], then: Callable[[Any], object] | None = None
    ) -> None:
        """Runs `write` in the transaction of the changes so far. `then` gets what it returns."""
        self._other_writes.append((write, then))
        self._flush_soon()

    def write_as_owner(
        self,
        partitions: Iterable[int],
        function: Callable[[Connection, *Arguments], Result],
        *arguments: *Arguments,
    ) -> asyncio.Future[Result]:
        """Like `Store.write`. It is on disk before any other server can own these partitions."""
        for partition in partitions:
            self.partitions.require(partition)
        return self.store.write(function, *arguments)

    def before_commit(self, change: Callable[[], None]) -> None:
        self._last_changes.append(change)
        self._flush_soon()

    def after_commit(self, action: Callable[[], object]) -> None:
        self._actions.append(action)
        self._flush_soon()

    async def grown(self, task: LiveTask) -> None:
        """Waits until more of the task is on disk."""
        if not (self.broken.done() or task.has_moved):
            task.watchers.append(watcher := self._loop.create_future())
            try:
                await watcher
            except asyncio.CancelledError:
                task.watchers[:] = [each for each in task.watchers if each is not watcher]
                raise
        task.require_owned()
        if self.broken.done():
            raise Unavailable("the server has lost its place in the database; watch again")

    async def entries(
        self, task: LiveTask, after: int, last: int, only: Collection[int] | None = None
    ) -> list[JournalEntry]:
        """The next page of committed entries, which is empty only if there is none."""
        skipped = after - (task.saved_sequence - len(task.recent))
        if skipped < 0:
            page = await self.store.read(records.entries, task.id, after, last, only)
            task.require_owned()
            return page
        task.require_owned()
        recent = itertools.islice(task.recent, skipped, skipped + last - after)
        return [entry for entry, _ in recent if not only or entry.kind in only]

    async def all_entries(
        self, task: LiveTask, only: Collection[int], after: int = 0
    ) -> list[JournalEntry]:
        """Of these kinds, up to the very last: the caller can act on them before more come."""
        found: list[JournalEntry] = []
        while after < task.task.last_sequence:
            await self.committed()
            last = task.saved_sequence
            while after < last and (page := await self.entries(task, after, last, only)):
                found += page
                after = page[-1].sequence
            if task.is_deleted:
                break
            after = last
        task.require_owned()
        return found

    async def identity_of(self, record: TaskRecord) -> Identity | None:
        try:
            identity = await self.keyring.identify_id(record.task.caller_id)
        except Unauthenticated:
            return None
        return identity.within(map(grants_of, record.bounds))

    def abandon(self, reason: Error) -> None:
        """NotOwner breaks nothing, since the new owner takes the work up from the disk."""
        if not (self.broken.done() or isinstance(reason, NotOwner)):
            self.broken.set_result(reason)
            self.store.disk.note_stall(False)
            self.wake_watchers()

    def wake_watchers(self) -> None:
        for task in list(self.in_memory.values()):
            task.wake_watchers()

    async def _load(self, task_id: str, otherwise: tuple[str, str] | None) -> LiveTask | None:
        try:
            if self._removals and (removal := self._removals.get(task_id)):
                await asyncio.wait([removal])
            while True:
                epoch = self.partitions.epoch
                task = await self._read(task_id, otherwise)
                if epoch == self.partitions.epoch:
                    break
            if task is None or task.id != task_id:
                return task
            self.partitions.require(task.partition)
            self.add(task)
            self.loaded.emit(task)
            return task
        finally:
            del self._loading[task_id]

    async def _read(self, task_id: str, otherwise: tuple[str, str] | None) -> LiveTask | None:
        if (body := await self.store.peek(records.load, task_id, otherwise)) is None:
            return None
        record = TaskRecord.FromString(body)
        if otherwise and record.task.id == otherwise[0]:
            return await self.load(otherwise[0])
        self.partitions.require(records.partition_in(record))
        parent = await self.load(record.task.parent_id) if record.task.parent_id else None
        task = LiveTask(record, parent, await self.identity_of(record))
        task.saved, task.saved_sequence = body, record.task.last_sequence
        if record.queued_sequence:
            task.wait_queue = await self._read_wait_queue(task)
        return task

    async def _read_wait_queue(self, task: LiveTask) -> WaitQueue:
        queue, after = WaitQueue(task.record), task.record.queued_sequence - 1
        while page := await self.entries(task, after, task.saved_sequence, READ_KINDS):
            queue.restore(page)
            after = page[-1].sequence
        return queue

    def _flush_soon(self) -> None:
        if not self._is_flushing:
            self._is_flushing = True
            self._flushing = self._loop.create_task(self._flush())

    async def _flush(self) -> None:
        while (
            self._changed
            or self._waiters
            or self._actions
            or self._last_changes
            or self._other_writes
        ):
            with self._abandoning_on_fault():
                while self._last_changes:
                    self._last_changes.pop()()
            changed, waiters, actions = self._changed, self._waiters, self._actions
            self._changed, self._waiters, self._actions = {}, [], []
            others, self._other_writes = self._other_writes, []
            if (changed or others) and not self.broken.done():
                with self._abandoning_on_fault():
                    if not await self._commit(changed, others):
                        self._other_writes[:0] = others
                        self._put_back(changed, waiters, actions)
                        continue
            for waiter in waiters:
                if waiter.cancelled():
                    continue
                if self.broken.done():
                    waiter.set_exception(Error.from_status(self.broken.result().status))
                else:
                    waiter.set_result(None)
            with self._abandoning_on_fault():
                for action in actions if not self.broken.done() else ():
                    action()
        self._is_flushing = False

    @contextmanager
    def _abandoning_on_fault(self) -> Iterator[None]:
        """A fault may leave memory half changed, and must not end the flush that others await."""
        try:
            yield
        except Exception:
            log.exception("tasks could not be saved")
            self.abandon(Unavailable("tasks could not be saved; the server's log has the cause"))

    def _put_back(
        self,
        changed: dict[LiveTask, list[JournalEntry]],
        waiters: list[asyncio.Future[None]],
        actions: list[Callable[[], object]],
    ) -> None:
        """They go before the changes made since, and share their commit."""
        for task, entries in self._changed.items():
            changed.setdefault(task, []).extend(entries)
        self._changed = changed
        self._waiters[:0] = (each for each in waiters if not each.cancelled())
        self._actions[:0] = actions

    async def _commit(
        self, changed: dict[LiveTask, list[JournalEntry]], others: list[_OtherWrite]
    ) -> bool:
        """False if nothing was written, and the changes are to be committed again."""
        rows, entry_rows, saved, cited, told, labelled = [], [], [], [], [], []
        for task, entries in changed.items():
            if not task.is_deleted:
                rows.append(row := records.row_of(task.record))
                if task.unsaved_citations:
                    cited.extend([(task.id, each) for each in task.unsaved_citations])
                    task.unsaved_citations.clear()
                if task.task.labels:
                    labelled.extend(records.label_rows(task.task, task.saved_task()))
                if task.record.inbox_title:
                    told.extend(records.inbox_rows(task.record, entries))
                new = [(task.id, e.sequence, e.kind, e.SerializeToString()) for e in entries]
                entry_rows += new
                saved.append(
                    (task, row, [(e, len(r[3])) for e, r in zip(entries, new, strict=True)])
                )
        inserts: Inserts = {
            records.TASKS: rows,
            records.JOURNAL: entry_rows,
            records.CITATIONS: cited,
            records.INBOX: told,
            records.LABELS: labelled,
        }
        results: list[object] = []
        try:
            if others:  # Permits are the one thing that tasks of different servers share.
                results = await self.store.write(records.save, inserts, [e for e, _ in others])
            else:
                await self.store.upsert_without_lock(inserts)
        except (Error, IntegrityError) as error:
            for task, *_ in saved:
                task.unsaved_citations.update(each for by, each in cited if by == task.id)
            if isinstance(error, IntegrityError):
                if await self._drop_duplicates(changed):
                    return False
                raise
            if isinstance(error, ResourceExhausted | LockTimeout) and self.retries_commits:
                self.is_locked_out = isinstance(error, LockTimeout)
                self.store.disk.note_stall(not self.is_locked_out)
                await asyncio.sleep(RETRY_PAUSE_SECONDS)
                return False
            self.abandon(error)
        else:
            self.is_locked_out = False
            self.store.disk.note_stall(False)
            if told:
                self._on_inbox()
            for task, (*_, due_micros, body), sized in saved:
                task.note_saved(body, sized)
                if due_micros is not None:
                    self.timer_saved.emit(due_micros)
            for (_, then), result in zip(others, results, strict=True):
                if then:
                    then(result)
        return True

    async def _drop_duplicates(self, tasks: Iterable[LiveTask]) -> bool:
        """Forgets the new tasks whose ids another server has saved first, if there are any.

        One request id with two conversations makes the same id in two partitions.
        """
        new = {each.id: each for each in tasks if not (each.saved or each.is_deleted)}
        taken = await self.store.read(records.partitions_of, [*new])
        for task_id, _ in taken:
            self.duplicate_found.emit(new[task_id])
            self.forget(task_id)
            new[task_id].is_deleted = True  # Even if its partition has moved meanwhile.
        return bool(taken)


def _state_of(live: LiveTask) -> kinds.TaskState.ValueType:
    task = live.task
    if task.state in FINAL_STATES:
        return task.state
    if task.prompts:
        is_sign_in = task.prompts[0].kind == kinds.PROMPT_KIND_SIGN_IN
        return kinds.TASK_STATE_AUTH_REQUIRED if is_sign_in else kinds.TASK_STATE_INPUT_REQUIRED
    return kinds.TASK_STATE_WORKING if live.record.worker_key_id else kinds.TASK_STATE_SUBMITTED
