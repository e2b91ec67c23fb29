"""Handlers that take and return typed values."""

import dataclasses
import datetime
import functools
import json
import socket
import subprocess
import sys
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest

import hailwire as hw
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.file_pb2 import File
from hailwire.v1.message_pb2 import Message, Part
from hailwire.v1.registry_pb2 import AgentInstance
from tests.support.calls import ask
from tests.support.clock import schedule
from tests.support.journals import listed, parked, prompt_of
from tests.support.programs import until


class Ticket(pydantic.BaseModel):
    order: str
    euros: Decimal = Decimal(0)

    @pydantic.field_validator("order")
    @classmethod
    def is_ours(cls, order):
        if not order.startswith("A"):
            raise ValueError("orders begin with A")
        return order


@dataclasses.dataclass
class Verdict:
    order: str
    day: datetime.date


TICKET = Ticket(order="A7", euros=Decimal("0.10"))
VERDICT = Verdict("A7", datetime.date(2027, 3, 1))

shop = hw.Agent("shop")


@shop.task
async def refund(task: hw.Task, ticket: Ticket) -> Verdict:
    """Decide on a refund."""
    return Verdict(ticket.order, VERDICT.day)


@pytest.fixture
def backend():
    return "sqlite"


@pytest.fixture
async def hailwire(unstarted):
    return await unstarted.start(shop)


def desk_of(*handlers):
    desk = hw.Agent("desk")
    for handler in handlers:
        desk.task(name="go" if handler is handlers[0] else None)(handler)
    return desk


async def value_of(run):
    return (await run.result()).value


async def test_the_client_gets_the_type_that_it_asks_for(mesh):
    by_name = await mesh.start("shop.refund", TICKET)
    assert await value_of(by_name) == {"order": "A7", "day": "2027-03-01"}
    assert await value_of(mesh.task(by_name.id, result_type=Verdict)) == VERDICT
    assert await value_of(await mesh.start("shop", TICKET, result_type=Verdict)) == VERDICT
    assert await value_of(await mesh.start(refund, TICKET)) == VERDICT
    with pytest.raises(hw.FailedPrecondition, match=r"completed, but .* list\[int\]: result: "):
        await value_of(mesh.task(by_name.id, result_type=list[int]))


async def test_a_target_or_result_type_that_cannot_work_starts_nothing(mesh):
    async def twice(task): ...

    for name in "ab":
        hw.Agent(name).task(twice)
    with pytest.raises(TypeError, match=r"a\.twice and b\.twice"):
        await mesh.start(twice)
    with pytest.raises(TypeError, match="value_of is not a task handler"):
        await mesh.start(value_of)
    with pytest.raises(TypeError, match="cannot be made from JSON"):
        await mesh.start(refund, TICKET, result_type=socket.socket)
    assert not await listed(mesh)


async def test_values_arrive_and_return_as_their_types(mesh):
    cases = [
        (Ticket, TICKET),
        (list[Verdict], [VERDICT]),
        (AgentInstance, AgentInstance(id="i", register_time={"seconds": 5})),
        (int, 2**70),
        (str, "123"),
        (int | str, '{"a": 1}'),
        (dict[int, tuple[bytes, bool]], {1: (b"\xff", True)}),
        (datetime.date, VERDICT.day),
        (Ticket | None, None),
    ]
    desk, handlers, seen = hw.Agent("desk"), [], []
    for position, (hint, _) in enumerate(cases):

        @desk.task(name=f"echo{position}")
        async def echo(task, value: hint) -> hint:
            seen.append(value)
            return value

        handlers.append(echo)
    async with desk.serve(mesh):
        for handler, (_, value) in zip(handlers, cases, strict=True):
            assert await value_of(await mesh.start(handler, value)) == value == seen.pop()


async def test_input_may_be_json_text_or_left_to_its_default(mesh):
    async def count(task, n: int = 3):
        return n + 1

    assert await value_of(await mesh.start(refund, '{"order": "A7"}')) == VERDICT
    assert await value_of(await mesh.start(refund, [Part(text="Please"), TICKET])) == VERDICT
    async with desk_of(count).serve(mesh):
        assert await value_of(await mesh.start("desk")) == 4
        assert await value_of(await mesh.start("desk", "7")) == 8


