"""Named signals. Each is a journal entry, which the record points to until a wait takes it."""

import asyncio
import functools

from sqlalchemy import Connection, bindparam, select

from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.content import state_name
from hailwire.rpc.errors import Erased, Error, FailedPrecondition, ResourceExhausted
from hailwire.rpc.ids import digest
from hailwire.rpc.schemas.json_text import load_json
from hailwire.rpc.size_limits import check_content_size
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.restarts import latest_of
from hailwire.services.tasks.storage import restart_chains
from hailwire.services.tasks.storage.tables import signal_ids
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.store.sql import insert_rows
from hailwire.store.statements import Statement
from hailwire.v1.journal_pb2 import ENTRY_KIND_SIGNALED, JournalEntry, Payload
from hailwire.v1.task_pb2 import SignalTaskRequest

MAX_BUFFERED = 10_000
FULL_RETRY_SECONDS = 5

_KNOWN = Statement(select(signal_ids.c.task_id).where(signal_ids.c.digest == bindparam("digest")))


class Signals:
    def __init__(self, task_store: TaskStore, lifecycle: Lifecycle) -> None:
        self._task_store = task_store
        self._lifecycle = lifecycle
        self._sending: dict[bytes, asyncio.Task[bool]] = {}
        self._sends = BackgroundTasks()
        """By their ids, until they are on disk, where a repeat can find them."""

    async def send(self, task: LiveTask, request: SignalTaskRequest, call: Call) -> bool:
        """Returns once it is on disk. False for a repeat."""
        check_content_size(request.ByteSize(), "the signal")
        load_json(request.data_json or "null", "data_json")
        if not request.signal_id:
            return await self._send(task, request, call, b"")
        key = digest(task.task.first_id or task.id, request.name, request.signal_id)
        while earlier := self._sending.get(key):
            await asyncio.wait([earlier])
        # It outlives a caller that leaves, or that caller's retry could miss it.
        sending = self._sending[key] = self._sends.start(self._send(task, request, call, key))
        sending.add_done_callback(lambda _: self._sending.pop(key))
        return await asyncio.shield(sending)

    def receive(self, task: LiveTask, step: str, name: str) -> None:
        """Gives a new wait the oldest signal of this name, if there is one."""
        wait, buffered = task.record.waits[step], task.record.signals
        wait.signal_name = name
        if (at := next((at for at, e in enumerate(buffered) if e.name == name), None)) is not None:
            wait.signal_sequence, wait.due_micros = buffered.pop(at).sequence, 0
            self._task_store.background.start(self._read_and_deliver(task, step))

    def resume(self, task: LiveTask) -> None:
        for step, wait in task.record.waits.items():
            if wait.signal_sequence:
                self._task_store.background.start(self._read_and_deliver(task, step))

    async def _send(
        self, task: LiveTask, request: SignalTaskRequest, call: Call, key: bytes
    ) -> bool:
        task_store = self._task_store
        got_by = await task_store.store.peek(_task_that_got, key) if key else []
        if got_by:
            return False
        task = await latest_of(task_store, task)
        if (
            task.is_finished
            or task.task.is_undoing
            or (task.is_stopping and not task.is_restarting)
        ):
            await task_store.committed()
            how = (
                f"has finished as {state_name(task.task.state)}"
                if task.is_finished
                else "is ending"
            )
            raise FailedPrecondition(f"cannot signal task {task.id}: it {how}")
        if len(task.record.signals) >= MAX_BUFFERED:
            fault = f"task {task.id} has {MAX_BUFFERED} signals that it has not received"
            raise ResourceExhausted.for_now(fault, FULL_RETRY_SECONDS)
        if request.is_untrusted or call.identity.is_untrusted:
            task_store.taint(task)
        entry = JournalEntry(kind=ENTRY_KIND_SIGNALED, target=request.name, actor=call.caller)
        entry.payload.json = request.data_json or "null"
        task_store.append(task, entry)
        if call.identity.task:
            if sender := task_store.in_memory.get(sender_id := call.identity.task.info.id):
                task_store.touch(sender)  # This saves its citations. Another server already has.
            copy = functools.partial(
                restart_chains.copy_citations, giver_id=sender_id, task_id=task.id
            )
            task_store.also_write(copy)
        waiting = [
            (wait.sequence, step)
            for step, wait in task.record.waits.items()
            if wait.signal_name == request.name and not wait.signal_sequence
        ]
        if waiting:
            self._deliver(task, min(waiting)[1], entry)
        else:
            task.record.signals.add(name=request.name, sequence=entry.sequence)
        if key:
            rows = [(key, task.id)]
            task_store.also_write(functools.partial(insert_rows, table=signal_ids, rows=rows))
        await task_store.committed()
        return True

    async def _read_and_deliver(self, task: LiveTask, step: str) -> None:
        if not (wait := task.record.waits.get(step)):
            return
        try:
            if (sequence := wait.signal_sequence) > task.saved_sequence:
                await self._task_store.committed()
            for signal in await self._task_store.entries(task, sequence - 1, sequence):
                self._deliver(task, step, signal)
        except Error as error:
            self._task_store.abandon(error)

    def _deliver(self, task: LiveTask, step: str, signal: JournalEntry) -> None:
        payload = signal.payload
        if signal.is_erased:
            payload = Payload(error=Erased(f"the signal {signal.target} has been erased").status)
        self._lifecycle.settle(task, step, payload, signal_sequence=signal.sequence)


def _task_that_got(connection: Connection, key: bytes) -> list[str]:
    return _KNOWN.column(connection, digest=key)
