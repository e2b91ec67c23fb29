"""The program whose unfinished work is in the stored data folders.

Their journals were recorded from these handlers. If a change to Hailwire needs an edit here, it
breaks users' parked tasks too.
"""

import asyncio
import dataclasses
import datetime
import functools

import pydantic

from hailwire import Agent, Effect, OutcomeUnknown, StepFailed

NAP_SECONDS = 20
FIFTY_YEARS = 50 * 365 * 86_400


class Invoice(pydantic.BaseModel):
    number: int
    due: datetime.date


@dataclasses.dataclass
class Parcel:
    grams: int
    size: tuple[int, int]


class Accepted(pydantic.BaseModel):
    note: str


class Declined(pydantic.BaseModel):
    note: str


def invoice(number: int = 7) -> Invoice:
    return Invoice(number=number, due=datetime.date(2020, 2, 29))


def parcel() -> Parcel:
    return Parcel(250, (3, 4))


def union() -> Invoice | Parcel:
    return parcel()


def union_of_twins() -> Accepted | Declined:
    return Declined(note="no")


def instant() -> datetime.datetime:
    return datetime.datetime(2020, 2, 29, 12, 30, tzinfo=datetime.UTC)


def binary() -> bytes:
    return b"\x00\xfftea"


def hinted_keys() -> dict[int, str]:
    return {10: "ten", 9: "nine"}


def unhinted_keys():
    return {10: "ten", 9: "nine"}


def unhinted_tuple():
    return (1, "two")


def infinity() -> float:
    return float("inf")


def failure() -> str:
    raise KeyError("gone")


VALUE_STEPS = {
    each.__name__: each
    for each in (
        *(invoice, parcel, union, union_of_twins, instant, binary),
        *(hinted_keys, unhinted_keys, unhinted_tuple, infinity, failure),
    )
} | {"partial": functools.partial(invoice, 8)}


def shown(value):
    if isinstance(value, StepFailed):
        return f"StepFailed {value.kind}"
    return f"datetime {value.isoformat()}" if isinstance(value, datetime.datetime) else repr(value)


def shop_agent(effects, has_patch=True, mid_transfer=lambda: None):
    """Each effect adds its name to `effects`."""
    shop = Agent("shop")

    def act(name, *_) -> str:
        effects.append(name)
        return name

    def time_out(name) -> str:
        act(name)
        raise TimeoutError

    def do(task, name, *arguments, **options):
        return task.step(name, act, f"{task.text}: {name}", *arguments, **options)

    @shop.task
    async def order(task):
        await task.step("pay", effects.append, task.text)
        return f"{task.text} to {(await task.ask('Where to?')).text}"

    @shop.tool(needs_approval=True)
    def pay_back(order: str) -> str:
        """Return an order's payment."""
        return act(f"{order}: pay back")

    @shop.tool
    def send(to: str) -> str:
        """Send an email."""
        return act(f"mail to {to}")

    @shop.tool(effect=Effect.READ_ONLY)
    def look_up(name: str) -> str:
        """Find an address."""
        act(f"look up {name}")
        return f"{name}@example.com"

    @shop.task
    async def approval(task):
        address = await task.call("shop.look_up", name="bo")
        return [address, await task.call("shop.pay_back", order=task.text)]

    @shop.task
    async def sleep(task):
        await do(task, "before", effect=Effect.IDEMPOTENT)
        await task.sleep(NAP_SECONDS)
        return await do(task, "after")

    @shop.task
    async def timeout(task):
        return (await task.ask("Still there?", timeout=FIFTY_YEARS)).text

    @shop.task
    async def parent(task):
        await do(task, "before")
        return await task.delegate("shop.order", "cake")

    async def branch(task, name):
        await do(task, "check", name, effect=Effect.READ_ONLY)
        await do(task, f"reserve {name}")
        if name == "quick":
            return "unasked"
        answer = await task.ask(f"Ship {name}?")
        await do(task, f"ship {name}", answer.text)
        return answer.text

    @shop.task
    async def gather(task):
        return await asyncio.gather(*(branch(task, each) for each in ("a", "quick", "b")))

    @shop.task
    async def group(task):
        async with asyncio.TaskGroup() as running:
            branches = [running.create_task(branch(task, each)) for each in ("a", "quick", "b")]
        return [each.result() for each in branches]

    @shop.task
    async def rounds(task):
        rates = []
        for number in range(1, 5):
            rates.append("new" if has_patch and task.patched("rate") else "old")
            await do(task, f"{rates[-1]} rate {number}")
            await task.ask(f"Round {number}?")
        return rates

    @shop.task
    async def output(task):
        async def write() -> None:
            act("output: write")
            await task.emit("two ")

        await task.emit("one ")
        await task.step("write", write)
        await task.emit(b"\x00\xff", artifact="raw", close=True)
        await task.progress("half")
        await task.charge(5)
        await task.emit((await task.ask("And then?")).text)

    @shop.task
    async def values(task):
        got = {}
        for name, function in VALUE_STEPS.items():
            try:
                got[name] = await task.step(name, function)
            except StepFailed as error:
                got[name] = error
            await do(task, f"use {name}", got[name])
        await task.step("bound", functools.partial(act, "values: bound", got["invoice"]))
        await task.step("closure", lambda: act(f"values: closure {name}"))
        await task.ask("Go on?")
        await do(task, "use all", got)
        return {name: shown(value) for name, value in got.items()}

    @shop.task
    async def caught(task):
        try:
            return await task.step("charge", time_out, "caught: charge")
        except OutcomeUnknown:
            await do(task, "check")
        await task.ask("Go on?")
        return await do(task, "after")

    @shop.task
    async def stalled(task):
        receipt = await task.step("charge", time_out, "stalled: charge")
        return [receipt, await do(task, "after", receipt)]

    def transfer(name) -> str:
        act(name)
        mid_transfer()
        return name

    @shop.task
    async def killed(task):
        await do(task, "before")
        receipt = await task.step("transfer", transfer, "killed: transfer")
        return [receipt, await do(task, "after", receipt)]

    return shop


def ledger_agent(events):
    ledger = Agent("ledger", event_concurrency=1)

    @ledger.on("orders.*")
    async def note(event):
        events.append((event.id, event.topic, event.data))

    return ledger
