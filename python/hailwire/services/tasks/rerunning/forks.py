"""Starts a new task from a copy of another's journal, up to a chosen step."""

import functools
from dataclasses import dataclass

from sqlalchemy import Connection, select

from hailwire.rpc.call import Call
from hailwire.rpc.content import state_name
from hailwire.rpc.errors import FailedPrecondition, NotFound, ResourceExhausted, suggest
from hailwire.services.tasks.deletion import redaction
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.human_input import replies
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.rerunning import reruns
from hailwire.services.tasks.rerunning.rerun_plan import Plan, RecordedSteps, plan_fork
from hailwire.services.tasks.storage import lineage
from hailwire.services.tasks.storage.tables import citations
from hailwire.store.sql import insert_rows
from hailwire.store.statements import Among, Statement
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_pb2 import ForkTaskResponse, RepeatedStep, StartTaskRequest
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY

MAX_COPIED_BYTES = 64 * 2**20
MAX_NAMED = 10

_CITED = Statement(select(citations.c.source_id).distinct().where(Among(citations.c.task_id)))


@dataclass(slots=True)
class Fork:
    source: LiveTask
    step: str
    copied: list[JournalEntry]
    plan: Plan
    repeated_steps: list[RepeatedStep]

    def repeated(self) -> ForkTaskResponse:
        steps = self.repeated_steps
        return ForkTaskResponse(
            repeated_steps=steps[: reruns.MAX_LISTED], repeated_count=len(steps)
        )

    def create(
        self, engine: Engine, task_id: str, may_repeat_effects: bool, call: Call
    ) -> LiveTask:
        """Changes nothing if it raises."""
        source, task_store = self.source, engine.task_store
        if (steps := self.repeated_steps) and not may_repeat_effects:
            names = ", ".join(each.step for each in steps[:MAX_NAMED])
            more = f" and {len(steps) - MAX_NAMED} more" if len(steps) > MAX_NAMED else ""
            raise FailedPrecondition(
                f"a fork of task {source.id} from {self.step} would run {names}{more} again; "
                "if that is what you want, set may_repeat_effects (repeat_effects=True in Python)"
            )
        forked = reruns.retried_entry(self.plan, call.caller)
        forked.target = source.id
        fork = engine.lifecycle.create(
            *(task_id, self._start(), call.identity, call.space),
            traceparent=call.traceparent,
            deployment_id=source.task.deployment_id,
            partition=source.partition,
        )
        record, info = fork.record, fork.task
        info.forked_from_id = source.id
        info.is_model_driven |= source.task.is_model_driven
        record.link_bits, record.word_bits = source.record.link_bits, source.record.word_bits
        for entry in self.copied[1:]:  # Each keeps its number, which other entries refer to.
            copy = JournalEntry()
            copy.CopyFrom(entry)
            copy.has_undo = False  # The effect is the source's, which may depend on it.
            task_store.append(fork, copy)
        task_store.append(fork, forked)
        engine.reruns.carry_out(fork, self.plan, self.copied, call.caller)
        task_store.also_write(
            functools.partial(_carry_over, source.id, task_id, len(self.copied)),
            engine.note_erasure,
        )
        return fork

    def _start(self) -> StartTaskRequest:
        info, first = self.source.task, self.copied[0].payload
        request = StartTaskRequest(
            agent=info.agent,
            handler=info.handler,
            message=first.message,
            metadata_json=first.json,
            conversation_id=info.conversation_id,
            allowance=info.allowance,
            is_untrusted=info.is_untrusted,
            is_unattended=info.is_unattended,
            labels=info.labels,
            priority=info.priority,
        )
        if info.allowance.HasField("deadline_time"):
            request.allowance.ClearField("deadline_time")
            request.allowance.timeout_ms = max(0, reruns.timeout_micros(self.source)) // 1000
        return request


async def prepare(engine: Engine, source: LiveTask, wanted: str, call: Call) -> Fork:
    if not source.is_finished:
        raise FailedPrecondition(
            f"cannot fork task {source.id}: it is {state_name(source.task.state)}; cancel it first"
        )
    entries = await engine.reruns.read_finished(source)
    steps = engine.reruns.steps_of(source, entries)
    chosen = _find_step(source, steps, wanted)
    copied = entries[: steps[chosen].first_sequence - 1]
    reruns.require_whole(source, copied, "fork")
    if sum(entry.ByteSize() for entry in copied) > MAX_COPIED_BYTES:
        raise ResourceExhausted(f"a fork copies at most {MAX_COPIED_BYTES >> 20} MiB of journal")
    undone = {name for name, step in steps.items() if step.is_undone or step.is_superseded}
    plan = plan_fork(engine.reruns.steps_of(source, copied), {*undone, *steps.perhaps_undone})
    kept = {name for name, step in plan.steps.items() if step.result} - {*plan.undone}
    for name in kept:  # Otherwise anyone could make one approval count twice.
        step = plan.steps[name]
        if step.begun and step.began_as(kinds.ENTRY_KIND_APPROVAL) and not step.has_failed:
            replies.require_authority(source, f"{source.task.agent}.{step.begun.target}", call)
    repeated = [
        RepeatedStep(step=name, effect=step.effect)
        for name, step in steps.items()
        if step.effect != EFFECT_READ_ONLY and name not in kept and not step.is_superseded
    ]
    return Fork(source, chosen, copied, plan, repeated)


def _find_step(source: LiveTask, steps: RecordedSteps, wanted: str) -> str:
    for name in (wanted, f"{wanted}#1", f"call:{wanted}", f"call:{wanted}#1"):
        if name in steps:
            return name
    raise NotFound(f"task {source.id} has no step {wanted!r}{suggest(wanted, steps)}")


def _carry_over(source_id: str, task_id: str, count: int, connection: Connection) -> list[str]:
    """Lets an erasure find the copy. Gives its id if some had been erased since it was read."""
    lineage.add_fork(connection, source_id, task_id)
    cited = _CITED.column(connection, among=lineage.tree_of(connection, source_id))
    insert_rows(connection, citations, [(task_id, each) for each in cited], or_skip=True)
    left = {entry.sequence for entry in redaction.with_payloads(connection, source_id)}
    copies = redaction.with_payloads(connection, task_id)
    erased = [each for each in copies if each.sequence <= count and each.sequence not in left]
    redaction.erase(connection, task_id, erased)
    return [task_id] if erased else []
