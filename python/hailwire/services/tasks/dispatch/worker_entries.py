"""Acts on the entries that a worker writes."""

from hailwire.rpc.content import QUESTIONS
from hailwire.rpc.errors import InvalidArgument, ResourceExhausted
from hailwire.rpc.size_limits import MAX_CONTENT_BYTES, check_content_size
from hailwire.services.tasks.allowances import overdue
from hailwire.services.tasks.dispatch.claims import Claims
from hailwire.services.tasks.dispatch.workers import Claim
from hailwire.services.tasks.human_input.prompts import STALLS, open_prompt
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.services.tasks.validation import check_entry
from hailwire.services.tasks.waiting.tool_calls import Calls
from hailwire.services.tasks.waiting.waits import CHILDREN, WAITS, Waits
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Payload, Prompt
from hailwire.v1.worker_pb2 import AppendJournalRequest

# Bad JSON in one of these fails only that wait, with an error that the handler can catch.
_CHECKED_LATER = (kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_APPROVAL, *CHILDREN)
_CLAIM_ENDS = (
    *(kinds.ENTRY_KIND_PARKED, kinds.ENTRY_KIND_YIELDED),
    *(kinds.ENTRY_KIND_STALLED, kinds.ENTRY_KIND_FINISHED),
)
_WORKERS_KINDS = frozenset(each for each in kinds.EntryKind.values() if 10 <= each < 100)
_PROGRESS = (kinds.ENTRY_KIND_RESULT, kinds.ENTRY_KIND_OBSERVED)
_ENDINGS = (kinds.TASK_STATE_COMPLETED, kinds.TASK_STATE_FAILED, kinds.TASK_STATE_REJECTED)


class WorkerEntries:
    def __init__(
        self,
        task_store: TaskStore,
        claims: Claims,
        lifecycle: Lifecycle,
        calls: Calls,
        waits: Waits,
    ) -> None:
        self._task_store = task_store
        self._claims = claims
        self._lifecycle = lifecycle
        self._calls = calls
        self._waits = waits

    def append(self, claim: Claim, request: AppendJournalRequest) -> bool:
        """False if the task passed its allowance on the way, so that the rest was left out."""
        task = claim.task
        _check(task, request)
        if error := overdue(task, self._task_store.clock):
            self._lifecycle.fail(task, error)
        for given in request.entries:
            if task.claim is not claim:
                return False
            entry, kind = JournalEntry(), given.kind
            entry.CopyFrom(given)  # Otherwise it would keep the whole request in memory.
            if entry.has_undo:
                task.record.has_undo, task.task.is_undoing = True, task.is_stopping
            if kind in WAITS:
                if not task.is_stopping:
                    self._waits.begin(claim, entry)
                elif kind == kinds.ENTRY_KIND_TRY_FAILED:
                    # Without this entry, the step's outcome would seem unknown.
                    self._task_store.append(task, entry)
            elif kind in _CLAIM_ENDS:
                self._end_claim(claim, entry)
            else:
                self._task_store.append(task, entry)
                if kind in _PROGRESS:
                    task.record.try_count, task.record.silence_count = claim.deposit, 0
                    self._claims.note_progress(task, claim.worker)
                    claim.burst_count = 0
                    if task.wait_queue:
                        task.wait_queue.note_observed(entry.step)
                elif kind == kinds.ENTRY_KIND_USAGE:
                    self._charge(task, entry.token_count)
                elif kind == kinds.ENTRY_KIND_WITHDRAWN:
                    self._waits.withdraw(task, entry.step)
        return True

    def charge_for_model(self, task: LiveTask, token_count: int, input_token_count: int) -> None:
        if not task.is_finished:  # With a step, replay does not take it for the handler's own note.
            usage = JournalEntry(kind=kinds.ENTRY_KIND_USAGE, step="model", token_count=token_count)
            usage.input_token_count = input_token_count
            self._task_store.append(task, usage, is_urgent=False)  # The step's result follows.
        self._charge(task, token_count)

    def _charge(self, task: LiveTask, token_count: int) -> None:
        spent = None
        for above in task.lineage():
            above.task.token_count = min(above.task.token_count + token_count, 2**63)
            self._task_store.touch(above, is_urgent=False)
            allowance = above.task.allowance
            if allowance.HasField("tokens") and above.task.token_count > allowance.tokens:
                spent = above
        if spent:
            error = ResourceExhausted(
                f"task {spent.id} used over its {spent.task.allowance.tokens} tokens"
            )
            # Otherwise what a child uses would end its compensations.
            if not spent.task.is_undoing:
                self._lifecycle.fail(spent, error)
            self._lifecycle.fail(task, error)

    def _end_claim(self, claim: Claim, entry: JournalEntry) -> None:
        task, kind = claim.task, entry.kind
        if task.is_stopping:
            self._claims.put_back(task, costs_try=False)
        elif kind == kinds.ENTRY_KIND_FINISHED:
            self._lifecycle.conclude(task, entry)
        elif kind == kinds.ENTRY_KIND_STALLED:
            self._stall(task, entry)
        else:
            self._give_up_claim(task, entry)
        is_stuck = entry.prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE
        if kind == kinds.ENTRY_KIND_PARKED or (kind == kinds.ENTRY_KIND_STALLED and is_stuck):
            self._claims.kept.add(claim, is_stuck)

    def _give_up_claim(self, task: LiveTask, entry: JournalEntry) -> None:
        record, is_parking = task.record, entry.kind == kinds.ENTRY_KIND_PARKED
        has_unread_outcome = record.outcome_sequence > entry.sequence
        entry.ClearField("payload")
        self._task_store.append(task, entry)
        if is_parking and (record.waits or record.queued_sequence) and not has_unread_outcome:
            self._park(task)
            if task.wait_queue:
                task.wait_queue.note_idle_handler()
            record.wake_micros = (
                self._task_store.clock.micros_after(entry.wait_ms) if entry.wait_ms else 0
            )
        else:
            self._claims.put_back(task, costs_try=is_parking and not has_unread_outcome)

    def _stall(self, task: LiveTask, entry: JournalEntry) -> None:
        prompt = Prompt(kind=entry.prompt.kind, step=entry.step)
        if entry.step or prompt.kind == kinds.PROMPT_KIND_UNKNOWN_OUTCOME:
            prompt.subject = entry.target or f"{task.task.agent}."
        prompt.result_schema_json = entry.prompt.result_schema_json
        if entry.step.startswith("call:"):
            prompt.result_schema_json = self._calls.result_schema_of(entry.target, task)
        said = entry.payload
        payload = Payload(
            message=said.message, json=said.json, step_arguments_json=said.step_arguments_json
        )
        entry.ClearField("payload")  # The prompt has it.
        self._task_store.append(task, entry)
        self._park(task)
        open_prompt(self._task_store, task, prompt, payload)

    def _park(self, task: LiveTask) -> None:
        self._claims.dequeue(task)
        task.task.is_parked = True


