"""A request id belongs to its caller, and stands for one request."""

import pytest

import hailwire as hw
from hailwire.rpc.request_ids import RequestId
from tests.support.calls import ask, found, save, say, turns_of
from tests.support.clock import schedule, schedules
from tests.support.journals import listed
from tests.support.programs import until

GRANTS = ["task:desk", "oversee:*"] + [
    f"method:{name}Service/*" for name in ("Memory", "Conversation", "Schedule")
]


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def desk(hailwire):
    desk = hw.Agent("desk")

    @desk.task
    async def echo(task):
        return task.text

    await hailwire.run(desk)


async def saves(mesh, text):
    return (await save(mesh, text, request_id="r")).id


async def appends(mesh, text):
    return (await say(mesh, "c", "Hello", text, request_id="r")).ids[0]


async def starts(mesh, text):
    return (await mesh.start("desk", text, request_id="r")).id


async def plans(mesh, text):
    plan = {"agent": "desk", "cron": "0 0 1 1 *", "timezone_id": "utc", "description": text}
    return (await schedule(mesh, "s", request_id="r", **plan)).creator


each_service = pytest.mark.parametrize("send", [saves, appends, starts, plans])
on_both = pytest.mark.parametrize(
    "backend", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)]
)


def store_ids_as_given(patch):
    """As the first release did."""
    patch.setattr(RequestId, "of", classmethod(lambda cls, _, given: cls(given, given)))


@on_both
@each_service
async def test_an_id_stands_for_one_request_of_one_key(hailwire, desk, send):
    ada, bo = [await hailwire.connect_as(GRANTS, name=name) for name in ("ada", "bo")]
    first = await send(ada, "tea")

    with pytest.raises(hw.AlreadyExists, match="request id 'r' for a different"):
        await send(ada, "cake")
    rotated = await ask(hailwire.server.mesh, "KeyService/RotateKey", key="ada")
    assert await send(await hailwire.connect(rotated.secret), "tea") == first
    assert await send(bo, "cake") != first


@on_both
@pytest.mark.parametrize("send", [saves, appends, starts])
async def test_an_id_that_the_release_stored_holds_for_its_key(hailwire, desk, monkeypatch, send):
    ada, bo = [await hailwire.connect_as(GRANTS) for _ in range(2)]
    with monkeypatch.context() as patch:
        store_ids_as_given(patch)
        first = await send(ada, "tea")

    assert await send(ada, "tea") == first
    assert await send(bo, "cake") != first


async def test_two_agents_save_with_one_events_id(hailwire, mesh):
    def listener(name):
        agent = hw.Agent(name)

        @agent.on("orders.*")
        async def note(event):
            await event.mesh.call("save_memory", content=f"Order for {name}", request_id=event.id)
            done.append(name)

        return agent

    done = []
    for name in ("billing", "shipping"):
        await hailwire.run(listener(name))
    await mesh.publish("orders.created", {"id": 7})
    await until(lambda: len(done) == 2)

    assert sorted(await found(mesh, "order")) == ["Order for billing", "Order for shipping"]


async def test_an_agent_that_restarts_with_more_spaces_is_the_same_caller(hailwire, mesh):
    keys = [
        await ask(mesh, "KeyService/CreateAgentKey", agent="notes", spaces=spaces)
        for spaces in (["default"], ["default", "other"])
    ]
    turn_ids = {await appends(await hailwire.connect(each.secret), "tea") for each in keys}

    assert (len({each.key.id for each in keys}), len(turn_ids)) == (2, 1)


async def test_agents_that_act_for_one_key_are_different_callers(hailwire, mesh, desk):
    def helper(name):
        agent = hw.Agent(name)

        @agent.tool
        async def note(call: hw.ToolCall) -> None:
            await saves(call.mesh, f"note from {name}")
            await starts(call.mesh, name)

        @agent.task
        async def talk(task):
            await appends(task.mesh, name)

        return agent

    for name in ("one", "two"):
        await hailwire.run(helper(name))
        await mesh.call(f"{name}.note")
        await (await mesh.start(name)).result()
    await saves(mesh, "note from the key")

    assert len(await found(mesh, "note")) == 3
    assert len(await listed(mesh, agent="desk")) == 2
    assert [turn.content for turn in await turns_of(mesh, "c")][1::2] == ["one", "two"]


