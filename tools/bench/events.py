"""Hailwire's side of the durable event comparison."""

import functools
from pathlib import Path

from hailwire import connect
from tools.bench.load import Sample
from tools.bench.processes import scratch_folder
from tools.bench.product import serving
from tools.bench.receipts import load_until_handled
from tools.bench.roles import Job


def measure(in_flight: int, seconds: float, broker: str) -> Sample:
    with (
        scratch_folder() as folder,
        serving(folder, broker=broker) as server,
        server.command("run", Path(__file__).with_name("event_agent.py")) as agent,
    ):
        agent.wait_until(lambda: "Running" in agent.output())
        sample: Sample = server.drive("events:load", in_flight, seconds)
    return sample


async def load(job: Job) -> Sample:
    async with connect(job.url, key=job.key) as mesh:
        return await load_until_handled(job.url, functools.partial(mesh.publish, "work"), job)
