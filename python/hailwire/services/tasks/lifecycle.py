"""How a task begins, is woken and ends."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from hailwire.cluster.partitions import partition_of
from hailwire.rpc.auth.identity import Identity, Patterns, bounds_of
from hailwire.rpc.content import CLEAN_UP, FINAL_STATES, has_attachment, state_name
from hailwire.rpc.errors import Cancelled, Error, InvalidArgument, NotFound, suggest
from hailwire.rpc.ids import new_id
from hailwire.rpc.schemas.task_input import check_input
from hailwire.rpc.size_limits import check_content_size
from hailwire.services.registry.directory import Deployment, Directory
from hailwire.services.tasks import allowances, restarts, undo
from hailwire.services.tasks.dispatch.claims import Claims
from hailwire.services.tasks.flow_control import pools
from hailwire.services.tasks.human_input.prompts import STALLS, close_prompt, own_prompts
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Payload
from hailwire.v1.registry_pb2 import AgentCard, TaskHandler
from hailwire.v1.task_pb2 import StartTaskRequest, Task
from hailwire.v1.task_record_pb2 import TaskRecord
from hailwire.v1.worker_pb2 import Notice


class Lifecycle:
    def __init__(
        self,
        task_store: TaskStore,
        claims: Claims,
        directory: Directory,
        own_tools: Callable[[], Mapping[str, str]],
    ) -> None:
        self._task_store = task_store
        self._claims = claims
        self._admission = claims.admission
        self._directory = directory
        self._own_tools = own_tools
        self._closing: dict[str, asyncio.Task[None]] = {}
        self._going_on: set[str] = set()
        """The tasks whose journals are being read, to restart or compensate."""
        claims.refused.add(self.fail)
        claims.stopping_released.add(self.finish_stopping)

    def create(
        self,
        task_id: str,
        request: StartTaskRequest,
        caller: Identity,
        space: str,
        parent: LiveTask | None = None,
        parent_step: str = "",
        traceparent: str = "",
        deployment_id: str = "",
        is_clean_up: bool = False,
        partition: int | None = None,
    ) -> LiveTask:
        """Changes nothing if it raises.

        Give a `partition` if the same task could be started twice, so that both starts meet.
        """
        if parent:
            partition = parent.partition
        elif request.conversation_id:
            partition = partition_of(space, request.conversation_id)
        elif partition is None:
            partition = self._task_store.partitions.pick()
        if not (parent or is_clean_up):  # Those are part of a change that is being saved.
            self._task_store.partitions.require(partition)
        caller.require(f"task:{request.agent}")
        # A task that starts another of its own agent means its own deployment.
        if starter := parent.task if parent else caller.task and caller.task.info:
            deployment_id = deployment_id or starter.deployment_id
        deployment = self._deployment(request.agent, caller, space, deployment_id)
        card = deployment.card
        handler = TaskHandler(name=CLEAN_UP) if is_clean_up else _handler(card, request.handler)
        record = TaskRecord(parent_step=parent_step, partition=partition)
        record.traceparent = parent.record.traceparent if parent else traceparent
        task = record.task
        task.id, task.root_id, task.space, task.caller = task_id, task_id, space, caller.name
        task.agent, task.handler = request.agent, handler.name
        task.conversation_id, task.is_untrusted = request.conversation_id, request.is_untrusted
        task.caller_id, task.deployment_id = caller.key_id, deployment.id
        task.is_untrusted |= card.is_untrusted or caller.is_marked
        task.is_model_driven, task.is_unattended = card.is_model_driven, request.is_unattended
        task.priority = request.priority
        if request.labels:
            task.labels.update(request.labels)
        if handler.limit.count:
            pools.require_label(deployment, task)
        task.allowance.CopyFrom(
            allowances.narrow(request.allowance, parent, self._task_store.clock)
        )
        if task.is_model_driven:  # Stated, so that its children and schedules inherit the cap.
            task.allowance.children = allowances.children_allowed(task)
        first = JournalEntry(kind=kinds.ENTRY_KIND_CREATED, actor=caller.name)
        first.payload.message.CopyFrom(request.message)
        first.payload.json = request.metadata_json
        check_content_size(first.ByteSize(), "the message")
        check_input(card, handler, request.message)
        if request.allowance.HasField("tools"):
            caller = caller.within(
                [Patterns(allowances.grants_for(task.allowance, self._own_tools()))]
            )
        record.bounds.extend(bounds_of(caller.grants))
        if not parent_step and handler.notifies:
            record.inbox_title = f"{task.agent}.{task.handler}"
        if parent:
            task.parent_id, task.conversation_id = parent.id, parent.task.conversation_id
            task.root_id = parent.root.id if parent_step else task_id
            task.is_untrusted |= parent.task.is_untrusted
            task.is_unattended = parent.task.is_unattended or not parent_step
            for above in parent.lineage():
                above.task.child_count += 1
                self._task_store.touch(above)
        record.has_trusted_message = not task.is_untrusted
        # An outsider may have written a file, but the words that come with it are the caller's.
        task.is_untrusted |= task.is_model_driven and has_attachment(request.message)
        self._task_store.add(live := LiveTask(record, parent, caller))
        task.create_time.CopyFrom(self._task_store.append(live, first).time)
        if handler.name in deployment.limited_handlers:
            self._admission.admit(live)
        else:
            self._claims.enqueue(live)
        return live

    def settle(
        self, task: LiveTask, step: str, payload: Payload, actor: str = "", **fields: Any
    ) -> None:
        """Ends a wait. `fields` are for its OUTCOME entry."""
        if task.wait_queue and task.wait_queue.remove(step):
            self.record_outcome(task, step, payload, **fields)
        elif step in task.record.waits:
            del task.record.waits[step]
            if task.record.permits:
                self._admission.release_call(task, step)
            for prompt in own_prompts(task):
                if prompt.step == step:
                    close_prompt(
                        self._task_store, task, prompt.id, actor, payload if actor else None
                    )
            self.record_outcome(task, step, payload, **fields)

    def record_outcome(self, task: LiveTask, step: str, payload: Payload, **fields: Any) -> None:
        entry = JournalEntry(kind=kinds.ENTRY_KIND_OUTCOME, step=step, payload=payload, **fields)
        task.record.outcome_sequence = self._task_store.append(task, entry).sequence
        self._claims.tell(task, Notice(outcome=entry))
        self.wake(task)

    def wake(self, task: LiveTask) -> None:
        if task.is_stopping:
            self.finish_stopping(task)
        elif not any(prompt.kind in STALLS for prompt in own_prompts(task)):
            self._claims.enqueue(task)

    def try_code_again(self, task: LiveTask) -> None:
        for prompt in own_prompts(task):
            if prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE:
                close_prompt(self._task_store, task, prompt.id)
        if not task.is_finished:
            self.wake(task)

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
        """Ends a task against its handler's will.

        If a clean-up or a compensation follows, here or above, the steps and calls that are
        running end first, so that it comes after their effects and finds their results.
        """
        record, reason = task.record, Cancelled(str(error))
        if task.is_finished or (task.is_stopping and cleans_up and not task.is_restarting):
            return
        if record.HasField("end_after_undo"):
            if state == kinds.TASK_STATE_FAILED or not cleans_up:
                record.needs_clean_up &= cleans_up
                self._claims.revoke(task, reason)
                self._finish_undoing(task, str(error))
            return
        last = JournalEntry(kind=kinds.ENTRY_KIND_FINISHED, state=state, actor=actor)
        last.payload.error.CopyFrom(error.status)
        record.needs_clean_up, record.is_cleaned_up = cleans_up and self.has_clean_up(task), False
        if cleans_up and any(each.acts_after_stopping for each in task.lineage()):
            self._claims.interrupt(task, reason)
            self._begin_stopping(task, last)
        else:
            self._claims.revoke(task, reason)
            self.finish(task, last)

    def conclude(self, task: LiveTask, last: JournalEntry) -> None:
        """Takes the FINISHED entry that a worker has written."""
        if last.is_restart:
            _fail_on_bad_input(task, last)
        if task.task.is_undoing:
            self._finish_undoing(task, last.payload.error.message)
        elif last.is_restart:
            self._claims.end(task)  # It keeps its conversation's turn for its successor.
            self._begin_stopping(task, last)
        elif task.record.has_undo and last.state != kinds.TASK_STATE_COMPLETED:
            self._claims.dequeue(task)
            self._begin_stopping(task, last)
        else:
            self.finish(task, last)

    def finish_stopping(self, task: LiveTask) -> None:
        if not task.is_stopping or task.claim or task.record.waits or task.is_deleted:
            return
        if not (task.is_restarting or task.task.is_undoing):
            self.finish(task, _copy(task.record.pending_end))
        elif not (task.record.is_closing or task.id in self._going_on):  # Children undo first.
            self._going_on.add(task.id)
            self._task_store.background.start(self._restart_or_undo(task))

    async def ended(self, task: LiveTask, with_undo: bool = False) -> None:
        """Waits until a task that was stopped has ended, with all below it.

        Compensation may wait for a person, so it is waited for only `with_undo`.
        """
        while not task.is_finished:
            if task.task.is_undoing and not with_undo:
                return
            await self._task_store.grown(task)
        if closing := self.close(task):
            await asyncio.wait([closing])

    def finish(self, task: LiveTask, last: JournalEntry) -> None:
        record = task.record
        record.ClearField("pending_end")
        record.ClearField("end_after_undo")
        record.ClearField("signals")
        task.task.is_undoing = False
        self._task_store.append(task, last)
        self._end_waits(task, last.state)
        del task.task.prompts[:]
        task.task.is_parked = False
        self._claims.dequeue(task)
        if record.permits:
            self._admission.release(task)
        if task.parent and not last.is_restart:
            self.report_to(task.parent, task, last)
        self.close(task)
        self._clean_up_if_due(task)

    def report_to(self, parent: LiveTask, child: LiveTask, last: JournalEntry) -> None:
        if child.record.parent_step in parent.record.waits:
            if child.task.is_untrusted:
                self._task_store.taint(parent)
            self.settle(parent, child.record.parent_step, _outcome_of(child, last))

    def reopen(self, task: LiveTask) -> None:
        """Queues a task that has been retried."""
        self._claims.require_replay(task.id)
        self._admission.admit(task)

    def close(self, task: LiveTask) -> asyncio.Task[None] | None:
        """Cancels what is left below a task that ends. A restart takes this up again."""
        if task.record.is_closing and task.id not in self._closing:
            self._closing[task.id] = self._task_store.background.start(self._close(task))
        return self._closing.get(task.id)

    def _begin_stopping(self, task: LiveTask, last: JournalEntry) -> None:
        task.record.pending_end.CopyFrom(last)
        task.task.is_undoing = task.record.has_undo and not last.is_restart
        # A child may complete before the cancel reaches it, and must then be compensated.
        waits = task.record.waits.items() if task.task.is_undoing else ()
        awaited = task.steps_with_effects | {step for step, wait in waits if wait.child_id}
        self._end_waits(task, last.state, but=awaited)
        self._task_store.touch(task)
        self.close(task)
        self.finish_stopping(task)

    async def _restart_or_undo(self, task: LiveTask) -> None:
        before = task.is_restarting, task.erasure_count
        try:
            wanted = restarts.CARRIED_KINDS if task.is_restarting else undo.READ_KINDS
            entries = await self._task_store.all_entries(task, wanted)
        except Error as error:
            self._task_store.abandon(error)
            return
        finally:
            self._going_on.discard(task.id)
        last, now = _copy(task.record.pending_end), (task.is_restarting, task.erasure_count)
        if task.is_deleted or not task.is_stopping or now != before:
            self.finish_stopping(task)  # It was cancelled or erased meanwhile.
        elif task.is_restarting:
            successor = restarts.add_successor(self._task_store, task, last, entries)
            last.ClearField("payload")
            last.child_id = successor.id
            self._admission.hand_over(task, successor)
            self._admission.admit(successor)
            self.finish(task, last)
        elif steps := undo.steps_to_undo(entries):
            task.record.end_after_undo.CopyFrom(last)
            task.record.ClearField("pending_end")
            undoing = JournalEntry(kind=kinds.ENTRY_KIND_UNDOING, undo_steps=steps)
            undoing.payload.error.CopyFrom(last.payload.error)
            self._task_store.append(task, undoing)
            self._claims.require_replay(task.id)
            self._claims.dequeue(task)  # After a crash it may seem queued, yet have no queue entry.
            self._claims.enqueue(task)
        else:
            self.finish(task, last)

    def _finish_undoing(self, task: LiveTask, fault: str) -> None:
        last = _copy(task.record.end_after_undo)
        if fault:
            told = f"{last.payload.error.message}; not all of its steps were undone: {fault}"
            last.payload.error.message, last.is_erased = str(Error(told)), False
        self.finish(task, last)

    def _end_waits(
        self, task: LiveTask, state: kinds.TaskState.ValueType, but: Collection[str] = ()
    ) -> None:
        record = task.record
        record.is_closing |= state == kinds.TASK_STATE_CANCELED and _may_have_children(task.task)
        record.wake_micros = 0
        if not (record.waits or task.wait_queue or task.task.prompts):
            return
        if record.waits or task.wait_queue:
            record.is_closing |= any(wait.child_id for wait in record.waits.values())
            sent = (
                s for s, wait in record.waits.items() if wait.is_sent and not wait.is_repeatable
            )
            record.dropped_waits.SetInParent()
            record.dropped_waits.sent_calls.extend(step for step in sent if step not in but)
        if task.wait_queue:
            task.wait_queue.clear()
            task.wait_queue = None
        for prompt in own_prompts(task):
            close_prompt(self._task_store, task, prompt.id)
        for step in list(record.waits):
            if step in but:
                record.waits[step].is_withdrawn = True
            else:
                del record.waits[step]
                self._admission.release_call(task, step)
                if call := task.calls.get(step):
                    call.cancel()

    def has_clean_up(self, task: LiveTask) -> bool:
        info = task.task
        found = self._directory.resolve(info.agent, info.space, info.deployment_id)
        return (
            bool(found and found.card.cleans_up and task.record.worker_key_id)
            and info.handler != CLEAN_UP
        )

    def _clean_up_if_due(self, task: LiveTask) -> None:
        record, ended = task.record, task.task
        if record.needs_clean_up and task.is_finished and not record.is_closing:
            record.needs_clean_up, record.is_cleaned_up = False, True
            request = StartTaskRequest(agent=ended.agent, is_untrusted=ended.is_untrusted)
            request.message.parts.add(text=task.id)
            if caller := task.identity:
                with suppress(NotFound):
                    self.create(
                        new_id(),
                        request,
                        caller,
                        ended.space,
                        deployment_id=ended.deployment_id,
                        is_clean_up=True,
                        partition=task.partition,
                    )

    async def _close(self, task: LiveTask) -> None:
        try:
            await self._task_store.committed()
            while task.record.is_closing:  # A stopping task may finish during the last commit.
                state = task.record.pending_end.state or task.task.state
                is_cancelled = state == kinds.TASK_STATE_CANCELED
                with_undo = task.acts_after_stopping and not task.is_finished
                await self._cancel_below(task, is_cancelled, with_undo)
                task.record.is_closing = False
                self._task_store.touch(task)
                self._clean_up_if_due(task)
                self.finish_stopping(task)
                await self._task_store.committed()
        except Error as error:
            self._task_store.abandon(error)
        finally:
            del self._closing[task.id]

    async def _cancel_below(self, task: LiveTask, also_spawned: bool, with_undo: bool) -> None:
        error, stopped = Cancelled(f"task {task.id} above it has ended"), []
        first_id = task.task.first_id if also_spawned else ""
        for record in await self._task_store.store.read(records.children, task.id, first_id):
            is_over = record.task.state in FINAL_STATES and not (
                also_spawned and _may_have_children(record.task)
            )
            if is_over or not (also_spawned or record.parent_step):
                continue
            if child := await self._task_store.load(record.task.id):
                child = await restarts.latest_of(self._task_store, child)
                self.stop(child, kinds.TASK_STATE_CANCELED, error)
                stopped.append(child)
                if _may_have_children(child.task) and not child.record.is_closing:
                    await self._cancel_below(child, also_spawned, with_undo)
        for child in stopped:
            await self.ended(child, with_undo)

    def check_startable(self, request: StartTaskRequest, caller: Identity, space: str) -> None:
        deployment = self._deployment(request.agent, caller, space)
        handler = _handler(deployment.card, request.handler)
        check_input(deployment.card, handler, request.message)
        task = Task(agent=request.agent, handler=handler.name, labels=request.labels)
        pools.require_label(deployment, task)

    def _deployment(
        self, agent: str, caller: Identity, space: str, deployment_id: str = ""
    ) -> Deployment:
        if found := self._directory.resolve(agent, space, deployment_id):
            return found
        names = (name for name in self._directory.names() if self._directory.resolve(name, space))
        known = [name for name in names if f"task:{name}" in caller.grants]
        raise NotFound(f"there is no agent {agent!r}{suggest(agent, known)}")


def _handler(card: AgentCard, wanted: str) -> TaskHandler:
    if not (names := [handler.name for handler in card.handlers]):
        raise NotFound(f"agent {card.name!r} does no tasks")
    if wanted and wanted not in names:
        # An outsider's words must not reach a task in an error, which would not mark it.
        hint = "its card lists them" if card.is_untrusted else f"it has {', '.join(names)}"
        raise NotFound(f"agent {card.name!r} has no handler {wanted!r}; {hint}")
    return card.handlers[names.index(wanted) if wanted else 0]


def _fail_on_bad_input(task: LiveTask, restart: JournalEntry) -> None:
    """By the worker's own card, or a deployment that changes the input would end old tasks."""
    assert task.claim is not None
    card = task.claim.worker.instance.card
    try:
        for handler in card.handlers:
            if handler.name == task.task.handler:
                check_input(card, handler, restart.payload.message)
    except InvalidArgument as error:
        restart.is_restart, restart.state = False, kinds.TASK_STATE_FAILED
        restart.payload.CopyFrom(Payload(error=error.status))


def _may_have_children(task: Task) -> bool:
    """Those that it spawned before a restart are counted on its predecessors."""
    return bool(task.child_count or task.first_id)


def _copy(entry: JournalEntry) -> JournalEntry:
    copy = JournalEntry()
    copy.CopyFrom(entry)
    return copy


def _outcome_of(child: LiveTask, last: JournalEntry) -> Payload:
    if last.state == kinds.TASK_STATE_COMPLETED:
        return last.payload
    outcome = Payload(error=last.payload.error)
    # Its own code could pass for the parent's: an unknown outcome, or a call never delivered.
    outcome.error.ClearField("details")
    ending = f"task {child.id} of {child.task.agent} ended as {state_name(last.state)}"
    outcome.error.message = str(Error(f"{ending}: {outcome.error.message}"))
    return outcome
