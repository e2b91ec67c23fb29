"""Old tasks and their files go, and what is still needed stays."""

import asyncio
import time

import pytest

import hailwire as hw
from hailwire.services.tasks.deletion import removal
from hailwire.settings import SetupError, load_settings
from hailwire.store.clock import Clock
from hailwire.v1.task_pb2 import PruneTasksRequest
from tests.support.calls import ask
from tests.support.journals import agent_of, listed, parked
from tests.support.programs import until

DAY_SECONDS = 86400


@pytest.fixture
def agent():
    agent = hw.Agent("a")

    @agent.task
    async def echo(task):
        return task.text

    @agent.task
    async def wait(task):
        await task.ask("Well?")

    @agent.task
    async def family(task):
        await task.delegate("a.echo")
        await task.spawn(task.text)
        if task.text == "a.echo":
            await task.ask("Well?")

    @agent.task
    async def write(task):
        async def upload():
            return (await task.mesh.upload(b"x", shared=task.text == "shared")).id

        return await task.step("upload", upload)

    return agent


async def prune(mesh, **filters):
    request, gone = PruneTasksRequest(filter={"before_time": {"seconds": 2**33}, **filters}), []
    while True:
        batch = await mesh.send("TaskService/PruneTasks", request)
        gone += batch.task_ids
        if not batch.next_page_token:
            return gone
        request.filter.page_token = batch.next_page_token


async def ids(mesh, **filters):
    return {task.id for task in await listed(mesh, **filters)}


async def finished(mesh, *arguments, **options):
    return await (await mesh.start(*arguments, **options)).result()


class Retaining:
    """A server that keeps tasks for 30 days, by a clock that the test moves."""

    def __init__(self, installation):
        self._installation, self._offset = installation, 0
        self.clock = Clock(lambda: time.time_ns() + self._offset * 10**9)

    async def pass_days(self, days):
        """Returns once a sweep that began after the move has ended."""
        self._offset += days * DAY_SECONDS
        alarm = self._installation.server.services.retention.alarm
        alarm.note(0)
        await until(lambda: self.clock.micros() < alarm._soonest_micros < float("inf"))


@pytest.fixture
async def retaining(unstarted, agent):
    retaining = Retaining(unstarted)
    await unstarted.set(task_retention="30d").start(agent, clock=retaining.clock)
    retaining.mesh = await unstarted.connect()
    return retaining


async def test_tasks_go_once_they_have_been_finished_for_the_period(retaining, monkeypatch):
    monkeypatch.setattr(removal, "BATCH_TASKS", 2)
    mesh = retaining.mesh
    for space in ("default", "shop", "shop", "shop", "shop"):
        await finished(mesh.space(space), "a.echo")
    late, waiting = [await parked(await mesh.start("a.wait")) for _ in range(2)]

    await retaining.pass_days(29)
    assert len(await ids(mesh, all_spaces=True)) == 7
    await mesh.task(late.id).cancel()
    await retaining.pass_days(2)

    assert await ids(mesh, all_spaces=True) == {late.id, waiting.id}


async def test_a_file_goes_with_its_task_unless_it_is_used_elsewhere(retaining):
    mesh = retaining.mesh
    names = "unused", "shared", "queued", "remembered"
    files = {name: (await finished(mesh, "a.write", name)).value for name in names}
    files["attached"] = (await mesh.upload(b"x")).id
    holder = await parked(await mesh.start("a.wait", {"path": f"cafe{files['queued']}0"}))
    await ask(mesh, "MemoryService/SaveMemory", content=f"The chart is {files['remembered']}.")

    async def left_after(days):
        await retaining.pass_days(days)
        await retaining.pass_days(4)
        stored = {each.id for each in (await ask(mesh, "FileService/ListFiles")).files}
        return {name for name, file_id in files.items() if file_id in stored}

    assert await left_after(20) == {*files}
    assert await left_after(10) == {*files} - {"unused"}
    await mesh.task(holder.id).cancel()
    assert await left_after(31) == {"shared", "remembered", "attached"}


@pytest.mark.slow
async def test_the_files_of_a_deleted_or_erased_task_go_with_no_retention_set(unstarted, agent):
    retaining = Retaining(unstarted)
    await unstarted.start(agent, clock=retaining.clock)
    mesh = await unstarted.connect()
    names = "deleted", "erased", "shared", "remembered", "kept"
    runs = {name: await mesh.start("a.write", name) for name in names}
    files = {name: (await run.result()).value for name, run in runs.items()}
    await ask(mesh, "MemoryService/SaveMemory", content=f"The chart is {files['remembered']}.")

    await ask(mesh, "TaskService/ErasePayloads", id=runs["erased"].id)
    for name in ("deleted", "shared", "remembered"):
        await runs[name].delete()
    for _ in range(2):
        await retaining.pass_days(1)

    stored = {each.id for each in (await ask(mesh, "FileService/ListFiles")).files}
    assert stored == {files[name] for name in ("shared", "remembered", "kept")}


