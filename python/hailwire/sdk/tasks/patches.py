"""Decides which side of a change a handler takes."""

import inspect
from dataclasses import dataclass

from hailwire.sdk.tasks.execution import Execution
from hailwire.v1.journal_pb2 import ENTRY_KIND_PATCHED, JournalEntry

Place = tuple[tuple[str, int], ...]


@dataclass(slots=True)
class _Change:
    first_place: Place
    unpatched_count: int = 0
    is_patched: bool = False


class Patches:
    """Each pass through the place that first asks decides anew, so a loop can change over.

    Any other place gets the latest decision, so that the parts of one change always agree.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._changes: dict[str, _Change] = {}

    def is_patched(self, name: str) -> bool:
        if (change := self._changes.get(name)) and change.is_patched:
            return True
        history, place = self._execution.history, _place()
        change = self._changes.setdefault(name, _Change(place))
        if place != change.first_place:
            return False
        if (recorded := history.patches.get(name)) is not None:
            change.is_patched = change.unpatched_count >= recorded
        elif not history.script:
            change.is_patched = True
            self._execution.writer.add(
                JournalEntry(
                    kind=ENTRY_KIND_PATCHED, target=name, unpatched_count=change.unpatched_count
                )
            )
        change.unpatched_count += not change.is_patched
        return change.is_patched


def _place() -> Place:
    lines, frame = [], inspect.currentframe()
    while frame:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)
