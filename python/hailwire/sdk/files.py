"""Moves whole files to and from FileService."""

import asyncio
import io
import mimetypes
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import grpc

from hailwire.rpc.errors import Error, ResourceExhausted
from hailwire.v1.file_pb2 import DeleteFileRequest, DownloadFileRequest, File, UploadFileRequest
from hailwire.v1.file_pb2_grpc import FileServiceStub

PART_BYTES = 2**20


async def upload(
    channel: grpc.aio.Channel,
    source: bytes | Path,
    name: str,
    media_type: str,
    is_temporary: bool = False,
    is_shared: bool = False,
    is_untrusted: bool = False,
) -> File:
    name = name or (source.name if isinstance(source, Path) else "")
    part = UploadFileRequest(
        name=name,
        media_type=media_type or mimetypes.guess_type(name)[0] or "",
        is_temporary=is_temporary,
        is_shared=is_shared,
        is_untrusted=is_untrusted,
    )
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as reader:
        while True:
            part.data = await asyncio.to_thread(reader.read, PART_BYTES)
            part.has_more = len(part.data) == PART_BYTES
            try:
                file: File = (await FileServiceStub(channel).UploadFile(part)).file
            except ResourceExhausted:
                if part.id:  # Or the parts so far would use up the quota for a day.
                    with suppress(Error):
                        await FileServiceStub(channel).DeleteFile(DeleteFileRequest(id=part.id))
                raise
            if file.is_complete:
                return file
            part.id, part.offset_bytes = file.id, file.size_bytes


async def download(channel: grpc.aio.Channel, file_id: str, writer: BinaryIO) -> None:
    async for part in FileServiceStub(channel).DownloadFile(DownloadFileRequest(id=file_id)):
        await asyncio.to_thread(writer.write, part.data)