@pytest.mark.parametrize(
    ("content", "fields"),
    [
        ({"euros": []}, {"order": "is required", "euros": 'is not of type "string"'}),
        ('{"order": 7}', {"order": 'is not of type "string"'}),
        (
            '{"order": ',
            {"input": "is not valid JSON: EOF while parsing a value at line 1 column 10"},
        ),
        ("refund A7", {"input": 'is not of type "object"'}),
        (None, {"input": "is required"}),
    ],
)
async def test_bad_input_is_refused_at_the_start(mesh, content, fields):
    with pytest.raises(hw.InvalidArgument, match=r"bad input for shop\.refund") as refusal:
        await mesh.start("shop", content)
    assert refusal.value.fields == fields
    assert not await listed(mesh)


@pytest.mark.slow
async def test_bad_input_is_refused_while_the_agent_is_down_after_a_restart(hailwire, mesh):
    async def count(task, n: int): ...

    async with desk_of(count).serve(mesh):
        pass
    await hailwire.restart()
    with pytest.raises(hw.InvalidArgument, match="integer"):
        await (await hailwire.connect()).start("desk", "many")


async def test_children_are_typed_and_checked(mesh):
    async def lead(task):
        assert await task.delegate(refund, TICKET) == VERDICT
        assert await task.delegate("shop", TICKET, result_type=Verdict) == VERDICT
        for start in (task.delegate, task.spawn):
            with pytest.raises(hw.InvalidArgument, match="order: is required"):
                await start(refund, {})
        return await task.spawn(refund, TICKET)

    async with desk_of(lead).serve(mesh):
        child_id = await value_of(await mesh.start("desk"))
    assert await value_of(mesh.task(child_id, result_type=Verdict)) == VERDICT


async def test_a_restart_takes_typed_input_and_is_checked(mesh):
    async def grow(task, ticket: Ticket) -> Ticket:
        if ticket.order == "A":
            return task.restart({"euros": "1"})
        return ticket if ticket.euros else task.restart(TICKET)

    async with desk_of(grow).serve(mesh):
        assert await value_of(await mesh.start(grow, Ticket(order="A1"))) == TICKET
        with pytest.raises(hw.TaskFailed, match=r"bad input for desk\.go: order: is required"):
            await value_of(await mesh.start(grow, Ticket(order="A")))


async def test_a_compensation_gets_a_childs_typed_result(mesh):
    undone = []

    async def lead(task, ticket: Ticket):
        await task.with_options(undo=undone.append).delegate(refund, ticket)
        task.reject("changed my mind")

    async with desk_of(lead).serve(mesh):
        with pytest.raises(hw.TaskFailed):
            await value_of(await mesh.start(lead, TICKET))
    assert undone == [VERDICT]


async def test_a_schedule_is_checked_when_it_is_saved(mesh):
    plan = {"agent": "shop.refund", "cron": "0 0 1 1 *", "timezone_id": "UTC"}
    with pytest.raises(hw.InvalidArgument, match="order: is required"):
        await schedule(mesh, "yearly", description="{}", **plan)
    await schedule(mesh, "yearly", description='{"order": "A7"}', **plan)
    task_id = (await ask(mesh, "ScheduleService/RunSchedule", name="yearly")).task_id
    assert await value_of(mesh.task(task_id, result_type=Verdict)) == VERDICT


async def test_what_only_a_validator_catches_fails_the_task(mesh):
    run = await mesh.start("shop", {"order": "B1"})
    with pytest.raises(hw.TaskFailed, match=r"bad input for shop\.refund") as failure:
        await run.result()
    assert failure.value.__cause__.fields == {"order": "Value error, orders begin with A"}


def refuse(_):
    raise ValueError("not any more")


