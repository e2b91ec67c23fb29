"""The agent that each server hosts. It only hears events, as the workers' does too."""

import os

from hailwire import Agent, Event
from tools.faults.carelessness import make_careless
from tools.faults.ledger import record_event
from tools.faults.plans import HOSTED_AGENT, TOPIC

agent = Agent(HOSTED_AGENT)


@agent.on(TOPIC)
async def hear(event: Event) -> None:
    record_event(event.data, HOSTED_AGENT)


if os.environ.get("FAULTS_SABOTAGE") == "servers":
    make_careless()
