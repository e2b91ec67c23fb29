"""Writes one claim's entries in order, while the handler runs on."""

import asyncio
from collections import deque
from collections.abc import Callable

from hailwire.rpc.call import Call, Peer
from hailwire.rpc.errors import Error
from hailwire.rpc.limits import check_content_size
from hailwire.rpc.method import method_at
from hailwire.rpc.rules import check_rules
from hailwire.v1.journal_pb2 import ENTRY_KIND_RESULT, JournalEntry
from hailwire.v1.worker_pb2 import AppendJournalRequest

APPEND_JOURNAL = method_at("/hailwire.v1.WorkerService/AppendJournal")
BATCH_BYTES = 1024 * 1024
BATCH_ENTRIES = 1000
# An entry that nothing waits for lingers this long, in case it can share a commit.
LINGER_SECONDS = 0.002


class JournalWriter:
    def __init__(
        self, peer: Peer, claim_id: str, task_id: str, on_failure: Callable[[Error], None]
    ) -> None:
        self._peer = peer
        self._claim_id = claim_id
        self._task_id = task_id
        self._on_failure = on_failure
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[tuple[JournalEntry, int]] = deque()
        self._waiting_bytes = 0
        self._added_count = self._committed_count = self._last_result_count = 0
        self._waiters: deque[tuple[int, asyncio.Future[bool]]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._sending: asyncio.Task[None] | None = None
        self.has_failed = False

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes > BATCH_BYTES or len(self._waiting) > BATCH_ENTRIES

    @property
    def has_unsaved_result(self) -> bool:
        return self._committed_count < self._last_result_count

    def check(self, entry: JournalEntry, what: str) -> None:
        """Raises what would make the server refuse the entry, and all that share its call."""
        check_content_size(entry.ByteSize(), f"{what} of task {self._task_id}")
        check_rules(entry)

    def add(self, entry: JournalEntry, is_urgent: bool = False) -> None:
        self._waiting.append((entry, size := entry.ByteSize()))
        self._waiting_bytes += size
        self._added_count += 1
        if entry.kind == ENTRY_KIND_RESULT:
            self._last_result_count = self._added_count
        if is_urgent:
            self._send_soon()
        elif not self._timer and not self._sending:
            self._timer = self._loop.call_later(LINGER_SECONDS, self._send_soon)

    def committed(self) -> asyncio.Future[bool]:
        """True once all that has been added is on disk; False if it never will be."""
        waiter: asyncio.Future[bool] = self._loop.create_future()
        self._waiters.append((self._added_count, waiter))
        self._send_soon()
        return waiter

    def _send_soon(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._sending = self._sending or self._loop.create_task(self._send())

    async def _send(self) -> None:
        while self._waiting and not self.has_failed:
            request = self._next_request()
            try:
                await self._peer.dispatch(request, Call(APPEND_JOURNAL))
                self._committed_count += len(request.entries)
            except Error as error:
                self.has_failed = True
                self._on_failure(error)
            self._tell_waiters()
        self._tell_waiters()
        self._sending = None

    def _next_request(self) -> AppendJournalRequest:
        entries: list[JournalEntry] = []
        room = BATCH_BYTES
        while self._waiting and len(entries) < BATCH_ENTRIES:
            entry, size = self._waiting[0]
            if (room := room - size) < 0 and entries:
                break
            self._waiting.popleft()
            self._waiting_bytes -= size
            entries.append(entry)
        return AppendJournalRequest(claim_id=self._claim_id, entries=entries)

    def _tell_waiters(self) -> None:
        while self._waiters and (self.has_failed or self._waiters[0][0] <= self._committed_count):
            count, waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(count <= self._committed_count)
