"""A restore does not revive what was revoked or erased since the backup."""

import asyncio
import secrets
import shutil

import httpx
import pytest
import sqlalchemy as sa

from hailwire import Agent, NotFound, Unauthenticated
from hailwire.server import backups
from hailwire.server.backups import Place
from hailwire.services.forgetting.pending_spaces import space_erasures
from hailwire.services.tasks.storage.tables import webhooks
from hailwire.settings import SetupError
from tests.support.calls import ask, found, save, say, turns_of
from tests.support.installation import Installation
from tests.support.journals import parked
from tests.support.programs import ROOT, until
from tests.support.sql import sql

pytestmark = pytest.mark.slow

clerk = Agent("clerk")


@clerk.task
async def repeat(task):
    return task.text


@pytest.fixture(params=["sqlite", "postgresql"])
def backend(request):
    return request.param


@pytest.fixture
async def new(tmp_path, backend, request):
    """The unused place to restore to, with the same kind of database."""
    url = request.getfixturevalue("postgres").new_database() if backend == "postgresql" else None
    async with Installation(tmp_path / "new", database=url) as installation:
        yield installation


async def backed_up(site, name="backup"):
    await asyncio.to_thread(
        backups.back_up, site.settings, folder := site.settings.data.parent / name
    )
    return folder


async def restored(backup, old, new, **options):
    newer = Place(old.settings.database, old.settings.data)
    return await asyncio.to_thread(backups.restore, backup, new.settings, newer, **options)


async def is_accepted(site, key):
    try:
        await ask(await site.connect(key), "MemoryService/ListMemories")
    except Unauthenticated:
        return False
    return True


async def test_revocations_are_carried_over(hailwire, mesh, new):
    kept, revoked, rotated = [await hailwire.new_key(["*"], name=name) for name in "abc"]
    approvals = [
        (await ask(mesh, "ApprovalService/CreateApproval", approval={"tool": tool})).approval
        for tool in ("bank.pay", "mail.send")
    ]
    await save(mesh, "tea")
    old_owner, backup = hailwire.key, await backed_up(hailwire)
    await ask(mesh, "KeyService/RevokeKey", key="b")
    await ask(mesh, "ApprovalService/RevokeApproval", id=approvals[0].id)
    fresh = (await ask(mesh, "KeyService/RotateKey", key="c", overlap_seconds=0)).secret
    await ask(hailwire.server.mesh, "KeyService/RotateKey", key="owner", overlap_seconds=0)

    report = await restored(backup, hailwire, new)

    assert report.carried == {"revoked keys": 1, "rotated keys": 2, "standing approvals": 1}
    copy = await (await new.start()).connect()
    accepted = [await is_accepted(new, key) for key in (kept, fresh, revoked, rotated, old_owner)]
    assert accepted == [True, True, False, False, False]
    left = (await ask(copy, "ApprovalService/ListApprovals")).approvals
    assert ([each.tool for each in left], await found(copy, "tea")) == (["mail.send"], ["tea"])


async def test_a_console_session_does_not_come_back(hailwire, new):
    async with httpx.AsyncClient(trust_env=False) as browser:
        await browser.post(f"{hailwire.http_url}/console/sign-in", data={"key": hailwire.key})
        assert (await browser.get(f"{hailwire.http_url}/console/inbox")).is_success

        await restored(await backed_up(hailwire), hailwire, new)
        await new.start()

        assert (await browser.get(f"{new.http_url}/console/inbox")).is_redirect


