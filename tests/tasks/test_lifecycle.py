"""Starting, watching, answering, cancelling, listing and deleting."""

import asyncio
import time

import pytest

import hailwire as hw
from hailwire import Agent, Effect
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.message_pb2 import Artifact, Message, Part
from hailwire.v1.task_pb2 import ErasePayloadsRequest, ListTasksRequest
from tests.support.journals import journal, listed, parked
from tests.support.programs import until


@pytest.fixture
def agent():
    agent = Agent("desk")
    agent.opened = []

    @agent.task
    async def echo(task):
        return task.text

    @agent.tool(effect=Effect.READ_ONLY)
    async def greet(name: str) -> str:
        return f"Hello, {name}!"

    def open_account(name):
        agent.opened.append(name)
        return "A-1"

    @agent.task
    async def onboard(task):
        await task.emit("Checking. ")
        if (await task.ask(f"Open an account for {task.text}?")).text != "yes":
            return "Left alone."
        account = await task.step("open", open_account, task.text)
        await task.emit(f"Opened {account}. ")
        return await task.call("desk.greet", name=task.text)

    @agent.task
    async def hang(task):
        await task.step("hang", asyncio.Event().wait)

    return agent


async def test_a_task_asks_parks_and_goes_on_after_a_restart(hailwire, mesh, agent):
    await hailwire.run(agent)
    run = await mesh.start("desk.onboard", "Ada")
    async for update in run:
        if update.needs_input:
            break
    assert (update.text, update.state) == ("Open an account for Ada?", "input-required")
    await parked(run)

    await hailwire.restart()
    await (await hailwire.connect()).task(run.id).answer("yes")

    result = await run.result()
    assert (result.text, result.output) == ("Hello, Ada!", "Checking. Opened A-1. ")
    assert agent.opened == ["Ada"]
    said = [message.parts[0].text for message in result.task.history]
    assert said == ["Ada", "Open an account for Ada?", "yes"]
    assert not any(update.needs_input for update in await journal(run))


async def test_a_repeated_request_id_gives_the_same_task(hailwire, mesh, agent):
    await hailwire.run(agent)

    runs = await asyncio.gather(*(mesh.start("desk", "hi", request_id="r1") for _ in range(5)))
    await hailwire.restart()
    mesh = await hailwire.connect()
    runs.append(await mesh.start("desk", "hi", request_id="r1"))

    assert len({run.id for run in runs}) == len(await listed(mesh)) == 1
    assert (await mesh.space("other").start("desk", "hi", request_id="r1")).id != runs[0].id


async def test_a_task_waits_for_a_known_agent_that_is_down(hailwire, mesh, agent):
    async with agent.serve(mesh):
        pass
    for target, fault in [("dsek", "did you mean 'desk'"), ("desk.x", "it has echo, onboard")]:
        with pytest.raises(hw.NotFound, match=fault):
            await mesh.start(target)

    run = await mesh.start("desk", "later")
    assert (await run.get()).state == kinds.TASK_STATE_SUBMITTED
    await hailwire.restart()
    await hailwire.run(agent)

    assert (await run.result()).text == "later"


async def test_a_dropped_stream_loses_nothing(hailwire, mesh):
    agent, gates = Agent("counter"), {4: asyncio.Event(), 8: asyncio.Event()}

    @agent.task
    async def count(task):
        for number in range(1, 11):
            if number in gates:
                await gates[number].wait()
            await task.emit(f"{number} ")

    async def read_until(run, last, after=0):
        texts = []
        async for update in run.watch(after):
            texts += [update.text] if update.kind == "output" else []
            if update.text == last:
                break
        return texts, update.sequence

    await hailwire.run(agent)
    async with hw.connect(hailwire.url, key=hailwire.key, settings=hailwire.settings) as leaving:
        first, position = await read_until(run := await leaving.start("counter"), "3 ")
    gates[4].set()
    await read_until(run := mesh.task(run.id), "7 ")
    reading = asyncio.ensure_future(read_until(run, None, position))
    gates[8].set()

    expected = [f"{number} " for number in range(1, 11)]
    assert first + (await reading)[0] == expected
    assert (await run.result()).text == "".join(expected)
    with pytest.raises(hw.OutOfRange):
        await read_until(run, None, after=1000)


