"""What a service may know of, and do to, the task that is calling it."""

from collections.abc import Iterable
from dataclasses import dataclass

from hailwire.rpc.auth.identity import TaskContext
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1.cluster_pb2 import NoteTaskRequest, NoteTaskResponse
from hailwire.v1.task_pb2 import Task
from hailwire.v1.task_record_pb2 import TaskRecord


@dataclass(frozen=True, slots=True)
class CallingTask:
    """A task, as the services that it calls see it."""

    _task_store: TaskStore
    live: LiveTask
    """Only for the task engine."""

    @property
    def info(self) -> Task:
        return self.live.task

    @property
    def record(self) -> TaskRecord:
        """Call `save` after changing it."""
        return self.live.record

    def save(self) -> None:
        """Puts the record in the next commit."""
        self._task_store.touch(self.live)

    async def committed(self) -> None:
        """Returns once every change so far, to any task, is on disk."""
        await self._task_store.committed()

    def lineage(self) -> list["CallingTask"]:
        """This task and then its ancestors."""
        return [CallingTask(self._task_store, each) for each in self.live.lineage()]

    def worker_key_ids(self) -> set[str]:
        return self.live.worker_key_ids()

    async def trusted_text(self) -> str:
        if not self.live.record.has_trusted_message:
            return ""
        first = await self._task_store.entries(self.live, 0, 1)
        return "\n".join(part.text for each in first for part in each.payload.message.parts)

    def cite(self, source_ids: Iterable[str]) -> None:
        self._task_store.cite(self.live, source_ids)

    async def save_citations(self) -> None:
        if self.live.unsaved_citations:
            self._task_store.touch(self.live)
        await self._task_store.committed()

    @property
    def is_untrusted(self) -> bool:
        return self.live.task.is_untrusted

    def charge(self, token_count: int, input_token_count: int) -> None:
        self._task_store.tokens_used.emit(self.live, token_count, input_token_count)

    def taint(self) -> None:
        self._task_store.taint(self.live)

    def may_reach(self, lineage: Iterable[str]) -> bool:
        return not self.live.task.allowance.HasField("tools") or self.live.id in lineage


async def note_task(task_store: TaskStore, note: NoteTaskRequest) -> NoteTaskResponse:
    """Applies what a call has done to its task while another server served it."""
    if live := await task_store.load(note.task_id):
        calling = CallingTask(task_store, live)
        calling.cite(note.source_ids)
        if note.is_untrusted:
            calling.taint()
        if note.token_count:
            calling.charge(note.token_count, note.input_token_count)
    return NoteTaskResponse()


async def note_hosted_call(calling: TaskContext) -> None:
    """A task's handler is about to call an agent that runs inside a server, and could kill it."""
    if not (isinstance(calling, CallingTask) and (claim := calling.live.claim)):
        return
    task, claim.has_called_hosted_agent = calling.live, True
    if task.was_interrupted and not claim.worker.deposit:
        # Counted in advance, since nobody is left to count it if the call kills this server.
        task.record.try_count += 1 - claim.deposit
        claim.deposit = 1
        calling.save()
        await calling.committed()
        task.was_interrupted = False
