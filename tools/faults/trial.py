"""One run: load and faults, then calm, then a reading of what is on disk."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import hailwire as hw
from hailwire.rpc.content import FINAL_STATES
from hailwire.v1.task_pb2 import Task
from tools.faults.checks import Record, Violation, violations
from tools.faults.fleet import Fleet
from tools.faults.havoc import wreak
from tools.faults.ledger import Ledger
from tools.faults.load import Load, Watched
from tools.faults.person import Person, persistently

SETTLE_SECONDS = 90
WATCHER_SECONDS = 30
READ_SECONDS = 120


@dataclass
class Outcome:
    faults: Counter[str]
    replies: Counter[str]
    retried_count: int
    effects: dict[str, list[str]]
    records: list[Record] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)


async def run_trial(fleet: Fleet, ledger: Ledger, kill_count: int, seed: int) -> Outcome:
    await fleet.restart_server()
    await fleet.until(fleet.ready_workers, "no worker started")
    async with fleet.connect() as mesh:
        load = Load(mesh, person := Person(mesh, fleet, ledger))
        starting = asyncio.create_task(load.keep_starting(seed))
        try:
            faults = await wreak(fleet, ledger, kill_count, seed)
            starting.cancel()
            await _settle(fleet, load, person)
            async with asyncio.timeout(READ_SECONDS):
                standing = await _close_books(mesh, load)
        finally:
            starting.cancel()
            await load.close()
    # A new server has nothing in memory, so it can only tell what was committed.
    await fleet.restart_server()
    outcome = Outcome(faults, person.counts, load.retried_count, {})
    async with fleet.connect() as mesh, asyncio.timeout(READ_SECONDS):
        for watched, task in standing.items():
            journal = [update.entry async for update in mesh.task(watched.id)]
            outcome.records.append(Record(watched, task, journal))
    outcome.effects = ledger.read()
    never_accepted = load.unsettled - {each.name for each in load.tasks}
    outcome.violations += violations(outcome.records, outcome.effects)
    outcome.violations += [("client error", error) for error in load.errors]
    outcome.violations += [("start never answered", name) for name in sorted(never_accepted)]
    return outcome


async def _settle(fleet: Fleet, load: Load, person: Person) -> None:
    deadline = time.monotonic() + SETTLE_SECONDS
    while load.unsettled and time.monotonic() < deadline:
        # A retry waits for these to end, and a kill would leave more outcomes unknown.
        for worker in person.awaited.intersection(fleet.ready_workers()):
            worker.retire()
        fleet.tend()
        await asyncio.sleep(0.05)


async def _close_books(mesh: hw.Mesh, load: Load) -> dict[Watched, Task]:
    """Notes how each task stands, then cancels the unfinished so that their watchers end."""
    standing, deadline = {}, time.monotonic() + WATCHER_SECONDS
    for watched in list(load.tasks):
        run = mesh.task(watched.id)
        task = await persistently(run.get)
        while task.prompts and not task.is_parked and time.monotonic() < deadline:
            await asyncio.sleep(0.05)  # It parks a moment after it asks.
            task = await persistently(run.get)
        standing[watched] = task
    for task in standing.values():
        if task.state not in FINAL_STATES:
            with suppress(hw.FailedPrecondition):
                await persistently(mesh.task(task.id).cancel)
    if load.jobs:
        await asyncio.wait(load.jobs, timeout=WATCHER_SECONDS)
    return standing
