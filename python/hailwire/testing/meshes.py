import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from hailwire.rpc.call import Middleware
from hailwire.sdk.agent import Agent
from hailwire.sdk.mesh import Mesh
from hailwire.server.server import Server
from hailwire.settings import Settings


@asynccontextmanager
async def local_mesh(*agents: Agent) -> AsyncIterator[Mesh]:
    """A real server with these agents and an empty database. It opens no port."""
    async with local_server(agents) as server:
        yield server.mesh


@asynccontextmanager
async def local_server(
    agents: Sequence[Agent], middleware: Sequence[Middleware] = ()
) -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(data=Path(folder), drain_seconds=1)
        async with Server(settings, agents, middleware, listens=False) as server:
            yield server