async def test_erasures_are_carried_over(unstarted, new):
    mesh = await (await unstarted.start(clerk)).connect()
    ada = mesh.space("user/ada")
    locker = await save(mesh, "My locker is hush-1")
    await save(mesh, "A gym with hush-2", source_ids=[locker.id])
    await save(mesh, "tea")
    await say(mesh, "chat", "hush-3", "hush-4")
    await save(ada, "hush-5")
    file = await ada.upload(b"hush-6", name="diary")
    runs = [await mesh.start("clerk", text) for text in ("hush-7", "hush-8", "public")]
    for run in runs:
        await run.result()
    backup = await backed_up(unstarted)
    await ask(mesh, "MemoryService/ForgetMemory", id=locker.id)
    await ask(mesh, "ConversationService/ForgetConversation", conversation_id="chat")
    await say(mesh, "chat", "begun again")
    await ask(ada, "SpaceService/EraseSpace", space="user/ada")
    await ask(mesh, "TaskService/ErasePayloads", id=runs[0].id)
    await runs[1].delete()

    await restored(backup, unstarted, new)

    copy = await (await new.start()).connect()
    memories = (await ask(copy, "MemoryService/ListMemories")).memories
    assert [each.content for each in memories] == ["tea"]
    assert await found(copy, "locker gym") == await found(copy.space("user/ada"), "hush") == []
    await say(copy, "chat", "hello")
    assert [each.content for each in await turns_of(copy, "chat")] == ["hello"]
    with pytest.raises(NotFound):
        await ask(copy.space("user/ada"), "FileService/GetFile", id=file.id)
    assert (await copy.task(runs[2].id).result()).text == "public"
    held = await backed_up(new, "again") if new.settings.database else new.settings.data
    assert b"hush-" in (backup / "hailwire.db").read_bytes()
    await until(lambda: all(b"hush-" not in each.read_bytes() for each in held.glob("*.db*")))


async def test_an_overwritten_working_entry_does_not_come_back(hailwire, mesh, new):
    entry = {"namespace": "notes", "key": "locker"}
    await ask(mesh, "WorkingMemoryService/SaveEntry", **entry, value="hush")
    backup = await backed_up(hailwire)
    await ask(mesh, "WorkingMemoryService/SaveEntry", **entry, value="none")

    await restored(backup, hailwire, new)

    with pytest.raises(NotFound):
        await ask(await (await new.start()).connect(), "WorkingMemoryService/GetEntry", **entry)


async def test_an_erased_label_does_not_come_back(hailwire, mesh, new):
    await hailwire.run(clerk)
    runs = [await mesh.start("clerk", "hi", labels={"customer": "ada"}) for _ in range(2)]
    for run in runs:
        await run.result()
    backup = await backed_up(hailwire)
    await ask(mesh, "TaskService/ErasePayloads", id=runs[0].id)

    await restored(backup, hailwire, new)

    copy = await (await new.start()).connect()
    labelled = await ask(copy, "TaskService/ListTasks", labels={"customer": "ada"})
    assert [each.id for each in labelled.tasks] == [runs[1].id]
    assert not (await ask(copy, "TaskService/GetTask", id=runs[0].id)).task.labels


async def test_an_erasure_that_was_cut_short_is_finished(hailwire, mesh, new):
    async def is_erased():
        return not await found(copy.space("ada"), "tea")

    for space in "ada", "bo":
        await save(mesh.space(space), "tea")
    backup = await backed_up(hailwire)
    await hailwire.stop()
    await sql(hailwire, sa.insert(space_erasures).values(space="ada", actor="owner"))

    await restored(backup, hailwire, new)

    copy = await (await new.start()).connect()
    await until(is_erased)
    assert await found(copy.space("bo"), "tea") == ["tea"]


async def test_deleted_agents_stay_deleted_unless_work_waits_for_them(hailwire, mesh, new):
    ada = await hailwire.connect_as(["*"], ["ada"])
    agents = {name: Agent(name) for name in ("deleted", "busy", "kept", "adas")}

    @agents["busy"].task
    async def wait(task):
        await task.ask("Well?")

    for name, agent in agents.items():
        agent.on("jobs")(lambda event: None)
        async with agent.serve(place := ada if name == "adas" else mesh):
            config = f'{{"token": "hush-{name}"}}'
            await ask(place, "ControlService/ConfigureAgent", agent=name, config_json=config)
            await ask(place, "PinService/SetPin", pin={"agent": name})
            if name == "busy":
                run = await mesh.start(name)
                await parked(run)
    backup = await backed_up(hailwire)
    await run.cancel()
    for name in ("deleted", "busy"):
        await ask(mesh, "RegistryService/DeleteAgent", name=name)
    await ask(ada, "SpaceService/EraseSpace", space="ada")

    assert (await restored(backup, hailwire, new)).paused == ["busy", "kept"]

    copy = await (await new.start()).connect()
    status = [await ask(copy, "ControlService/GetAgentStatus", agent=n) for n in ("busy", "kept")]
    assert [each.config_names for each in status] == [[], ["token"]]
    left = (await ask(copy, "BusService/ListSubscriptions")).subscriptions
    assert {"kept", "adas"} & {each.agent for each in left} == {"kept"}
    assert (await ask(copy, "PinService/GetPin", agent="kept")).pin.version == 1
    assert (await ask(copy.space("ada"), "PinService/GetPin", agent="adas")).pin.version == 0


