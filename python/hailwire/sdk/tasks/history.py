"""What a task's journal tells a handler that is run again."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry

_NOTES = (kinds.ENTRY_KIND_OUTPUT, kinds.ENTRY_KIND_PROGRESS, kinds.ENTRY_KIND_USAGE)
_DELIVERIES = (kinds.ENTRY_KIND_RESULT, kinds.ENTRY_KIND_OBSERVED)
_BEGINNINGS = (
    *(kinds.ENTRY_KIND_INTENT, kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_ASK),
    *(kinds.ENTRY_KIND_SLEEP, kinds.ENTRY_KIND_DELEGATE, kinds.ENTRY_KIND_SPAWN),
)


class Cue(NamedTuple):
    """The handler began a step or, if `is_delivery`, was given its result."""

    step: str
    is_delivery: bool
    begun_count: int
    note_count: int


class History:
    def __init__(self, entries: Iterable[JournalEntry]) -> None:
        self.script: deque[Cue] = deque()
        self.beginnings: dict[str, JournalEntry] = {}
        self.results: dict[str, JournalEntry] = {}
        self.digests: dict[str, bytes] = {}
        self.with_output: set[str] = set()
        self.patches: set[str] = set()
        self.note_count = 0
        """Outputs, progress notes and charges outside any step."""
        self._loose: set[str] = set()
        for entry in entries:
            self._add(entry)
        self._occurrences: Counter[str] = Counter()
        self._loose_by_likeness: defaultdict[tuple[str, bytes], deque[str]] = defaultdict(deque)
        for step in sorted(self._loose, key=lambda step: int(step.rpartition("#")[2])):
            self._loose_by_likeness[step.rpartition("#")[0], self.digests[step]].append(step)

    def identify(self, name: str, digest: bytes) -> str:
        """The step that this is: its name and occurrence, or a loose step just like it."""
        count = self._occurrences[name] + 1
        while (step := f"{name}#{count}") in self._loose:
            count += 1
        alike = self._loose_by_likeness.get((name, digest))
        if alike and self.digests.get(step) != digest:
            return alike.popleft()
        self._occurrences[name] = count
        return step

    def _add(self, entry: JournalEntry) -> None:
        kind, step = entry.kind, entry.step
        if kind in _BEGINNINGS:
            self.beginnings[step], self.digests[step] = entry, entry.digest
            self.script.append(Cue(step, False, 0, self.note_count))
        elif kind in _DELIVERIES:
            if kind == kinds.ENTRY_KIND_RESULT:
                self.results[step], self.digests[step] = entry, entry.digest
            self.script.append(Cue(step, True, entry.begun_count, self.note_count))
        elif kind == kinds.ENTRY_KIND_OUTCOME:
            self.results[step] = entry
        elif kind in _NOTES and not step:
            self.note_count += 1
        elif kind == kinds.ENTRY_KIND_OUTPUT:
            self.with_output.add(step)
        elif kind == kinds.ENTRY_KIND_RETRACTED:
            self.with_output.discard(step)
        elif kind == kinds.ENTRY_KIND_PATCHED:
            self.patches.add(entry.target)
        elif kind == kinds.ENTRY_KIND_RESOLVED:
            self._resolve(entry)

    def _resolve(self, entry: JournalEntry) -> None:
        """The handler will now get another result, so what it did after the old one binds no more.

        Those steps become loose: one that comes again keeps its result, wherever it comes.
        """
        while self.script:
            cue = self.script.pop()
            if cue.step == entry.step and cue.is_delivery:
                self.note_count = cue.note_count
                break
            self._loose.add(cue.step)
        self.results.pop(entry.step, None)
        if entry.resolution == kinds.RESOLUTION_RETRY:
            self.beginnings.pop(entry.step, None)
