"""An agent's life on the mesh: key, start hooks, lease, calls, drain, stop hooks."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from hailwire.rpc.connection import Connection
from hailwire.rpc.deadlines import TimeLimits
from hailwire.rpc.middleware import OpenCalls, check_messages, hide_faults
from hailwire.rpc.router import Router
from hailwire.sdk.definition import Definition
from hailwire.sdk.functions import as_async
from hailwire.sdk.lease import Lease
from hailwire.sdk.mesh import CALL_TOOL, Mesh
from hailwire.sdk.tools import AgentTools
from hailwire.v1.key_pb2 import CreateAgentKeyRequest
from hailwire.v1.key_pb2_grpc import KeyServiceStub

DRAIN_SECONDS = 30


class RunningAgent:
    def __init__(self, mesh: Mesh, keeping: asyncio.Task[Any]) -> None:
        self.mesh = mesh
        """Acts as the agent itself."""
        self._keeping = keeping

    async def wait(self) -> None:
        """Waits for as long as the agent runs. Raises if its key is revoked."""
        await asyncio.shield(self._keeping)


@asynccontextmanager
async def run_agent(
    definition: Definition, host: Mesh, drain_seconds: float
) -> AsyncIterator[RunningAgent]:
    card = definition.card
    key = await KeyServiceStub(host.channel).CreateAgentKey(CreateAgentKeyRequest(agent=card.name))
    open_calls = OpenCalls(f"agent {card.name!r}")
    router = Router([hide_faults, open_calls.track, check_messages, TimeLimits().enforce])
    connection = Connection(host.connection.dial, key.secret, router.dispatch)
    mesh = Mesh(connection, host.space_name)
    tools = AgentTools(definition.tools, definition.middleware, connection)
    router.add_method(CALL_TOOL, tools.call_tool)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(connection.close)
        for hook in definition.start_hooks:
            await _run_hook(hook, mesh)
        for hook in definition.stop_hooks:
            stack.push_async_callback(_run_hook, hook, mesh)
        lease = Lease(connection, card)
        await lease.take()
        stack.push_async_callback(open_calls.drain, drain_seconds)
        stack.push_async_callback(lease.release)
        keeping = asyncio.create_task(lease.keep())
        try:
            yield RunningAgent(mesh, keeping)
        finally:
            keeping.cancel()
            await asyncio.gather(keeping, return_exceptions=True)


async def _run_hook(hook: Callable[..., Any], mesh: Mesh) -> None:
    await as_async(hook)(*[mesh][: len(inspect.signature(hook).parameters)])