def _check(task: LiveTask, request: AppendJournalRequest) -> None:
    is_large, last = request.ByteSize() > MAX_CONTENT_BYTES, len(request.entries) - 1
    new_waits = set()
    for position, entry in enumerate(request.entries):
        kind, fault = entry.kind, ""
        if is_large:
            check_content_size(entry.ByteSize(), f"an entry of task {task.id}")
        if kind not in _WORKERS_KINDS or entry.actor or entry.is_erased or entry.signal_sequence:
            fault = "is not for a worker to write"
        elif kind in _CLAIM_ENDS and position != last:
            fault = "ends the claim, so it must come last"
        elif kind == kinds.ENTRY_KIND_FINISHED and entry.state not in _ENDINGS:
            fault = "needs the state COMPLETED, FAILED or REJECTED"
        elif entry.is_restart and entry.state != kinds.TASK_STATE_COMPLETED:
            fault = "can restart only as FINISHED with the state COMPLETED"
        elif kind == kinds.ENTRY_KIND_STALLED and entry.prompt.kind not in STALLS:
            fault = "needs the prompt kind UNKNOWN_OUTCOME, CHANGED_CODE or UNDO_FAILED"
        elif kind in WAITS:
            if not entry.step or task.is_waiting_for(entry.step) or entry.step in new_waits:
                fault = "needs a step that is not already waiting"
            elif entry.prompt.kind not in (kinds.PROMPT_KIND_UNSPECIFIED, *QUESTIONS):
                fault = "can only ask a question"
            new_waits.add(entry.step)
        if fault:
            raise InvalidArgument.for_fields(f"task {task.id}", [(f"entries[{position}]", fault)])
        if kind not in _CHECKED_LATER:
            check_entry(entry)