async def test_cancel_means_what_it_says(hailwire, mesh, agent):
    await hailwire.run(agent)
    running, asking = await mesh.start("desk.hang"), await mesh.start("desk.onboard", "Ada")
    await parked(asking)

    for run in (running, asking):
        await run.cancel("no need")
        with pytest.raises(hw.TaskFailed, match="canceled: cancelled by owner: no need"):
            await run.result()
    with pytest.raises(hw.FailedPrecondition, match=f"cannot answer task {asking.id}.*canceled"):
        await asking.answer("yes")

    async def race(turns):
        run = await mesh.start("desk", "x")
        for _ in range(turns):
            await run.get()
        try:
            await run.cancel()
        except hw.FailedPrecondition:
            return run, "completed"
        return run, "canceled"

    for run, state in await asyncio.gather(*(race(number % 5) for number in range(100))):
        assert [u.state for u in await journal(run) if u.kind == "finished"] == [state]


async def test_endings(hailwire, mesh):
    agent = Agent("desk")

    @agent.task
    async def end(task):
        match task.text:
            case "reject":
                task.reject("not my job")
            case "reply":
                return task.reply("just a word")
            case "raise":
                raise ValueError("no paper")
            case "huge":
                return "x" * 5_000_000
        return object()

    await hailwire.run(agent)

    assert (await (await mesh.start("desk", "reply")).result()).text == "just a word"
    for text, fault in [
        ("reject", "rejected: not my job"),
        ("raise", "failed: desk.end raised ValueError: no paper"),
        ("huge", r"the result of task \w+ is 5,000,0.* FileService"),
        ("other", r"the result of task \w+ is not JSON"),
    ]:
        with pytest.raises(hw.TaskFailed, match=fault):
            await (await mesh.start("desk", text)).result()


async def test_messages_and_artifacts_are_carried_whole(hailwire, mesh):
    agent, seen = Agent("desk"), []
    parts = [Part(text="猫\0"), Part(raw=b"\xff", filename="a"), Part(data_json="9007199254740993")]
    message = Message(id="m1", parts=parts, extensions=["urn:x"], metadata_json='{"a": 1}')

    @agent.task
    async def make(task):
        seen.append((task.message, task.data, task.metadata))
        await task.emit("draft", artifact="report")
        await task.emit(
            Artifact(name="Report", parts=[Part(text="final")]), artifact="report", replace=True
        )
        await task.emit({"n": 1}, artifact="report", close=True)
        for _ in range(5):
            await task.emit("x" * 2**20)

    await hailwire.run(agent)
    result = await (await mesh.start("desk", message, metadata={"skill": "x"})).result()

    assert seen == [(message, 2**53 + 1, {"skill": "x"})]
    report = [Part(text="final"), Part(data_json='{"n":1}')]
    assert result.artifacts[0] == Artifact(id="report", name="Report", parts=report, is_closed=True)
    assert (result.task.is_truncated, len(result.output)) == (True, 5 * 2**20)


async def test_another_spaces_or_agents_task_is_not_found(hailwire, mesh, agent):
    await hailwire.run(agent)
    run = await mesh.start("desk.onboard", "Ada")
    stranger = await hailwire.connect_as(["task:other"])

    for outsider in (mesh.space("other"), stranger):
        same = outsider.task(run.id)
        for attempt in (
            same.get(),
            same.result(),
            same.answer("yes"),
            same.cancel(),
            same.delete(),
            journal(same),
        ):
            with pytest.raises(hw.NotFound):
                await attempt
        assert not await listed(outsider)
    with pytest.raises(hw.PermissionDenied, match="task:desk"):
        await stranger.start("desk")


async def test_lists_filter_and_page_latest_first(hailwire, mesh, agent):
    await hailwire.run(agent)
    ids = []
    for number in range(5):
        run = await mesh.start("desk", "x", conversation=f"c{number % 2}")
        ids.insert(0, (await run.result()).task.id)
    asking = await mesh.start("desk.onboard")

    async def has_parked():
        return (await asking.get()).is_parked

    await until(has_parked)

    request, pages = ListTasksRequest(state=kinds.TASK_STATE_COMPLETED, page_size=2), []
    while not pages or request.page_token:
        page = await mesh.send("TaskService/ListTasks", request)
        pages.append([task.id for task in page.tasks])
        request.page_token = page.next_page_token

    assert pages == [ids[:2], ids[2:4], ids[4:]]
    tasks = await listed(mesh)
    assert [task.id for task in tasks] == [asking.id, *ids]
    assert [task.id for task in await listed(mesh, conversation_id="c1")] == ids[1::2]
    assert await listed(mesh, since_time=tasks[2].update_time) == tasks[:3]
    assert await listed(mesh, before_time=tasks[2].update_time) == tasks[3:]
    assert not await listed(mesh, agent="other")


