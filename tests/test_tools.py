"""Calling tools: results, errors, deadlines and limits."""

import asyncio
import threading
import time

import pytest
from grpc import StatusCode

import hailwire as hw
from hailwire import Agent, ToolCall
from hailwire.v1.tool_pb2 import CallToolRequest
from hailwire.v1.tool_pb2_grpc import ToolServiceStub
from tests.support.programs import until


@pytest.fixture
def agent():
    agent = Agent("shop")

    @agent.tool
    async def echo(value: object) -> object:
        return value

    return agent


async def test_a_struct_keeps_whole_numbers_and_refuses_rounded_ones(hailwire, mesh, agent):
    await hailwire.run(agent)
    call = ToolServiceStub(mesh.channel).CallTool

    small = await call(CallToolRequest(tool="shop.echo", arguments={"value": 3}))
    assert small.result_json == "3"
    with pytest.raises(hw.InvalidArgument, match="value: is too large"):
        await call(CallToolRequest(tool="shop.echo", arguments={"value": float(2**53 + 1)}))


async def test_bad_arguments_are_all_listed_and_never_reach_the_tool(hailwire, mesh, agent):
    ran = []

    @agent.tool
    def order(item: str, count: int, gift: bool = False) -> None:
        ran.append(item)

    await hailwire.run(agent)

    with pytest.raises(hw.InvalidArgument) as error:
        await mesh.call("shop.order", count="2", gfit=True)
    assert error.value.fields == {
        "item": "is required",
        "count": 'is not of type "integer"',
        "gfit": "is not expected; did you mean 'gift'?",
    }
    assert not ran


async def test_an_unknown_tool_gets_the_nearest_names(hailwire, mesh, agent):
    await hailwire.run(agent)

    for typed in ("shop.ecko", "shp.echo"):
        with pytest.raises(hw.NotFound, match=r"did you mean 'shop\.echo'"):
            await mesh.call(typed)


async def test_a_tool_that_raises(hailwire, mesh, agent, caplog):
    @agent.tool
    def fail(how: str) -> object:
        match how:
            case "own":
                raise ValueError("out of stock")
            case "library":
                return threading.Thread().join()
            case "compiled":
                return int("secret")
            case "stop":
                return next(iter(()))
            case "typed":
                raise hw.NotFound("no such order")
            case "exit":
                raise SystemExit(3)
        return object()

    await hailwire.run(agent)

    for how, code, message in [
        ("own", StatusCode.UNKNOWN, "shop.fail raised ValueError: out of stock$"),
        ("library", StatusCode.UNKNOWN, "raised RuntimeError; the agent's log has the cause$"),
        ("compiled", StatusCode.UNKNOWN, "raised ValueError; the agent's log has the cause$"),
        ("stop", StatusCode.UNKNOWN, "RuntimeError"),
        ("typed", StatusCode.NOT_FOUND, "^no such order$"),
        ("exit", StatusCode.UNKNOWN, "SystemExit"),
        ("result", StatusCode.INTERNAL, "its result is not JSON"),
    ]:
        with pytest.raises(hw.Error, match=message) as error:
            await mesh.call("shop.fail", how=how)
        assert error.value.code() is code
    assert 'raise ValueError("out of stock")' in caplog.text


async def test_a_tool_that_ran_is_never_reported_as_undelivered(hailwire, mesh, agent):
    @agent.tool
    async def relay(call: ToolCall) -> None:
        await call.mesh.call("gone.echo")

    gone = Agent("gone")
    gone.tool(name="echo")(lambda: None)
    async with gone.serve(mesh):
        await hailwire.run(agent)

    with pytest.raises(hw.Unavailable, match="'gone' is not running") as error:
        await mesh.call("shop.relay")
    assert not isinstance(error.value, hw.NotDelivered)


@pytest.mark.parametrize("ending", ["deadline", "cancel"])
async def test_giving_up_reaches_the_tool(hailwire, mesh, agent, ending):
    started, stopped = [], []

    @agent.tool
    async def wait(call: ToolCall) -> None:
        started.append(call.time_left)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append("async")

    @agent.tool
    def spin(call: ToolCall) -> None:
        started.append(call.time_left)
        while not call.cancelled:
            time.sleep(0.001)
        stopped.append("sync")

    await hailwire.run(agent)
    seconds = 1 if ending == "deadline" else 100
    calls = [mesh.with_timeout(seconds).call(tool) for tool in ("shop.wait", "shop.spin")]
    calls = [*map(asyncio.ensure_future, calls)]
    await until(lambda: len(started) == 2)

    for call in calls:
        if ending == "cancel":
            call.cancel()
        with pytest.raises(asyncio.CancelledError if ending == "cancel" else hw.DeadlineExceeded):
            await call
    await until(lambda: len(stopped) == 2)
    assert all(0 < left <= seconds + 0.01 for left in started)


async def test_stuck_sync_calls_hold_up_no_other_tool(hailwire, mesh, agent):
    release = threading.Event()
    agent.tool(name="stuck")(lambda: release.wait(60))
    agent.tool(name="quick")(lambda: "done")
    await hailwire.run(agent)

    stuck = asyncio.gather(*(mesh.call("shop.stuck") for _ in range(100)))
    assert await mesh.call("shop.quick") == "done"
    assert not stuck.done()
    release.set()
    assert await stuck == [True] * 100


async def test_deep_or_broken_json_is_refused(hailwire, mesh, agent):
    await hailwire.run(agent)
    call = ToolServiceStub(mesh.channel).CallTool

    for text, fault in [
        ('{"value": ' + "[" * 100_000, "nested more than 200 deep"),
        ('{"value": NaN}', "not valid JSON"),
        ("[]", "must be a JSON object"),
    ]:
        with pytest.raises(hw.InvalidArgument, match=fault):
            await call(CallToolRequest(tool="shop.echo", arguments_json=text))


@pytest.mark.slow
async def test_a_burst_larger_than_the_open_call_limit_waits_its_turn(hailwire, mesh, agent):
    await hailwire.run(agent)

    numbers = list(range(12_000))
    assert await asyncio.gather(*(mesh.call("shop.echo", value=n) for n in numbers)) == numbers


async def test_a_tool_acts_for_its_caller_and_no_further(hailwire, mesh, agent):
    lent = []

    @agent.tool
    async def note(text: str, call: ToolCall) -> str:
        lent.append(call.mesh)
        await call.mesh.call("save_memory", content=text)
        return f"{call.caller} in {call.space}"

    await hailwire.run(agent)
    ada = await hailwire.connect_as(["tool:*", "method:MemoryService/*"], ["ada"], name="ada")
    guest = await hailwire.connect_as(["tool:shop.*"], ["ada"])

    assert await ada.call("shop.note", text="milk") == "ada in ada"
    with pytest.raises(hw.Error, match=r"note failed: PERMISSION_DENIED.*SaveMemory") as error:
        await guest.call("shop.note", text="eggs")
    assert error.value.code() is StatusCode.UNKNOWN  # The tool has run.
    with pytest.raises(hw.PermissionDenied, match="has ended"):
        await lent[0].call("save_memory", content="late")
    assert [each["content"] for each in (await ada.call("list_memories"))["memories"]] == ["milk"]
    assert (await mesh.call("list_memories"))["memories"] == []