@pytest.mark.parametrize(
    ("new_hint", "has_run"),
    [(Verdict, True), (Verdict, False), (Annotated[Ticket, pydantic.AfterValidator(refuse)], True)],
)
async def test_a_task_waits_for_code_that_its_input_fits(mesh, new_hint, has_run):
    def version(hint):
        async def confirm(task, ticket: hint):
            return f"{ticket.order} {(await task.ask('Sure?')).text}"

        return desk_of(confirm).serve(mesh)

    async with version(Ticket):
        if has_run:
            await parked(run := await mesh.start("desk", TICKET))
    if has_run:
        await run.answer("yes")
    else:
        run = await mesh.start("desk", TICKET)
    async with version(new_hint):
        prompt = await prompt_of(run)
        assert prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE
        assert "its input no longer fits (bad input for desk.go" in prompt.message.parts[0].text
    async with version(Ticket):
        if not has_run:

            async def asks():
                return [e.kind for e in (await run.get()).prompts] == [kinds.PROMPT_KIND_QUESTION]

            await until(asks)
            await run.answer("yes")
        assert await value_of(run) == "A7 yes"


async def test_a_misspelt_key_is_refused_at_any_depth(mesh):
    class Claim(pydantic.BaseModel):
        tickets: list[Ticket] = []
        verdict: Verdict | None = None

    async def settle(task, claim: Claim): ...

    desk = desk_of(settle)

    @desk.tool
    async def file(claim: Claim) -> None: ...

    verdict = {"order": "A7", "day": "2027-03-01", "dya": 1}
    claim = {"tickets": [{"order": "A7", "euro": "1"}], "verdict": verdict}
    async with desk.serve(mesh):
        for send in (mesh.start("desk", claim), mesh.call("desk.file", claim=claim)):
            with pytest.raises(hw.InvalidArgument, match="did you mean 'euros'") as refusal:
                await send
            assert len(refusal.value.fields) == 2


class Ignoring(pydantic.BaseModel, extra="ignore"):
    order: str


class Allowing(pydantic.BaseModel, extra="allow"):
    order: str


class Aliased(pydantic.BaseModel, populate_by_name=True):
    order: str = pydantic.Field("", alias="orderId")


class Computing(pydantic.BaseModel):
    order: str

    @pydantic.computed_field
    def note(self) -> str:
        return ""


class Renaming(pydantic.BaseModel):
    order: str

    @pydantic.model_validator(mode="before")
    @classmethod
    def read_note(cls, given):
        return {"order": given["note"]}


class Writing(pydantic.BaseModel):
    order: str

    @pydantic.model_serializer
    def with_note(self):
        return {"order": self.order, "note": ""}


@pytest.mark.parametrize("hint", [Ignoring, Allowing, Aliased, Computing, Renaming, Writing])
async def test_a_model_with_a_use_for_other_keys_gets_them(mesh, hint):
    async def read(task, ticket: hint):
        return ticket.order

    async with desk_of(read).serve(mesh):
        assert await value_of(await mesh.start("desk", {"order": "A7", "note": "A7"})) == "A7"


async def test_a_task_whose_stored_input_has_an_unknown_key_replays_and_restarts(mesh):
    def version(hint):
        async def confirm(task, ticket: hint):
            return task.restart() if (await task.ask("Again?")).text == "yes" else ticket.order

        return desk_of(confirm).serve(mesh)

    async with version(Ignoring):
        await parked(run := await mesh.start("desk", {"order": "A7", "note": "old"}))
    await run.answer("yes")
    async with version(Ticket):
        assert (await run.wait()).prompts
        await run.answer("no")
        assert await value_of(run) == "A7"


async def test_the_clean_up_of_a_typed_handler_runs(mesh):
    async def confirm(task, ticket: Ticket):
        await task.ask("Sure?")

    desk, cleaned = desk_of(confirm), []

    @desk.on_cancel
    async def clean(task):
        cleaned.append(task.text)

    async with desk.serve(mesh):
        await parked(run := await mesh.start("desk", TICKET))
        await run.cancel()
        await until(lambda: cleaned == [run.id])


async def test_discovery_has_the_schemas(mesh):
    [handler] = next(e.card for e in await mesh.discover() if e.card.name == "shop").handlers
    assert json.loads(handler.input_schema_json)["$defs"]["Ticket"]["required"] == ["order"]
    assert json.loads(handler.output_schema_json)["$defs"]["Verdict"]["required"] == [
        "order",
        "day",
    ]


