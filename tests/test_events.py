import asyncio
import json
from collections import Counter

import pytest

import hailwire as hw
from hailwire import Agent
from hailwire.bus import consumer
from hailwire.v1 import bus_pb2 as pb
from hailwire.v1.bus_pb2_grpc import BusServiceStub
from hailwire.v1.control_pb2 import GetAgentStatusRequest, PauseAgentRequest, ResumeAgentRequest
from hailwire.v1.control_pb2_grpc import ControlServiceStub
from hailwire.v1.memory_pb2 import Memory
from tests.support.calls import ask
from tests.support.programs import until


def listener(*patterns, name="listener", **options):
    agent, seen = Agent(name, **options), []

    async def note(event):
        seen.append(event)

    for pattern in patterns:
        agent.on(pattern)(note)
    return agent, seen


async def is_healthy(mesh, agent):
    status = await ControlServiceStub(mesh.channel).GetAgentStatus(
        GetAgentStatusRequest(agent=agent)
    )
    return not any(each.problem for each in status.processes)


@pytest.fixture
def bus(mesh):
    return BusServiceStub(mesh.channel)


@pytest.fixture
def _quick_retries(monkeypatch):
    monkeypatch.setattr(consumer, "FIRST_RETRY_SECONDS", 0.01)


async def test_an_event_arrives_as_it_was_published(hailwire):
    agent, seen = listener("orders.*", "#.created", event_concurrency=1)
    await hailwire.run(agent)
    shop = await hailwire.connect_as(["publish:orders.*"], ["team"], name="shop")
    payloads = [{"id": 2**53 + 1, "note": "猫\0"}, None, Memory(content="tea"), "x" * 4_000_000]

    ids = []
    for payload in payloads:
        ids.append(await shop.publish("orders.created", payload))
        await until(lambda: len(seen) >= len(ids))

    assert [(event.id, event.data) for event in seen] == list(zip(ids, payloads, strict=True))
    assert {(e.topic, e.space, e.sender, e.attempt) for e in seen} == {
        ("orders.created", "team", "shop", 1)
    }


async def test_a_pattern_may_begin_with_a_wildcard(hailwire, mesh):
    expected = {"#.z": ["a.b.z", "a.z", "z"], "*": ["a", "ab", "z"]}
    seen = {}
    for number, pattern in enumerate(expected):
        agent, seen[pattern] = listener(pattern, "the.end", name=f"n{number}", event_concurrency=1)
        await hailwire.run(agent)

    for topic in ["a", "a.b", "a.b.z", "a.z", "ab", "z", "the.end"]:
        await mesh.publish(topic)

    await until(lambda: all(got and got[-1].topic == "the.end" for got in seen.values()))
    assert {pattern: [e.topic for e in got[:-1]] for pattern, got in seen.items()} == expected


async def test_names_smuggle_no_wildcards_or_separators(mesh, bus):
    for topic in ["a.*", "a.>", "#", "a..b", "a b", "a\r\nPUB", ""]:
        with pytest.raises(hw.InvalidArgument, match="topic"):
            await mesh.publish(topic)
    for pattern in ["a.>", "a*", "a..b", ""]:
        with pytest.raises(ValueError, match="is not a pattern"):
            Agent("a").on(pattern)
    with pytest.raises(hw.InvalidArgument, match="not valid JSON"):
        await bus.PublishEvents(pb.PublishEventsRequest(events=[{"topic": "a", "data_json": "{"}]))
    with pytest.raises(hw.ResourceExhausted, match="4 MiB less 8 KiB"):
        await mesh.publish("a", "x" * (4 * 2**20 - 1000))


async def test_one_bad_event_in_a_burst_fails_alone(hailwire, mesh):
    agent, seen = listener("jobs")
    await hailwire.run(agent)

    publishing = [mesh.publish("no good" if n == 20 else "jobs", n) for n in range(40)]
    outcomes = await asyncio.gather(*publishing, return_exceptions=True)

    assert isinstance(outcomes.pop(20), hw.InvalidArgument)
    await until(lambda: len(seen) >= 39)
    assert [event.id for event in sorted(seen, key=lambda event: event.data)] == outcomes


