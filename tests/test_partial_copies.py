"""A backup or an import that is cut off leaves no copy that forgetting would miss."""

import asyncio
import signal
import subprocess

import pytest

import hailwire as hw
from hailwire.server import backups
from hailwire.v1.space_pb2 import ImportItemsRequest
from hailwire.v1.space_pb2_grpc import SpaceServiceStub
from tests.support.calls import ask
from tests.support.commands import HAILWIRE
from tests.support.programs import until

pytestmark = pytest.mark.slow


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def stuck_backup(unstarted, tmp_path_factory):
    """It has copied the database, and is held before it copies the MCP logins."""
    await unstarted.start()
    await unstarted.stop()
    data, parent = unstarted.settings.data, tmp_path_factory.mktemp("backups")
    (data / "mcp").mkdir(exist_ok=True)
    stuck = "import shutil, signal, runpy; shutil.copytree = lambda *_, **__: signal.pause(); "
    stuck += "runpy.run_module('hailwire', run_name='__main__')"
    command = [HAILWIRE[0], "-c", stuck, "backup", parent / "monday", "--data", data]
    with await asyncio.to_thread(subprocess.Popen, command) as process:
        try:
            await until(lambda: list(parent.glob("*/*/server.key")), 60)
            yield process, parent
        finally:
            process.kill()


async def test_sigterm_removes_a_partial_backup(stuck_backup):
    process, parent = stuck_backup
    process.send_signal(signal.SIGTERM)

    assert await asyncio.to_thread(process.wait) != 0
    assert list(parent.iterdir()) == []


@pytest.mark.parametrize("cleaner", ["start", "backup"])
async def test_a_killed_backup_is_removed_but_not_a_running_one(stuck_backup, unstarted, cleaner):
    process, parent = stuck_backup

    async def drafts_left(name):
        if cleaner == "start":
            await unstarted.start()
            await unstarted.stop()
        else:
            await asyncio.to_thread(backups.back_up, unstarted.settings, parent / name)
        return list(parent.glob(".*"))

    assert await drafts_left("tuesday")
    process.kill()
    await asyncio.to_thread(process.wait)
    assert not await drafts_left("wednesday")


async def upload(mesh, name, **fields):
    return (await ask(mesh, "FileService/UploadFile", name=name, data=b"?\n", **fields)).file


async def names(mesh):
    return [each.name for each in (await ask(mesh, "FileService/ListFiles")).files]


async def test_the_server_removes_an_imports_copy_without_its_client(unstarted):
    mesh = await (await unstarted.start()).connect()
    await upload(mesh, "kept", has_more=True)
    await upload(mesh, "half", has_more=True, is_temporary=True)
    await upload(mesh, "whole", is_temporary=True)
    imported = await upload(mesh, "imported", is_temporary=True)

    with pytest.raises(hw.InvalidArgument):
        async for _ in SpaceServiceStub(mesh.channel).ImportItems(
            ImportItemsRequest(file_id=imported.id)
        ):
            pass
    assert sorted(await names(mesh)) == ["half", "kept", "whole"]

    await unstarted.stop()
    mesh = await (await unstarted.start()).connect()

    async def only_kept():
        return await names(mesh) == ["kept"]

    await until(only_kept)
