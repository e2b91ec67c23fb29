"""All that the other services may ask of the task engine."""

from collections.abc import Collection, Iterable
from contextlib import suppress

from hailwire.cluster.partitions import NotOwner
from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.call import Call
from hailwire.services.registry.directory import Deployment
from hailwire.services.tasks.deletion import record_content, stop_all
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.live_task import LiveTask
from hailwire.v1.cluster_pb2 import StopTasksRequest, StopTasksResponse
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.task_record_pb2 import TaskRecord


class EngineApi:
    """Stands for one engine, which is replaced if a commit fails.

    So take `EngineHolder.api` once for each operation, and await `committed` on the same object
    that made the changes. A newer engine would not know that they were lost.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._task_store = engine.task_store

    async def load(self, task_id: str) -> LiveTask | None:
        """Raises NotOwner for another server's task."""
        return await self._task_store.load(task_id)

    async def caller_of(self, record: TaskRecord) -> Identity | None:
        """The identity that the task acts with, or None if its key has been revoked."""
        return await self._task_store.identity_of(record)

    def check_startable(self, request: StartTaskRequest, caller: Identity, space: str) -> None:
        self._engine.lifecycle.check_startable(request, caller, space)

    def create(
        self, task_id: str, request: StartTaskRequest, caller: Identity, space: str
    ) -> TaskRecord:
        """Changes to the record are saved with it, if they are made before the next await."""
        return self._engine.lifecycle.create(task_id, request, caller, space).record

    async def committed(self) -> None:
        """Returns once every change so far is on disk."""
        await self._task_store.committed()

    def counts(self) -> dict[str, int]:
        """How many of this server's tasks are queued, and how many are running."""
        claims = self._engine.claims
        running_count = len(claims.by_id)
        return {"queued": claims.queue.entry_count - running_count, "running": running_count}

    async def wait_for_rate(self, deployment: Deployment, tool: str, call: Call) -> None:
        """For a call from outside a task. Raises ResourceExhausted if the wait would be long."""
        await self._engine.admission.wait_for_rate(deployment, tool, call)

    async def stop_all(self, request: StopTasksRequest) -> StopTasksResponse:
        """Cancels, and perhaps deletes, this server's tasks of a conversation or a space."""
        return await stop_all.stop_tasks(self._engine, request)

    def claim_ids(self, task_ids: Iterable[str]) -> dict[str, str]:
        """By task id, for those of the tasks that a worker is running."""
        live = filter(None, map(self._task_store.in_memory.get, task_ids))
        return {task.id: task.claim.id for task in live if task.claim}

    async def wait_for_release(self, task: LiveTask, claim_id: str, until_finished: bool) -> None:
        """Waits until that claim has ended. Returns early if the task moves to another server."""
        with suppress(NotOwner):
            while (task.claim and task.claim.id == claim_id) or (
                until_finished and not task.is_finished
            ):
                await self._task_store.grown(task)

    def drop_cached(self, task_ids: Collection[str]) -> None:
        """Drops these tasks' content from the memory of the server and of parked handlers."""
        self._engine.note_erasure(task_ids)

    def drop_all_cached(self) -> None:
        self.drop_cached({*self._task_store.in_memory, *self._engine.claims.kept.by_task})

    async def erase_from_records(
        self, task_ids: Iterable[str], chooses: record_content.Choice
    ) -> None:
        """Erases the chosen labels, and endings that are decided but not yet in the journal."""
        await record_content.erase(self._task_store, task_ids, chooses)
