"""An unknown outcome reaches a person, with what they need, unless the handler asks for it."""

import asyncio
import contextlib
import dataclasses
import decimal
import functools
import json
from typing import NamedTuple

import pytest
from pydantic import BaseModel, SecretStr

import hailwire as hw
from hailwire import OutcomeUnknown as InDoubt
from hailwire.testing import local_mesh
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.task_pb2 import ErasePayloadsRequest
from tests.support.journals import agent_of, journal, prompt_of

payments = []


async def pay(account: str, euros: int = 7) -> str:
    payments.append(account)
    raise TimeoutError


@pytest.fixture(autouse=True)
def _no_payments():
    payments.clear()


def catching(kind):
    async def attempt(work):
        with contextlib.suppress(kind):
            return await work

    return attempt


async def gathering(work):
    [value] = await asyncio.gather(work, return_exceptions=True)
    return None if isinstance(value, BaseException) else value


@pytest.mark.parametrize("through", ["step", "call"])
@pytest.mark.parametrize(
    "attempt", [catching(Exception), catching(hw.Error), catching(BaseException), gathering]
)
async def test_a_retry_loop_does_not_pay_twice(attempt, through):
    async def work(task):
        for _ in range(3):
            paying = (
                task.step("pay", pay, "NL01", euros=9)
                if through == "step"
                else task.call("a.pay", account="NL01", euros=9)
            )
            if receipt := await attempt(paying):
                return receipt
        return "gave up"

    agent = agent_of(work)
    agent.tool(pay)
    async with local_mesh(agent) as mesh:
        prompt = await prompt_of(run := await mesh.start("a"))
        assert (prompt.kind, prompt.subject) == (kinds.PROMPT_KIND_UNKNOWN_OUTCOME, "a.pay")
        assert json.loads(prompt.arguments_json) == {"account": "NL01", "euros": 9}
        for wrong in (None, 7):
            with pytest.raises(hw.InvalidArgument, match=r"no result for .*pay#1.*string"):
                await run.resolve(prompt.id, "done", wrong)
        await run.resolve(prompt.id, "done", "receipt")

        assert ((await run.result()).value, payments) == ("receipt", ["NL01"])


async def by_name(task):
    try:
        await catching(Exception)(task.step("pay", pay, "NL01"))
    except hw.OutcomeUnknown as unknown:
        return str(unknown)


async def by_alias(task):
    try:
        await task.step("pay", pay, "NL01")
    except InDoubt as unknown:
        return str(unknown)


async def from_a_group(task):
    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(task.step("pay", pay, "NL01"))
    except* hw.OutcomeUnknown as unknowns:
        said = str(unknowns.exceptions[0])
    return said


@pytest.mark.parametrize("check", [by_name, by_alias, from_a_group])
async def test_code_that_names_it_catches_it(check):
    async def work(task):
        return await check(task)

    async with local_mesh(agent_of(work)) as mesh:
        result = await (await mesh.start("a")).result()

    assert "pay#1 of task" in result.text


@pytest.mark.parametrize("how", ["wrapped", "rejected", "unseen step", "unseen call"])
async def test_a_task_that_would_fail_in_doubt_waits_for_a_person(how):
    release = asyncio.Event()

    async def slow_pay() -> None:
        payments.append("begun")
        await release.wait()
        raise ConnectionResetError

    async def fail():
        while not payments:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        asyncio.get_running_loop().call_later(0.05, release.set)
        raise ValueError

    async def work(task):
        if how.startswith("unseen"):
            paying = task.call("a.pay") if "call" in how else task.step("pay", slow_pay)
            await asyncio.gather(paying, task.step("fail", fail))
        try:
            await task.step("pay", pay, "NL01")
        except hw.OutcomeUnknown as unknown:
            if how == "rejected":
                task.reject("no")
            raise RuntimeError("the tool failed") from unknown

    agent = agent_of(work)
    agent.tool(name="pay")(slow_pay)
    async with local_mesh(agent) as mesh:
        prompt = await prompt_of(run := await mesh.start("a"))
        assert (prompt.kind, prompt.subject) == (kinds.PROMPT_KIND_UNKNOWN_OUTCOME, "a.pay")
        await run.resolve(prompt.id, "fail")

        with pytest.raises(hw.TaskFailed):
            await run.result()
    assert len(payments) == 1


