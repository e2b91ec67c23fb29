"""The agent that `hailwire run` hosts. It carries out plans and sagas, and logs events."""

import asyncio
import os
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hailwire import Agent, Effect, Event, FailedPrecondition, Limit, Task
from hailwire.sdk.tasks.journal_writer import JournalWriter
from hailwire.v1.journal_pb2 import ENTRY_KIND_INTENT, JournalEntry
from tools.faults import saga_plans
from tools.faults.effect_log import record, record_event
from tools.faults.task_plans import AGENT, NEVER_ANSWERED, TOPIC, Action, lines_of, plan, run_name

agent = Agent(AGENT)


@agent.tool
def unsafe(name: str) -> str:
    # Sleep before and after the effect, so that a kill can come on either side of it.
    time.sleep(random.uniform(0, 0.05))
    record(name, f"pid={os.getpid()}")
    time.sleep(random.uniform(0, 0.2))
    return name


@agent.task
async def follow(task: Task) -> list[object]:
    return await _perform_all(task, plan(task.text or run_name(task.metadata)))


@agent.task(limit=Limit(saga_plans.LIMIT, per="customer"))
async def saga(task: Task) -> Any:
    name, first = task.data
    for position in range(first, following := first + saga_plans.SIGNALS_PER_ROUND):
        receipt = saga_plans.receipt(name, position, await _next_signal(task))
        await task.step(receipt, unsafe, receipt)
    if following < saga_plans.SIGNAL_COUNT:
        return task.restart([name, following])
    undoable = task.with_options(undo=lambda booking: unsafe(f"undo:{booking}"))
    for booking in saga_plans.bookings_of(name):
        await undoable.step(booking, unsafe, booking)
    if saga_plans.ending_of(name) == "failed":
        raise FailedPrecondition("this saga is meant to fail")
    if saga_plans.ending_of(name) == "canceled":
        await task.receive(saga_plans.NEVER_SENT)
    return None


async def _next_signal(task: Task) -> int:
    while True:
        with suppress(TimeoutError):  # So that some signals come just as their wait is given up.
            return int(await asyncio.wait_for(task.receive("next"), 0.3))


@agent.on(TOPIC)
async def on_event(event: Event) -> None:
    await asyncio.sleep(random.uniform(0, 0.2))  # So that a kill can come first.
    record_event(event.data, AGENT)


async def _perform_all(task: Task, actions: Sequence[Action]) -> list[object]:
    return [await _perform(task, action) for action in actions]


async def _perform(task: Task, action: Action) -> Any:
    name = action.name
    match action.kind:
        case "read":
            return await task.step(name, _read, task, action, effect=Effect.READ_ONLY)
        case "idempotent":
            return await task.step(name, _idempotent, task, name, effect=Effect.IDEMPOTENT)
        case "unsafe":
            return await task.step(name, unsafe, name)
        case "call":
            return await task.call(f"{AGENT}.unsafe", name=name)
        case "emit":
            await task.emit(lines_of(action)[0])
        case "ask" | "park":
            return (await task.ask(name if action.kind == "ask" else NEVER_ANSWERED)).text
        case "sleep":  # Some are long enough to park.
            await task.sleep(random.Random(name).uniform(0, 0.3))
        case "together":
            return await asyncio.gather(*(_perform_all(task, branch) for branch in action.branches))
        case "delegate":
            return await task.delegate(AGENT, name)
    return None


async def _read(task: Task, action: Action) -> str:
    for line in lines_of(action):
        await task.emit(line)
        await asyncio.sleep(random.uniform(0, 0.05))
    return action.name


async def _idempotent(task: Task, name: str) -> str:
    record(name, task.idempotency_key)
    await asyncio.sleep(random.uniform(0, 0.1))
    return name


def _drop_intents() -> None:
    """Breaks the SDK in this process, to show that the checker notices."""
    add = JournalWriter.add

    def add_unless_intent(
        self: JournalWriter, entry: JournalEntry, is_urgent: bool = False
    ) -> None:
        if entry.kind != ENTRY_KIND_INTENT:
            add(self, entry, is_urgent)

    JournalWriter.add = add_unless_intent  # type: ignore[method-assign]


if os.environ.get("FAULTS_SABOTAGE") == "workers":
    _drop_intents()
