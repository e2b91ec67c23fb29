"""One run of a handler: gives it the recorded results in the recorded order, then goes on live.

Live results take the same road as recorded ones, one at a time, so that a replay meets the same
interleaving of concurrent branches.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from hailwire.rpc.content import agent_says
from hailwire.rpc.errors import OutcomeUnknown
from hailwire.sdk.tasks.branches import all_waiting
from hailwire.sdk.tasks.history import History, name_of
from hailwire.sdk.tasks.writer import JournalWriter
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY

# Loop turns that a branch gets to act on its result before another branch gets one.
SETTLE_TURNS = 10
# How long a handler must have been waiting before it parks. A replay costs time for each step, so
# a long task waits longer, which keeps its total linear.
PARK_SECONDS = {kinds.ENTRY_KIND_ASK: 0.005, kinds.ENTRY_KIND_CALL: 0.5}
OTHER_PARK_SECONDS = 0.1
PARK_SECONDS_PER_STEP = 0.001
STUCK_REPLAY_SECONDS = 0.2
# If it cannot be told what a replay is waiting for.
BUSY_REPLAY_SECONDS = 60

Begin = Callable[[str], None]


class Execution:
    def __init__(
        self, task_id: str, history: History, writer: JournalWriter, last_sequence: int
    ) -> None:
        self.task_id = task_id
        self.history = history
        self.writer = writer
        self._seen_sequence = last_sequence
        self._loop = asyncio.get_running_loop()
        self.ending: asyncio.Future[JournalEntry | None] = self._loop.create_future()
        """The entry that ends the claim, or None if the claim has been lost."""
        self.branches: set[asyncio.Task[Any]] = set()
        self.running: dict[str, asyncio.Task[JournalEntry | None]] = {}
        """The steps that are running here."""
        self.stoppable: set[str] = set()
        self._open: dict[str, asyncio.Future[JournalEntry]] = {}
        self._begun: set[str] = set()
        self._held: dict[str, Begin] = {}
        self._on_server: dict[str, kinds.EntryKind.ValueType] = {}
        self._outstanding = {
            step: begun.kind
            for step, begun in history.beginnings.items()
            if begun.kind != kinds.ENTRY_KIND_INTENT and step not in history.results
        }
        """The server's waits, whether or not the handler still wants them."""
        self._has_news = asyncio.Event()
        self._unrecorded: dict[tuple[str, bytes], list[str]] = {}
        self._abandoned: list[str] = []
        self._idle_since = 0.0
        self._ready: deque[JournalEntry] = deque()
        self._activity_count = 0
        self._is_pumping = False
        self._is_yielding = False
        self._has_doubt = False
        self.is_lost = False
        self._idle_timer: asyncio.TimerHandle | None = None
        if history.script:
            self._watch_for_idleness()

    async def perform(self, name: str, digest: bytes, begin: Begin) -> JournalEntry:
        """The entry with the step's result. `begin` is called if the journal has none."""
        self.check_alive()
        step = self.history.identify(name, digest)
        if (branch := asyncio.current_task(self._loop)) and branch not in self.branches:
            self.add_branch(branch)
        self._begun.add(step)
        self._activity_count += 1
        self._open[step] = self._loop.create_future()
        result = self._open[step]
        if self.history.script or self._is_yielding:
            self._held[step] = begin
            self._pump_soon()
        else:
            self._launch(step, begin)
        try:
            return await result
        except asyncio.CancelledError:
            self._abandon(step)
            raise

    def add_branch(self, branch: asyncio.Task[Any]) -> None:
        self.branches.add(branch)
        branch.add_done_callback(self.branches.discard)

    def lose(self, stops_steps: bool) -> None:
        """Unless the task was cancelled, a step that is running is better finished than cut off."""
        self.is_lost = True
        self._has_news.set()
        self.end(None)
        for running in self.running.values() if stops_steps else ():
            running.cancel()

    def check_alive(self) -> None:
        if self.ending.done():  # Such as in a `finally` block, as the handler is parked.
            raise asyncio.CancelledError

    def run_here(
        self,
        step: str,
        work: Coroutine[Any, Any, JournalEntry | None],
        unrecorded_digest: bytes = b"",
    ) -> None:
        """A read-only step writes no intent, and gives its digest here instead."""
        likeness = name_of(step), unrecorded_digest

        def finish(running: asyncio.Task[JournalEntry | None]) -> None:
            del self.running[step]
            self.stoppable.discard(step)
            twins = self._unrecorded.pop(likeness, ())
            # Replay could not tell this step from one just like it that has left no trace yet.
            for twin in twins if len(twins) > 1 else ():
                self.writer.add(
                    JournalEntry(
                        kind=kinds.ENTRY_KIND_INTENT,
                        step=twin,
                        digest=unrecorded_digest,
                        effect=EFFECT_READ_ONLY,
                    )
                )
            if not running.cancelled() and (result := running.result()):
                self._ready.append(result)
            self._pump_soon()

        if unrecorded_digest:
            self.stoppable.add(step)
            self._unrecorded.setdefault(likeness, []).append(step)
        self.running[step] = running = self._loop.create_task(work)
        running.add_done_callback(finish)

    def leave_to_server(self, step: str, entry: JournalEntry) -> None:
        self._on_server[step] = self._outstanding[step] = entry.kind
        if step not in self.history.beginnings:
            entry.step = step
            self.writer.add(entry, is_urgent=True)
        self._watch_for_idleness()

    def receive(self, outcome: JournalEntry) -> None:
        self._seen_sequence = max(self._seen_sequence, outcome.sequence)
        self._outstanding.pop(outcome.step, None)
        self._has_news.set()
        if self._on_server.pop(outcome.step, None):
            self._ready.append(outcome)
            self._pump_soon()
        else:
            self.history.results[outcome.step] = outcome

    def yield_soon(self) -> None:
        self._is_yielding = True
        self._pump_soon()

    def end(self, entry: JournalEntry | None) -> None:
        if not self.ending.done():
            self.ending.set_result(entry)
            if self._idle_timer:
                self._idle_timer.cancel()

    def diverge(self, fault: str) -> None:
        said = agent_says(
            f"The code of task {self.task_id} has changed: {fault}. "
            "It goes on once the code is put back; `task.patched` keeps both."
        )
        prompt = kinds.Prompt(kind=kinds.PROMPT_KIND_CHANGED_CODE)
        self.end(
            JournalEntry(
                kind=kinds.ENTRY_KIND_STALLED, prompt=prompt, payload=kinds.Payload(message=said)
            )
        )

    def missing_step(self) -> str:
        """A recorded step that the handler has not begun in this run, if there is one."""
        return next((cue.step for cue in self.history.script if cue.step not in self._begun), "")

    async def settle_calls(self) -> None:
        """Before the task ends: a call that has left must finish, and one that has not must not."""
        calls = {step for step, kind in self._outstanding.items() if kind == kinds.ENTRY_KIND_CALL}
        for step in calls:
            self.writer.add(
                JournalEntry(kind=kinds.ENTRY_KIND_WITHDRAWN, step=step), is_urgent=True
            )
        while not (self.is_lost or calls.isdisjoint(self._outstanding)):
            self._has_news.clear()
            await self._has_news.wait()

    def record_rest(self) -> None:
        """Keeps the results that came too late for the handler."""
        while self._ready:
            if (
                result := self._ready.popleft()
            ).kind == kinds.ENTRY_KIND_RESULT and not result.sequence:
                self._record_delivery(result)

    def _launch(self, step: str, begin: Begin) -> None:
        if self._abandoned:
            self._withdraw_abandoned()
        if result := self.history.results.get(step):
            self._ready.append(result)
            self._pump_soon()
        else:
            begin(step)

    def _abandon(self, step: str) -> None:
        self._open.pop(step, None)
        self._held.pop(step, None)
        if step in self.stoppable:
            self.running[step].cancel()
        elif step not in self.running:
            self._abandoned.append(step)

    def _withdraw_abandoned(self, is_parking: bool = False) -> None:
        kept = []
        for step in self._abandoned:
            # An unknown outcome may be unwinding the handler, and a child cannot be started again.
            if (
                self._has_doubt
                and not is_parking
                and self._outstanding.get(step) == kinds.ENTRY_KIND_DELEGATE
            ):
                kept.append(step)
            elif step in self._outstanding:
                self.writer.add(
                    JournalEntry(kind=kinds.ENTRY_KIND_WITHDRAWN, step=step), is_urgent=True
                )
        self._abandoned = kept

    def _pump_soon(self, turns: int = 0) -> None:
        if not self._is_pumping:
            self._is_pumping = True
            self._loop.call_soon(self._pump, turns)

    def _pump(self, turns_left: int) -> None:
        self._is_pumping = False
        if self.ending.done():
            return
        if turns_left:
            self._pump_soon(turns_left - 1)
        elif self.history.script:
            self._replay()
        elif self._ready:
            self._record_delivery(result := self._ready.popleft())
            self._deliver(result)
        elif self._is_yielding and not self.running:
            self.end(JournalEntry(kind=kinds.ENTRY_KIND_YIELDED))
        elif self._on_server:
            self._watch_for_idleness()

    def _replay(self) -> None:
        script = self.history.script
        while (
            script and script[0].step in self._begun and script[0].begun_count <= len(self._begun)
        ):
            cue = script.popleft()
            if cue.is_delivery:
                self._held.pop(cue.step, None)
                self._deliver(result := self.history.results[cue.step])
                if result.is_erased:  # The handler cannot do what it did before.
                    script.clear()
                break
        if not script:
            self._go_live()
            self._pump_soon()
        elif self._is_yielding:
            self.end(JournalEntry(kind=kinds.ENTRY_KIND_YIELDED))

    def _go_live(self) -> None:
        if self._idle_timer:  # It was set for a stuck replay.
            self._idle_timer.cancel()
            self._idle_timer = None
        results = self.history.results
        in_order = sorted(self._held, key=lambda s: results[s].sequence if s in results else 0)
        for step in in_order if not self._is_yielding else ():
            self._launch(step, self._held.pop(step))

    def _record_delivery(self, result: JournalEntry) -> None:
        if result.sequence:
            result = JournalEntry(kind=kinds.ENTRY_KIND_OBSERVED, step=result.step)
        result.begun_count = len(self._begun)
        self.writer.add(result)

    def _deliver(self, result: JournalEntry) -> None:
        self._activity_count += 1
        if result.payload.error.details and OutcomeUnknown.is_status(result.payload.error):
            self._has_doubt = True
        if (waiting := self._open.pop(result.step, None)) and not waiting.done():
            waiting.set_result(result)
        if self._open or self._ready or self._is_yielding:
            self._pump_soon(SETTLE_TURNS)

    def _watch_for_idleness(self, at_least: float = 0) -> None:
        if self._idle_timer or self.ending.done():
            return
        waits = {
            PARK_SECONDS.get(kind, OTHER_PARK_SECONDS) for kind in set(self._on_server.values())
        }
        seconds = STUCK_REPLAY_SECONDS if self.history.script else max(waits, default=0)
        seconds = max(at_least, seconds + PARK_SECONDS_PER_STEP * len(self._begun))
        self._idle_timer = self._loop.call_later(
            seconds, self._check_idleness, self._activity_count
        )

    def _check_idleness(self, activity_then: int) -> None:
        self._idle_timer = None
        if self.running or not (self.history.script or self._on_server):
            return
        script = self.history.script
        if activity_then != self._activity_count or self._is_pumping or not self._idle_since:
            self._idle_since = self._loop.time()
        is_hopeless = script and self._loop.time() - self._idle_since > BUSY_REPLAY_SECONDS
        if activity_then != self._activity_count or self._is_pumping:
            self._watch_for_idleness()
        elif not (is_hopeless or all_waiting(self.branches, set(self._open.values()))):
            self._watch_for_idleness(at_least=OTHER_PARK_SECONDS)
        elif script:
            self.diverge(self._mismatch())
        else:
            self._withdraw_abandoned(is_parking=True)
            self.end(JournalEntry(kind=kinds.ENTRY_KIND_PARKED, sequence=self._seen_sequence))

    def _mismatch(self) -> str:
        missing = self.missing_step()
        new = [name_of(step) for step in self._held if step not in self.history.digests]
        if name_of(missing) in new:
            return f"{missing} has other arguments than the journal recorded"
        instead = f" for {', '.join(new)}" if new else ""
        return f"the journal has {missing or 'another step'} next, but the handler waits{instead}"
