"""What a task's journal tells a handler that is run again."""

from collections import defaultdict, deque
from collections.abc import Container, Iterable
from typing import NamedTuple

from hailwire.rpc.content import without_compensations
from hailwire.rpc.errors import Cancelled
from hailwire.sdk.tasks.argument_digests import digest_of
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry

TIMEOUT = "asyncio:timeout"
"""The name of the sleep that stands for an asyncio timeout."""

_NOTES = (kinds.ENTRY_KIND_OUTPUT, kinds.ENTRY_KIND_PROGRESS, kinds.ENTRY_KIND_USAGE)
_DELIVERIES = (kinds.ENTRY_KIND_RESULT, kinds.ENTRY_KIND_OBSERVED)
_BEGINNINGS = (
    *(kinds.ENTRY_KIND_INTENT, kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_ASK),
    *(kinds.ENTRY_KIND_SLEEP, kinds.ENTRY_KIND_DELEGATE, kinds.ENTRY_KIND_SPAWN),
    *(kinds.ENTRY_KIND_APPROVAL, kinds.ENTRY_KIND_RECEIVE, kinds.ENTRY_KIND_TRY_FAILED),
)


class ReplayEvent(NamedTuple):
    """The handler began a step or, if `is_delivery`, was given its result."""

    step: str
    is_delivery: bool
    begun_count: int
    note_count: int


def name_of(step_key: str) -> str:
    return step_key.rpartition("#")[0]


