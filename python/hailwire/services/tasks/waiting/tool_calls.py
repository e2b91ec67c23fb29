"""Makes a task's tool calls. They belong to the server, so they outlive the worker that asked."""

import asyncio
import time
from contextlib import nullcontext
from weakref import WeakSet

from pydantic_core import from_json

from hailwire.rpc.auth.identity import Patterns
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.content import agent_says
from hailwire.rpc.errors import (
    Cancelled,
    DeadlineExceeded,
    Erased,
    Error,
    Internal,
    NotDelivered,
    NotFound,
    OutcomeInDoubt,
    PermissionDenied,
    Unauthenticated,
    Unavailable,
    clip,
    may_have_run,
)
from hailwire.rpc.method import method_at
from hailwire.rpc.router import Router
from hailwire.rpc.size_limits import check_content_size
from hailwire.services.registry.agent_proxy import ServerLost
from hailwire.services.tasks.calling_task import CallingTask
from hailwire.services.tasks.dispatch.claims import MAX_TRIES
from hailwire.services.tasks.dispatch.queue import POISON_TRIES
from hailwire.services.tasks.flow_control.admission import Admission
from hailwire.services.tasks.human_input.approval_gate import ApprovalGate
from hailwire.services.tasks.human_input.policy import ProposedCall
from hailwire.services.tasks.human_input.prompts import open_prompt
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import RETRY_PAUSE_SECONDS, TaskStore
from hailwire.services.tasks.waiting.retries import delay_ms
from hailwire.services.tools.service import ToolService
from hailwire.v1.journal_pb2 import (
    ENTRY_KIND_CALL_FAILED,
    PROMPT_KIND_QUESTION,
    JournalEntry,
    Payload,
    Prompt,
)
from hailwire.v1.tool_pb2 import EFFECT_IDEMPOTENT, EFFECT_READ_ONLY, CallToolRequest, ToolQuestion

CALL_TOOL = method_at("/hailwire.v1.ToolService/CallTool")
DEFAULT_TIMEOUT_MS = 60_000
FIRST_LOOK_MS = 200
LONGEST_LOOK_MS = 30_000


