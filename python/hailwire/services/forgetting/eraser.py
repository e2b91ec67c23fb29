"""Forgets an item or a conversation: in SQL, in each server's memory, and in the database's files.

The first pass erases what `ErasurePlan` finds, in one transaction. A task that was running then may
still write a copy, so its server makes a second pass once the task's worker has let go of it.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from hailwire.cluster.partitions import partition_of
from hailwire.cluster.peers import Peers, cluster_method
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.errors import Aborted, PermissionDenied, Unavailable
from hailwire.rpc.ids import new_id
from hailwire.services.files.access import may_change
from hailwire.services.forgetting import pending, preview_tokens, reports
from hailwire.services.forgetting.apply_plan import apply_plan
from hailwire.services.forgetting.item_queries import (
    has_derived,
)
from hailwire.services.forgetting.pending import Pending, PendingErasures
from hailwire.services.forgetting.plan import ErasurePlan
from hailwire.services.forgetting.quotes import Quotes
from hailwire.services.forgetting.readers import Readers
from hailwire.services.forgetting.target import Target
from hailwire.services.forgetting.task_owners import NOTE_ERASURE, STOP_TASKS, TaskOwners
from hailwire.services.items import conversation_access, reads
from hailwire.services.items.changes import Changes, protected
from hailwire.services.items.items import Items
from hailwire.services.items.kinds import (
    CONVERSATION,
    MEMORY,
    TURN,
    WORKING_ENTRY,
    conversation_item_id,
)
from hailwire.services.schedules.records import Row
from hailwire.services.tasks.holder import EngineHolder
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.service import is_visible
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.store.scrubber import require_scrub
from hailwire.v1 import cluster_pb2 as pb
from hailwire.v1.conversation_pb2 import ForgetConversationRequest
from hailwire.v1.file_pb2 import File
from hailwire.v1.memory_pb2 import ForgetMemoryRequest
from hailwire.v1.provenance_pb2 import Forgotten

ERASE_QUOTES = cluster_method("EraseQuotes")
CLOSING_SECONDS = 5
POLL_SECONDS = 30
# So that each fits in one message between servers.
IDS_PER_CALL = 10_000
PATTERNS_PER_CALL = 2000


class Eraser:
    def __init__(
        self,
        items: Items,
        peers: Peers,
        holder: EngineHolder,
        owners: TaskOwners,
        sealing_key: bytes,
    ) -> None:
        self._pending = PendingErasures(sealing_key)
        self._may_have_pending = asyncio.Event()
        self._awaited: set[tuple[str, str]] = set()
        """The erasures and tasks whose second passes this server has in hand."""
        self._items = items
        self._store = items.store
        self._holder = holder
        self._owners = owners
        self._second_passes = BackgroundTasks()
        self._peers = peers
        peers.serve_as_owner(ERASE_QUOTES, self._erase_quotes)
        peers.server_left.add(self._drop_all_cached)

    async def close(self) -> None:
        await self._owners.close()
        await self._second_passes.wait(CLOSING_SECONDS)
        await self._second_passes.cancel()

    async def forget_item(self, call: Call, request: ForgetMemoryRequest) -> Forgotten:
        item_id = request.id
        stored = await self._store.peek(reads.by_id, call.space, item_id)
        # A working entry leaves no tombstone when it expires.
        if stored is None and not await self._store.peek(has_derived, call.space, item_id):
            raise reads.unknown("memory", item_id)
        kind, item = stored or (WORKING_ENTRY, None)
        call.identity.require(f"method:{kind.remover}")
        if item and await self._store.peek(conversation_access.is_hidden, call, kind, item):
            raise reads.unknown("memory", item_id)
        conversation_id = item.id if item and kind is CONVERSATION else ""
        return await self._forget(call, _target(call, item_id, conversation_id), request)

    async def forget_conversation(
        self, call: Call, request: ForgetConversationRequest
    ) -> Forgotten:
        name = request.conversation_id
        return await self._forget(call, _target(call, conversation_item_id(name), name), request)

    async def finish_forgetting(self) -> None:
        """Takes up the second passes that a crash, a fault or a move has cut short."""
        while True:
            self._may_have_pending.clear()
            rows, faults = await self._store.read(pending.listed), []
            for row in rows:
                try:
                    await self._resume(*row)
                except Exception as fault:  # One must not hold up the others.
                    faults.append(fault)
            if faults:
                raise faults[0]
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS if self._peers.is_shared else None):
                    await self._may_have_pending.wait()

    async def _resume(self, erasure_id: str, task_id: str, space: str, has_task: bool) -> None:
        if has_task:
            note = pb.NoteErasureRequest(space=space, task_ids=[task_id])
            claim_ids = {task_id: ""}
            for answer in await self._owners.ask_until_answered(NOTE_ERASURE, note):
                claim_ids.update(answer.claim_ids)
            await self._search_later(erasure_id, claim_ids)
        elif task_id:
            await self._store.write(pending.remove, erasure_id, task_id)
        elif left := await self._store.read(self._pending.get, erasure_id, ""):
            await self._hand_over(left, {}, searches_again=True)
            await self._store.scrub()

    async def _forget(
        self, call: Call, target: Target, request: ForgetMemoryRequest | ForgetConversationRequest
    ) -> Forgotten:
        target = replace(target, is_previewed=request.is_dry_run or bool(request.preview_token))
        if target.conversation_id and not conversation_access.oversees_all(call):
            await self._owners.commit_everywhere()
            await self._store.read(_require_own, call, target.conversation_id)
        if not request.is_dry_run:
            await self._check(call, target, request.preview_token)
            return await self._owners.run_to_completion(
                self._forget_for_good(call, target, request.preview_token)
            )
        if target.caller_id and call.identity.task:
            call.identity.task.cite([target.citation])
        await self._owners.commit_everywhere()
        plan = await self._store.read(reports.look, target)
        hidden_ids = await self._store.read(reports.hidden_ids, plan, call)
        return reports.preview(plan, hidden_ids, call, self._store.clock)

    async def _check(self, call: Call, target: Target, preview_token: str) -> None:
        """Before a conversation's tasks are cancelled, since that cannot be undone either."""
        task = call.identity.task
        is_limited = task and task.is_untrusted and not call.is_approved
        if not (is_limited or (preview_token and target.conversation_id)):
            return
        await self._owners.commit_everywhere()
        plan = await self._store.read(ErasurePlan, replace(target, quotes=Quotes()), None)
        _require_as_previewed(plan, preview_token)
        if is_limited:  # It needs approval to reach anything trusted, also by what is derived.
            for kind, item in plan.items.values():
                if hasattr(item, "provenance") and not item.provenance.is_untrusted:
                    raise protected(kind)
            makers: list[Any] = [row.record.authority.task for row in plan.schedules.values()]
            if not all(each.is_untrusted for each in (*makers, *plan.files.values())):
                raise protected(MEMORY)

    async def _forget_for_good(self, call: Call, target: Target, preview_token: str) -> Forgotten:
        if conversation_id := target.conversation_id:
            stop = pb.StopTasksRequest(space=call.space, conversation_id=conversation_id)
            stop.reason, stop.actor = "its conversation was forgotten", call.caller
            partition = partition_of(call.space, conversation_id)
            await self._peers.ask_owners(STOP_TASKS, stop, [partition])
        await self._owners.commit_everywhere()
        erasing = self._items.indexes.erase(target.space, self._erase_first, target, preview_token)
        plan, left = await erasing
        try:
            claim_ids = await self._follow_up(replace(target, quotes=left.quotes), plan)
            # The other servers went on committing until they were told.
            await self._hand_over(left, claim_ids, searches_again=self._peers.is_shared)
        except Exception:
            self._may_have_pending.set()
            raise
        await self._store.scrub()
        receipt = reports.receipt(plan)
        receipt.has_erased_caller = bool(plan.caller_id)
        return receipt

    def _erase_first(
        self, connection: Connection, target: Target, preview_token: str
    ) -> tuple[ErasurePlan, Pending]:
        changes = Changes(connection, target.space)  # Its lock keeps anything from being derived.
        plan = ErasurePlan(connection, replace(target, quotes=(quotes := Quotes())), None)
        _require_as_previewed(plan, preview_token)
        apply_plan(plan, changes)
        left = Pending(new_id(), target.space, quotes, plan.readers, plan.caller_id)
        self._pending.add(connection, left)
        require_scrub(connection)
        return plan, left

    async def _hand_over(
        self, left: Pending, claim_ids: dict[str, str], searches_again: bool
    ) -> None:
        """Leaves each task that may yet write a copy to the server that has it."""
        if searches_again:
            await self._store.read(left.readers.add_latecomers)
            target = Target(left.space, "", quotes=left.quotes)
            claim_ids |= await self._erase_again(target, left.readers)
        if left.caller_id:
            claim_ids.setdefault(left.caller_id, "")
        await self._store.write(self._pending.narrow, left, claim_ids)
        if claim_ids:
            await self._search_later(left.id, claim_ids)

    async def _search_later(self, erasure_id: str, claim_ids: dict[str, str]) -> None:
        request = pb.EraseQuotesRequest(erasure_id=erasure_id, claim_ids=claim_ids)
        await self._owners.ask_until_answered(ERASE_QUOTES, request)

    async def _erase_again(self, first: Target, readers: Readers) -> dict[str, str]:
        target = Target(first.space, "", quotes=first.quotes)
        return await self._follow_up(
            target, await self._items.indexes.erase(target.space, _erase, target, readers)
        )

    async def _follow_up(self, target: Target, plan: ErasurePlan) -> dict[str, str]:
        """Erases what SQL alone cannot. Gives the claims of the readers that are running."""
        task_ids, claim_ids = [*{*plan.task_ids, *plan.readers.task_ids}], dict[str, str]()
        for start in range(0, len(task_ids) or 1, IDS_PER_CALL):
            some = task_ids[start : start + IDS_PER_CALL]
            note = pb.NoteErasureRequest(space=target.space, task_ids=some)
            for answer in await self._owners.ask_until_answered(NOTE_ERASURE, note):
                claim_ids.update(answer.claim_ids)
        if plan.ending_ids:
            await self._send_quotes(target, pb.EraseQuotesRequest(ending_ids=plan.ending_ids))
            claim_ids |= await self._erase_again(target, plan.readers)
        return claim_ids

    async def _send_quotes(self, target: Target, request: pb.EraseQuotesRequest) -> None:
        request.space = target.space
        for request.patterns[:], request.item_ids[:] in target.quotes.parts(PATTERNS_PER_CALL):
            await self._owners.ask_until_answered(ERASE_QUOTES, request)

    async def _erase_quotes(
        self, request: pb.EraseQuotesRequest, call: Call
    ) -> pb.EraseQuotesResponse:
        tasks, quotes = self._holder.api, Quotes(request.patterns, request.item_ids)
        if ending_ids := await self._own(request.ending_ids, request.partitions):
            await tasks.erase_from_records(ending_ids, quotes.are_in_entry)
        for task_id in await self._own(request.claim_ids, request.partitions):
            key = request.erasure_id, task_id
            if (task := await tasks.load(task_id)) and key not in self._awaited:
                self._awaited.add(key)
                self._second_passes.start(self._second_pass(key, task, request.claim_ids[task_id]))
        return pb.EraseQuotesResponse()

    async def _own(self, task_ids: Iterable[str], partitions: Iterable[int]) -> list[str]:
        wanted, own = [*task_ids], set(partitions)
        found = await self._store.read(lambda c: StoredTasks(c).partitions_of(wanted))
        return [task_id for task_id, partition in found.items() if partition in own]

    async def _second_pass(self, key: tuple[str, str], task: LiveTask, claim_id: str) -> None:
        try:
            if left := await self._store.read(self._pending.get, *key):
                await self._erase_after(task, claim_id, left)
        except Exception:
            self._may_have_pending.set()
            raise
        finally:
            self._awaited.discard(key)

    async def _erase_after(self, task: LiveTask, claim_id: str, left: Pending) -> None:
        """A handler that is running still has what it read, and may yet write it down."""
        tasks, is_caller = self._holder.api, task.id == left.caller_id
        await tasks.wait_for_release(task, claim_id, until_finished=is_caller)
        if is_caller and not task.is_finished:  # Its next owner is asked to wait for it.
            return
        await tasks.committed()
        target, readers = Target(left.space, "", quotes=left.quotes), Readers(left.space)
        readers.conversation_ids.update(filter(None, [task.task.conversation_id]))
        readers.task_ids.update(await self._store.read(lambda c: StoredTasks(c).tree_of(task.id)))

        def erase(connection: Connection) -> ErasurePlan:
            if is_caller:
                StoredTasks(connection).erase_message(task.id)
            return _erase(connection, target, readers)

        plan = await self._items.indexes.erase(target.space, erase)
        if is_caller or plan.ending_ids or not plan.is_empty:
            await self._follow_up(target, plan)
        await self._store.write(pending.remove, left.id, task.id)
        await self._store.scrub()

    def _drop_all_cached(self) -> None:
        """A server that has gone may have erased journals, and not lived to say which."""
        self._may_have_pending.set()
        with suppress(Unavailable):
            self._holder.api.drop_all_cached()