async def test_a_task_that_reads_a_file_of_a_removed_task_keeps_it(unstarted, retaining):
    mesh, reader = retaining.mesh, hw.Agent("reader")
    file_id = (await finished(mesh, "a.write")).value

    @reader.task
    async def read(task):
        await ask(task.mesh, "FileService/GetFile", id=file_id)  # Its journal never has the id.
        await task.ask("Well?")

    await unstarted.run(reader)
    await prune(mesh)
    await parked(await mesh.start("reader"))
    await retaining.pass_days(31)

    assert (await ask(mesh, "FileService/GetFile", id=file_id)).file.id == file_id


async def test_a_task_stays_while_one_above_or_below_it_is_unfinished(hailwire, mesh, agent):
    await hailwire.run(agent)
    over_a_child = (await finished(mesh, "a.family", "a.wait")).task
    parent = await parked(await mesh.start("a.family", "a.echo"))
    for each in await ids(mesh):
        await mesh.task(each).wait()

    assert await prune(mesh) == []
    await mesh.task(parent.id).answer("yes")
    await mesh.task(parent.id).result()
    assert len(await prune(mesh)) == 2

    assert await ids(mesh) == {over_a_child.id, *await ids(mesh, parent_id=over_a_child.id)}
    assert len(await ids(mesh)) == 3


async def test_a_task_stays_until_its_clean_up_has_read_it(hailwire, mesh, agent):
    may_end = asyncio.Event()

    @agent.on_cancel
    async def clean_up(task):
        await task.step("hold", may_end.wait)

    await hailwire.run(agent)
    await parked(run := await mesh.start("a.wait"))
    await run.cancel()
    [cleaning] = await ids(mesh, handler="on.cancel")

    assert await prune(mesh) == []
    may_end.set()
    await mesh.task(cleaning).result()
    assert {*await prune(mesh)} == {run.id, cleaning}


async def test_a_line_of_restarts_outlives_the_removal_of_its_earlier_tasks(hailwire, mesh):
    async def work(task):
        seen = [*task.data, await task.receive("tick")]
        return seen if seen[-1] == "last" else task.restart(seen)

    await hailwire.run(agent_of(work))
    run, line = await mesh.start("a", [], request_id="only"), []
    for number in range(3):
        line.append((await listed(mesh))[0].id)
        await run.signal("tick", number, id=str(number))
        await until(lambda: listed(mesh, id_prefix=line[-1], state="TASK_STATE_COMPLETED"))

    assert {*await prune(mesh)} == {*line[1:]}
    assert (await mesh.start("a", [], request_id="only")).id == run.id
    await run.signal("tick", "repeat", id="1")
    await run.signal("tick", "last")
    result = await run.result()
    assert result.value == [0, 1, 2, "last"]

    await mesh.task(result.task.id).delete()
    with pytest.raises(hw.NotFound, match="has been deleted"):
        await run.result()
    assert await prune(mesh) == [run.id]


async def test_a_key_prunes_only_what_it_can_see(hailwire, mesh, agent):
    await hailwire.run(agent)
    guest = await hailwire.connect_as(["task:a"], spaces=["default"])
    others = {(await finished(mesh.space(each), "a.echo")).task.id for each in ("default", "shop")}
    own = (await finished(guest, "a.echo")).task

    assert await prune(guest, all_spaces=True) == [own.id]
    assert await ids(mesh, all_spaces=True) == others


async def test_a_start_that_races_with_the_removal_gives_a_whole_task(hailwire, mesh, agent):
    await hailwire.run(agent)

    async def start_again(turns):
        for _ in range(turns):
            await listed(mesh, page_size=1)
        return await mesh.start("a.echo", "hi", request_id="once")

    for turns in range(8):
        await finished(mesh, "a.echo", "hi", request_id="once")
        await asyncio.gather(prune(mesh), start_again(turns), return_exceptions=True)
        run = await start_again(0)
        assert (await run.result()).text == "hi"
        assert (await anext(aiter(run))).kind == "created"


@pytest.mark.parametrize(("value", "fault"), [(30, "such as"), ("1w", "such as"), ("0d", "1s")])
def test_a_bad_retention_is_refused(value, fault):
    with pytest.raises(SetupError, match=f"task_retention.*{fault}"):
        load_settings(task_retention=value)
