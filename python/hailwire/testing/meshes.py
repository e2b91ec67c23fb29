from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from hailwire.sdk.agent import Agent
from hailwire.sdk.mesh import Mesh
from hailwire.server.temporary import local_server


@asynccontextmanager
async def local_mesh(*agents: Agent, **settings: Any) -> AsyncIterator[Mesh]:
    """A real server with these agents and settings, and an empty database. It opens no port."""
    async with local_server(agents, **settings) as server:
        yield server.mesh
