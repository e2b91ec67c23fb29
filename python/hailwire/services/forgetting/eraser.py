"""Forgets for good: in SQL, in what the server holds in memory, and in the database's files."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from sqlalchemy import Connection, delete, func, select

from hailwire.rpc.call import Call
from hailwire.rpc.chores import Chores
from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.errors import Cancelled
from hailwire.services.approvals.records import approvals
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.services.bus.tables import dead_letters
from hailwire.services.files.records import files, parts
from hailwire.services.forgetting.reach import MAX_LISTED, Reach
from hailwire.services.items import reads
from hailwire.services.items.changes import Changes
from hailwire.services.items.items import Items, show
from hailwire.services.items.kinds import CONVERSATION, conversation_item_id
from hailwire.services.items.tables import items, sources, spaces, versions
from hailwire.services.spaces.clock import time_zones
from hailwire.services.tasks import records
from hailwire.services.tasks.engine import EngineHolder
from hailwire.services.tasks.tables import citations, journal, tasks, webhooks
from hailwire.v1.journal_pb2 import TASK_STATE_CANCELED
from hailwire.v1.provenance_pb2 import Forgotten
from hailwire.v1.space_pb2 import EraseSpaceResponse

Result = TypeVar("Result")


class Eraser:
    def __init__(self, items: Items, holder: EngineHolder, queues: SqlQueues) -> None:
        self._items = items
        self._store = items.store
        self._holder = holder
        self._queues = queues
        self.chores = Chores()

    async def forget_item(self, call: Call, item_id: str, is_dry_run: bool) -> Forgotten:
        stored = await self._store.peek(reads.by_id, call.space, item_id)
        if stored is None:
            raise reads.unknown("memory", item_id)
        conversation_id = stored.item.id if stored.kind is CONVERSATION else ""
        if conversation_id:
            call.identity.require("method:ConversationService/ForgetConversation")
        return await self._forget(call, item_id, conversation_id, is_dry_run)

    async def forget_conversation(
        self, call: Call, conversation_id: str, is_dry_run: bool
    ) -> Forgotten:
        item_id = conversation_item_id(conversation_id)
        return await self._forget(call, item_id, conversation_id, is_dry_run)

    async def erase_space(self, call: Call) -> EraseSpaceResponse:
        return await self._to_the_end(self._erase_space(call))

    async def _forget(
        self, call: Call, item_id: str, conversation_id: str, is_dry_run: bool
    ) -> Forgotten:
        if not is_dry_run:
            return await self._to_the_end(self._erase(call, item_id, conversation_id))
        await self._holder.engine.ledger.committed()
        reach = await self._store.read(Reach, call.space, item_id, conversation_id)
        for _, (kind, item) in reach.listed()[:MAX_LISTED]:
            show(call, kind, [item])
        return reach.report(with_excerpts=True)

    async def _erase(self, call: Call, item_id: str, conversation_id: str) -> Forgotten:
        ledger = self._holder.engine.ledger
        if conversation_id:
            await self._cancel(call, conversation_id, "its conversation was forgotten")
        await ledger.committed()
        reach = await self._store.write(_erase, call.space, item_id, conversation_id)
        for task_id in {*reach.task_ids, *reach.quotes_by_task}:
            if task := ledger.in_memory.get(task_id):
                task.forget_recent()
                task.forgotten += tuple(
                    () if task.is_finished else reach.quotes_by_task.get(task_id, ())
                )
        self._items.indexes.drop(call.space)
        await self._store.scrub()
        return reach.report(with_excerpts=False)

    async def _erase_space(self, call: Call) -> EraseSpaceResponse:
        ledger = self._holder.engine.ledger
        await self._cancel(call, "", "its space was erased")
        ledger.forget_space(call.space)  # First, or a change could save one of them again.
        erased = await self._store.write(_erase_space, call.space)
        ledger.forget_space(call.space)
        await self._queues.erase_space(call.space)
        self._items.indexes.drop(call.space)
        await self._store.scrub()
        return erased

    async def _cancel(self, call: Call, conversation_id: str, reason: str) -> None:
        """Until none is left, since one may start another meanwhile."""
        engine = self._holder.engine
        while True:
            await engine.ledger.committed()
            states = await self._store.read(records.states, call.space, conversation_id)
            open_ids = [task_id for task_id, state in states if state not in FINAL_STATES]
            open_ids += [
                live.id
                for live in list(engine.ledger.in_memory.values())
                if live.task.space == call.space
                and conversation_id in ("", live.task.conversation_id)
                and not live.is_finished
            ]
            if not open_ids:
                return
            for task_id in open_ids:
                if task := await engine.ledger.load(task_id):
                    engine.lifecycle.stop(
                        task, TASK_STATE_CANCELED, Cancelled(reason), call.caller, cleans_up=False
                    )

    async def _to_the_end(self, work: Coroutine[Any, Any, Result]) -> Result:
        """The caller may give up, or be among the tasks that are cancelled."""
        return await asyncio.shield(self.chores.start(work))


def _erase(connection: Connection, space: str, item_id: str, conversation_id: str) -> Reach:
    changes = Changes(connection, space)  # Its lock comes first, so that nothing new is derived.
    reach = Reach(connection, space, item_id, conversation_id)
    reach.erase(changes)
    return reach


def _erase_space(connection: Connection, space: str) -> EraseSpaceResponse:
    Changes(connection, space)
    live = select(func.count()).select_from(items).filter_by(space=space)
    erased = EraseSpaceResponse(
        item_count=connection.scalar(live.where(items.c.body.is_not(None))) or 0
    )
    task_ids, file_ids = (select(table.c.id).filter_by(space=space) for table in (tasks, files))
    for table in (journal, citations, webhooks):
        connection.execute(delete(table).where(table.c.task_id.in_(task_ids)))
    connection.execute(delete(parts).where(parts.c.file_id.in_(file_ids)))
    erased.task_count = connection.execute(delete(tasks).filter_by(space=space)).rowcount
    for table in (files, dead_letters, approvals, time_zones, items, versions, sources, spaces):
        connection.execute(delete(table).filter_by(space=space))
    return erased
