"""Runs toolkits, in the server or in a process of their own."""

import importlib
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager

from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings


@asynccontextmanager
async def toolkits(names: Iterable[str], settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    """Each has `hosted(settings, mesh)`, and loads its libraries only once it needs them."""
    async with AsyncExitStack() as stack:
        for name in dict.fromkeys(names):
            module = importlib.import_module(f"{__package__}.{name}.hosting")
            await stack.enter_async_context(module.hosted(settings, mesh))
        yield
