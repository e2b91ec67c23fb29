"""Keeps one relay running for each remote agent, in step with the well-known-agents file."""

import asyncio
import importlib
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.chores import Chores
from hailwire.rpc.errors import AlreadyExists, Error
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings, SetupError
from hailwire.toolkits.a2a.peers import Peer, load_peers

LOOK_SECONDS = 1

log = logging.getLogger(__name__)


@asynccontextmanager
async def remote_agents(settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    chores = Chores()
    chores.start(_follow_file(settings, mesh, load_peers(settings), chores))
    try:
        yield
    finally:
        await chores.cancel()


async def _follow_file(
    settings: Settings, mesh: Mesh, peers: dict[str, Peer], chores: Chores
) -> None:
    hosted: dict[Peer, asyncio.Task[None]] = {}
    fault = ""
    while True:
        for peer in hosted.keys() - peers.values():
            hosted[peer].cancel()
            await asyncio.wait([hosted.pop(peer)])
        for peer in peers.values() - hosted.keys():
            hosted[peer] = chores.start(_host(peer, settings, mesh))
        await asyncio.sleep(LOOK_SECONDS)
        try:
            peers, fault = load_peers(settings), ""
        except SetupError as error:
            if fault != (fault := str(error)):
                log.error("keeping the remote agents as they were: %s", error)


async def _host(peer: Peer, settings: Settings, mesh: Mesh) -> None:
    await asyncio.to_thread(importlib.import_module, "hailwire.toolkits.a2a.relay")  # Slow.
    from hailwire.toolkits.a2a.relay import relay_agent
    from hailwire.toolkits.a2a.remote import Remote

    fault = ""
    for pause in backoff_seconds(0.5, 60):
        remote = Remote(peer, min(60, settings.remote_silence_seconds))
        try:
            known = await mesh.discover(include_down=True)
            if any(each.card.name == peer.name and each.instances for each in known):
                raise AlreadyExists("an agent here has that name")
            await remote.open()
            agent = relay_agent(remote, settings.remote_silence_seconds)
            async with agent.serve(mesh, drain_seconds=settings.drain_seconds) as running:
                await running.wait()
                return
        except Error as error:
            if fault != (fault := str(error)):
                log.warning("remote agent %s is not available yet: %s", peer.name, error)
        finally:
            await remote.close()
        await asyncio.sleep(pause)
