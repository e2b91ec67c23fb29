"""A refusal tells of a task's state, so it too must never show a change that is then lost."""

import asyncio

import psycopg
import pytest

import hailwire as hw
from tests.support.journals import parked
from tests.support.programs import until

pytestmark = pytest.mark.slow

END_BLOCKED_SESSIONS = (
    "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE NOT granted"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)

agent = hw.Agent("desk")


@agent.task
async def ask(task):
    await task.ask("Go on?")


@agent.task
async def reject(task):
    task.reject("No.")


@pytest.fixture
def backend():
    return "postgresql"


@pytest.mark.parametrize("verb", ["answer", "cancel", "retry"])
async def test_a_repeat_is_not_refused_for_a_change_whose_commit_fails(unstarted, verb):
    hailwire = await unstarted.start(agent)
    run = await (await hailwire.connect()).start("desk.reject" if verb == "retry" else "desk.ask")
    await (run.wait() if verb == "retry" else parked(run))
    request = {"answer": lambda: run.answer("yes"), "cancel": run.cancel, "retry": run.retry}[verb]

    async with await psycopg.AsyncConnection.connect(hailwire.settings.database) as admin:

        async def has_ended_the_commit():
            return await (await admin.execute(END_BLOCKED_SESSIONS)).fetchone()

        await admin.execute("LOCK TABLE journal IN EXCLUSIVE MODE")
        both = asyncio.gather(request(), request(), return_exceptions=True)
        await until(has_ended_the_commit)

    assert not [each for each in await both if isinstance(each, hw.FailedPrecondition)]
