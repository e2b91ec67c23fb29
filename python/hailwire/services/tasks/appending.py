"""Acts on the entries that a worker writes."""

import json
import time

from hailwire.rpc.content import QUESTIONS
from hailwire.rpc.errors import Cancelled, Error, InvalidArgument, ResourceExhausted
from hailwire.rpc.ids import new_id
from hailwire.rpc.limits import MAX_CONTENT_BYTES, check_content_size
from hailwire.services.tasks.allowances import overdue
from hailwire.services.tasks.calls import Calls
from hailwire.services.tasks.checks import check_start
from hailwire.services.tasks.claims import Claim, Claims
from hailwire.services.tasks.ledger import Ledger
from hailwire.services.tasks.lifecycle import Lifecycle
from hailwire.services.tasks.live import LiveTask
from hailwire.services.tasks.prompts import STALLS, open_prompt
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Payload, Prompt
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.worker_pb2 import AppendJournalRequest

MAX_OPEN_WAITS = 1000
MAX_WAIT_MS = 1000 * 3600 * 24 * 365 * 100

_CHILDREN = (kinds.ENTRY_KIND_DELEGATE, kinds.ENTRY_KIND_SPAWN)
_WAITS = (kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_ASK, kinds.ENTRY_KIND_SLEEP, *_CHILDREN)
_PROGRESS = (kinds.ENTRY_KIND_RESULT, kinds.ENTRY_KIND_OBSERVED)
_ENDINGS = (kinds.TASK_STATE_COMPLETED, kinds.TASK_STATE_FAILED, kinds.TASK_STATE_REJECTED)


