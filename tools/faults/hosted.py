"""The agent that each server hosts. It hears events, as the workers' does, and notes probes."""

import os

from hailwire import Agent, Event, Task
from tools.faults.carelessness import make_careless
from tools.faults.ledger import record_event, record_probe
from tools.faults.plans import HOSTED_AGENT, PROBE_TOPIC, TOPIC

agent = Agent(HOSTED_AGENT)


@agent.on(TOPIC)
async def hear(event: Event) -> None:
    record_event(event.data, HOSTED_AGENT)


@agent.on(PROBE_TOPIC)
async def hear_probe(event: Event) -> None:
    record_probe(event.data)


@agent.task
async def probe(task: Task) -> None:
    if task.text.startswith("timer"):
        await task.sleep(0.2)
    record_probe(task.text)


if os.environ.get("FAULTS_SABOTAGE") == "servers":
    make_careless()