def _erase(connection: Connection, target: Target, readers: Readers) -> ErasurePlan:
    changes = Changes(connection, target.space)  # Its lock keeps anything new from being derived.
    plan = ErasurePlan(connection, target, readers)
    apply_plan(plan, changes)
    if not plan.is_empty:
        require_scrub(connection)
    return plan


def _target(call: Call, item_id: str, conversation_id: str) -> Target:
    def may_delete(each: File | Row) -> bool:
        if isinstance(each, File):
            return may_change(call.identity, each)
        return is_visible(each.record.authority.task, call)

    task = call.identity.task
    is_turn = task and task.info.is_model_driven and not task.info.parent_id
    return Target(
        *(call.space, item_id, conversation_id),
        may_erase_origins=f"method:{TURN.remover}" in call.identity.grants,
        may_delete=may_delete,
        caller_id=task.info.id if task and is_turn else "",
    )


def _require_own(connection: Connection, call: Call, conversation_id: str) -> None:
    """Forgetting also erases the tasks with that id, which may have recorded no turn."""
    conversation_access.require_open(connection, call, conversation_id)
    tasks = StoredTasks(connection)
    for record in tasks.latest_in(call.space, conversation_id, reads.LAST_POSITION):
        task = record.task
        is_own = task.parent_id or task.caller == call.caller
        if not (is_own or is_visible(task, call)):
            raise PermissionDenied(
                f"another key has a task in the conversation {conversation_id!r}, "
                "so forgetting it needs the grant 'oversee:*'"
            )


def _require_as_previewed(plan: ErasurePlan, preview_token: str) -> None:
    if preview_token and not preview_tokens.covers(preview_token, plan.names()):
        raise Aborted(
            "this would now erase more than its preview showed, so nothing was erased; "
            "preview it again"
        )
