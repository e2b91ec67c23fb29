import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from hailwire.rpc.call import Call
from hailwire.rpc.errors import FailedPrecondition, NotFound, OutOfRange, PermissionDenied
from hailwire.rpc.ids import new_id
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, page_of, page_position
from hailwire.services.files import orphans, records
from hailwire.services.files.access import may_change
from hailwire.store.store import Store
from hailwire.v1 import file_pb2 as pb

EXPIRY_CHECK_SECONDS = 60


class FileService:
    def __init__(self, store: Store, quota_bytes: int) -> None:
        self._store = store
        self._quota_bytes = quota_bytes
        # Every temporary file from before this start expires by then.
        self._least_expiry = time.time() + records.TEMPORARY_SECONDS

    def spare_temporary(self) -> None:
        """Lets those from before this start expire, since other servers' clients may use them."""
        self._least_expiry = 0

    async def remove_expired(self) -> None:
        """Runs for ever, for the files that clients did not live to complete or delete."""
        while True:
            for space, file_id in await self._store.read(records.expired, self._least_expiry):
                with suppress(NotFound):
                    await self._store.write(records.remove, space, file_id)
            self._least_expiry = 0
            await asyncio.sleep(EXPIRY_CHECK_SECONDS)

    async def upload_file(self, request: pb.UploadFileRequest, call: Call) -> pb.UploadFileResponse:
        task = call.identity.task
        is_untrusted = request.is_untrusted or call.identity.is_untrusted
        if request.id:
            file = await self._find(request.id, call)
            if file.owner_id not in ("", call.identity.key_id):
                raise PermissionDenied(f"only the key that began file {file.id} can add to it")
            written = self._store.write(
                records.write, call.space, request.id, request, self._quota_bytes, is_untrusted
            )
        else:
            file = pb.File(id=new_id(), name=request.name, media_type=request.media_type)
            file.is_untrusted, file.is_temporary = is_untrusted, request.is_temporary
            file.owner_id, file.is_shared = call.identity.key_id, request.is_shared
            file.agent = task.info.agent if task else ""
            file.create_time.GetCurrentTime()
            task_id = task.info.id if task and not file.is_shared else None
            written = self._store.write(
                records.create, call.space, file, request, task_id, self._quota_bytes
            )
        return pb.UploadFileResponse(file=await written)

    async def download_file(
        self, request: pb.DownloadFileRequest, call: Call
    ) -> AsyncIterator[pb.DownloadFileResponse]:
        file = await self._find(request.id, call)
        offset = request.offset_bytes
        if not file.is_complete:
            raise FailedPrecondition(f"file {file.id} is still being uploaded")
        if offset > file.size_bytes:
            raise OutOfRange(f"file {file.id} has only {file.size_bytes} bytes")
        if file.is_untrusted and call.identity.task:
            call.identity.task.taint()
        while offset < file.size_bytes:
            data = await self._store.read(records.read, file.id, offset)
            offset += len(data)
            yield pb.DownloadFileResponse(data=data)

    async def get_file(self, request: pb.GetFileRequest, call: Call) -> pb.GetFileResponse:
        return pb.GetFileResponse(file=await self._find(request.id, call))

    async def list_files(self, request: pb.ListFilesRequest, call: Call) -> pb.ListFilesResponse:
        after, size = page_position(request.page_token, ""), request.page_size or DEFAULT_PAGE_SIZE
        found = await self._store.read(records.page, call.space, after, size + 1, call.identity)
        page, token = page_of(found, size, lambda each: each.id)
        return pb.ListFilesResponse(files=page, next_page_token=token)

    async def delete_file(self, request: pb.DeleteFileRequest, call: Call) -> pb.DeleteFileResponse:
        if not may_change(call.identity, await self._find(request.id, call)):
            raise PermissionDenied(
                f"file {request.id} does not belong to key {call.caller!r}, "
                "so deleting it needs the grant 'oversee:*'"
            )
        await self._store.write(records.remove, call.space, request.id)
        return pb.DeleteFileResponse()

    async def _find(self, file_id: str, call: Call) -> pb.File:
        store, space, task = self._store, call.space, call.identity.task
        file = await store.peek(records.readable, space, file_id, call.identity)
        if task is None or not file.agent:
            return file
        if await store.peek(orphans.is_orphan, space, file_id):
            await store.write(orphans.adopt, space, file_id, task.info.id, call.identity)
        return file