class Calls:
    def __init__(
        self,
        task_store: TaskStore,
        lifecycle: Lifecycle,
        approval_gate: ApprovalGate,
        admission: Admission,
        tools: ToolService,
        router: Router,
    ) -> None:
        self._task_store = task_store
        self._lifecycle = lifecycle
        self._approval_gate = approval_gate
        self._admission = admission
        admission.call_permitted.add(self.attempt)
        self._tools = tools
        self._router = router
        self.running = BackgroundTasks()
        self.is_draining = False
        self._paused: list[tuple[LiveTask, str]] = []
        """Those that were due while their partitions were moving."""
        self._loaded: WeakSet[LiveTask] = WeakSet()
        """Only a task that has been read from disk can have outlived a server."""
        self._poison_lock = asyncio.Lock()
        """Calls whose servers keep dying run one at a time, so that the guilty fail alone."""

    def attempt(self, task: LiveTask, step: str, entry: JournalEntry | None = None) -> None:
        wait = task.record.waits[step]
        # Repeatable until it is known not to be, so that a crash before it leaves only delays it.
        wait.due_micros = 0
        wait.is_sent = True
        wait.is_repeatable |= not wait.HasField("question")
        self._task_store.touch(task)
        if self.is_draining:
            return
        if not self._task_store.partitions.is_working(task.partition):
            self._paused.append((task, step))
            return
        self._approval_gate.expect(task, step)
        running = task.calls[step] = self.running.start(self._attempt(task, step, entry))

        def note_end(_: object) -> None:
            if task.calls.get(step) is running:
                del task.calls[step]
                self._approval_gate.release(task, step)

        running.add_done_callback(note_end)

    def resume_paused(self) -> None:
        paused, self._paused = self._paused, []
        for task, step in paused:
            if task.partition in self._task_store.partitions.outgoing:
                self._paused.append((task, step))
            elif step in task.record.waits and not task.has_moved:
                self.attempt(task, step)

    def cut_off(self, task: LiveTask) -> None:
        """For a task whose partition leaves before its calls have ended."""
        for step, call in task.calls.items():
            call.cancel()
            if step in task.record.waits:
                task.record.waits[step].crash_count = 0
                self._task_store.touch(task)

    def resume(self, task: LiveTask) -> None:
        """A task with a call in flight stays in memory, so one just loaded has lost its calls."""
        self._loaded.add(task)
        cause = "the server stopped while it was running"
        for step, wait in list(task.record.waits.items()):
            if wait.HasField("question") and not wait.question.HasField("answer"):
                continue
            if wait.is_sent and wait.is_repeatable:
                if task.record.has_undo:  # If no later try succeeds, this one may need undoing.
                    self._note_try(task, step, wait.failure_count + 1, Unavailable(cause), 0)
                self.attempt(task, step)
            elif wait.is_sent:
                self._doubt(task, step, cause)

    def result_schema_of(self, tool: str, task: LiveTask) -> str:
        declared = self._tools.declared(tool, task.task)
        return declared.output_schema_json if declared else ""

    async def _attempt(self, task: LiveTask, step: str, entry: JournalEntry | None) -> None:
        try:
            entry = entry or await self._recorded_call(task, step)
        except Error as error:
            self._task_store.abandon(error)
            return
        wait = task.record.waits.get(step)
        is_poison = wait is not None and wait.crash_count >= POISON_TRIES
        try:
            async with self._poison_lock if is_poison else nullcontext():
                await self._send(task, step, entry)
        except Error as error:
            self._failed(task, step, entry, error)
        except asyncio.CancelledError:
            is_cut_off = (
                self._task_store.broken.done()
                or task.partition not in self._task_store.partitions.owned
            )
            if step not in task.record.waits or is_cut_off:
                raise
            # A hosted tool runs in this asyncio task, and may have cancelled it.
            self._failed(task, step, entry, Cancelled(f"{entry.target} was cancelled"))
        finally:
            task.steps_with_effects.discard(step)

    async def _recorded_call(self, task: LiveTask, step: str) -> JournalEntry:
        """With the arguments that were approved, if those are in another entry."""
        wait, call = task.record.waits[step], JournalEntry()
        first, later = wait.sequence, wait.arguments_sequence
        if max(first, later) > task.saved_sequence:  # It was paused for a move that was called off.
            await self._task_store.committed()
        call.CopyFrom((await self._task_store.entries(task, first - 1, first))[0])
        if later:
            [approved] = await self._task_store.entries(task, later - 1, later)
            call.payload.json = approved.payload.json
            call.is_erased |= approved.is_erased
        return call

    async def _send(self, task: LiveTask, step: str, entry: JournalEntry) -> None:
        if entry.is_erased:
            raise Erased(f"the arguments of {step} have been erased")
        allowance, space = task.task.allowance, task.task.space
        if allowance.HasField("tools") and entry.target not in Patterns(allowance.tools.patterns):
            raise PermissionDenied(
                f"the allowance of task {task.id} does not include {entry.target}"
            )
        agent = await self._task_store.keyring.identify_id(task.record.worker_key_id)
        if task.identity is None:
            raise Unauthenticated(f"key {task.task.caller!r} has been revoked")
        calling = CallingTask(self._task_store, task)
        call = Call(
            CALL_TOOL,
            space,
            identity=task.identity.delegated_to(agent, space).inside(calling),
            traceparent=task.record.traceparent,
        )
        key = f"{task.id}/{entry.sequence if len(step) > 150 else step}"
        request = CallToolRequest(
            tool=entry.target, arguments_json=entry.payload.json, idempotency_key=key
        )
        request.is_for_model, request.may_ask = task.task.is_model_driven, True
        tool, wait = self._tools.vet(request, call), task.record.waits[step]
        if goes_on := wait.HasField("question"):
            request.answered.CopyFrom(wait.question)
        if wait.crash_count >= MAX_TRIES:
            fault = f"the server that hosts {tool.name} died {MAX_TRIES} times while {step} ran"
            self._lifecycle.settle(task, step, Payload(error=Internal(fault).status))
            return
        was_held = self._admission.has_held(task, step)
        was_allowed = was_held or wait.failure_count > 0
        proposed = ProposedCall(calling, tool, entry.payload.json, call, was_allowed)
        if (arguments := await self._approval_gate.arguments_to_run(step, proposed)) is None:
            self._admission.release_call(task, step)
            return
        self._approval_gate.release(task, step)
        if not (goes_on or self._admission.may_call(task, step, tool.name)):
            if wait.is_withdrawn:
                raise NotDelivered(f"task {task.id} stopped waiting for {step}")
            wait.is_sent = False
            self._task_store.touch(task)
            return
        call.has_permit = True
        request.arguments_json = arguments
        wait.is_repeatable = tool.effect in (EFFECT_READ_ONLY, EFFECT_IDEMPOTENT)
        hosted = self._tools.hosted_instances(tool.name, task.task)
        # Counted in advance, since nobody is left to count it if the tool kills this server.
        deposit = task in self._loaded and any(not each.link for each in hosted)
        crash_count, wait.crash_count = wait.crash_count, wait.crash_count + deposit
        if tool.effect != EFFECT_READ_ONLY:
            task.steps_with_effects.add(step)
        if tool.effect != EFFECT_READ_ONLY or deposit:
            self._task_store.touch(task)
            await self._task_store.committed()
        elif was_held:  # Otherwise after a crash its permit could be spent again.
            await self._task_store.committed()
        call.deadline = time.monotonic() + (entry.wait_ms or DEFAULT_TIMEOUT_MS) / 1000
        try:
            response = await self._router.dispatch(request, call)
        except Error as error:
            wait.crash_count = crash_count + (isinstance(error, ServerLost) and bool(hosted))
            raise
        if response.HasField("question"):
            wait.crash_count = crash_count
            self._ask(task, step, tool.name, response.question)
            return
        result = response.result_json
        check_content_size(size_bytes := len(result.encode()), f"{tool.name} ran, but its result")
        try:
            from_json(result or "null")
        except ValueError as error:
            raise Internal(f"{tool.name} ran, but its result cannot be read: {error}") from None
        disk = self._task_store.store.disk
        # A result that does not fit waits here, since its commit would hold up all tasks.
        while not (disk.has_room(size_bytes) or task.is_stopping):  # noqa: ASYNC110
            await asyncio.sleep(RETRY_PAUSE_SECONDS)
        self._lifecycle.settle(task, step, Payload(json=result))

    def _ask(self, task: LiveTask, step: str, tool: str, question: ToolQuestion) -> None:
        if step not in task.record.waits:
            return
        if task.is_stopping:  # It waits only for this call, and nobody could answer.
            raise Cancelled(f"task {task.id} was stopped while {tool} had a question")
        wait = task.record.waits[step]
        kept = ToolQuestion(state=question.state[:2000], instance_id=question.instance_id)
        wait.question.CopyFrom(kept)
        wait.is_approved = True  # The policy has let this very call begin.
        asked = Payload(message=agent_says(f"{tool} asks:\n{clip(question.text, 20_000)}"))
        open_prompt(self._task_store, task, Prompt(kind=PROMPT_KIND_QUESTION, step=step), asked)

    def _failed(self, task: LiveTask, step: str, entry: JournalEntry, error: Error) -> None:
        if step not in task.record.waits:  # The task has been stopped.
            return
        wait, is_unsafe = task.record.waits[step], not task.record.waits[step].is_repeatable
        if wait.HasField("question"):  # Any further try begins afresh.
            wait.ClearField("question")
            if is_unsafe and isinstance(error, NotDelivered | NotFound | PermissionDenied):
                self._doubt(task, step, f"it had begun, and did not get its answer: {error}")
                return
        pause_ms: int | None
        costs_no_try = isinstance(error, NotDelivered) or (
            isinstance(error, ServerLost) and not is_unsafe
        )
        if costs_no_try:  # The longer it has waited, the less often it looks.
            waited_ms = (self._task_store.clock.micros() - entry.time.ToMicroseconds()) // 1000
            pause_ms = min(max(waited_ms // 4, FIRST_LOOK_MS), LONGEST_LOOK_MS)
        elif is_unsafe and may_have_run(error):
            timed_out = isinstance(error, DeadlineExceeded)
            self._doubt(task, step, "it did not finish in time" if timed_out else str(error))
            return
        else:
            wait.failure_count += 1
            pause_ms = delay_ms(entry.retry, wait.failure_count, error, is_unsafe)
        if pause_ms is None or wait.is_withdrawn:
            self._lifecycle.settle(task, step, Payload(error=error.status))
        else:
            wait.is_sent = False
            self._task_store.set_timer(wait, pause_ms)
            self._task_store.touch(task)
            if not costs_no_try:
                self._note_try(task, step, wait.failure_count, error, pause_ms)

    def _note_try(
        self, task: LiveTask, step: str, try_number: int, error: Error, pause_ms: int
    ) -> None:
        failed = JournalEntry(kind=ENTRY_KIND_CALL_FAILED, step=step, wait_ms=pause_ms)
        failed.try_number = try_number
        failed.payload.error.CopyFrom(error.status)
        self._task_store.append(task, failed)

    def _doubt(self, task: LiveTask, step: str, cause: str) -> None:
        unknown = OutcomeInDoubt.of(task.id, step, cause)
        self._lifecycle.settle(task, step, Payload(error=unknown.status))
