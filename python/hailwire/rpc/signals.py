"""Reads from a journal what became of a task's signals."""

from collections.abc import Iterable

from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry


def unreceived_signals(entries: Iterable[JournalEntry]) -> list[JournalEntry]:
    """Also those that a wait took just as the handler gave that wait up."""
    signals, taken, received = [], {}, set()
    for entry in entries:
        if entry.kind == kinds.ENTRY_KIND_SIGNALED:
            signals.append(entry)
        elif entry.signal_sequence:
            taken[entry.step] = entry.signal_sequence
        elif entry.kind == kinds.ENTRY_KIND_OBSERVED and entry.step in taken:
            received.add(taken[entry.step])
        elif entry.kind == kinds.ENTRY_KIND_WITHDRAWN and entry.step in taken:
            received.discard(taken[entry.step])
    return [each for each in signals if each.sequence not in received]
