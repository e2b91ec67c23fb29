"""Replays a journal through its handler, but starts no step and writes nothing."""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, cast

from hailwire.rpc.call import Call, Peer
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.execution import SETTLE_TURNS, Compensation, Execution
from hailwire.sdk.tasks.handler_runner import TaskHandler, start_handler
from hailwire.sdk.tasks.history import History
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.v1.journal_pb2 import ENTRY_KIND_YIELDED, JournalEntry
from hailwire.v1.task_pb2 import Task


class DryRun(Execution):
    def __init__(
        self, info: Task, entries: Sequence[JournalEntry], until: Collection[str] = ()
    ) -> None:
        """With `until`, it goes only as far as it must to learn these steps' compensations."""
        writer = JournalWriter(cast(Peer, _Discard()), "", info.id, lambda _: None)
        super().__init__(info, History(entries), writer, lambda: None)
        self._first = entries[0]
        self._wanted = set(until)
        self._is_stopped = False
        self.compensations: dict[str, Compensation] = {}

    @property
    def is_live(self) -> bool:
        return False

    async def replay(self, handler: TaskHandler | None, mesh: Mesh) -> JournalEntry:
        """Gives STALLED, FINISHED or, if the handler would go on, YIELDED.

        The handler stays where it is, with whatever it has opened, until `stop_handler`.
        """
        start_handler(handler, self._first, self, mesh, nullcontext())
        try:
            last = await asyncio.shield(self.ending)
        except asyncio.CancelledError:
            self.stop_handler()
            raise
        assert last is not None
        return last

    def note_compensation(self, step: str, compensation: Compensation) -> None:
        if step in self._wanted:
            self.compensations[step] = compensation
            if len(self.compensations) == len(self._wanted):
                self.end(JournalEntry(kind=ENTRY_KIND_YIELDED))

    def stop_handler(self) -> None:
        self._is_stopped = True
        self.end(None)
        super().stop_handler()

    def check_alive(self) -> None:
        if self._is_stopped:
            raise asyncio.CancelledError

    def _pump(self, turns_left: int) -> None:
        if turns_left or self.history.to_replay:
            super()._pump(turns_left)
        else:
            self.end(JournalEntry(kind=ENTRY_KIND_YIELDED))

    def _go_live(self) -> None:
        self._pump_soon(SETTLE_TURNS)  # The handler may yet find that it cannot use a result.

    def _park(self, entry: JournalEntry) -> None:
        self.end(entry)


class _Discard:
    async def dispatch(self, request: Any, call: Call) -> None:
        pass