async def test_only_a_finished_task_can_be_deleted(hailwire, mesh, agent):
    await hailwire.run(agent)
    run = await mesh.start("desk.onboard")

    with pytest.raises(hw.FailedPrecondition, match="cancel it first"):
        await run.delete()
    await run.cancel()
    await run.delete()

    with pytest.raises(hw.NotFound):
        await run.get()
    assert not await listed(mesh)


async def test_payloads_can_be_erased_by_their_source(hailwire, mesh):
    agent = Agent("desk")

    @agent.task
    async def recall(task):
        async def read():
            task.cite("memory-1")
            return "locker 4417"

        await task.step("read", read, effect=Effect.READ_ONLY)
        await task.ask("Go on?")

    await hailwire.run(agent)
    await parked(run := await mesh.start("desk", "kept"))

    erased = await mesh.send(
        "TaskService/ErasePayloads", ErasePayloadsRequest(id=run.id, source_ids=["memory-1"])
    )
    await run.answer("yes")

    assert erased.erased_count == 1
    with pytest.raises(hw.TaskFailed, match="read#1 has been erased"):
        await run.result()
    shown = str([update.entry for update in await journal(run)])
    assert "kept" in shown
    assert "locker" not in shown


async def test_a_conversations_tasks_take_turns_and_a_parked_one_yields(hailwire, mesh):
    agent, story = Agent("desk"), []

    @agent.task
    async def turn(task):
        if task.text == "ask":
            await task.ask("Well?")
        story.append(f"begin {task.text}")
        await task.step("work", asyncio.sleep, 0.02)
        story.append(f"end {task.text}")

    await hailwire.run(agent)
    asking, *rest = [await mesh.start("desk", text, conversation="c") for text in ("ask", *"abc")]
    await asyncio.gather(*(run.result() for run in rest))
    await asking.answer("go")
    await asking.result()

    assert story == [f"{edge} {text}" for text in (*"abc", "ask") for edge in ("begin", "end")]


async def test_the_concurrency_limit_is_shared_fairly_between_spaces(hailwire, mesh):
    agent, spaces, running = Agent("desk", task_concurrency=2), [], set()

    @agent.task
    async def work(task):
        spaces.append(task.info.space)
        running.add(task.id)
        assert len(running) <= 2
        await task.step("work", asyncio.sleep, 0.005)
        running.remove(task.id)

    async with agent.serve(mesh):
        pass
    runs = [await mesh.space(space).start("desk") for space in ["busy"] * 20 + ["quiet"] * 2]
    for _ in range(2):
        await hailwire.run(agent)

    await asyncio.gather(*(run.result() for run in runs))
    assert spaces[:5].count("quiet") == 2


async def test_sleeps_timeouts_and_deadlines_outlast_a_restart(hailwire, mesh):
    agent = Agent("desk")

    @agent.task
    async def wait(task):
        await task.sleep(float(task.text))
        try:
            await task.ask("Anyone?", timeout=0.05)
        except hw.DeadlineExceeded:
            return "nobody"

    await hailwire.run(agent)
    patient = await mesh.start("desk", "1")
    late = await mesh.start("desk", "1000", allowance=hw.Allowance(seconds=1))
    await parked(patient)
    await hailwire.restart()

    assert (await patient.result()).text == "nobody"
    with pytest.raises(hw.TaskFailed, match="has passed its deadline"):
        await late.result()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize("restarts", [False, True])
async def test_a_sleep_begun_under_a_clock_that_was_ahead_ends(hailwire, monkeypatch, restarts):
    agent = Agent("desk")

    @agent.task
    async def wait(task):
        await task.sleep(0.5)

    await hailwire.run(agent)
    clock = hailwire.server.services.tasks.engine.task_store.clock
    with monkeypatch.context() as ahead:
        ahead.setattr(clock, "nanos", lambda: time.time_ns() + 86_400 * 10**9)
        run = await (await hailwire.connect()).start("desk")
        async for update in run:
            if update.kind == "sleep":
                break
    if restarts:
        await hailwire.restart()

    await run.result()
