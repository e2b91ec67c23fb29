"""A task while it is in memory. Its record may be ahead of the disk; the rest never is."""

import asyncio
from collections import deque
from collections.abc import Iterator
from typing import Any

from hailwire.cluster.partitions import NotOwner
from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.content import FINAL_STATES
from hailwire.services.tasks.storage.records import partition_in
from hailwire.services.tasks.waiting.wait_queue import WaitQueue
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_pb2 import Task
from hailwire.v1.task_record_pb2 import TaskRecord

RECENT_ENTRIES = 512
RECENT_BYTES = 32 * 1024


class LiveTask:
    __slots__ = (
        *("__weakref__", "_recent_bytes", "_root", "calls", "claim", "id", "identity"),
        *("is_deleted", "parent", "recent", "record", "saved", "saved_sequence", "task"),
        *("steps_with_effects", "unsaved_citations", "watchers", "erasure_count", "wait_queue"),
        *("partition", "has_moved", "was_interrupted"),
    )

    def __init__(
        self, record: TaskRecord, parent: "LiveTask | None", identity: Identity | None
    ) -> None:
        self.record = record
        self.task = record.task
        self.id = record.task.id
        self.partition = partition_in(record)
        self.has_moved = False
        """Its partition has left this server, so this copy must not change."""
        self.was_interrupted = False
        """It may have been running when its last server stopped, and may have caused that."""
        self.parent = parent
        self._root = parent.root if parent and record.parent_step else None
        self.identity = identity
        """The caller's, within the record's bounds. None if that key has been revoked."""
        self.claim: Any = None
        self.calls: dict[str, asyncio.Task[None]] = {}
        self.steps_with_effects: set[str] = set()
        """Those of its calls in flight that may change something."""
        self.wait_queue: WaitQueue | None = None
        """Only a task that has had very many waits at once has one."""
        self.is_deleted = False
        self.unsaved_citations: set[str] = set()
        self.saved = b""
        self.saved_sequence = 0
        self.recent: deque[tuple[JournalEntry, int]] = deque()
        self._recent_bytes = 0
        self.erasure_count = 0
        self.watchers: list[asyncio.Future[None]] = []

    @property
    def root(self) -> "LiveTask":
        return self._root or self

    @property
    def is_finished(self) -> bool:
        return self.task.state in FINAL_STATES

    @property
    def has_unsaved_entries(self) -> bool:
        return self.saved_sequence < self.task.last_sequence

    @property
    def is_stopping(self) -> bool:
        """Its end is decided, but what follows has to wait for the work that is running."""
        return self.record.HasField("pending_end")

    @property
    def is_restarting(self) -> bool:
        return self.record.pending_end.is_restart

    @property
    def acts_after_stopping(self) -> bool:
        """A clean-up or a compensation follows, so what is running must end first."""
        return self.record.needs_clean_up or self.record.has_undo

    def require_owned(self) -> None:
        if self.has_moved:
            raise NotOwner.of(self.partition)

    def is_waiting_for(self, step: str) -> bool:
        return step in self.record.waits or bool(self.wait_queue and self.wait_queue.has(step))

    def lineage(self) -> Iterator["LiveTask"]:
        task: LiveTask | None = self
        while task:
            yield task
            task = task.parent

    def worker_key_ids(self) -> set[str]:
        """These keys have no say in what it may do."""
        return {each.record.worker_key_id for each in self.lineage()}

    def saved_task(self) -> Task:
        return TaskRecord.FromString(self.saved).task

    def note_saved(self, body: bytes, entries: list[tuple[JournalEntry, int]]) -> None:
        self.saved = body
        self.saved_sequence += len(entries)
        self.recent += entries
        self._recent_bytes += sum(size for _, size in entries)
        while len(self.recent) > RECENT_ENTRIES or self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= self.recent.popleft()[1]
        self.wake_watchers()

    def forget_recent(self) -> None:
        self.erasure_count += 1
        self.recent.clear()
        self._recent_bytes = 0

    def wake_watchers(self) -> None:
        while self.watchers:
            if not (watcher := self.watchers.pop()).done():
                watcher.set_result(None)
