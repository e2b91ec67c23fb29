"""Erases everything in a space, and finishes the job after a crash."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from sqlalchemy import Connection, delete, func, select

from hailwire.cluster.partitions import ALL_PARTITIONS
from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, Unavailable
from hailwire.services.approvals.records import approvals
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.services.bus.tables import dead_letters
from hailwire.services.dreams.cursors import cursors
from hailwire.services.files.quota import file_totals
from hailwire.services.files.records import files, parts
from hailwire.services.forgetting import pending_spaces
from hailwire.services.forgetting.pending import pending_erasures
from hailwire.services.forgetting.task_owners import NOTE_ERASURE, STOP_TASKS, TaskOwners
from hailwire.services.items.changes import Changes
from hailwire.services.items.items import Items
from hailwire.services.items.tables import items, sources, spaces, versions
from hailwire.services.schedules.records import schedules
from hailwire.services.spaces.time_zones import time_zones
from hailwire.store.scrubber import require_scrub
from hailwire.v1 import cluster_pb2 as pb
from hailwire.v1.space_pb2 import EraseSpaceResponse


class SpaceEraser:
    def __init__(
        self,
        items: Items,
        peers: Peers,
        owners: TaskOwners,
        queues: SqlQueues,
        other_erasers: Sequence[Callable[[str], Awaitable[None]]],
    ) -> None:
        self._items = items
        self._store = items.store
        self._peers = peers
        self._owners = owners
        self._queues = queues
        self._other_erasers = other_erasers
        """For what a space has outside the tables that are keyed by space."""
        self._erasing_space = asyncio.Lock()
        """Without this lock, a resumed erasure could go on after a repeated call has returned."""
        self._may_have_unfinished = asyncio.Event()

    async def erase_space(self, call: Call) -> EraseSpaceResponse:
        return await self._owners.run_to_completion(self._erase_space(call))

    async def finish_erasures(self) -> None:
        """Takes up the erasures of spaces that a crash or a fault has cut short."""
        while True:
            self._may_have_unfinished.clear()
            faults = []
            async with self._erasing_space:
                for space, actor in (
                    await self._store.read(pending_spaces.actors_by_space)
                ).items():
                    try:
                        await self._erase_whole(space, actor)
                    except Exception as fault:  # One space must not hold up the others.
                        faults.append(fault)
            if faults:
                raise faults[0]
            await self._may_have_unfinished.wait()

    async def _erase_space(self, call: Call) -> EraseSpaceResponse:
        await self._owners.commit_everywhere()
        async with self._erasing_space:
            # However this ends. A record left until the next start would erase newer data too.
            self._may_have_unfinished.set()
            await self._store.write(pending_spaces.add, call.space, call.caller)
            try:
                return await self._erase_whole(call.space, call.caller)
            except Error as error:
                raise Unavailable(
                    f"the space is not wholly erased yet, and the server will keep trying: {error}"
                ) from error

    async def _erase_whole(self, space: str, actor: str) -> EraseSpaceResponse:
        """Tasks stop first and go last, so that none outlasts what it has read or written."""
        for erase in self._other_erasers:
            await erase(space)
        stop = pb.StopTasksRequest(space=space, reason="its space was erased", actor=actor)
        await self._peers.ask_owners(STOP_TASKS, stop, ALL_PARTITIONS)
        erased = await self._items.indexes.erase(space, _erase_space, space)
        stop.deletes = True
        erased.task_count = sum(
            each.deleted_count for each in await self._owners.ask_until_answered(STOP_TASKS, stop)
        )
        await self._owners.ask_until_answered(NOTE_ERASURE, pb.NoteErasureRequest(space=space))
        try:
            await self._queues.erase_space(space)
            await self._store.write(pending_spaces.remove, space)
        finally:
            await self._store.scrub()
        return erased


def _erase_space(connection: Connection, space: str) -> EraseSpaceResponse:
    Changes(connection, space)
    require_scrub(connection)
    live = select(func.count()).select_from(items).filter_by(space=space)
    erased = EraseSpaceResponse(
        item_count=connection.scalar(live.where(items.c.body.is_not(None))) or 0
    )
    file_ids = select(files.c.id).filter_by(space=space)
    connection.execute(delete(parts).where(parts.c.file_id.in_(file_ids)))
    for table in (
        files,
        file_totals,
        dead_letters,
        pending_erasures,
        approvals,
        time_zones,
        schedules,
        cursors,
        items,
        versions,
        sources,
        spaces,
    ):
        connection.execute(delete(table).filter_by(space=space))
    return erased
