"""Starts an agent for each gRPC service in the settings."""

import asyncio
import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from hailwire.rpc.chores import Chores
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings

FIRST_TRY_SECONDS = 2


@asynccontextmanager
async def hosted(settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    chores = Chores()
    try:
        if settings.grpc_services:
            await asyncio.to_thread(importlib.import_module, f"{__package__}.keeping")
            from hailwire.toolkits.grpc.keeping import keep_serving

            tried = {name: asyncio.Event() for name in settings.grpc_services}
            for name, event in tried.items():
                chores.start(keep_serving(name, settings, mesh, event))
            # The first callers should find the tools, but a silent service must not hold us up.
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_TRY_SECONDS):
                    for event in tried.values():
                        await event.wait()
        yield
    finally:
        await chores.cancel()