async def test_grants_and_spaces_bound_events(hailwire, mesh):
    ada = await hailwire.connect_as(["agent:*", "subscribe:orders.*"], ["user/ada"])
    agent, seen = listener("orders.*", event_concurrency=1)
    await hailwire.run(agent, ada)

    for space in ("user/bo", "user/ada"):
        await mesh.space(space).publish("orders.created")

    assert [event.space for event in await until(lambda: seen)] == ["user/ada"]
    with pytest.raises(hw.PermissionDenied, match=r"publish:orders\.created"):
        await ada.publish("orders.created")
    with pytest.raises(hw.PermissionDenied, match="subscribe:#"):
        await hailwire.run(listener("#", name="nosy")[0], ada)


async def test_a_key_cannot_take_over_patterns_that_it_is_not_granted(hailwire, mesh):
    agent, seen = listener("payroll.*")
    await hailwire.run(agent)
    narrow = await hailwire.connect_as(["agent:*", "subscribe:public.*"], ["*"])

    with pytest.raises(hw.PermissionDenied, match=r"has the pattern payroll\.\*"):
        await hailwire.run(listener("public.*")[0], narrow)
    async with Agent("listener").serve(mesh):
        pass
    await mesh.publish("payroll.paid")

    await until(lambda: seen)


async def test_a_stop_during_backoff_keeps_the_count_and_repeats_no_neighbour(hailwire, mesh):
    agent, runs = Agent("worker"), []

    @agent.on("jobs")
    async def work(event):
        runs.append((event.data, event.attempt))
        if event.data == 0 and event.attempt < 3:
            raise asyncio.CancelledError

    async with agent.serve(mesh):
        await asyncio.gather(*(mesh.publish("jobs", n) for n in range(16)))
        await until(lambda: (0, 2) in runs)
    await hailwire.run(agent)

    await until(lambda: (0, 3) in runs)
    assert sorted(runs) == [(0, 1), (0, 2), (0, 3), *((n, 1) for n in range(1, 16))]


async def test_events_wait_for_an_agent_that_is_down(hailwire, mesh):
    agent, seen = listener("orders.*")
    async with agent.serve(mesh):
        pass

    await asyncio.gather(*(mesh.publish("orders.created", n) for n in range(200)))
    await hailwire.restart()
    await hailwire.run(agent)

    await until(lambda: len(seen) >= 200)
    assert sorted(event.data for event in seen) == list(range(200))


@pytest.mark.slow
async def test_replicas_share_events_and_slow_work_is_not_repeated(unstarted):
    hailwire = await unstarted.set(lease_seconds=1).start()
    mesh, runs, ended = await hailwire.connect(), [], []

    for replica in "ab":
        agent = Agent("worker")

        @agent.on("jobs")
        async def work(event, replica=replica):
            runs.append((replica, event.data))
            await asyncio.sleep(2.5)  # Over twice the time to acknowledge.
            ended.append(event.data)

        await hailwire.run(agent)
    await until(lambda: is_healthy(mesh, "worker"))
    await asyncio.gather(*(mesh.publish("jobs", n) for n in range(10)))

    await until(lambda: len(ended) == 10)
    assert sorted(number for _, number in runs) == list(range(10))
    assert set(Counter(replica for replica, _ in runs)) == {"a", "b"}


async def test_unfinished_events_go_to_another_replica(hailwire, mesh):
    stuck, started = Agent("listener"), asyncio.Event()

    @stuck.on("jobs")
    async def hang(event):
        started.set()
        await asyncio.Event().wait()

    other, seen = listener("jobs")
    async with stuck.serve(mesh, drain_seconds=0):
        await mesh.publish("jobs", 7)
        await started.wait()
        await hailwire.run(other)
        await until(lambda: is_healthy(mesh, "listener"))

    assert [(event.data, event.attempt) for event in await until(lambda: seen)] == [(7, 2)]


async def test_a_graceful_stop_repeats_nothing(hailwire, mesh):
    agent, started, seen = Agent("worker", event_concurrency=1), asyncio.Event(), []

    async def has_left():
        return not await mesh.discover()

    @agent.on("jobs")
    async def work(event):
        started.set()
        if event.data == "first":
            await until(has_left)
        seen.append(event.data)

    async with agent.serve(mesh):
        await mesh.publish("jobs", "first")
        await started.wait()
    await hailwire.run(agent)
    await mesh.publish("jobs", "second")

    await until(lambda: "second" in seen)
    assert seen == ["first", "second"]


