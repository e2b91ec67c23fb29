import io
import random

import pytest

import hailwire as hw
from hailwire.v1 import file_pb2 as pb
from hailwire.v1.file_pb2_grpc import FileServiceStub
from tests.support.calls import ask


async def content(mesh, file_id):
    await mesh.download(file_id, received := io.BytesIO())
    return received.getvalue()


@pytest.mark.parametrize("size", [0, 2**20, 9_000_000])
async def test_a_file_comes_back_whole(mesh, tmp_path, size):
    (path := tmp_path / "scan.png").write_bytes(data := random.randbytes(size))

    file = await mesh.upload(path)

    assert (file.name, file.media_type, file.size_bytes) == ("scan.png", "image/png", size)
    assert await content(mesh, file.id) == data


async def test_parts_go_in_order_and_a_repeat_changes_nothing(mesh):
    files = FileServiceStub(mesh.channel)
    file = (await files.UploadFile(pb.UploadFileRequest(data=b"ab", has_more=True))).file

    with pytest.raises(hw.FailedPrecondition, match="still being uploaded"):
        await content(mesh, file.id)
    with pytest.raises(hw.OutOfRange, match="must start at 2"):
        await files.UploadFile(pb.UploadFileRequest(id=file.id, offset_bytes=3, data=b"d"))
    for _ in range(2):
        await files.UploadFile(pb.UploadFileRequest(id=file.id, offset_bytes=2, data=b"cd"))
    with pytest.raises(hw.FailedPrecondition, match="is complete"):
        await files.UploadFile(pb.UploadFileRequest(id=file.id, offset_bytes=2, data=b"xx"))

    rest = files.DownloadFile(pb.DownloadFileRequest(id=file.id, offset_bytes=1))
    assert b"".join([part.data async for part in rest]) == b"bcd"


async def test_files_stay_in_their_space_until_deleted(mesh):
    file, other = await mesh.upload(b"secret"), mesh.space("other")
    deletion = pb.DeleteFileRequest(id=file.id)

    for attempt in (content(other, file.id), other.send("FileService/DeleteFile", deletion)):
        with pytest.raises(hw.NotFound):
            await attempt
    assert not (await other.send("FileService/ListFiles", pb.ListFilesRequest())).files
    assert (await mesh.send("FileService/ListFiles", pb.ListFilesRequest())).files == [file]
    await mesh.send("FileService/DeleteFile", deletion)
    with pytest.raises(hw.NotFound):
        await content(mesh, file.id)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
async def test_a_spaces_files_have_a_quota(unstarted):
    await unstarted.set(file_quota_gigabytes=4 / 1024).start()
    mesh, megabyte = await unstarted.connect(), bytes(2**20)
    first = await mesh.upload(megabyte)

    with pytest.raises(hw.ResourceExhausted, match=r"'default'.*file_quota_gigabytes"):
        await mesh.upload(megabyte * 3)
    await mesh.space("other").upload(megabyte * 3)
    await mesh.send("FileService/DeleteFile", pb.DeleteFileRequest(id=first.id))
    await mesh.upload((megabyte * 4)[:-1024])
    with pytest.raises(hw.ResourceExhausted):
        await mesh.upload(b"")
    await ask(mesh, "SpaceService/EraseSpace", space="default")
    await mesh.upload(megabyte * 3)


async def test_a_task_reads_and_emits_files(hailwire, mesh):
    agent = hw.Agent("copier")

    @agent.task
    async def shout(task):
        async def convert(file_id) -> pb.File:
            return await task.mesh.upload((await content(task.mesh, file_id)).upper())

        await task.emit(await task.step("convert", convert, task.message.parts[1].file_id))

    await hailwire.run(agent)
    result = await (await mesh.start("copier", ["Please", await mesh.upload(b"quiet")])).result()

    assert await content(mesh, result.artifacts[0].parts[0].file_id) == b"QUIET"
