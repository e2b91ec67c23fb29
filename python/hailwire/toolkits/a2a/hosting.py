"""Keeps one relay running for each remote agent, in step with their file and the database."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.imports import import_in_thread
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.errors import AlreadyExists
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings
from hailwire.toolkits.a2a.peers import Peer, load_peers
from hailwire.toolkits.bridge_supervision import bridge_supervisor, live_agent_named
from hailwire.toolkits.state import Replica, State

POLL_SECONDS = 1
RETRY_SECONDS = (0.5, 60)


@asynccontextmanager
async def remote_agents(settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    background, replica = BackgroundTasks(), Replica(mesh, State(mesh.send, "a2a"))
    await replica.refresh()
    peers = load_peers(settings, replica.records)
    hosted: dict[Peer, asyncio.Task[None]] = {}
    supervisor = Supervisor(
        "remote_agents_file", "keeping the remote agents as they were", (POLL_SECONDS, POLL_SECONDS)
    )

    async def follow_file() -> None:
        wanted = load_peers(settings, replica.records) if supervisor.problem else peers
        while True:
            supervisor.note_working()
            for peer in hosted.keys() - wanted.values():
                hosted[peer].cancel()
                await asyncio.wait([hosted.pop(peer)])
            for peer in wanted.values() - hosted.keys():
                hosted[peer] = background.start(_host(peer, settings, mesh))
            await asyncio.sleep(POLL_SECONDS)
            wanted = load_peers(settings, replica.records)

    background.start(supervisor.run(follow_file))
    background.start(replica.keep_fresh())
    try:
        yield
    finally:
        await background.cancel()


async def _host(peer: Peer, settings: Settings, mesh: Mesh) -> None:
    await import_in_thread("hailwire.toolkits.a2a.relay")
    from hailwire.toolkits.a2a.relay import relay_agent
    from hailwire.toolkits.a2a.remote import Remote

    async def serve() -> None:
        remote = Remote(peer, min(60, settings.remote_silence_seconds))
        try:
            if await live_agent_named(mesh, peer.name):
                raise AlreadyExists("an agent here has that name")
            await remote.open()
            agent = relay_agent(remote, settings.remote_silence_seconds)
            async with agent.serve(mesh, drain_seconds=settings.drain_seconds) as running:
                await running.wait()
        finally:
            await remote.close()

    subject = f"remote agent {peer.name}"
    await bridge_supervisor("remote_agent", subject, settings, RETRY_SECONDS).run(serve)
