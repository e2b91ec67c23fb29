"""Steps' values through a real server: first runs, replays and deploys."""

import dataclasses
import functools
import math
import typing

import pytest
from pydantic import SecretStr, create_model

import hailwire as hw
from hailwire import Agent
from hailwire.testing import local_mesh
from hailwire.v1 import journal_pb2 as kinds
from tests.support.journals import journal, parked, prompt_of
from tests.support.programs import until
from tests.support.step_values import Accepted, Declined, state_of


def agent_of(handler):
    agent = Agent("a")
    agent.task(name="work")(handler)
    return agent


def paying(pay, seen):
    async def work(task):
        seen.append(await task.step("pay", pay))
        await task.ask("Go on?")

    return agent_of(work)


async def test_the_first_run_and_a_replay_get_exactly_the_value():
    value, seen = Declined(reference=(SecretStr("hunter2"), math.inf, {1: b"id"})), []

    def pay(client: "Missing") -> Accepted | Declined:  # noqa: F821
        return value

    async with local_mesh() as mesh:
        async with paying(functools.partial(pay, None), seen).serve(mesh):
            await parked(run := await mesh.start("a"))
        await run.answer("yes")
        async with paying(functools.partial(pay, None), seen).serve(mesh):
            await run.result()
        updates = await journal(run)

    assert [state_of(each) for each in seen] == [state_of(value)] * 2
    watched = b"".join(update.entry.SerializeToString() for update in updates)
    assert b"**********" in watched
    assert b"hunter2" not in watched


async def test_a_deploy_that_adds_a_required_field_waits_for_its_roll_back():
    payments, seen = [], []

    def version(**more_fields):
        receipt = create_model("Receipt", amount=int, **more_fields)

        def pay() -> receipt:
            payments.append(5)
            return receipt(amount=5)

        return paying(pay, seen)

    async with local_mesh() as mesh:
        async with version().serve(mesh):
            await parked(run := await mesh.start("a"))
        await run.answer("yes")
        async with version(currency=str).serve(mesh):
            prompt = await prompt_of(run)
        assert prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE
        assert "new required field, currency" in prompt.message.parts[0].text
        async with version().serve(mesh):
            await run.result()

    assert payments == [5]
    assert [each.model_dump() for each in seen] == [{"amount": 5}] * 2


async def test_a_refused_value_is_kept_until_the_code_is_fixed():
    payments, seen = [], []

    def version(is_fixed):
        class Receipt:
            amount: int

            def __init__(self):
                self.amount = 5

        if is_fixed:
            dataclasses.dataclass(Receipt, init=False)

        def pay():
            payments.append(5)
            return Receipt()

        return paying(pay, seen)

    async with local_mesh() as mesh:
        async with version(is_fixed=False).serve(mesh):
            prompt = await prompt_of(await mesh.start("a"))
        assert "make the class a dataclass" in prompt.message.parts[0].text
        assert seen == []
        async with version(is_fixed=True).serve(mesh):
            await until(lambda: seen)

    assert (payments, seen[0].amount) == ([5], 5)


async def test_a_hint_that_cannot_be_restored_stops_the_step_before_its_effect():
    payments = []

    def pay() -> typing.TextIO:
        payments.append(5)

    async with local_mesh() as mesh, paying(pay, []).serve(mesh):
        with pytest.raises(hw.Error, match="TextIO, which cannot be restored"):
            await (await mesh.start("a")).result()

    assert payments == []
