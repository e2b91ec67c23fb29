"""Gives every agent a new configuration while it is paused, reports on it and shuts it down."""

import asyncio

import hailwire
from hailwire.v1 import control_pb2 as pb
from hailwire.v1.control_pb2_grpc import ControlServiceStub


async def main() -> None:
    async with hailwire.connect() as mesh:
        control = ControlServiceStub(mesh.channel)
        for name in [agent.card.name for agent in await mesh.discover()]:
            await control.PauseAgent(pb.PauseAgentRequest(agent=name))
            config = '{"greeting": "Welcome"}'
            await control.ConfigureAgent(pb.ConfigureAgentRequest(agent=name, config_json=config))
            await control.ResumeAgent(pb.ResumeAgentRequest(agent=name))
            status = await control.GetAgentStatus(pb.GetAgentStatusRequest(agent=name))
            for process in status.processes:
                print(f"{name} on {process.wire}: {process.problem or 'healthy'}")
            await control.ShutDownAgent(pb.ShutDownAgentRequest(agent=name))


asyncio.run(main())
