import asyncio
import io
import itertools
import shutil

import pytest

from hailwire.server import backups
from hailwire.settings import SetupError
from tests.support.calls import ask, exported, found, save, turns_of
from tests.support.clock import schedules
from tests.support.installation import Installation
from tests.support.programs import until
from tools.format_fixture import FOLDER, shop_agent


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request):
    return request.param


async def test_a_backup_made_under_load_is_one_moment(hailwire, mesh, database, tmp_path):
    saved = []

    async def keep_saving():
        for number in itertools.count():
            await mesh.upload(b"x", name=str(number))
            saved.append((await save(mesh, f"note {number}")).content)

    saving = asyncio.create_task(keep_saving())
    acknowledged = [*await until(lambda: saved)]
    await asyncio.to_thread(backups.back_up, hailwire.settings, tmp_path / "backup")
    saving.cancel()

    async with Installation(tmp_path / "new", database=database) as new:
        assert await asyncio.to_thread(backups.restore, tmp_path / "backup", new.settings) == []
        copy = await (await new.start()).connect(hailwire.key)
        notes = (await ask(copy, "MemoryService/ListMemories", page_size=1000)).memories
        files = (await ask(copy, "FileService/ListFiles", page_size=1000)).files
        assert {each.content for each in notes} >= set(acknowledged)
        assert len(files) - len(notes) in (0, 1)
        await save(copy, "tea")
        assert await found(copy, "tea") == ["tea"]


async def test_a_restore_repeats_nothing_unasked_and_overwrites_nothing(unstarted, tmp_path):
    shop = shop_agent(payments := [])
    mesh = await (await unstarted.start()).connect()
    async with shop.serve(mesh):
        pass
    run = await mesh.start("shop", "tea")
    await asyncio.to_thread(backups.back_up, unstarted.settings, backup := tmp_path / "backup")
    await unstarted.stop()

    with pytest.raises(SetupError, match="already holds Hailwire data"):
        backups.restore(backup, unstarted.settings)
    with pytest.raises(SetupError, match="is there already"):
        backups.back_up(unstarted.settings, backup)
    async with Installation(tmp_path / "new") as new:
        assert backups.restore(backup, new.settings) == ["shop"]
        copy = await (await new.start(shop)).connect()
        assert ([each.paused for each in await copy.discover()], payments) == ([True], [])
        await ask(copy, "ControlService/ResumeAgent", agent="shop")
        await copy.task(run.id).wait()
    assert payments == ["tea"]


@pytest.mark.parametrize("archive", sorted(FOLDER.glob("*.zip")), ids=lambda each: each.stem)
async def test_stored_data_opens_whole_on_both_databases(archive, database, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    async with Installation(tmp_path) as hailwire:
        if database:
            backups.move_database(hailwire.settings, database)
        await hailwire.set(database=database).start(shop_agent(payments := []))
        mesh = await hailwire.connect((tmp_path / "owner.key").read_text())

        assert await found(mesh, "cats") == ["Ada has a grey cat"]
        everything = await exported(mesh)
        assert all(each in everything for each in (b"Ada has a cat", b"Boil", b"brief", b'"has"'))
        assert [each.content for each in await turns_of(mesh, "c")] == ["Hello"]
        [file] = (await ask(mesh, "FileService/ListFiles")).files
        await mesh.download(file.id, content := io.BytesIO())
        assert (content.getvalue(), [*await schedules(mesh)]) == (b"a,b", ["far"])
        [task] = (await ask(mesh, "TaskService/ListTasks")).tasks
        await mesh.task(task.id).answer("Oslo")
        assert ((await mesh.task(task.id).result()).text, payments) == ("tea to Oslo", [])


@pytest.mark.parametrize("backend", ["postgresql"])
async def test_a_database_in_use_is_not_moved(hailwire, tmp_path):
    with pytest.raises(SetupError, match="another server is using the data folder"):
        backups.move_database(hailwire.settings, "sqlite:///elsewhere")
    elsewhere = hailwire.settings.model_copy(update={"data": tmp_path, "server_key": "ab" * 32})
    with pytest.raises(SetupError, match="stop them all first"):
        backups.move_database(elsewhere, "sqlite:///elsewhere")


async def test_a_backup_is_restored_only_under_its_own_server_key(unstarted, tmp_path):
    hailwire = await unstarted.set(server_key="ab" * 32).start()
    await asyncio.to_thread(backups.back_up, hailwire.settings, backup := tmp_path / "backup")
    assert not (backup / "server.key").exists()

    async with Installation(tmp_path / "new", server_key="cd" * 32) as new:
        with pytest.raises(SetupError, match="was not made with the key in HAILWIRE_SERVER_KEY"):
            backups.restore(backup, new.settings)
        backups.restore(backup, new.set(server_key="ab" * 32).settings)
        assert (await new.start()).key == hailwire.key