async def test_only_events_that_were_handled_are_left_out(hailwire, mesh, new, monkeypatch):
    monkeypatch.setattr("hailwire.bus.consumer.FIRST_RETRY_SECONDS", 0.001)

    def reader(handle):
        (agent := Agent("reader")).on("jobs")(handle)
        return agent

    async def letters(mesh):
        return (await ask(mesh, "BusService/ListDeadLetters")).dead_letters

    def choosy(event):
        if event.data == "failed":
            raise ValueError
        seen.append(event.data)

    seen = []
    async with reader(choosy).serve(mesh):
        await mesh.publish("jobs", "failed")
        [letter] = await until(lambda: letters(mesh))
    for text in ("handled", "failed"):
        await mesh.publish("jobs", text)
    backup = await backed_up(hailwire)

    async def is_done():
        return seen and len(await letters(mesh)) == 2

    async with reader(choosy).serve(mesh):
        await until(is_done)
    await ask(mesh, "BusService/RedriveDeadLetter", id=letter.id)

    assert (await restored(backup, hailwire, new)).carried == {"events": 1}

    copy = await (await new.start()).connect()
    assert [each.id for each in await letters(copy)] == [letter.id]
    async with reader(lambda event: seen.append(event.data)).serve(copy):
        await until(lambda: "failed" in seen)
    assert seen == ["handled", "failed"]


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_deleted_push_setting_stays_deleted(unstarted, new):
    run = await (await (await unstarted.start(clerk)).connect()).start("clerk")
    setting = {"task_id": run.id, "key_id": "", "space": "default", "agent": "clerk", "sealed": b""}
    for name in ("kept", "deleted"):
        await sql(unstarted, sa.insert(webhooks).values(id=name, **setting))
    backup = await backed_up(unstarted)
    await sql(unstarted, sa.delete(webhooks).filter_by(id="deleted"))

    await restored(backup, unstarted, new)

    left = [await sql(new, sa.delete(webhooks).filter_by(id=n)) for n in ("kept", "deleted")]
    assert left == [1, 0]


async def test_the_command_takes_a_newer_database_with_no_folder(shell, postgres):
    async with Installation(shell.folder / "old", database=postgres.new_database()) as site:
        key = await (await site.start()).new_key(["*"], name="guest")
        await backed_up(site)
        await ask(site.server.mesh, "KeyService/RevokeKey", key="guest")
        url = site.settings.database
        said = await shell.hailwire("restore", "backup", "--data", "a", "--newer-database", url)

    assert "revoked keys: 1" in said
    async with Installation(shell.folder / "a") as copy:
        assert not await is_accepted(await copy.start(), key)


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_erasures_can_be_undone_without_the_revocations(hailwire, mesh, new):
    key = await hailwire.new_key(["*"], name="guest")
    await save(mesh, "tea")
    backup = await backed_up(hailwire)
    await ask(mesh, "SpaceService/EraseSpace", space="default")
    await ask(mesh, "KeyService/RevokeKey", key="guest")

    await restored(backup, hailwire, new, undoes_erasures=True)

    assert await found(await (await new.start()).connect(), "tea") == ["tea"]
    assert not await is_accepted(new, key)