async def test_a_refusal_does_not_quote_an_untrusted_card(mesh):
    async def go(task, ticket: Ticket): ...

    (desk := desk_of(go)).card.is_untrusted = True
    async with desk.serve(mesh):
        with pytest.raises(
            hw.InvalidArgument, match=r"^bad input for desk; its card has the schema$"
        ):
            await mesh.start("desk", {})


async def test_a_card_with_a_broken_schema_is_refused(mesh):
    card = {"name": "odd", "handlers": [{"name": "go", "input_schema_json": '{"type": 7}'}]}
    with pytest.raises(hw.InvalidArgument, match=r"schema of odd\.go is not valid"):
        await ask(mesh, "RegistryService/RegisterAgent", card=card)


async def no_task(): ...
async def only_input(ticket: Ticket): ...
async def swapped(ticket: Ticket, task: hw.Task): ...
async def two_inputs(task, ticket: Ticket, note: str): ...
async def by_keyword(task, *, ticket: Ticket): ...
async def takes_socket(task, ticket: socket.socket): ...
async def takes_maybe_socket(task, ticket: socket.socket | None = None): ...
async def takes_unknown(task, ticket: "Missing"): ...  # noqa: F821
async def takes_files(task, files: list[File]): ...
async def takes_secret(task, password: pydantic.SecretStr): ...
async def returns_socket(task, ticket: Ticket) -> socket.socket: ...


@pytest.mark.parametrize(
    ("handler", "fault"),
    [
        (no_task, "must take the task"),
        (only_input, "ticket, is not a Task"),
        (swapped, "ticket, is not a Task"),
        (two_inputs, "at most one input.*'note'"),
        (by_keyword, "at most one input.*'ticket'"),
        (takes_socket, "takes socket, which JSON cannot carry"),
        (takes_maybe_socket, "socket.*JSON cannot carry"),
        (takes_unknown, "Missing, which is not defined"),
        (takes_files, "task.message"),
        (takes_secret, "takes a secret"),
        (returns_socket, "returns socket"),
    ],
)
def test_a_signature_that_cannot_work_is_refused(handler, fault):
    desk = hw.Agent("desk")
    with pytest.raises(TypeError, match=fault):
        desk.task(handler)
    assert not desk.card.handlers


async def test_handlers_that_take_only_the_task_take_any_message(mesh):
    def with_greeting(function):
        @functools.wraps(function)
        async def wrapper(task):
            return await function(task, "hi")

        return wrapper

    async def odd(t: Any) -> socket.socket:
        return t.text

    async def unknown(task: "Missing") -> "Missing":  # noqa: F821
        return task.text

    async def bound(task, end="", *, start: str = "") -> Message:
        return start + task.text + end

    @with_greeting
    async def decorated(task, greeting: str):
        return greeting

    desk = desk_of(odd, unknown, bound, decorated)
    async with desk.serve(mesh):
        for handler in (odd, unknown, bound, decorated):
            assert await value_of(await mesh.start(handler, "hi")) == "hi"
    assert not any(each.input_schema_json for each in desk.card.handlers)


CHECKED = """
from dataclasses import dataclass
from typing import Any, assert_type
from hailwire import Agent, Mesh, Task

shop = Agent("shop")

@dataclass
class Ticket: ...

@shop.task
async def refund(task: Task, ticket: Ticket) -> int:
    assert_type(await task.delegate(refund, ticket), int)
    assert_type(await task.delegate("shop", ticket, result_type=list[str]), list[str])
    await task.spawn(refund, 7)  # type: ignore[arg-type]
    return task.restart(ticket)

async def main(mesh: Mesh) -> None:
    assert_type((await (await mesh.start(refund, Ticket())).result()).value, int)
    assert_type((await (await mesh.start("shop", 7)).result()).value, Any)
    assert_type((await mesh.task("id", result_type=Ticket).result()).value, Ticket)
    await mesh.start(refund, 7)  # type: ignore[arg-type]
"""


@pytest.mark.slow
def test_a_type_checker_follows_both_ends():
    command = [sys.executable, "-m", "mypy", "--strict", "--config-file=", "-c", CHECKED]
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout + checked.stderr
