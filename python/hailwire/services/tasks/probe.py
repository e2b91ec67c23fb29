"""All that `hailwire.testing` may ask of the task engine, to skip time and to stage crashes."""

from hailwire.rpc.call import Call
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.human_input import replies
from hailwire.services.tasks.waiting.alarm import Alarm
from hailwire.v1.journal_pb2 import Payload, Resolution
from hailwire.v1.task_pb2 import ResolveStepRequest, Task
from hailwire.v1.worker_pb2 import AppendJournalRequest


class EngineProbe:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    @property
    def timers_alarm(self) -> Alarm:
        return self._engine.timers.alarm

    @property
    def is_saving(self) -> bool:
        return self._engine.task_store.is_busy

    @property
    def is_calling_tools(self) -> bool:
        return bool(self._engine.calls.running.tasks)

    def open_calls(self) -> list[tuple[str, str]]:
        """The task's id and the step, for each tool call that has no outcome yet."""
        tasks = self._engine.task_store.in_memory.values()
        return [(live.id, step) for live in tasks for step in live.calls]

    def claimed_tasks(self) -> dict[str, Task]:
        """By claim id."""
        return {each.id: each.task.task for each in self._engine.claims.by_id.values()}

    def task_id_of(self, claim_id: str, worker: Call) -> str:
        """Raises Aborted if the claim has ended."""
        return self._engine.claims.held(claim_id, worker).task.id

    async def append_and_resolve(
        self,
        stall: AppendJournalRequest,
        worker: Call,
        owner_key: str,
        resolution: Resolution.ValueType,
        outcome: Payload,
    ) -> None:
        """Opens a prompt and resolves it in one commit, so that no watcher sees it open."""
        engine = self._engine
        identity = await engine.task_store.keyring.identify(owner_key)
        owner = Call(worker.method, caller="owner", identity=identity)
        claim = engine.claims.held(stall.claim_id, worker)
        engine.worker_entries.append(claim, stall)
        request = ResolveStepRequest(
            prompt_id=claim.task.task.prompts[-1].id, resolution=resolution
        )
        await replies.resolve(engine, claim.task, request, owner, outcome)
        await engine.task_store.committed()
