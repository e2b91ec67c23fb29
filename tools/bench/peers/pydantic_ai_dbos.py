"""A pydantic-ai agent on its DBOS integration, called in-process so that nothing queues."""

from tools.bench.load import Operation, Sample, closed_loop, echoes, fastest
from tools.bench.peers.dbos_steps import DBOS, launch  # First, since it clears DBOS's settings.
from tools.bench.roles import Job
from tools.bench.support_agent import issue_refund, support_agent


def workflow(mode: str) -> Operation:
    from pydantic_ai.durable_exec.dbos import DBOSDurability

    durability = DBOSDurability(name=mode, parallel_execution_mode=mode)
    # The integration leaves function tools alone, and only the refund has to be a step.
    agent = support_agent(DBOS.step(name=f"{mode}.refund")(issue_refund), capabilities=[durability])

    @DBOS.workflow(name=mode)
    async def run(text: str) -> object:
        return (await agent.run(text)).output

    return run


async def load(job: Job) -> Sample:
    workflows = [workflow(mode) for mode in ("parallel_ordered_events", "sequential")]
    launch(job)
    try:
        return fastest(
            [await closed_loop(each, echoes(), job.in_flight, job.seconds) for each in workflows]
        )
    finally:
        DBOS.destroy()