async def test_a_write_only_key_reads_nothing_through_a_repeat(hailwire, mesh):
    writer = await hailwire.connect_as(["method:MemoryService/SaveMemory"])
    await save(mesh, "The code is 4417", request_id="r")
    own = await save(writer, "A guess", request_id="r")
    await ask(mesh, "MemoryService/UpdateMemory", id=own.id, content="The code is 4417")

    assert own.content == (await save(writer, "A guess", request_id="r")).content == "A guess"


async def test_a_repeat_of_a_merged_save_is_checked_too(mesh):
    first = await save(mesh, "I drink tea")
    merged = [await save(mesh, "I drink tea", tags=["habit"], request_id="r") for _ in range(2)]

    assert [each.id for each in merged] == [first.id] * 2
    with pytest.raises(hw.AlreadyExists):
        await save(mesh, "I drink coffee", request_id="r")


@pytest.mark.parametrize("turns", [["a"], ["a", "b", "c"]])
async def test_a_repeat_with_more_or_fewer_turns_is_refused(mesh, turns):
    await say(mesh, "c", "a", "b", request_id="r")

    with pytest.raises(hw.AlreadyExists):
        await say(mesh, "c", *turns, request_id="r")


@pytest.mark.slow
@pytest.mark.parametrize("is_from_release", [False, True])
async def test_a_step_that_runs_again_may_word_its_request_differently(
    hailwire, mesh, desk, monkeypatch, is_from_release
):
    clerk, tries = hw.Agent("clerk"), []

    @clerk.task
    async def note(task):
        async def record():
            tries.append(text := f"try {len(tries)}")
            with monkeypatch.context() as patch:
                if is_from_release and len(tries) == 1:
                    store_ids_as_given(patch)
                await saves(task.mesh, text)
                await appends(task.mesh, text)
            await plans(task.mesh, text)
            if len(tries) == 1:
                raise hw.Unavailable("the reply was lost")

        await task.step("record", record, effect=hw.Effect.IDEMPOTENT)

    await hailwire.run(clerk)
    await (await mesh.start("clerk")).result()

    assert (len(tries), await found(mesh, "try")) == (2, ["try 0"])
    assert [turn.content for turn in await turns_of(mesh, "c")] == ["Hello", "try 0"]
    assert (await schedules(mesh))["s"].definition.description == "try 0"


async def test_a_task_that_uses_one_id_for_two_saves_is_told(hailwire, mesh):
    clerk = hw.Agent("clerk")

    @clerk.task
    async def note(task):
        for _ in range(2):
            await task.call("save_memory", content="tea", request_id=task.id)
        with pytest.raises(hw.AlreadyExists):
            await task.call("save_memory", content="cake", request_id=task.id)
        both = [{"content": text, "request_id": "r"} for text in ("milk", "jam")]
        with pytest.raises(hw.AlreadyExists):
            await ask(task.mesh, "MemoryService/BatchSaveMemories", requests=both)

    await hailwire.run(clerk)
    await (await mesh.start("clerk")).result()

    assert await found(mesh, "tea cake milk jam") == ["tea"]


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("nats", marks=pytest.mark.slow)])
async def test_a_tools_idempotency_key_belongs_to_its_caller(hailwire):
    bank = hw.Agent("bank")

    @bank.tool
    def pay(call: hw.ToolCall) -> str:
        return call.idempotency_key

    async def keys_seen(mesh, key):
        """On a broker, the first calls go through the server and the later ones direct."""
        request = {"tool": "bank.pay", "idempotency_key": key}
        return {(await ask(mesh, "ToolService/CallTool", **request)).result_json for _ in range(30)}

    await hailwire.run(bank)
    ada, bo = [await hailwire.connect_as(["tool:*"], ["default", "other"]) for _ in range(2)]
    calls = [(ada, "k"), (ada, "l"), (bo, "k"), (ada.space("other"), "k")]
    seen = [await keys_seen(*each) for each in calls]

    assert ([len(each) for each in seen], len(set().union(*seen))) == ([1] * 4, 4)
    assert await keys_seen(ada, "") == {'""'}


async def test_a_dreams_id_belongs_to_its_key_and_its_news(hailwire, mesh):
    def apply(mesh, start, end):
        cursor = {"start_sequence": start, "end_sequence": end}
        return ask(mesh, "DreamService/ApplyDream", pass_name="p", cursor=cursor, request_id="r")

    other = await hailwire.connect_as(["method:DreamService/*"])
    for _ in range(2):
        await apply(mesh, 0, 5)

    with pytest.raises(hw.AlreadyExists):
        await apply(mesh, 5, 9)
    with pytest.raises(hw.Aborted, match="moved on"):
        await apply(other, 0, 5)
