"""One run of a handler: gives it the recorded results in the recorded order, then goes on live.

Live results take the same road as recorded ones, one at a time, so that a replay meets the same
interleaving of concurrent branches. A run parks when it has an open wait and no running step. Its
handler stays in memory, and whatever that does next is held until the claim is granted again.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from hailwire.rpc.content import agent_says
from hailwire.rpc.errors import Cancelled, Error, Internal, OutcomeInDoubt
from hailwire.sdk.tasks.abandoned_steps import AbandonedSteps, FirstTry
from hailwire.sdk.tasks.history import TIMEOUT, History, name_of
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.sdk.tasks.options import Options
from hailwire.sdk.tasks.running_steps import RunningSteps
from hailwire.sdk.tasks.scopes import Timer
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.task_pb2 import Task
from hailwire.v1.tool_pb2 import EFFECT_UNSAFE

# Loop turns that a branch gets to act on its result before another branch gets one.
SETTLE_TURNS = 10
# How long a handler must have been waiting before it parks, which costs two commits.
PARK_SECONDS = {
    kinds.ENTRY_KIND_ASK: 0.005,
    kinds.ENTRY_KIND_APPROVAL: 0.005,
    kinds.ENTRY_KIND_CALL: 0.5,
    kinds.ENTRY_KIND_TRY_FAILED: 2,  # A brief fault should not cost it its conversation's turn.
}
OTHER_PARK_SECONDS = 0.1
# With more open waits than this, the server may have queued some.
WIDE_WAIT_COUNT = 1000
# A replay is stuck once it has not moved for this long and then, since a busy loop makes any time
# short, for this many turns. A branch that is in `asyncio.sleep` gets some longer.
STUCK_SECONDS = 0.3
STUCK_TURNS = 200
STUCK_IN_SLEEP_SECONDS = 3


class Operation(Protocol):
    """A step or a wait."""

    name: str
    digest: bytes

    @property
    def may_have_effect(self) -> bool: ...

    def launch(self, key: str) -> None:
        """Is called if the journal has no result for it."""

    def describe(self, stall: JournalEntry) -> None:
        """Adds what a person needs in order to give its result."""


class Compensation(NamedTuple):
    operation: Operation
    options: Options
    value_of: Callable[[JournalEntry], Any]
    """Makes the step's result into what the handler was given."""