class Appending:
    def __init__(self, ledger: Ledger, claims: Claims, lifecycle: Lifecycle, calls: Calls) -> None:
        self._ledger = ledger
        self._claims = claims
        self._lifecycle = lifecycle
        self._calls = calls

    def append(self, claim: Claim, request: AppendJournalRequest) -> bool:
        """False if the task passed its allowance on the way, so that the rest was left out."""
        task = claim.task
        _check(task, request)
        if error := overdue(task):
            self._lifecycle.fail(task, error)
        for given in request.entries:
            if task.claim is not claim:
                return False
            entry, kind = JournalEntry(), given.kind
            entry.CopyFrom(given)  # Or it would keep the whole request in memory.
            if kind in _WAITS:
                self._wait(claim, entry)
            elif kind >= kinds.ENTRY_KIND_PARKED:
                self._end_claim(task, entry)
            else:
                self._ledger.append(task, entry)
                if kind in _PROGRESS:
                    task.record.try_count, task.record.silence_count = claim.worker.deposit, 0
                    self._claims.note_progress(task, claim.worker)
                elif kind == kinds.ENTRY_KIND_USAGE:
                    self._charge(task, entry.token_count)
                elif kind == kinds.ENTRY_KIND_WITHDRAWN:
                    self._withdraw(task, entry.step)
        return True

    def _wait(self, claim: Claim, entry: JournalEntry) -> None:
        task, step, kind = claim.task, entry.step, entry.kind
        is_full = len(task.record.waits) >= MAX_OPEN_WAITS
        wait, question = task.record.waits[step], Payload(message=entry.payload.message)
        if kind in _CHILDREN:
            entry.child_id = new_id()
        elif kind == kinds.ENTRY_KIND_ASK:
            entry.ClearField("payload")  # The prompt has it.
        wait.kind, wait.sequence = kind, self._ledger.append(task, entry).sequence
        try:
            if is_full:
                raise ResourceExhausted(
                    f"task {task.id} waits for over {MAX_OPEN_WAITS} things at once"
                )
            if kind == kinds.ENTRY_KIND_CALL:
                self._calls.attempt(task, step, entry)
            elif kind in _CHILDREN:
                self._start_child(claim, entry)
            elif kind == kinds.ENTRY_KIND_SLEEP or entry.wait_ms:
                wait.due_micros = time.time_ns() // 1000 + min(entry.wait_ms, MAX_WAIT_MS) * 1000
            if kind == kinds.ENTRY_KIND_ASK:
                prompt_kind = entry.prompt.kind or kinds.PROMPT_KIND_QUESTION
                open_prompt(self._ledger, task, Prompt(kind=prompt_kind, step=step), question)
        except Error as error:
            entry.child_id = ""
            self._lifecycle.settle(task, step, Payload(error=error.status))

    def _start_child(self, claim: Claim, entry: JournalEntry) -> None:
        task, (agent, _, handler) = claim.task, entry.target.partition(".")
        assert task.identity is not None
        caller = task.identity.lent_to(claim.worker.instance.identity, task.task.space)
        request = StartTaskRequest(
            agent=agent, handler=handler, message=entry.payload.message, allowance=entry.allowance
        )
        check_start(request)
        parent_step = entry.step if entry.kind == kinds.ENTRY_KIND_DELEGATE else ""
        self._lifecycle.create(entry.child_id, request, caller, task.task.space, task, parent_step)
        if parent_step:
            task.record.waits[entry.step].child_id = entry.child_id
        else:
            self._lifecycle.settle(task, entry.step, Payload(json=json.dumps(entry.child_id)))

    def _withdraw(self, task: LiveTask, step: str) -> None:
        wait = task.record.waits.get(step)
        error = Cancelled(f"task {task.id} stopped waiting for {step}")
        if wait and wait.child_id:
            self._ledger.chores.start(self._cancel_child(wait.child_id, error))
        elif wait and wait.is_sent:
            wait.is_withdrawn = True
        elif wait:
            self._lifecycle.settle(task, step, Payload(error=error.status))

    async def _cancel_child(self, child_id: str, error: Error) -> None:
        if child := await self._ledger.load(child_id):
            self._lifecycle.stop(child, kinds.TASK_STATE_CANCELED, error)

    def charge_for_model(self, task: LiveTask, token_count: int) -> None:
        if not task.is_finished:  # With a step, replay does not take it for the handler's own note.
            usage = JournalEntry(kind=kinds.ENTRY_KIND_USAGE, step="model", token_count=token_count)
            self._ledger.append(task, usage)
        self._charge(task, token_count)

    def _charge(self, task: LiveTask, token_count: int) -> None:
        spent = None
        for above in task.lineage():
            above.task.token_count = min(above.task.token_count + token_count, 2**63)
            self._ledger.touch(above)
            allowance = above.task.allowance
            if allowance.HasField("tokens") and above.task.token_count > allowance.tokens:
                spent = above
        if spent:
            error = ResourceExhausted(
                f"task {spent.id} used over its {spent.task.allowance.tokens} tokens"
            )
            self._lifecycle.fail(spent, error)
            self._lifecycle.fail(task, error)

    def _end_claim(self, task: LiveTask, entry: JournalEntry) -> None:
        record, kind = task.record, entry.kind
        if kind == kinds.ENTRY_KIND_FINISHED:
            self._lifecycle.finish(task, entry)
            return
        has_news = record.outcome_sequence > entry.sequence
        payload = Payload(message=entry.payload.message)
        entry.ClearField("payload")
        self._ledger.append(task, entry)
        if kind == kinds.ENTRY_KIND_STALLED or (
            kind == kinds.ENTRY_KIND_PARKED and not has_news and record.waits
        ):
            self._claims.dequeue(task)
            task.task.is_parked = True
        else:
            is_blameless = kind == kinds.ENTRY_KIND_YIELDED or has_news
            self._claims.put_back(task, costs_try=not is_blameless)
        if kind == kinds.ENTRY_KIND_STALLED:
            subject = entry.target or f"{task.task.agent}."
            open_prompt(
                self._ledger,
                task,
                Prompt(kind=entry.prompt.kind, step=entry.step, subject=subject),
                payload,
            )


def _check(task: LiveTask, request: AppendJournalRequest) -> None:
    is_large, last = request.ByteSize() > MAX_CONTENT_BYTES, len(request.entries) - 1
    new_waits = set()
    for position, entry in enumerate(request.entries):
        kind, fault = entry.kind, ""
        if is_large:
            check_content_size(entry.ByteSize(), f"an entry of task {task.id}")
        if (
            not kinds.ENTRY_KIND_INTENT <= kind <= kinds.ENTRY_KIND_FINISHED
            or entry.actor
            or entry.is_erased
        ):
            fault = "is not for a worker to write"
        elif kind >= kinds.ENTRY_KIND_PARKED and position != last:
            fault = "ends the claim, so it must come last"
        elif kind == kinds.ENTRY_KIND_FINISHED and entry.state not in _ENDINGS:
            fault = "needs the state COMPLETED, FAILED or REJECTED"
        elif kind == kinds.ENTRY_KIND_STALLED and entry.prompt.kind not in STALLS:
            fault = "needs the prompt kind UNKNOWN_OUTCOME or CHANGED_CODE"
        elif kind in _WAITS:
            if not entry.step or entry.step in task.record.waits or entry.step in new_waits:
                fault = "needs a step that is not already waiting"
            elif entry.prompt.kind not in (kinds.PROMPT_KIND_UNSPECIFIED, *QUESTIONS):
                fault = "can only ask a question"
            new_waits.add(entry.step)
        if fault:
            raise InvalidArgument.for_fields(f"task {task.id}", [(f"entries[{position}]", fault)])
