"""Keeps one agent running for each MCP server, in step with mcp.json and the database."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.imports import import_in_thread
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.errors import Error
from hailwire.sdk.mesh import Mesh
from hailwire.settings import DOTENV_FILE, Settings, SetupError
from hailwire.toolkits.state import Replica, State

if TYPE_CHECKING:
    from hailwire.toolkits.mcp.config import Server

POLL_SECONDS = 0.5
READY_SECONDS = 3

log = logging.getLogger(__name__)


@asynccontextmanager
async def hosted(settings: Settings, mesh: Mesh) -> AsyncIterator[None]:
    await import_files(settings, state := State(mesh.send, "mcp"))
    async with hosted_with(settings, mesh, state):
        yield


@asynccontextmanager
async def hosted_with(settings: Settings, mesh: Mesh, state: State | None) -> AsyncIterator[None]:
    """For a trial on a temporary server, whose database must not take in the folder's files."""
    replica = Replica(mesh, state)
    fleet = _Fleet(settings, mesh, replica)
    try:
        await fleet.reload()
        supervisor = Supervisor("mcp_file", "changes to mcp.json are not followed")
        fleet.background.start(supervisor.run(fleet.follow))
        fleet.background.start(replica.keep_fresh())
        yield
    finally:
        await fleet.background.cancel()


async def import_files(settings: Settings, state: State) -> None:
    folder = settings.data / "mcp"
    if _stamp(folder / "added.json") or any(folder.glob("tokens/*/*/")):
        module = await import_in_thread(f"{__package__}.file_migration")
        await module.import_files(settings, state)


class _Fleet:
    def __init__(self, settings: Settings, mesh: Mesh, replica: Replica) -> None:
        self.background = BackgroundTasks()
        self._settings, self._mesh, self._replica = settings, mesh, replica
        self._files = (settings.mcp_file, settings.data / "mcp" / "added.json", Path(DOTENV_FILE))
        self._stamps: list[object] = []
        self._servers: dict[str, Server] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._starting: list[asyncio.Event] = []
        self._is_managed = False
        self._lock = asyncio.Lock()

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._look()

    async def reload(self) -> None:
        """Also gives new servers a moment, so that the quick ones are there for the first call."""
        await self._replica.refresh()
        await self._look()
        with suppress(TimeoutError):
            async with asyncio.timeout(READY_SECONDS):
                while self._starting:
                    await self._starting.pop().wait()

    async def _look(self) -> None:
        async with self._lock:
            records = self._replica.records
            stamps = [records, *map(_stamp, self._files)]
            if stamps == self._stamps:
                return
            self._stamps = stamps
            is_used = any(stamps[:3])
            if not self._is_managed and (is_used or self._settings.has_model):
                self._is_managed = True
                self.background.start(self._manage(self._new_start(is_used)))
            if is_used or self._servers:
                from hailwire.toolkits.mcp.config import load_servers

                try:
                    self._apply(await asyncio.to_thread(load_servers, self._settings, records))
                except SetupError as error:
                    log.error("keeping the MCP servers as they were: %s", error)

    def _apply(self, servers: dict[str, "Server"]) -> None:
        for name in self._servers | servers:
            if (new := servers.get(name)) == self._servers.get(name):
                continue
            old = self._tasks.get(name)
            if old and not old.cancelling():
                old.cancel()
            if new and new.entry:
                self._tasks[name] = self.background.start(self._host(new, old, self._new_start()))
            elif new and new.fault:
                log.error("MCP server %s in %s is left out: %s", name, new.place, new.fault)
        self._servers = servers

    def _new_start(self, is_awaited: bool = True) -> asyncio.Event:
        tried = asyncio.Event()
        self._starting = [each for each in self._starting if not each.is_set()]
        self._starting += [tried] * is_awaited
        return tried

    async def _host(
        self, server: "Server", old: asyncio.Task[None] | None, tried: asyncio.Event
    ) -> None:
        try:
            if old:  # One copy runs at a time.
                await asyncio.wait([old])
            await import_in_thread(f"{__package__}.agent_lifecycle")
            from hailwire.toolkits.mcp.agent_lifecycle import keep_serving

            await keep_serving(server, self._settings, self._mesh, self._replica.state, tried)
        finally:
            tried.set()
            if old:
                await asyncio.wait([old])

    async def _manage(self, tried: asyncio.Event) -> None:
        try:
            module = await import_in_thread(f"{__package__}.manager")
            state = State(self._mesh.send, "mcp")
            agent = module.manager_agent(self._settings, self._mesh, state, self.reload)
            async with agent.serve(self._mesh, drain_seconds=0) as running:
                tried.set()
                await running.wait()
        except Error as error:
            log.error("the agent mcp is not running: %s", error)
        finally:
            tried.set()


def _stamp(file: Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size