async def test_recorded_arguments_are_short_masked_and_erasable():
    class Card(BaseModel):
        holder: str
        number: SecretStr

    @dataclasses.dataclass
    class Login:
        user: str
        pin: str = dataclasses.field(repr=False)

    async def charge(*given, **named):
        raise TimeoutError

    async def work(task):
        async def read():
            task.cite("memory-1")
            return "Ada"

        card = Card(holder=await task.step("read", read), number="hidden-1")
        await task.step(
            *("charge", charge, "x" * 10**6, list(range(10**5)), card, Login("ada", "hidden-2")),
            api_key="hidden-3",
            database="postgresql://ada:hidden-4@db/shop",
            euros=decimal.Decimal("7.10"),
            client=object(),
        )

    async with local_mesh(agent_of(work)) as mesh:
        prompt = await prompt_of(run := await mesh.start("a"))
        shown = json.loads(prompt.arguments_json)
        assert len(prompt.arguments_json) < 4000
        assert "hidden" not in prompt.arguments_json
        assert (shown["3"]["holder"], shown["euros"], shown["client"]) == (
            "Ada",
            "7.10",
            "<object>",
        )

        request = ErasePayloadsRequest(id=run.id, source_ids=["memory-1"])
        await mesh.send("TaskService/ErasePayloads", request)
        await run.cancel()
        assert "Ada" not in str([update.entry for update in await journal(run)])


async def test_a_handler_asks_approval_for_its_own_action(hailwire, mesh):
    async def work(task):
        try:
            await task.approval("refund", {"euros": task.data})
        except hw.PermissionDenied as denial:
            return str(denial)
        return await task.step("refund", str, task.data)

    await hailwire.run(agent_of(work))
    allowed, denied = await mesh.start("a", 7), await mesh.start("a", 700)
    prompt = await prompt_of(allowed)
    assert (prompt.subject, prompt.arguments_json) == ("a.refund", '{"euros":7}')
    with pytest.raises(hw.FailedPrecondition, match="to approve it, not to answer it"):
        await allowed.answer("yes")
    overseer = await hailwire.connect_as(["task:a", "oversee:a"])
    with pytest.raises(hw.PermissionDenied, match=r"approve:a\.refund"):
        await overseer.task(allowed.id).approve(prompt.id)

    await hailwire.restart()
    mesh = await hailwire.connect()
    await mesh.task(allowed.id).approve(prompt.id)
    await mesh.task(denied.id).deny((await prompt_of(denied)).id, "too much")

    assert (await allowed.result()).text == "7"
    assert "denied by owner: too much" in (await denied.result()).text


class Login(NamedTuple):
    user: str
    password: str


def traced(function):
    @functools.wraps(function)
    def wrapper(*positional, **named):
        return function(*positional, **named)

    return wrapper


class Bank:
    def __call__(self, password, login):
        raise TimeoutError

    pay = traced(__call__)


@pytest.mark.parametrize("pay", [Bank(), Bank().pay, traced(Bank().__call__)])
async def test_secrets_are_masked_behind_decorators_and_in_named_tuples(pay):
    async def work(task):
        await task.step("pay", pay, "hunter2", Login("ann", "hunter3"))

    async with local_mesh(agent_of(work)) as mesh:
        prompt = await prompt_of(await mesh.start("a"))

    assert json.loads(prompt.arguments_json) == {
        "password": "**********",
        "login": {"user": "ann", "password": "**********"},
    }
