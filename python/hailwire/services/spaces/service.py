import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from hailwire.rpc.call import Call
from hailwire.rpc.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from hailwire.rpc.paging import fill_page
from hailwire.services.files import records as files
from hailwire.services.files.access import may_change
from hailwire.services.forgetting.space_eraser import SpaceEraser
from hailwire.services.items import reads
from hailwire.services.items.access import may_read
from hailwire.services.items.conversation_access import is_hidden
from hailwire.services.items.items import Items, show, whole_kind
from hailwire.services.items.kinds import KINDS, WORKING_ENTRY
from hailwire.services.spaces import exporter, time_zones
from hailwire.services.spaces.importer import Import
from hailwire.store.clock import Clock
from hailwire.store.disk import NEW_WORK_MARGIN
from hailwire.v1 import space_pb2 as pb
from hailwire.v1.file_pb2 import File

MAX_IMPORT_BYTES = 256 * 2**20
PART_BYTES = 2**20


class SpaceService:
    def __init__(
        self,
        items: Items,
        eraser: SpaceEraser,
        on_new_zone: Callable[[str, str], Awaitable[None]],
    ) -> None:
        self._on_new_zone = on_new_zone
        self._items = items
        self._store = items.store
        self._eraser = eraser

    async def get_items(self, request: pb.GetItemsRequest, call: Call) -> pb.GetItemsResponse:
        found, is_truncated = await self._store.peek(
            lambda connection: fill_page(
                _items(connection, call, request.items, self._store.clock), len(request.items)
            )
        )
        for kind in KINDS.values():
            show(call, kind, [getattr(each, kind.name) for each in found if _is(each, kind.name)])
        return pb.GetItemsResponse(items=found, is_truncated=is_truncated)

    async def export_items(
        self, request: pb.ExportItemsRequest, call: Call
    ) -> AsyncIterator[pb.ExportItemsResponse]:
        if task := call.identity.task:
            task.taint()
            task.cite(whole_kind(call.space, kind) for kind in KINDS.values())
        item_ids, done = await self._store.read(exporter.item_ids, call.space), 0
        while done < len(item_ids):
            data, done = await self._store.read(exporter.lines, call.space, item_ids, done)
            for start in range(0, len(data), PART_BYTES):
                part = data[start : start + PART_BYTES]
                yield pb.ExportItemsResponse(data=part, done_count=done, total_count=len(item_ids))

    async def import_items(
        self, request: pb.ImportItemsRequest, call: Call
    ) -> AsyncIterator[pb.ImportItemsResponse]:
        file = await self._store.read(files.readable, call.space, request.file_id, call.identity)
        if not file.is_complete:
            raise FailedPrecondition(f"file {file.id} is still being uploaded")
        try:
            async for step in self._import(file, call):
                yield step
        finally:
            # The caller may have been killed.
            if file.is_temporary and may_change(call.identity, file):
                with suppress(NotFound):
                    await asyncio.shield(self._store.write(files.remove, call.space, file.id))

    async def _import(self, file: File, call: Call) -> AsyncIterator[pb.ImportItemsResponse]:
        if file.size_bytes > MAX_IMPORT_BYTES:
            raise ResourceExhausted("an import is at most 256 MiB; split the file between lines")
        is_untrusted = file.is_untrusted or bool(
            call.identity.task and call.identity.task.is_untrusted
        )
        importing, offset = Import(call.caller, is_untrusted), 0
        while offset < file.size_bytes:
            data = await self._store.read(files.read, file.id, offset)
            offset += len(data)
            await asyncio.to_thread(importing.feed, data, offset == file.size_bytes)
            yield pb.ImportItemsResponse(checked_bytes=offset)
        with self._store.disk.admit(file.size_bytes, NEW_WORK_MARGIN):
            applying = self._store.write(importing.apply, call.space)
            applying.add_done_callback(lambda _: self._items.lacks_vectors.set())
            added, skipped = await asyncio.shield(applying)
        yield pb.ImportItemsResponse(
            checked_bytes=offset, is_applied=True, added_count=added, skipped_count=skipped
        )

    async def set_time_zone(
        self, request: pb.SetTimeZoneRequest, call: Call
    ) -> pb.SetTimeZoneResponse:
        name = await asyncio.to_thread(time_zones.proper_name, request.timezone_id)
        old_name = await self._store.write(time_zones.set_zone, call.space, name)
        await self._on_new_zone(call.space, old_name)
        return pb.SetTimeZoneResponse(local_time=time_zones.now_in(name, self._store.clock))

    async def get_local_time(
        self, request: pb.GetLocalTimeRequest, call: Call
    ) -> pb.GetLocalTimeResponse:
        name = await self._store.peek(time_zones.zone_of, call.space)
        return pb.GetLocalTimeResponse(
            local_time=time_zones.now_in(name, self._store.clock), timezone_id=name
        )

    async def erase_space(self, request: pb.EraseSpaceRequest, call: Call) -> pb.EraseSpaceResponse:
        if request.space != call.space:
            fault = f"is not {call.space!r}, the space of this call"
            raise InvalidArgument.for_fields("nothing was erased", [("space", fault)])
        if (task := call.identity.task) and task.is_untrusted:
            raise FailedPrecondition("an untrusted task cannot erase a space; nothing was erased")
        return await self._eraser.erase_space(call)


def _is(item: pb.Item, kind_name: str) -> bool:
    return item.WhichOneof("kind") == kind_name


def _items(
    connection: Connection, call: Call, wanted: Sequence[pb.ItemVersion], now: Clock
) -> Iterator[pb.Item]:
    for each in wanted:
        kind, latest = reads.by_id(connection, call.space, each.id) or (WORKING_ENTRY, None)
        if (
            latest
            and may_read(call, kind, latest, now)
            and not is_hidden(connection, call, kind, latest)
        ):
            with suppress(NotFound):
                item = reads.at_version(connection, call.space, kind, latest, each.version)
                yield pb.Item(is_earlier_version=item is not latest, **{kind.name: item})