@pytest.mark.usefixtures("_quick_retries")
async def test_five_failures_make_a_dead_letter_that_can_be_redriven(hailwire, mesh, bus):
    agent, attempts, is_mended = Agent("fussy"), [], False
    bystander, seen = listener("jobs")

    @agent.on("jobs")
    def work(event):
        attempts.append(event.attempt)
        if not is_mended:
            raise ValueError("no paper")

    async def letters(stub=bus):
        return (await stub.ListDeadLetters(pb.ListDeadLettersRequest())).dead_letters

    await hailwire.run(agent)
    await hailwire.run(bystander)
    event_id = await mesh.publish("jobs", {"pages": 3})

    [letter] = await until(letters)
    assert (letter.agent, letter.event.id) == ("fussy", event_id)
    assert letter.reason == "work raised ValueError: no paper"
    found = await bus.GetDeadLetter(pb.GetDeadLetterRequest(id=letter.id))
    assert json.loads(found.dead_letter.event.data_json) == {"pages": 3}
    elsewhere = BusServiceStub(mesh.space("other").channel)
    assert not await letters(elsewhere)
    with pytest.raises(hw.NotFound):
        await elsewhere.RedriveDeadLetter(pb.RedriveDeadLetterRequest(id=letter.id))

    is_mended = True
    await bus.RedriveDeadLetter(pb.RedriveDeadLetterRequest(id=letter.id))
    await until(lambda: len(attempts) == 6)
    assert attempts == [1, 2, 3, 4, 5, 1]
    assert (len(seen), len(await letters())) == (1, 0)


async def test_a_full_queue_holds_its_publisher_back(unstarted):
    mesh = await (await unstarted.set(max_queued_events=5).start()).connect()
    agent, seen = listener("jobs")
    await unstarted.run(agent)
    control = ControlServiceStub(mesh.channel)
    await control.PauseAgent(PauseAgentRequest(agent="listener"))

    async def publish_until_held():
        for number in range(50):
            await mesh.with_timeout(1).publish("jobs", number)

    with pytest.raises(hw.DeadlineExceeded):
        await publish_until_held()
    held = asyncio.ensure_future(mesh.publish("jobs", "last"))
    await control.ResumeAgent(ResumeAgentRequest(agent="listener"))

    await held
    await until(lambda: any(event.data == "last" for event in seen))
    assert len(seen) <= 8  # RabbitMQ lets a few more in.


async def test_a_subscription_can_be_deleted_once_its_agent_is_gone(hailwire, mesh, bus):
    agent, seen = listener("jobs", event_concurrency=1)
    async with agent.serve(mesh):
        [found] = (await bus.ListSubscriptions(pb.ListSubscriptionsRequest())).subscriptions
        deletion = pb.DeleteSubscriptionRequest(name=found.name)
        with pytest.raises(hw.FailedPrecondition, match="shut it down first"):
            await bus.DeleteSubscription(deletion)
    await mesh.publish("jobs", "discarded")

    await bus.DeleteSubscription(deletion)

    unheard = await bus.PublishEvents(pb.PublishEventsRequest(events=[{"topic": "jobs"}]))
    assert unheard.subscription_counts == [0]
    await hailwire.run(agent)
    await mesh.publish("jobs", "kept")
    assert [event.data for event in await until(lambda: seen)] == ["kept"]


async def test_a_refusal_that_names_a_delay_costs_no_try(hailwire, mesh):
    agent, attempts, done = Agent("patient"), [], asyncio.Event()

    @agent.tool
    async def busy() -> None:
        if len(attempts) <= 6:
            raise hw.ResourceExhausted.for_now("it is busy", 0.001)

    @agent.on("tea")
    async def handle(event):
        attempts.append(event.attempt)
        await event.mesh.call("patient.busy")
        done.set()

    await hailwire.run(agent)
    await mesh.publish("tea")
    await done.wait()

    assert attempts == [1, 1, 1, 1, 1, 2, 2]


async def test_a_dead_inbox_event_is_only_for_those_who_oversee(hailwire, mesh):
    agent = hw.Agent("hook")

    @agent.on("inbox.added")
    async def note(event): ...

    own = (await hailwire.run(agent)).mesh
    event = {"topic": "inbox.added", "data_json": '"private"'}
    await ask(own, "BusService/CreateDeadLetter", agent="hook", event=event, reason="it failed")
    guest = await hailwire.connect_as(["method:BusService/*", "subscribe:*"])
    [letter] = (await ask(guest, "BusService/ListDeadLetters")).dead_letters

    assert "private" in str(await ask(mesh, "BusService/GetDeadLetter", id=letter.id))
    with pytest.raises(hw.PermissionDenied, match=r"task:\*"):
        await ask(guest, "BusService/GetDeadLetter", id=letter.id)
