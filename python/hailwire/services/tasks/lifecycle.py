"""How a task begins, is woken and ends."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from hailwire.rpc.authority import Identity, Patterns
from hailwire.rpc.content import CLEAN_UP, FINAL_STATES, state_name
from hailwire.rpc.errors import Cancelled, Error, NotFound, suggest
from hailwire.rpc.ids import new_id
from hailwire.rpc.limits import check_content_size
from hailwire.services.registry.directory import Directory
from hailwire.services.tasks import allowances, records
from hailwire.services.tasks.claims import Claims
from hailwire.services.tasks.ledger import Ledger
from hailwire.services.tasks.live import LiveTask
from hailwire.services.tasks.prompts import STALLS, close_prompt, own_prompts
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Payload
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.task_record_pb2 import TaskRecord
from hailwire.v1.worker_pb2 import Notice


class Lifecycle:
    def __init__(
        self,
        ledger: Ledger,
        claims: Claims,
        directory: Directory,
        own_tools: Callable[[], Mapping[str, str]],
    ) -> None:
        self._ledger = ledger
        self._claims = claims
        self._directory = directory
        self._own_tools = own_tools
        self._closing: dict[str, asyncio.Task[None]] = {}
        claims.fail = self.fail

    def create(
        self,
        task_id: str,
        request: StartTaskRequest,
        caller: Identity,
        space: str,
        parent: LiveTask | None = None,
        parent_step: str = "",
        traceparent: str = "",
    ) -> LiveTask:
        """Changes nothing if it raises."""
        caller.require(f"task:{request.agent}")
        record = TaskRecord(parent_step=parent_step)
        record.traceparent = parent.record.traceparent if parent else traceparent
        task = record.task
        task.id, task.root_id, task.space, task.caller = task_id, task_id, space, caller.name
        task.agent, task.handler = request.agent, self.handler_for(request, caller)
        task.conversation_id, task.is_untrusted = request.conversation_id, request.is_untrusted
        task.caller_id = caller.key_id
        card = self._directory.entries[task.agent].card
        task.is_untrusted |= card.is_untrusted
        task.is_model_driven, task.is_unattended = card.is_model_driven, request.is_unattended
        task.allowance.CopyFrom(allowances.narrow(request.allowance, parent))
        first = JournalEntry(kind=kinds.ENTRY_KIND_CREATED, actor=caller.name)
        first.payload.message.CopyFrom(request.message)
        first.payload.json = request.metadata_json
        check_content_size(first.ByteSize(), "the message")
        if request.allowance.HasField("tools"):
            caller = caller.within(
                [Patterns(allowances.grants_for(task.allowance, self._own_tools()))]
            )
        note_bounds(record, caller)
        if not parent_step and any(e.notifies and e.name == task.handler for e in card.handlers):
            record.inbox_title = f"{task.agent}.{task.handler}"
        if parent:
            task.parent_id, task.conversation_id = parent.id, parent.task.conversation_id
            task.root_id = parent.root.id if parent_step else task_id
            task.is_untrusted |= parent.task.is_untrusted
            task.is_unattended = parent.task.is_unattended or not parent_step
            for above in parent.lineage():
                above.task.child_count += 1
                self._ledger.touch(above)
        self._ledger.add(live := LiveTask(record, parent, caller))
        task.create_time.CopyFrom(self._ledger.append(live, first).time)
        self._claims.enqueue(live)
        return live

    def settle(self, task: LiveTask, step: str, payload: Payload, actor: str = "") -> None:
        """Ends a wait."""
        if step in task.record.waits:
            del task.record.waits[step]
            for prompt in own_prompts(task):
                if prompt.step == step:
                    close_prompt(self._ledger, task, prompt.id, actor, payload if actor else None)
            self.record_outcome(task, step, payload)

    def record_outcome(self, task: LiveTask, step: str, payload: Payload) -> None:
        entry = JournalEntry(kind=kinds.ENTRY_KIND_OUTCOME, step=step, payload=payload)
        task.record.outcome_sequence = self._ledger.append(task, entry).sequence
        self._claims.tell(task, Notice(outcome=entry))
        self.wake(task)

    def wake(self, task: LiveTask) -> None:
        if not any(prompt.kind in STALLS for prompt in own_prompts(task)):
            self._claims.enqueue(task)

    def fail(self, task: LiveTask, error: Error) -> None:
        self.stop(task, kinds.TASK_STATE_FAILED, error)

    def stop(
        self,
        task: LiveTask,
        state: kinds.TaskState.ValueType,
        error: Error,
        actor: str = "",
        cleans_up: bool = True,
    ) -> None:
        """Ends a task against its handler's will."""
        if not task.is_finished:
            self._claims.tell(task, Notice(revoked=Cancelled(str(error)).status))
            last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=state, actor=actor)
            last.payload.error.CopyFrom(error.status)
            self.finish(task, last)
            if cleans_up:
                self._clean_up_after(task)

    def _clean_up_after(self, task: LiveTask) -> None:
        ended, card = task.task, self._directory.entry_or_blank(task.task.agent).card
        if (
            card.cleans_up
            and task.identity
            and task.record.worker_key_id
            and ended.handler != CLEAN_UP
        ):
            request = StartTaskRequest(agent=ended.agent, is_untrusted=ended.is_untrusted)
            request.message.parts.add(text=task.id)
            with suppress(NotFound):
                self.create(new_id(), request, task.identity, ended.space).task.handler = CLEAN_UP

    def finish(self, task: LiveTask, last: JournalEntry) -> None:
        record = task.record
        has_delegated = any(wait.child_id for wait in record.waits.values())
        is_stopped = last.state == kinds.TASK_STATE_CANCELED and task.task.child_count > 0
        record.is_closing = has_delegated or is_stopped
        self._ledger.append(task, last)
        for prompt in own_prompts(task):
            close_prompt(self._ledger, task, prompt.id)
        del task.task.prompts[:]
        record.waits.clear()
        task.task.is_parked = False
        for call in task.calls.values():
            call.cancel()
        self._claims.dequeue(task)
        if task.parent and record.parent_step in task.parent.record.waits:
            if task.task.is_untrusted:
                self._ledger.taint(task.parent)
            self.settle(task.parent, record.parent_step, _outcome_of(task, last))
        self.close(task)

    def close(self, task: LiveTask) -> asyncio.Task[None] | None:
        """Cancels what is left below a finished task. A restart takes this up again."""
        if task.record.is_closing and task.id not in self._closing:
            self._closing[task.id] = self._ledger.chores.start(self._close(task))
        return self._closing.get(task.id)

    async def _close(self, task: LiveTask) -> None:
        try:
            await self._ledger.committed()
            await self._cancel_below(task.id, task.task.state == kinds.TASK_STATE_CANCELED)
            task.record.is_closing = False
            self._ledger.touch(task)
            await self._ledger.committed()
        except Error as error:
            self._ledger.abandon(error)
        finally:
            del self._closing[task.id]

    async def _cancel_below(self, task_id: str, also_spawned: bool) -> None:
        error = Cancelled(f"task {task_id} above it has ended")
        for record in await self._ledger.store.read(records.children, task_id):
            is_over = record.task.state in FINAL_STATES and not (
                also_spawned and record.task.child_count
            )
            if is_over or not (also_spawned or record.parent_step):
                continue
            if child := await self._ledger.load(record.task.id):
                self.stop(child, kinds.TASK_STATE_CANCELED, error)
                await (self.close(child) or self._cancel_below(child.id, also_spawned))

    def handler_for(self, request: StartTaskRequest, caller: Identity) -> str:
        entries, agent = self._directory.entries, request.agent
        if agent not in entries:
            known = [name for name in entries if f"task:{name}" in caller.grants]
            raise NotFound(f"there is no agent {agent!r}{suggest(agent, known)}")
        names = [handler.name for handler in entries[agent].card.handlers]
        if not names:
            raise NotFound(f"agent {agent!r} does no tasks")
        if request.handler and request.handler not in names:
            raise NotFound(
                f"agent {agent!r} has no handler {request.handler!r}; it has {', '.join(names)}"
            )
        return request.handler or names[0]


def _outcome_of(child: LiveTask, last: JournalEntry) -> Payload:
    if last.state == kinds.TASK_STATE_COMPLETED:
        return last.payload
    outcome = Payload(error=last.payload.error)
    # Its own code could pass for the parent's: an unknown outcome, or a call never delivered.
    outcome.error.ClearField("details")
    ending = f"task {child.id} of {child.task.agent} ended as {state_name(last.state)}"
    outcome.error.message = str(Error(f"{ending}: {outcome.error.message}"))
    return outcome


def note_bounds(record: TaskRecord, caller: Identity) -> None:
    for grants in dict.fromkeys(_flattened(caller.grants.bounds)):
        record.bounds.add(grants=grants)


def _flattened(bounds: Iterable[Patterns]) -> Iterable[tuple[str, ...]]:
    for bound in bounds:
        yield bound.listed
        yield from _flattened(bound.bounds)