class History:
    def __init__(self, entries: Iterable[JournalEntry]) -> None:
        self.to_replay: deque[ReplayEvent] = deque()
        self.beginnings: dict[str, JournalEntry] = {}
        self.results: dict[str, JournalEntry] = {}
        self.digests: dict[str, bytes] = {}
        self.failed_tries: dict[str, int] = {}
        self.with_output: set[str] = set()
        self.patches: dict[str, int] = {}
        """For each change, how many times the handler took its old side first."""
        self._withdrawn: dict[str, int] = {}
        """With the length of `to_replay` at that time."""
        self._notes: list[JournalEntry] = []
        """Outputs, progress notes and charges outside any step."""
        self._loose_notes: defaultdict[bytes, int] = defaultdict(int)
        self._delivered: set[str] = set()
        """Those whose results are in `to_replay`."""
        self._reopened: set[str] = set()
        """Those that are to begin anew, so the handler need not begin them as it did."""
        self._superseded: set[str] = set()
        """Those that were undone, or that a person has been asked about in another's name."""
        self._undone: set[str] = set()
        self.effects_before_retry: dict[str, deque[str]] = {}
        """By name, the steps that would be repeated by one with other arguments."""
        for entry in without_compensations(entries):
            self._add(entry)
        if self._reopened:
            self.to_replay = deque(
                event for event in self.to_replay if event.step not in self._reopened
            )
        self._positions = {step_key: position for position, step_key in enumerate(self.digests)}
        self._occurrences: defaultdict[str, int] = defaultdict(int)
        self._unclaimed: defaultdict[tuple[str, bytes], deque[str]] = defaultdict(deque)
        for step_key in sorted(
            self.digests.keys() - self._undone, key=lambda step_key: (len(step_key), step_key)
        ):
            self._unclaimed[name_of(step_key), self.digests[step_key]].append(step_key)

    def key_for(self, name: str, digest: bytes) -> str:
        """The first recorded step with this name and these arguments, or else a new one.

        So it does not matter in which order branches begin their steps.
        """
        if alike := self._unclaimed.get((name, digest)):
            return alike.popleft()
        while True:
            self._occurrences[name] += 1
            if (step_key := f"{name}#{self._occurrences[name]}") not in self.digests:
                return step_key

    def take_earlier_effect(self, step_key: str, begun: Container[str]) -> str:
        """For a new step: one of its name that ran before a retry, and that this run skipped."""
        earlier = (
            None if step_key in self.digests else self.effects_before_retry.get(name_of(step_key))
        )
        while earlier:
            if (found := earlier.popleft()) not in begun and found not in self._superseded:
                self._superseded.add(found)
                return found
        return ""

    def has_step(self, name: str, digest: bytes) -> bool:
        return bool(self._unclaimed.get((name, digest)))

    def position_of(self, name: str, digest: bytes) -> int | None:
        """Where in the journal's order the step is that `key_for` would give, if recorded."""
        alike = self._unclaimed.get((name, digest))
        return self._positions[alike[0]] if alike else None

    def forget_results(self, steps: Iterable[str]) -> None:
        """So that a handler which stays in memory does not keep its whole journal there."""
        for step_key in steps:
            self.results.pop(step_key, None)
            self.beginnings.pop(step_key, None)

    def add_outcome(self, outcome: JournalEntry) -> None:
        if outcome.tries_again:
            self.beginnings.pop(outcome.step, None)
        else:
            self.results[outcome.step] = outcome

    def has_noted(self, note: JournalEntry) -> bool:
        """Whether an earlier run has written this note. Each counts once."""
        if self._loose_notes and self._loose_notes[likeness := _likeness(note)]:
            self._loose_notes[likeness] -= 1
            return True
        return bool(self._notes and self._notes.pop())

    def _add(self, entry: JournalEntry) -> None:
        kind, step_key = entry.kind, entry.step
        if kind in _BEGINNINGS:
            self.beginnings[step_key], self.digests[step_key] = entry, entry.digest
            self.to_replay.append(ReplayEvent(step_key, False, 0, len(self._notes)))
            self._reopened.discard(step_key)
            if kind == kinds.ENTRY_KIND_TRY_FAILED:
                self.failed_tries[step_key] = entry.try_number
        elif kind in _DELIVERIES:
            if kind == kinds.ENTRY_KIND_RESULT:
                self.results[step_key], self.digests[step_key] = entry, entry.digest
                self._superseded.add(entry.target)
            self._delivered.add(step_key)
            self._reopened.discard(step_key)
            self.to_replay.append(ReplayEvent(step_key, True, entry.begun_count, len(self._notes)))
        elif kind == kinds.ENTRY_KIND_OUTCOME:
            self.add_outcome(entry)
        elif kind in _NOTES and not step_key:
            self._notes.append(entry)
        elif kind == kinds.ENTRY_KIND_OUTPUT:
            self.with_output.add(step_key)
        elif kind == kinds.ENTRY_KIND_RETRACTED:
            self.with_output.discard(step_key)
        elif kind == kinds.ENTRY_KIND_PATCHED:
            self.patches.setdefault(entry.target, entry.unpatched_count)
        elif kind == kinds.ENTRY_KIND_WITHDRAWN:
            self._withdrawn[step_key] = len(self.to_replay)
        elif kind == kinds.ENTRY_KIND_RESOLVED:
            self._resolve(entry)
        elif kind == kinds.ENTRY_KIND_RETRIED:
            for each in entry.effect_steps:
                self.effects_before_retry.setdefault(name_of(each), deque()).append(each)

    def _resolve(self, entry: JournalEntry) -> None:
        """The handler will now get another result, so what it did after the old one binds no more.

        A step or a note from then that comes again is still not repeated, wherever it comes.
        """
        if entry.step in self._delivered:
            self._rewind_to(entry.step)
        self.results.pop(entry.step, None)
        if entry.resolution == kinds.RESOLUTION_RETRY:
            self.beginnings.pop(entry.step, None)
            self.failed_tries.pop(entry.step, None)
            self._reopened.add(entry.step)
        if entry.is_undone:
            self._undone.add(entry.step)
            self._superseded.add(entry.step)

    def _rewind_to(self, delivered: str) -> None:
        while delivered in self._delivered:
            if (event := self.to_replay.pop()).is_delivery:
                self._delivered.discard(event.step)
        for note in self._notes[event.note_count :]:
            self._loose_notes[_likeness(note)] += 1
        del self._notes[event.note_count :]
        since = [
            step_key for step_key, length in self._withdrawn.items() if length > len(self.to_replay)
        ]
        for step_key in since:  # Perhaps only because the handler was unwinding.
            del self._withdrawn[step_key]
            begun, outcome = self.beginnings.get(step_key), self.results.get(step_key)
            had_no_effect = outcome and outcome.payload.error.code == Cancelled.CODE.value[0]
            if begun and had_no_effect and begun.kind != kinds.ENTRY_KIND_DELEGATE:
                del self.beginnings[step_key], self.results[step_key]


def _likeness(note: JournalEntry) -> bytes:
    return digest_of([note.kind, note.token_count, note.payload])
