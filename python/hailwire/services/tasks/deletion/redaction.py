"""Erases payloads from journals, and keeps the entries."""

from collections.abc import Callable, Iterator, Sequence

from sqlalchemy import Connection, update

from hailwire.rpc.content import MASKED_JSON, text_of
from hailwire.services.tasks.storage import records
from hailwire.services.tasks.storage.tables import journal
from hailwire.store.scrubber import require_scrub
from hailwire.v1.journal_pb2 import ENTRY_KIND_OUTCOME, ENTRY_KIND_OUTPUT, JournalEntry, Payload


def quoting(
    connection: Connection, task_id: str, has_quote: Callable[[JournalEntry], bool]
) -> list[JournalEntry]:
    """The entries with a quote, the calls that brought one, and output that has one in pieces."""
    entries = list(with_payloads(connection, task_id))
    found = {each.sequence: each for each in entries if has_quote(each)}
    calls = {each.step for each in found.values() if each.kind == ENTRY_KIND_OUTCOME}
    rest = [each for each in entries if each.sequence not in found]
    output = "".join(text_of(each.payload.artifact.parts, "") for each in rest)
    is_in_output = has_quote(JournalEntry(payload=Payload(json=output)))
    return [*found.values()] + [
        each
        for each in rest
        if (each.step or each.prompt.step) in calls
        or (is_in_output and each.kind == ENTRY_KIND_OUTPUT)
    ]


def with_payloads(connection: Connection, task_id: str) -> Iterator[JournalEntry]:
    after = 0
    while page := records.entries(connection, task_id, after, 2**62, None):
        after = page[-1].sequence
        yield from (entry for entry in page if entry.HasField("payload"))


def erase(connection: Connection, task_id: str, entries: Sequence[JournalEntry]) -> None:
    """The arguments of all of the task's steps go too, since any could have come from these."""
    for entry in entries:
        entry.ClearField("payload")
        entry.ClearField("labels")
        entry.is_erased = True
        _rewrite(connection, task_id, entry)
    for entry in with_payloads(connection, task_id) if entries else ():
        if entry.payload.step_arguments_json:
            entry.payload.ClearField("step_arguments_json")
            _rewrite(connection, task_id, entry)


def erase_chosen(
    connection: Connection, task_id: str, chooses: Callable[[JournalEntry], bool]
) -> int:
    entries = [*filter(chooses, with_payloads(connection, task_id))]
    erase(connection, task_id, entries)
    if entries:
        require_scrub(connection)
    return len(entries)


def mask(connection: Connection, task_id: str, change: Callable[[str], str]) -> None:
    """Changes the text of the message that started the task, and drops its other parts."""
    for first in records.entries(connection, task_id, 0, 1, None):
        if not first.is_erased:
            parts = first.payload.message.parts
            text = change(text_of(parts))
            del parts[:]
            parts.add(text=text, metadata_json=MASKED_JSON)
            _rewrite(connection, task_id, first)


def _rewrite(connection: Connection, task_id: str, entry: JournalEntry) -> None:
    row = update(journal).filter_by(task_id=task_id, sequence=entry.sequence)
    connection.execute(row.values(body=entry.SerializeToString()))
