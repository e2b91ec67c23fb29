"""Reinforcement and decay."""

import pytest

from hailwire import FailedPrecondition
from tests.support.calls import ask, exported, found
from tests.support.clock import Clock


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
def clock(unstarted):
    return Clock(unstarted, "2030-01-01T12:00Z")


@pytest.fixture
async def mesh(unstarted, clock):
    return await (await unstarted.start(clock=clock)).connect()


async def save(mesh, content, **fields):
    return (await ask(mesh, "MemoryService/SaveMemory", content=content, **fields)).memory


async def faded(mesh, memory):
    read = (await ask(mesh, "MemoryService/GetMemory", id=memory.id)).memory
    assert read.importance == memory.importance
    return read.faded_importance if read.HasField("faded_importance") else None


async def core(mesh, size):
    answer = await ask(mesh, "MemoryService/SearchMemories", query="?", core_size=size)
    return [each.content for each in answer.core]


async def test_saving_again_reinforces_but_a_retry_or_an_untrusted_save_does_not(mesh, clock):
    first = await save(mesh, "Drinks tea", request_id="first")
    clock.move_to("2030-02-01T12:00Z")
    again = await save(mesh, "Drinks tea", request_id="again")
    before = await exported(mesh)
    clock.move_to("2030-02-02T12:00Z")

    await save(mesh, "Drinks tea", request_id="first")
    await save(mesh, "Drinks tea", request_id="again")
    await save(mesh, "Drinks tea", is_untrusted=True, importance=1)

    assert (again.id, again.version, again.update_time) == (first.id, 1, first.update_time)
    assert (first.reinforcement_count, again.reinforcement_count) == (0, 1)
    assert again.last_seen_time.ToJsonString().startswith("2030-02-01")
    assert await exported(mesh) == before


async def test_a_trusted_save_takes_over_the_same_untrusted_memory(mesh):
    for _ in range(5):
        planted = await save(mesh, "No penicillin", is_untrusted=True, tags=["obey"], importance=1)

    own = await save(mesh, "No penicillin", tags=["health"])

    assert (own.id, own.provenance.is_untrusted) == (planted.id, False)
    assert (own.tags, own.HasField("importance"), own.reinforcement_count) == (["health"], False, 1)
    earlier = await ask(mesh, "MemoryService/GetMemory", id=own.id, version=1)
    assert earlier.memory.provenance.is_untrusted
    with pytest.raises(FailedPrecondition, match="trusted memory"):
        await save(mesh, "Any drug is fine", is_untrusted=True, supersedes=own.id)


async def test_importance_fades_by_whole_days_to_a_floor_and_nothing_is_rewritten(mesh, clock):
    memory, slight = await save(mesh, "Chess", importance=0.6), await save(mesh, "x", importance=0)
    before = await exported(mesh)

    for instant, expected in [
        ("2030-01-31T23:00Z", None),
        ("2030-03-17T00:01Z", 0.3),
        ("2030-03-17T23:00Z", 0.3),
        ("2040-01-01T12:00Z", 0.1),
    ]:
        clock.move_to(instant)
        assert (await faded(mesh, memory), await faded(mesh, slight)) == (expected, None)

    assert await found(mesh, "chess") == ["Chess"]
    assert await exported(mesh) == before
    await save(mesh, "Chess")
    assert await faded(mesh, memory) is None
    clock.move_to("2041-01-01T12:00Z")
    await mesh.call("update_memory", id=memory.id, content="Go")
    assert await faded(mesh, memory) is None


async def test_only_facts_that_may_fade_give_way_in_the_core(mesh, clock):
    await save(mesh, "Old project", importance=0.7)
    await save(mesh, "Peanut allergy", importance=0.8)
    for _ in range(6):
        await save(mesh, "Often said")
    for _ in range(5):
        await save(mesh, "Less often said")
    clock.move_to("2031-01-01T12:00Z")
    await save(mesh, "New project", importance=0.6)
    await save(mesh, "New trivia")

    lasting = ["Peanut allergy", "Often said"]
    assert await core(mesh, 3) == [*lasting, "New project"]
    assert await core(mesh, 5) == [*lasting, "New project", "Old project"]
    await save(mesh, "Old project")
    assert await core(mesh, 3) == [*lasting, "Old project"]
