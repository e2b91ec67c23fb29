import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from hailwire.rpc.call import Middleware
from hailwire.sdk.agent import Agent
from hailwire.sdk.mesh import Mesh
from hailwire.server.server import Server
from hailwire.settings import Settings


@asynccontextmanager
async def local_mesh(*agents: Agent, **settings: Any) -> AsyncIterator[Mesh]:
    """A real server with these agents and settings, and an empty database. It opens no port."""
    async with local_server(agents, **settings) as server:
        yield server.mesh


@asynccontextmanager
async def local_server(
    agents: Sequence[Agent], middleware: Sequence[Middleware] = (), **settings: Any
) -> AsyncIterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        chosen = Settings(data=Path(folder), drain_seconds=1, **settings)
        async with Server(chosen, agents, middleware, listens=False) as server:
            yield server
