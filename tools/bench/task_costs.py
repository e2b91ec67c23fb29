"""What a task costs the database, the broker and each server, as servers are added."""

import asyncio
import itertools
import secrets
from collections.abc import Iterator
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace

from hailwire import connect
from tools.bench.load import Sample, closed_loop, echoes
from tools.bench.meters import Meters, Usage, metered
from tools.bench.processes import scratch_folder
from tools.bench.product import Server, serving
from tools.bench.results import Reading, Row
from tools.bench.roles import Job
from tools.bench.tasks import TASK_AGENT, run_task

MOST_SERVERS = 3
IN_FLIGHT = (1, 64)
IDLE_SECONDS = 10
SETTLE_SECONDS = 0.5  # Work that follows a task's result is part of its cost.


def measure(seconds: float) -> Iterator[Reading]:
    """The first server to start leads, and each later one joins it."""
    with metered() as meters, ExitStack() as stack:
        key = secrets.token_hex(32)
        servers: list[Server] = []
        for _ in range(MOST_SERVERS):
            folder = stack.enter_context(scratch_folder())
            starting = serving(
                folder, TASK_AGENT, broker=meters.broker, database=meters.database, server_key=key
            )
            servers.append(stack.enter_context(starting))
            yield from servers[0].drive("task_costs:load", 1, seconds, meters, servers)


async def load(job: Job, meters: Meters, servers: list[Server]) -> list[Reading]:
    """Each task goes to the next server's gRPC port in turn."""
    task_count = 0

    async def settled() -> Usage:
        await asyncio.sleep(SETTLE_SECONDS)
        return meters.read([server.pid for server in servers])

    async def run(text: str) -> object:
        nonlocal task_count
        task_count += 1  # Those of the warm-up too, as the meters run through it.
        return await run_task(next(turns), text)

    async with AsyncExitStack() as stack:
        connecting = (connect(f"grpc://{each.grpc_address}", key=job.key) for each in servers)
        turns = itertools.cycle([await stack.enter_async_context(each) for each in connecting])
        before = await settled()
        await asyncio.sleep(IDLE_SECONDS - SETTLE_SECONDS)
        idle = await settled() - before
        readings = idle_readings(len(servers), idle)
        for in_flight in IN_FLIGHT:
            task_count, before = 0, await settled()
            rate = await closed_loop(run, echoes(), in_flight, job.seconds)
            each = (await settled() - before).net_of(idle) * (1 / task_count)
            readings += task_readings(len(servers), in_flight, rate, each)
    return readings


def idle_readings(server_count: int, idle: Usage) -> list[Reading]:
    label, rates = _label(server_count), idle * (1 / idle.seconds)
    figures = [
        ("idle SQL", "statements/s", rates.statements),
        ("idle broker", "messages/s", rates.messages),
        ("idle CPU of the leader", "% of a core", 100 * rates.leader_cpu_seconds),
    ]
    return [Reading(Row(f"{label}, {name}", unit=unit), Sample(n)) for name, unit, n in figures]


def task_readings(server_count: int, in_flight: int, rate: Sample, each: Usage) -> list[Reading]:
    """Every figure carries the load's errors, since a failed task costs something else."""
    label, errors = _label(server_count), replace(rate, p50_ms=None, p99_ms=None)
    figures = [
        ("SQL a task", "statements", each.statements),
        ("commits a task", "commits", each.commits),
        ("broker a task", "messages", each.messages),
        ("leader's CPU a task", "ms", 1000 * each.leader_cpu_seconds),
    ]
    if server_count > 1:
        figures.append(("all followers' CPU a task", "ms", 1000 * each.followers_cpu_seconds))
    return [Reading(Row(f"{label}, tasks", in_flight), rate)] + [
        Reading(Row(f"{label}, {name}", in_flight, unit), replace(errors, value=value))
        for name, unit, value in figures
    ]


def _label(server_count: int) -> str:
    return f"task-costs: {server_count} server{'s' if server_count > 1 else ''}"