async def test_more_rows_than_one_batch_are_compared(hailwire, mesh, new, monkeypatch):
    monkeypatch.setattr("hailwire.server.reconcile_restore.BATCH_ROWS", 2)
    places = [mesh.space(name) for name in ("a", "B", "c")]
    saved = [(each, await save(each, f"note {n}")) for each in places for n in range(3)]
    backup = await backed_up(hailwire)
    for place, memory in saved[::2]:
        await ask(place, "MemoryService/DeleteMemory", id=memory.id)

    assert (await restored(backup, hailwire, new)).carried == {"items": 5}

    copy = await (await new.start()).connect()
    left = [sorted(await found(copy.space(name), "note")) for name in ("a", "B", "c")]
    assert left == [["note 1"], ["note 0", "note 2"], ["note 1"]]


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_retired_server_key_stays_retired(unstarted, new):
    first, second = secrets.token_hex(32), secrets.token_hex(32)
    old_owner = (await unstarted.set(server_key=first).start()).key
    backup = await backed_up(unstarted)
    for keys in (f"{second},{first}", second):
        await unstarted.set(server_key=keys).restart()

    with pytest.raises(SetupError, match="has been retired since"):
        await restored(backup, unstarted, new.set(server_key=first))
    await restored(backup, unstarted, new.set(server_key=second))

    assert (await new.start()).key == unstarted.key
    assert not await is_accepted(new, old_owner)


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_data_that_is_older_or_anothers_is_not_taken_for_newer(hailwire, mesh, new, tmp_path):
    await save(mesh, "tea")
    earlier = await backed_up(hailwire, "earlier")
    await save(mesh, "milk")
    backup = await backed_up(hailwire)
    async with Installation(tmp_path / "other") as other:
        await other.start()
    older, anothers, missing = (Place(None, tmp_path / n) for n in (earlier, "other", "missing"))

    with pytest.raises(SetupError, match="is older than the backup"):
        backups.restore(backup, new.settings, older)
    with pytest.raises(SetupError, match="belongs to another installation"):
        backups.restore(backup, new.settings, anothers)
    assert backups.find_newer(backup, [older, anothers, missing, Place(None, backup)]) is None


async def test_the_command_finds_newer_data_or_else_asks(shell):
    async with Installation(shell.folder / ".hailwire") as site:
        await (await site.start()).new_key(["*"], name="guest")
        await backed_up(site)
        await ask(site.server.mesh, "KeyService/RevokeKey", key="guest")
    assert "revoked keys: 1" in await shell.hailwire("restore", "backup", "--data", "a")

    (shell.folder / ".hailwire").rename(shell.folder / "moved")
    assert "--yes" in await shell.failure("restore", "backup", "--data", "b")
    terminal = shell.terminal("restore", "backup", "--data", "b")
    await terminal.shows("revoked since the backup", then="[y/N]:")
    terminal.type("\r")
    assert await terminal.status() != 0
    assert not (shell.folder / "b").exists()
    assert "brings back" in await shell.hailwire("restore", "backup", "--data", "b", "--yes")
    said = await shell.hailwire("restore", "backup", "--data", "c", "--newer", "moved")
    assert "from moved: revoked keys: 1" in said


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_schedule_loses_the_approvals_that_were_taken_from_it(unstarted, new):
    mesh = await (await unstarted.start(clerk)).connect()
    yearly = {"description": "Pay", "cron": "0 0 1 1 *", "agent": "clerk"}
    for name in ("changed", "kept", "removed"):
        approvals = [{"tool": "save_memory"}]
        await ask(mesh, "ScheduleService/SaveSchedule", name=name, approvals=approvals, **yearly)
    backup = await backed_up(unstarted)
    await ask(mesh, "ScheduleService/SaveSchedule", name="changed", **yearly)
    await ask(mesh, "ScheduleService/DeleteSchedule", name="removed")

    await restored(backup, unstarted, new)

    left = await ask(await (await new.start()).connect(), "ScheduleService/ListSchedules")
    counts = {each.definition.name: len(each.definition.approvals) for each in left.schedules}
    assert counts == {"changed": 0, "kept": 1}


@pytest.mark.parametrize("backend", ["sqlite"])
async def test_a_releases_data_serves_as_both_backup_and_newer_data(new, tmp_path):
    for name in ("backup", "newer"):
        shutil.unpack_archive(ROOT / "tests/formats/first-release.zip", tmp_path / name)

    report = backups.restore(tmp_path / "backup", new.settings, Place(None, tmp_path / "newer"))

    assert not report.carried
    assert report.paused
