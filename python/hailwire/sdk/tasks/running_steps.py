"""The steps of one run that are in progress on this worker."""

import asyncio
import functools
from collections.abc import Callable, Container, Coroutine
from typing import Any

from hailwire.sdk.tasks.history import name_of
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.v1.journal_pb2 import ENTRY_KIND_INTENT, JournalEntry
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY

OnEnd = Callable[[str, JournalEntry | None], object]


class RunningSteps:
    def __init__(self, writer: JournalWriter) -> None:
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self.tasks: dict[str, asyncio.Task[None]] = {}
        self.stopped: set[str] = set()
        """Those that have been told to stop."""
        self.finished: dict[str, JournalEntry] = {}
        """Where a step leaves its result, since its asyncio task may yet end as cancelled."""
        self.with_undo: set[str] = set()
        """Those whose results a compensation needs, even if the task is cancelled."""
        self.read_only: dict[str, bytes] = {}
        """Those that write no intent, with their digests."""
        self._unrecorded: dict[tuple[str, bytes], list[str]] = {}
        """The same, by name and digest, for as long as the journal has no trace of them."""

    def start(
        self, step_key: str, work: Coroutine[Any, Any, None], read_only_digest: bytes, on_end: OnEnd
    ) -> None:
        """`on_end` gets the step's key and its result, if it has one."""
        if read_only_digest:
            self.read_only[step_key] = read_only_digest
            self._unrecorded.setdefault((name_of(step_key), read_only_digest), []).append(step_key)
        # Not through the loop's task factory, since a step contains its own faults.
        task = self.tasks[step_key] = asyncio.Task(work, loop=self._loop)
        finish = functools.partial(self._finish, step_key, on_end)
        task.add_done_callback(finish, context=self._writer.context)

    def stop(self, step_key: str) -> None:
        self.stopped.add(step_key)
        self.tasks[step_key].cancel()

    def stop_all(self, but: Container[str] = ()) -> None:
        for step_key in self.tasks:
            if step_key not in but:
                self.stop(step_key)

    def record_intents(self, step_key: str) -> None:
        """For a read-only step and all like it, which replay could otherwise not tell apart."""
        digest = self.read_only[step_key]
        for twin in self._unrecorded.pop((name_of(step_key), digest), ()):
            self._writer.add(
                JournalEntry(
                    kind=ENTRY_KIND_INTENT, step=twin, digest=digest, effect=EFFECT_READ_ONLY
                )
            )

    def _finish(self, step_key: str, on_end: OnEnd, _: object) -> None:
        del self.tasks[step_key]
        self.with_undo.discard(step_key)
        if digest := self.read_only.get(step_key):
            twins = self._unrecorded.get(likeness := (name_of(step_key), digest), [])
            if twins == [step_key]:
                del self._unrecorded[likeness]
            elif step_key in twins:
                self.record_intents(step_key)
            del self.read_only[step_key]
        on_end(step_key, self.finished.pop(step_key, None))
        self.stopped.discard(step_key)
