"""One claim, from reading the journal to writing how the run ended."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from hailwire.rpc.call import Call, Peer
from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import (
    Aborted,
    Cancelled,
    Error,
    InvalidArgument,
    ResourceExhausted,
)
from hailwire.rpc.method import method_at
from hailwire.rpc.telemetry import tracing
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.compensation import CompensationRun
from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.handler_runner import TaskHandler, start_handler
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.journal_writer import APPEND_JOURNAL, JournalWriter
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.worker_pb2 import AppendJournalRequest, Claim, Notice, ReadJournalRequest

READ_JOURNAL = method_at("/hailwire.v1.WorkerService/ReadJournal")
RETRY_SECONDS = 1

log = logging.getLogger(__name__)


class ClaimedTask:
    def __init__(
        self,
        claim_id: str,
        claim: Claim,
        peer: Peer,
        connection: Connection,
        on_park: Callable[["ClaimedTask"], object],
    ) -> None:
        self.id = claim_id
        self._on_park = on_park
        self._read_bytes = 0
        self._end_span: Callable[[], None] | None = None
        self._claim = claim
        self._peer = peer
        self._connection = connection
        self._writer = JournalWriter(peer, claim_id, claim.task.id, self._note_refusal)
        self.execution: Execution | None = None
        self._early_notices: list[Notice] = []
        self._refusal: Error | None = None

    @property
    def journal_bytes(self) -> int:
        return self._read_bytes + self._writer.written_bytes

    @property
    def is_parked(self) -> bool:
        execution = self.execution
        return execution is not None and execution.is_parked and not execution.is_lost

    @property
    def is_costly_to_drop(self) -> bool:
        """It is about to resume, is in an `asyncio.sleep` that a replay would start again, or has
        so many waits that it would replay them all again and again as they end.
        """
        execution = self.execution
        return self._writer.has_asked_to_resume or bool(
            execution and (execution.timers or execution.is_wide)
        )

    def resume(self, claim: Claim) -> None:
        assert self.execution is not None
        self._claim = claim
        self.execution.resume(claim.task)

    def receive(self, notice: Notice) -> None:
        if (execution := self.execution) is None:
            self._early_notices.append(notice)
        elif notice.HasField("outcome"):
            execution.receive(notice.outcome)
        elif notice.please_yield:
            execution.yield_soon()
        elif notice.please_stop:
            execution.stop()
        elif notice.HasField("revoked"):
            execution.lose(stops_steps=isinstance(Error.from_status(notice.revoked), Cancelled))

    async def run(self, handlers: Mapping[str, TaskHandler]) -> None:
        try:
            await self._execute(handlers)
        except Error as error:
            self._refusal = error
        if (refusal := self._refusal) and not isinstance(refusal, Aborted):
            log.warning("task %s could not be journaled: %s", self._claim.task.id, refusal)
            last = JournalEntry(kind=kinds.ENTRY_KIND_YIELDED)
            if isinstance(
                refusal, InvalidArgument | ResourceExhausted
            ):  # It would only happen again.
                last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=kinds.TASK_STATE_FAILED)
                last.payload.error.CopyFrom(refusal.status)
            request = AppendJournalRequest(claim_id=self.id, entries=[last])
            with suppress(Error):
                await asyncio.sleep(RETRY_SECONDS)
                await self._peer.dispatch(request, Call(APPEND_JOURNAL))

    def close(self) -> None:
        """Once it has run. Both of these refer back to it, and collecting cycles is slow."""
        self.execution = None
        del self._writer

    async def _read_journal(self) -> list[JournalEntry]:
        entries, last = list(self._claim.entries), self._claim.task.last_sequence
        while len(entries) < last:
            request = ReadJournalRequest(claim_id=self.id, after_sequence=len(entries))
            entries += (await self._peer.dispatch(request, Call(READ_JOURNAL))).entries
        self._read_bytes = sum(each.ByteSize() for each in entries)
        return entries[:last]  # Anything later arrives as a notice.

    async def _execute(self, handlers: Mapping[str, TaskHandler]) -> None:
        execution = await self._start(handlers, await self._read_journal())
        try:
            try:
                last = await asyncio.shield(execution.ending)
            finally:
                execution.stop_handler()
            # Their results are worth having, whatever became of the handler.
            while execution.steps.tasks:
                await asyncio.wait(execution.steps.tasks.values())
                execution.record_rest()
        except asyncio.CancelledError:
            execution.lose(stops_steps=True)
            raise
        execution.record_rest()
        if last and last.kind == kinds.ENTRY_KIND_FINISHED:
            await execution.settle_calls()
            if last.state != kinds.TASK_STATE_COMPLETED:
                last = execution.unknown_outcome or last
            elif last.is_restart:
                execution.keep_unread_signals()
        if last and not execution.is_lost:
            self._writer.add(last)
            await self._writer.committed()
        elif execution.is_parked:  # The entry that parked it may still be on its way.
            await self._writer.committed()

    async def _start(
        self, handlers: Mapping[str, TaskHandler], entries: list[JournalEntry]
    ) -> Execution:
        info, first = self._claim.task, entries[0]
        handler = handlers.get(info.handler)
        mesh = Mesh(self._connection, info.space, send=self._act_for_caller)
        undoing = CompensationRun(info, entries) if info.is_undoing else None
        if undoing:
            await undoing.find_compensations(handler, mesh)
            handler, first = undoing.run, JournalEntry()
        history = undoing.history if undoing else History(entries)
        execution = self.execution = Execution(info, history, self._writer, self._note_parking)
        if undoing:
            execution.ending.add_done_callback(undoing.close)
        for notice in self._early_notices:
            self.receive(notice)
        start_handler(handler, first, execution, mesh, self._span())
        return execution

    @contextmanager
    def _span(self) -> Iterator[None]:
        info = self._claim.task
        with tracing.task_span(self._claim.traceparent, info.agent, info.id):
            self._end_span = tracing.tracer.span_ender() if tracing.tracer else None
            yield

    def _note_parking(self) -> None:
        if self._end_span:  # A span is exported when it ends, and a wait may last for days.
            self._end_span()
        self._on_park(self)

    def _act_for_caller(self, request: Any, call: Call) -> Awaitable[Any]:
        call.acting_for = self._claim.acting_for
        return self._connection.dispatch(request, call)

    def _note_refusal(self, error: Error) -> None:
        self._refusal = error
        if self.execution:
            self.execution.lose(stops_steps=False)