class Execution:
    def __init__(
        self, info: Task, history: History, writer: JournalWriter, on_park: Callable[[], object]
    ) -> None:
        self.info, self.task_id, self.agent = info, info.id, info.agent
        self.history = history
        self.writer = writer
        self._seen_sequence = info.last_sequence
        self._on_park = on_park
        self._loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[JournalEntry | None] = self._loop.create_future()
        """The entry that ends the claim, or None if the claim has been lost."""
        self.branches: set[asyncio.Task[Any]] = set()
        self.timers: dict[Timer, None] = {}
        self.steps = RunningSteps(writer)
        self.unknown_outcome: JournalEntry | None = None
        """The stall that asks about the first unknown outcome, which a failure turns into."""
        self.fired_timeout = ""
        """The step of the latest asyncio timeout that went off."""
        self._open: dict[str, asyncio.Future[JournalEntry]] = {}
        self._operations: dict[str, Operation] = {}
        """Those that have begun and have no result yet."""
        self._begun: set[str] = set()
        self._begun_count = 0
        self._held: dict[str, Callable[[], object] | None] = {}
        self._on_server: dict[str, kinds.EntryKind.ValueType] = {}
        self._outstanding = {
            step_key: begun.kind
            for step_key, begun in history.beginnings.items()
            if begun.kind != kinds.ENTRY_KIND_INTENT and step_key not in history.results
        }
        """The server's waits, whether or not the handler still wants them."""
        self._changed = asyncio.Event()
        self._abandoned: dict[str, None] = {}
        self.is_wide = False
        """It has had very many waits open at once, and not all have ended."""
        self.abandoned = AbandonedSteps(history, writer)
        self._ready: deque[JournalEntry] = deque()
        self._activity_count = 0
        self._is_pumping = False
        self._is_yielding = False
        self.is_parked = False
        self.is_lost = False
        self._idle_timer: asyncio.Handle | None = None

    @property
    def is_live(self) -> bool:
        return not (self.history.to_replay or self._is_yielding or self.is_parked)

    def begin(
        self, operation: Operation, on_launch: Callable[[str], object] | None = None
    ) -> tuple[str, asyncio.Future[JournalEntry]]:
        """Gives its key, and a future for the entry with its result.

        If it cannot start at once, `on_launch` is called when it does.
        """
        step_key = self.history.key_for(operation.name, operation.digest)
        self._begun.add(step_key)
        self._begun_count += operation.name != TIMEOUT
        self._activity_count += 1
        self._operations[step_key] = operation
        result = self._open[step_key] = self._loop.create_future()
        self._launch_or_hold(step_key, on_launch)
        return step_key, result

    def note_compensation(self, step_key: str, compensation: Compensation) -> None:
        """Only a dry run needs it: a task that ends may have another worker by then."""

    def rejoin(self, first: FirstTry) -> asyncio.Future[JournalEntry]:
        """Waits again for something that the handler had given up."""
        step_key, result = first.step, self._loop.create_future()
        self._activity_count += 1
        if entry := self.abandoned.unreceived.pop(step_key, None):
            result.set_result(entry)
            return result
        self._open[step_key] = result
        # The new wait for a signal has its own timeout, so the old one only hands over what it got.
        if (
            step_key in self._abandoned
            and self._outstanding.get(step_key) != kinds.ENTRY_KIND_RECEIVE
        ):
            del self._abandoned[step_key]
        if not first.is_launched:
            self._launch_or_hold(step_key, None)
        elif step_key in self._abandoned:
            self._withdraw_abandoned()
        return result

    def give_up(
        self, step_key: str, operation: Operation, result: asyncio.Future[JournalEntry]
    ) -> None:
        """The branch that waited for it has been cancelled."""
        is_launched = step_key not in self._held
        if operation.may_have_effect and (is_launched or step_key in self.history.digests):
            self.abandoned.add(operation.name, operation.digest, FirstTry(step_key, is_launched))
            if result.done() and not result.cancelled():
                self.abandoned.unreceived[step_key] = result.result()
        self.abandon(step_key)

    def abandon(self, step_key: str) -> None:
        """The handler no longer waits for it."""
        if not self._open.pop(step_key, None):
            return
        self._held.pop(step_key, None)
        if step_key in self.steps.read_only:
            if not self.ending.done():  # Or replay would give it the result of a later try.
                self.steps.record_intents(step_key)
            self.steps.stop(step_key)
        elif step_key not in self.steps.tasks:
            self._abandoned[step_key] = None
            self.ask_to_resume()
            self._pump_soon()

    def add_branch(self, branch: asyncio.Task[Any] | None) -> None:
        if branch and branch not in self.branches:
            self.branches.add(branch)
            branch.add_done_callback(self.branches.discard)

    def lose(self, stops_steps: bool) -> None:
        """Unless the task was cancelled, a step that is running is better finished than cut off."""
        self.is_lost = True
        self._changed.set()
        self.writer.drop_held()
        self.end(None)
        if stops_steps:
            self.steps.stop_all()

    def stop(self) -> None:
        """The task is being cancelled, but the results of its running steps are still wanted."""
        if self.is_parked:
            self.lose(stops_steps=True)
        self.end(JournalEntry(kind=kinds.ENTRY_KIND_YIELDED))
        self._outstanding.clear()  # The server sees to its calls.
        self._changed.set()
        self.steps.stop_all(but=self.steps.with_undo)

    def stop_handler(self) -> None:
        for branch in self.branches:
            branch.cancel()
        for step_key in self.steps.read_only:
            self.steps.stop(step_key)

    def check_alive(self) -> None:
        if self.ending.done():  # Such as in a `finally` block, as the handler is stopped.
            raise asyncio.CancelledError

    def leave_to_server(self, step_key: str, entry: JournalEntry) -> None:
        self._on_server[step_key] = self._outstanding[step_key] = entry.kind
        self.is_wide |= len(self._on_server) > WIDE_WAIT_COUNT
        if step_key not in self.history.beginnings:
            entry.step = step_key
            self.writer.add(entry, is_urgent=True)
        self._watch_for_idleness()

    def receive(self, outcome: JournalEntry) -> None:
        self._seen_sequence = max(self._seen_sequence, outcome.sequence)
        self._outstanding.pop(outcome.step, None)
        self._changed.set()
        if not self._on_server.pop(outcome.step, None):
            self.history.add_outcome(outcome)
            return
        self.is_wide &= bool(self._on_server)
        if outcome.tries_again:
            self._try_again(outcome.step)
        else:
            self._ready.append(outcome)
        self._pump_soon()

    def yield_soon(self) -> None:
        self._is_yielding = True
        self._pump_soon()

    def ask_to_resume(self) -> None:
        """For a parked handler that has gone on by itself. A stuck replay must be able to move."""
        if self.is_parked and (not self.history.to_replay or self._can_replay_next()):
            self.writer.ask_to_resume()

    def park_at_once(self) -> None:
        """For a test's clock: skips the pause before an idle handler parks."""
        if self._idle_timer and not self.history.to_replay:
            self._stop_watching()
            self._check_idleness(self._activity_count, 0)

    @property
    def is_in_plain_sleep(self) -> bool:
        """It is in an `asyncio.sleep` and has no wait on the server, so it will not park."""
        is_busy = self._on_server or self._is_pumping or self.is_parked or self.ending.done()
        return not is_busy and any(not each.is_timeout for each in self.timers)

    def resume(self, info: Task) -> None:
        self.info, self._seen_sequence = info, max(self._seen_sequence, info.last_sequence)
        self.is_parked = False
        self._activity_count += 1
        self.writer.resume()
        self._pump_soon()

    def end(self, entry: JournalEntry | None) -> None:
        if not self.ending.done():
            self.ending.set_result(entry)
            self._stop_watching()
            if entry and self.is_parked and self.history.to_replay:
                self.lose(stops_steps=False)  # It has already been reported as stuck.
            elif entry:
                self.ask_to_resume()

    def diverge(self, fault: str) -> None:
        self.end(self._changed_code(fault))

    def stall_for(self, kind: Any, step_key: str, operation: Operation, text: str) -> JournalEntry:
        """Asks a person about one step's result."""
        stall = JournalEntry(kind=kinds.ENTRY_KIND_STALLED, step=step_key)
        stall.prompt.kind = kind
        stall.payload.message.CopyFrom(agent_says(text))
        operation.describe(stall)
        return stall

    def missing_step(self) -> str:
        """A recorded step that the handler has not begun in this run, if there is one."""
        steps = (event.step for event in self.history.to_replay if name_of(event.step) != TIMEOUT)
        return next((step_key for step_key in steps if step_key not in self._begun), "")

    async def settle_calls(self) -> None:
        """Before the task ends: a call that has left must finish, and one that has not must not."""
        calls = [
            step_key
            for step_key, kind in self._outstanding.items()
            if kind == kinds.ENTRY_KIND_CALL
        ]
        self._withdraw(calls)
        for step_key in calls:
            while step_key in self._outstanding and not self.is_lost:
                self._changed.clear()
                await self._changed.wait()
        self.record_rest()

    def record_rest(self) -> None:
        """Keeps the results that came too late for the handler."""
        while self._ready:
            result = self._ready.popleft()
            self._note_result(result)
            if result.kind == kinds.ENTRY_KIND_RESULT and not result.sequence:
                self._journal_result(result)

    def keep_unread_signals(self) -> None:
        """Before a restart: those that came just as the handler stopped waiting for them."""
        for step_key, outcome in self.abandoned.unreceived.items():
            if outcome.signal_sequence:
                self.writer.add(JournalEntry(kind=kinds.ENTRY_KIND_WITHDRAWN, step=step_key))

    def _is_wanted(self, step_key: str) -> bool:
        """A run that has ended waits for nothing, but the next one may, as after a stall."""
        return step_key in self._open or self.ending.done()

    def _try_again(self, step_key: str) -> None:
        self.history.beginnings.pop(step_key, None)
        self._activity_count += 1
        if self._is_wanted(step_key):
            self._held[step_key] = None
        else:
            digest = self._operations[step_key].digest
            result = JournalEntry(kind=kinds.ENTRY_KIND_RESULT, step=step_key, digest=digest)
            result.payload.error.CopyFrom(
                Cancelled(f"nothing waited for {step_key} any more").status
            )
            self._ready.append(result)

    def note_step_end(self, step_key: str, result: JournalEntry | None) -> None:
        is_failed_try = result is not None and result.kind == kinds.ENTRY_KIND_TRY_FAILED
        if result and is_failed_try and self._is_wanted(step_key):
            self.history.beginnings.pop(step_key, None)
            self.history.digests[step_key] = result.digest
            self.history.failed_tries[step_key] = result.try_number
            self.leave_to_server(step_key, result)
        elif result:
            result.kind = kinds.ENTRY_KIND_RESULT
            self._ready.append(result)
        elif not (step_key in self.steps.stopped or self.is_lost):  # The next run deals with it.
            self.writer.fail(Internal(f"step {step_key} ended without a result"))
        self._pump_soon()

    def _launch_or_hold(self, step_key: str, on_launch: Callable[[str], object] | None) -> None:
        if self.is_live:
            self._launch(step_key)
        else:
            self._held[step_key] = on_launch and (lambda: on_launch(step_key))
            self.ask_to_resume()
            self._pump_soon()

    def _launch(self, step_key: str) -> None:
        if self._abandoned:
            self._withdraw_abandoned()
        if result := self.history.results.pop(step_key, None):
            self._ready.append(result)
            self._pump_soon()
        elif self.history.effects_before_retry and (
            earlier := self.history.take_earlier_effect(step_key, self._begun)
        ):
            self._doubt(step_key, earlier)
        else:
            self._operations[step_key].launch(step_key)

    def _doubt(self, step_key: str, earlier: str) -> None:
        result = JournalEntry(kind=kinds.ENTRY_KIND_RESULT, step=step_key, target=earlier)
        result.digest, result.effect = self._operations[step_key].digest, EFFECT_UNSAFE
        cause = (
            f"it has not run with these arguments, but did run earlier, as {earlier}. "
            "Resolve it as done to count that run, or as retry to run it with these arguments"
        )
        result.payload.error.CopyFrom(OutcomeInDoubt.of(self.task_id, step_key, cause).status)
        self._ready.append(result)
        self._pump_soon()

    def _withdraw_abandoned(self, is_parking: bool = False) -> None:
        kept, withdrawn = [], []
        for step_key in self._abandoned:
            # An unknown outcome may be unwinding the handler, and a child cannot be started again.
            if (
                self.unknown_outcome
                and not is_parking
                and self._outstanding.get(step_key) == kinds.ENTRY_KIND_DELEGATE
            ):
                kept.append(step_key)
            elif step_key in self._outstanding:
                withdrawn.append(step_key)
        self._abandoned = dict.fromkeys(kept)
        self._withdraw(withdrawn)

    def _withdraw(self, steps: list[str]) -> None:
        # The newest first, or each that ends would make room for a queued one to start.
        for step_key in reversed(steps):
            self.writer.add(
                JournalEntry(kind=kinds.ENTRY_KIND_WITHDRAWN, step=step_key), is_urgent=True
            )

    def _pump_soon(self, turns: int = 0) -> None:
        if not self._is_pumping:
            self._is_pumping = True
            self._loop.call_soon(self._pump, turns, context=self.writer.context)

    def _pump(self, turns_left: int) -> None:
        self._is_pumping = False
        if self.ending.done() or self.is_parked:
            return
        if self.is_wide and self._abandoned and self.is_live and not self.unknown_outcome:
            self._withdraw_abandoned()  # At once, since the server goes on starting queued ones.
        if turns_left:
            self._pump_soon(turns_left - 1)
        elif self.history.to_replay:
            self._replay()
        elif self._held and not self._is_yielding:
            self._launch_held()
            self._pump_soon()
        elif self._ready:
            self._journal_result(result := self._ready.popleft())
            self._deliver(result)
        elif self._is_yielding and not self.steps.tasks:
            self.end(JournalEntry(kind=kinds.ENTRY_KIND_YIELDED))
        elif self._on_server:
            self._watch_for_idleness()

    def _can_replay_next(self) -> bool:
        event = self.history.to_replay[0]
        # Whether a timeout was set may depend on timing, so a replay can do without one.
        is_begun = event.step in self._begun or name_of(event.step) == TIMEOUT
        return is_begun and event.begun_count <= self._begun_count

    def _replay(self) -> None:
        to_replay = self.history.to_replay
        while to_replay and self._can_replay_next():
            event = to_replay.popleft()
            if event.is_delivery and event.step in self._begun:
                self._held.pop(event.step, None)
                self._deliver(result := self.history.results[event.step])
                if result.is_erased:  # The handler cannot do what it did before.
                    to_replay.clear()
                break
        if not to_replay:
            self._stop_watching()
            self._go_live()
        elif self._is_yielding:
            self.end(JournalEntry(kind=kinds.ENTRY_KIND_YIELDED))
        else:
            self._watch_for_idleness()

    def _go_live(self) -> None:
        self.history.forget_results(self._begun - self._operations.keys())
        if not self._is_yielding:
            self._launch_held()
        self._pump_soon()

    def _launch_held(self) -> None:
        results = self.history.results
        for step_key in sorted(
            self._held, key=lambda s: results[s].sequence if s in results else 0
        ):
            on_launch = self._held.pop(step_key)
            self._launch(step_key)
            if on_launch:
                on_launch()

    def _journal_result(self, result: JournalEntry) -> None:
        if result.sequence:
            result = JournalEntry(kind=kinds.ENTRY_KIND_OBSERVED, step=result.step)
        result.begun_count = self._begun_count
        self.writer.add(result)

    def _deliver(self, result: JournalEntry) -> None:
        self._activity_count += 1
        operation = self._note_result(result)
        if (waiting := self._open.pop(result.step, None)) and not waiting.done():
            waiting.set_result(result)
        elif operation and operation.may_have_effect:
            self.abandoned.unreceived[result.step] = result
        if self._open or self._ready or self._is_yielding:
            self._pump_soon(SETTLE_TURNS)

    def _note_result(self, result: JournalEntry) -> Operation | None:
        operation = self._operations.pop(result.step, None)
        if operation and result.payload.error.details and not self.unknown_outcome:
            error = Error.from_status(result.payload.error)
            if isinstance(error, OutcomeInDoubt) and error.step_of(self.task_id):
                self.unknown_outcome = self.stall_for(
                    kinds.PROMPT_KIND_UNKNOWN_OUTCOME, result.step, operation, str(error)
                )
        return operation

    def _watch_for_idleness(self) -> None:
        if self._idle_timer or self.ending.done():
            return
        if self.history.to_replay:
            seconds, turns = STUCK_SECONDS, STUCK_TURNS
            soon = [each.when() - self._loop.time() for each in self.timers]
            seconds += max([0, *(each for each in soon if each < STUCK_IN_SLEEP_SECONDS)])
        elif self.is_wide:
            seconds, turns = OTHER_PARK_SECONDS, 0
        else:
            waits = set(self._on_server.values())
            seconds, turns = max(PARK_SECONDS.get(each, OTHER_PARK_SECONDS) for each in waits), 0
        self._idle_timer = self._loop.call_later(
            seconds, self._check_idleness, self._activity_count, turns, context=self.writer.context
        )

    def _stop_watching(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    def _check_idleness(self, activity_then: int, turns_left: int) -> None:
        self._idle_timer, to_replay = None, self.history.to_replay
        if self.steps.tasks or self.is_parked or not (self._open if to_replay else self._on_server):
            return
        if activity_then != self._activity_count or self._is_pumping:
            self._watch_for_idleness()
        elif turns_left:
            self._idle_timer = self._loop.call_soon(
                self._check_idleness, activity_then, turns_left - 1
            )
        elif to_replay:  # A branch may only be slow. If it comes after all, the run is resumed.
            self._park(self._changed_code(self._mismatch()))
        else:
            self._withdraw_abandoned(is_parking=True)
            parked = JournalEntry(kind=kinds.ENTRY_KIND_PARKED, sequence=self._seen_sequence)
            if self.timers:  # If the handler is dropped from memory, no timer would wake it.
                seconds = min(each.when() for each in self.timers) - self._loop.time()
                parked.wait_ms = math.ceil(min(max(0, seconds), 1e10) * 1000) + 1
            self._park(parked)

    def _park(self, entry: JournalEntry) -> None:
        self.is_parked = True
        self.writer.pause_after(entry, asks_to_resume=not self.history.to_replay)
        self._on_park()

    def _changed_code(self, fault: str) -> JournalEntry:
        said = agent_says(
            f"The code of task {self.task_id} has changed: {fault}. "
            "It goes on once the code fits it again. To change a handler's steps under unfinished "
            "tasks, use `task.patched`."
        )
        prompt = kinds.Prompt(kind=kinds.PROMPT_KIND_CHANGED_CODE)
        return JournalEntry(
            kind=kinds.ENTRY_KIND_STALLED, prompt=prompt, payload=kinds.Payload(message=said)
        )

    def _mismatch(self) -> str:
        missing = self.missing_step()
        new = [name_of(step_key) for step_key in self._held if step_key not in self.history.digests]
        if name_of(missing) in new:
            return f"{missing} has other arguments than the journal recorded"
        instead = f" for {', '.join(new)}" if new else ""
        return f"the journal has {missing or 'another step'} next, but the handler waits{instead}"
