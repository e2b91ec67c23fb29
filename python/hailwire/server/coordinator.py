"""The work that must run once in an installation. It is owned like a partition."""

import asyncio
import logging
from contextlib import AsyncExitStack

from nacl.signing import SigningKey

from hailwire.bus.brokers.broker import Broker, BrokerSite
from hailwire.channels.hosting import channels
from hailwire.gateways.a2a.endpoints import A2aEndpoints
from hailwire.gateways.broker_endpoint import BrokerEndpoint
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.errors import Error
from hailwire.sdk.mesh import Mesh
from hailwire.server.readiness import Readiness
from hailwire.server.resources import Resources
from hailwire.server.services import Services
from hailwire.settings import SetupError
from hailwire.toolkits.a2a.hosting import remote_agents
from hailwire.toolkits.hosting import toolkits
from hailwire.toolkits.mcp.hosting import import_files
from hailwire.toolkits.state import State

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, resources: Resources, services: Services, readiness: Readiness) -> None:
        self._resources = resources
        self._services = services
        self._readiness = readiness
        self._loops = BackgroundTasks()
        self._running = AsyncExitStack()
        self._broker_endpoints = AsyncExitStack()
        self.has_begun = asyncio.Event()

    async def begin(self, is_takeover: bool) -> None:
        """Opens the event queues. A server that takes over waits a broker's outage out."""
        services = self._services
        await services.subscriptions.load()
        await services.events.sql.recover()
        if site := self._resources.site:
            await self._broker_endpoints.aclose()
            for key in self._resources.keys:
                await self._open_broker_endpoint(site, key, must_connect=not is_takeover)
        await services.broker_guard.claim(services.subscriptions.by_name, not is_takeover)
        services.events.report_flushing()
        await services.events.report_moves(services.subscriptions.by_name.values())
        for each in (services.bus, services.pusher, services.merger):
            each.start()
        self._readiness.add("broker", self._broker_problem)
        self.has_begun.set()

    async def start_toolkits(self, mesh: Mesh) -> None:
        """They run once, since an MCP server may keep state between calls."""
        settings = self._resources.settings
        await self._running.enter_async_context(remote_agents(settings, mesh))
        await self._running.enter_async_context(channels(settings, mesh))
        await self._running.enter_async_context(toolkits(settings.toolkits, settings, mesh))

    async def start_loops(self, a2a: A2aEndpoints) -> None:
        await a2a.start_pushing()
        services, alarm = self._services, self._services.schedules.alarm
        schedules = Supervisor("schedules", "schedules are held up")
        self._loops.start(schedules.run(lambda: alarm.run(schedules.note_working)))
        self._readiness.add_loop(schedules)
        feed = Supervisor("inbox", "new inbox entries are held up")
        self._loops.start(feed.run(services.inbox.collect))
        # No part of readiness, since one subscriber's full queue can hold it up.
        inbox = Supervisor("inbox", "inbox announcements are held up")
        self._loops.start(inbox.run(services.inbox.announce))
        files = Supervisor("files", "temporary files are not being removed")
        self._loops.start(files.run(services.files.remove_expired))
        erasures = Supervisor("erasures", "a space is not wholly erased yet")
        self._loops.start(erasures.run(services.space_eraser.finish_erasures))
        forgetting = Supervisor("erasures", "copies of something forgotten may be left")
        self._loops.start(forgetting.run(services.eraser.finish_forgetting))
        samples = Supervisor("activity", "queued tasks are not being counted", backoff=(1, 60))
        self._loops.start(samples.run(lambda: services.history.alarm.run(samples.note_working)))
        sweeps = Supervisor("retention", "old tasks or files are not removed", backoff=(1, 60))
        self._loops.start(sweeps.run(lambda: services.retention.alarm.run(sweeps.note_working)))

    def take_over_later(self, a2a: A2aEndpoints, mesh: Mesh | None) -> None:
        """With the endpoints already open, since every caller would wait for a slow MCP server."""

        async def take_over() -> None:
            if mesh and "mcp" in (settings := self._resources.settings).toolkits:
                await import_files(settings, State(mesh.send, "mcp"))  # For the coordinator.
            await self.has_begun.wait()
            log.info("this server now coordinates")
            await self.start_loops(a2a)
            try:
                if mesh:
                    await self.start_toolkits(mesh)
            except (SetupError, Error) as error:
                log.error("coordinating without some toolkits: %s", error)

        self._loops.start(take_over())

    async def stop_loops(self) -> None:
        await self._loops.cancel()

    async def leave_broker(self) -> None:
        if self.has_begun.is_set():
            await self._services.broker_guard.release(self._services.subscriptions.by_name)
        await self._broker_endpoints.aclose()

    async def close(self) -> None:
        await self.stop_loops()
        await self._running.aclose()

    def _broker_problem(self) -> str:
        events = self._services.events
        if events.broker:
            return events.broker.problem
        return "the broker is not connected" if events.uses_broker else ""

    async def _open_broker_endpoint(
        self, site: BrokerSite, key: SigningKey, must_connect: bool
    ) -> None:
        def use(broker: Broker | None) -> None:
            if key is self._resources.keys[0]:
                self._services.events.broker = broker

        endpoint = BrokerEndpoint(site, key, self._services.router, use)
        await self._broker_endpoints.enter_async_context(endpoint.opened(must_connect))
