from collections.abc import AsyncIterator

from hailwire.rpc.call import Call
from hailwire.rpc.errors import FailedPrecondition, OutOfRange
from hailwire.rpc.ids import new_id
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, page_of, page_position
from hailwire.services.files import records
from hailwire.store.store import Store
from hailwire.v1 import file_pb2 as pb


class FileService:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def upload_file(self, request: pb.UploadFileRequest, call: Call) -> pb.UploadFileResponse:
        is_untrusted = bool(call.identity.task and call.identity.task.is_untrusted)
        if request.id:
            written = self._store.write(
                records.write, call.space, request.id, request, is_untrusted
            )
        else:
            file = pb.File(id=new_id(), name=request.name, media_type=request.media_type)
            file.is_untrusted = is_untrusted
            file.create_time.GetCurrentTime()
            written = self._store.write(records.create, call.space, file, request)
        return pb.UploadFileResponse(file=await written)

    async def download_file(
        self, request: pb.DownloadFileRequest, call: Call
    ) -> AsyncIterator[pb.DownloadFileResponse]:
        file = await self._store.read(records.get, call.space, request.id)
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
        return pb.GetFileResponse(file=await self._store.peek(records.get, call.space, request.id))

    async def list_files(self, request: pb.ListFilesRequest, call: Call) -> pb.ListFilesResponse:
        after, size = page_position(request.page_token, ""), request.page_size or DEFAULT_PAGE_SIZE
        found = await self._store.read(records.page, call.space, after, size + 1)
        page, token = page_of(found, size, lambda each: each.id)
        return pb.ListFilesResponse(files=page, next_page_token=token)

    async def delete_file(self, request: pb.DeleteFileRequest, call: Call) -> pb.DeleteFileResponse:
        await self._store.write(records.remove, call.space, request.id)
        return pb.DeleteFileResponse()
