"""What a handler asks the server to wait for."""

from dataclasses import dataclass

from hailwire.sdk.tasks.execution import Execution
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry

MAX_COPIED_CHARACTERS = 2**19
# A wait for a signal is one of them, since it uses the signal up.
_WITH_EFFECTS = (kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_SPAWN, kinds.ENTRY_KIND_RECEIVE)


@dataclass(slots=True)
class Wait:
    execution: Execution
    name: str
    digest: bytes
    entry: JournalEntry

    @property
    def may_have_effect(self) -> bool:
        return self.entry.kind in _WITH_EFFECTS

    def launch(self, key: str) -> None:
        self.execution.leave_to_server(key, self.entry)

    def describe(self, stall: JournalEntry) -> None:
        stall.target = self.entry.target
        if len(arguments := self.entry.payload.json) <= MAX_COPIED_CHARACTERS:
            stall.payload.json = arguments
