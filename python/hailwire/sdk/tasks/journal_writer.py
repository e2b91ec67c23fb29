"""Writes one claim's entries in order, while the handler runs on."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextvars import copy_context

from hailwire.rpc.call import Call, Peer
from hailwire.rpc.errors import Error, retry_seconds_of
from hailwire.rpc.method import method_at
from hailwire.rpc.schemas.field_rules import check_rules
from hailwire.rpc.size_limits import check_content_size
from hailwire.v1.journal_pb2 import ENTRY_KIND_RESULT, JournalEntry
from hailwire.v1.worker_pb2 import AppendJournalRequest, ResumeClaimRequest

APPEND_JOURNAL = method_at("/hailwire.v1.WorkerService/AppendJournal")
RESUME_CLAIM = method_at("/hailwire.v1.WorkerService/ResumeClaim")
BATCH_BYTES = 1024 * 1024
BATCH_ENTRIES = 1000
# An entry that nothing waits for lingers this long, in case it can share a commit. On a busy
# loop one turn takes longer than that, so it also gets enough turns for a quick step to end.
LINGER_SECONDS = 0.002
LINGER_TURNS = 8

log = logging.getLogger(__name__)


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
        self._timer: asyncio.Handle | None = None
        self._sending: asyncio.Task[None] | None = None
        self._pause_count: int | None = None
        """While the claim is parked, only the entries up to this one can be written."""
        self._asks_to_resume = self._wants_to_resume = self.has_asked_to_resume = False
        self._is_dropped = False
        self.context = copy_context()
        """The worker's own, for work that the handler causes but that is no part of it."""
        self.has_failed = False
        self.written_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._waiting_bytes > BATCH_BYTES or len(self._waiting) > BATCH_ENTRIES

    @property
    def has_unsaved_result(self) -> bool:
        return self._committed_count < self._last_result_count

    @property
    def _writable_count(self) -> int:
        held = 0 if self._pause_count is None else self._added_count - self._pause_count
        return len(self._waiting) - held

    def check(self, entry: JournalEntry, what: str) -> None:
        """Raises what would make the server refuse the entry, and all that share its call."""
        check_content_size(entry.ByteSize(), f"{what} of task {self._task_id}")
        check_rules(entry)

    def add(self, entry: JournalEntry, is_urgent: bool = False) -> None:
        self._waiting.append((entry, size := entry.ByteSize()))
        self._waiting_bytes += size
        self.written_bytes += size
        self._added_count += 1
        if entry.kind == ENTRY_KIND_RESULT:
            self._last_result_count = self._added_count
        if self._pause_count is not None and self._asks_to_resume:
            self.ask_to_resume()
        elif is_urgent:
            self._send_soon()
        elif not self._timer and not self._sending:
            self._timer = self._loop.call_later(
                LINGER_SECONDS, self._linger, LINGER_TURNS, context=self.context
            )

    def committed(self) -> asyncio.Future[bool]:
        """True once all that has been added is on disk; False if it never will be."""
        waiter: asyncio.Future[bool] = self._loop.create_future()
        self._waiters.append((self._added_count, waiter))
        self._send_soon()
        return waiter

    def pause_after(self, entry: JournalEntry, asks_to_resume: bool) -> None:
        """The entry parks the claim. Any later one waits, and perhaps asks for the claim back."""
        self.add(entry, is_urgent=True)
        self._pause_count, self._asks_to_resume = self._added_count, asks_to_resume

    def ask_to_resume(self) -> None:
        if not (self.has_asked_to_resume or self._is_dropped):
            self._wants_to_resume = self.has_asked_to_resume = True
            self._send_soon()

    def resume(self) -> None:
        self._pause_count = None
        self._wants_to_resume = self.has_asked_to_resume = False
        self._send_soon()

    def drop_held(self) -> None:
        """A parked claim will not come back."""
        if self._pause_count is not None:
            self._is_dropped, self._wants_to_resume = True, False
            self._send_soon()

    def fail(self, error: Error) -> None:
        self.has_failed = True
        self._on_failure(error)
        self._tell_waiters()

    def _linger(self, turns_left: int) -> None:
        if turns_left:
            self._timer = self._loop.call_soon(self._linger, turns_left - 1)
        else:
            self._send_soon()

    def _send_soon(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if not self._sending:
            self._sending = asyncio.Task(self._send(), loop=self._loop, context=self.context)

    async def _send(self) -> None:
        while ((count := self._writable_count) or self._wants_to_resume) and not self.has_failed:
            try:
                if count:
                    request = self._next_request(count)
                    try:
                        await self._peer.dispatch(request, Call(APPEND_JOURNAL))
                    except Error as refusal:
                        await self._send_later(request, refusal)
                    self._committed_count += len(request.entries)
                else:
                    self._wants_to_resume = False
                    asking = ResumeClaimRequest(claim_id=self._claim_id)
                    await self._peer.dispatch(asking, Call(RESUME_CLAIM))
            except Error as error:
                self.fail(error)
            self._tell_waiters()
        if self._waiters:
            self._tell_waiters()
        self._sending = None

    async def _send_later(self, request: AppendJournalRequest, refusal: Error) -> None:
        """A refusal that names a delay, as on a full disk, wrote nothing and left the claim."""
        if retry_seconds_of(refusal) is not None:
            log.warning("task %s is waiting to be journaled: %s", self._task_id, refusal)
        while (seconds := retry_seconds_of(refusal)) is not None:
            await asyncio.sleep(seconds)
            try:
                await self._peer.dispatch(request, Call(APPEND_JOURNAL))
                return
            except Error as error:
                refusal = error
        raise refusal

    def _next_request(self, count: int) -> AppendJournalRequest:
        entries: list[JournalEntry] = []
        room = BATCH_BYTES
        for _ in range(min(count, BATCH_ENTRIES)):
            entry, size = self._waiting[0]
            if (room := room - size) < 0 and entries:
                break
            self._waiting.popleft()
            self._waiting_bytes -= size
            entries.append(entry)
        return AppendJournalRequest(claim_id=self._claim_id, entries=entries)

    def _tell_waiters(self) -> None:
        is_over = self.has_failed or (self._is_dropped and not self._writable_count)
        while self._waiters and (is_over or self._waiters[0][0] <= self._committed_count):
            count, waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(count <= self._committed_count)
