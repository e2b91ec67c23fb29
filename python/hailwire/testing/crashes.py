"""Checks that handlers are safe to replay, by losing their worker at every journal position."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from hailwire.rpc.call import Call, Handler
from hailwire.rpc.content import text_of
from hailwire.rpc.errors import Aborted
from hailwire.sdk.agent import Agent
from hailwire.server.server import Server
from hailwire.services.tasks.undo import was_cut_off
from hailwire.testing.meshes import LocalMesh, local_mesh
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.tool_pb2 import EFFECT_UNSAFE
from hailwire.v1.worker_pb2 import AppendJournalRequest, AppendJournalResponse

Outcome = TypeVar("Outcome")
_ENDS_OF_TRIES = (kinds.ENTRY_KIND_RESULT, kinds.ENTRY_KIND_TRY_FAILED)


async def crash_everywhere(
    scenario: Callable[[LocalMesh], Awaitable[Outcome]], *agents: Agent, **settings: Any
) -> list[Outcome]:
    """Runs `scenario(mesh)` again and again on a new server, which each time drops the claim one
    journal entry later. Gives what each run returned; the last had no crash.

    If that loses the result of a step that is unsafe or is to be undone, the step is resolved with
    its true result.
    Raises AssertionError if a replay takes other steps than the journal recorded.
    """
    outcomes = []
    for position in itertools.count():
        crash = _Crash(position)
        async with local_mesh(*agents, middleware=[crash.intercept], **settings) as mesh:
            crash.server = mesh.clock.server
            running = asyncio.ensure_future(scenario(mesh))
            try:
                await asyncio.wait([running, crash.divergence], return_when=asyncio.FIRST_COMPLETED)
                if crash.divergence.done():
                    raise AssertionError(crash.divergence.result())
                outcomes.append(running.result())
            except BaseException as failure:
                running.cancel()
                failure.add_note(crash.story or "No worker had been lost.")
                raise
        if not crash.story:
            break
    return outcomes


class _Crash:
    server: Server

    def __init__(self, position: int) -> None:
        self._entries_left = position
        self.story = ""
        self.divergence: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._results: dict[tuple[str, str], JournalEntry | None] = {}
        # Steps that are safe to repeat but have an undo. Each is True until it fails in a way that
        # leaves doubt, about which a person would be asked even with no crash.
        self._undoable: dict[tuple[str, str], bool] = {}

    async def intercept(self, request: Any, call: Call, proceed: Handler) -> Any:
        if not isinstance(request, AppendJournalRequest):
            return await proceed(request, call)
        task_id = self.server.services.tasks.probe.task_id_of(request.claim_id, call)
        last = request.entries[-1]
        if last.prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE and not self.divergence.done():
            self.divergence.set_result(text_of(last.payload.message.parts))
        for entry in request.entries:
            if entry.kind == kinds.ENTRY_KIND_INTENT:
                if entry.has_undo and entry.effect != EFFECT_UNSAFE:
                    self._undoable.setdefault((task_id, entry.step), True)
            elif (task_id, entry.step) in self._undoable and was_cut_off(entry):
                self._undoable[task_id, entry.step] = False
        if self.story:
            key = task_id, last.step
            truth = self._results.get(key)
            if last.kind == kinds.ENTRY_KIND_STALLED and truth and self._undoable.get(key, True):
                return await self._stall_and_resolve(task_id, request, call, truth)
        elif (position := self._position_in(request, task_id)) is not None:
            lost = request.entries[position]
            kind = kinds.EntryKind.Name(lost.kind).removeprefix("ENTRY_KIND_")
            self.story = f"The worker was lost just before it wrote {kind} {lost.step}".strip()
            kept = [*request.entries[:position], JournalEntry(kind=kinds.ENTRY_KIND_YIELDED)]
            await proceed(AppendJournalRequest(claim_id=request.claim_id, entries=kept), call)
            raise Aborted(self.story)
        return await proceed(request, call)

    def _position_in(self, request: AppendJournalRequest, task_id: str) -> int | None:
        """The crash waits while a step is running whose true result it will have to know."""
        results = self._results
        for entry in request.entries:
            if entry.kind in _ENDS_OF_TRIES and (task_id, entry.step) in results:
                results[task_id, entry.step] = entry
        for position, entry in enumerate(request.entries):
            is_running = any(
                owner == task_id and not result for (owner, _), result in results.items()
            )
            if self._entries_left <= 0 and not is_running:
                return position
            self._entries_left -= 1
            if entry.kind == kinds.ENTRY_KIND_INTENT and (
                entry.effect == EFFECT_UNSAFE or entry.has_undo
            ):
                results[task_id, entry.step] = None
        return None

    async def _stall_and_resolve(
        self, task_id: str, request: AppendJournalRequest, call: Call, truth: JournalEntry
    ) -> Any:
        is_undoable = (task_id, truth.step) in self._undoable
        has_failed = truth.kind == kinds.ENTRY_KIND_TRY_FAILED or (
            is_undoable and truth.payload.HasField("error")
        )
        resolution = kinds.RESOLUTION_RETRY if has_failed else kinds.RESOLUTION_DONE
        await self.server.services.tasks.probe.append_and_resolve(
            request, call, self.server.owner_key, resolution, truth.payload
        )
        return AppendJournalResponse()
