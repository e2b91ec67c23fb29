"""The steps and calls with effects that a handler has stopped waiting for, as at a timeout.

They run on. A handler that tries one again is given the first try, or the effect would repeat.
"""

from dataclasses import dataclass

from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.v1.journal_pb2 import ENTRY_KIND_PATCHED, JournalEntry


@dataclass(slots=True)
class FirstTry:
    step: str
    is_launched: bool
    """False if this run has only found it in the journal."""


class AbandonedSteps:
    def __init__(self, history: History, writer: JournalWriter) -> None:
        self._history = history
        self._writer = writer
        self._tries: dict[tuple[str, bytes], list[FirstTry]] = {}
        self.retry_count = 0
        self.unreceived: dict[str, JournalEntry] = {}
        """Those that came when nothing waited for them."""

    def add(self, name: str, digest: bytes, first: FirstTry) -> None:
        self._tries.setdefault((name, digest), []).append(first)

    def take(self, name: str, digest: bytes) -> FirstTry | None:
        if not (tries := self._tries.get((name, digest))):
            return None
        self.retry_count += 1
        # A journal without this mark recorded the retry as a step of its own.
        if (mark := f"hailwire:retry#{self.retry_count}") not in self._history.patches:
            if self._history.to_replay:
                return None
            self._writer.add(JournalEntry(kind=ENTRY_KIND_PATCHED, target=mark))
        return tries.pop(0)
