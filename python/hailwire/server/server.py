"""Starts and stops the parts, in order."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Self

from hailwire.bus.brokers.broker import Broker, BrokerSite
from hailwire.gateways.a2a.callers import Callers
from hailwire.gateways.a2a.doors import A2aDoors
from hailwire.gateways.broker_door import BrokerDoor
from hailwire.gateways.console.door import ConsoleDoor
from hailwire.process import lock_folder, write_private
from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.call import Middleware
from hailwire.rpc.chores import Chores
from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import Error
from hailwire.rpc.local import local_dial
from hailwire.sdk.agent import Agent
from hailwire.sdk.mesh import Mesh
from hailwire.search.embedders import open_embedder
from hailwire.server.installation import owner_secret, server_key
from hailwire.server.listeners import check_exposure, listen_grpc, listen_http
from hailwire.server.services import build_services
from hailwire.services.keys.keyring import Keyring
from hailwire.services.models.providers import Provider, Providers
from hailwire.services.tasks.alarm import Clock
from hailwire.settings import HTTP_URL_FILE, URL_FILE, Settings
from hailwire.store.store import open_store
from hailwire.toolkits.a2a.hosting import remote_agents
from hailwire.toolkits.hosting import toolkits

log = logging.getLogger(__name__)


class Server:
    """Runs for as long as its `async with` block, and drains on the way out."""

    grpc_url: str
    http_url: str
    owner_key: str
    mesh: Mesh
    """The owner's, through the in-process door."""

    def __init__(
        self,
        settings: Settings,
        agents: Sequence[Agent] = (),
        middleware: Sequence[Middleware] = (),
        listens: bool = True,
        provider: Provider | None = None,
        clock: Clock = time.time,
    ) -> None:
        """A `provider` answers for every model, in place of the one that the settings name.

        `clock` is what schedules go by.
        """
        self._clock = clock
        self._provider = provider
        self.settings = settings
        self.agents = list(agents)
        if (settings.has_model or provider) and all(each.name != "assistant" for each in agents):
            from hailwire.assistant.assistant import Assistant  # Slow to import.

            self.agents.append(
                Assistant(profile=settings.profile, dream_hours=settings.dream_hours)
            )
        self._listens = listens
        self._middleware = middleware
        self._is_draining = False
        self._on_drain: list[Callable[[], Awaitable[None]]] = []

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()

    def console_link(self) -> str:
        """Signs a browser in as the owner, once."""
        return self._console.link(self.settings.public_url or self.http_url, self.owner_key)

    async def _start(self, stack: AsyncExitStack) -> None:
        settings, enter = self.settings, stack.enter_async_context
        check_exposure(settings)
        stack.enter_context(lock_folder(settings.data))
        store = await enter(open_store(settings.database, settings.data))
        keyring = Keyring(store, server_key(settings.data))
        self.owner_key = await owner_secret(settings.data, keyring)
        embedder = await enter(open_embedder(settings))
        providers = await enter(Providers(settings, self._provider).opened())
        self.services = await build_services(
            settings, store, keyring, embedder, providers, self._clock, self._middleware
        )
        router = self.services.router
        stack.callback(self.services.registry.dismiss)
        stack.push_async_callback(self.services.pusher.drain, 0)
        await enter(self.services.tasks.running())
        await enter(self.services.items.running())
        stack.push_async_callback(self.services.eraser.close)
        if settings.broker:
            site = BrokerSite(
                settings.broker, settings.broker_prefix, settings.trusted_certificates()
            )
            await enter(BrokerDoor(site, keyring.server_key, router, self._use_broker).opened())
        self.mesh = Mesh(Connection(local_dial(router.dispatch), self.owner_key))
        # Hosted agents come first, so that no caller finds the server up and them missing.
        for agent in self.agents:
            await enter(agent.serve(self.mesh, drain_seconds=0))
        if self._listens:
            await enter(remote_agents(settings, self.mesh))
            await enter(toolkits(settings.toolkits, settings, self.mesh))
            a2a = A2aDoors(
                settings,
                store,
                keyring,
                Callers(settings, keyring, self.services.directory, router),
            )
            self.grpc_url = await enter(listen_grpc(settings, router, a2a, self._on_drain))
            write_private(settings.data / URL_FILE, self.grpc_url + "\n")
            self._console = ConsoleDoor(local_dial(router.dispatch), bytes(keyring.server_key))
            listening = listen_http(settings, router, a2a, self._console, self._is_ready)
            self.http_url = await enter(listening)
            write_private(settings.data / HTTP_URL_FILE, self.http_url + "\n")
            await enter(a2a.running())
        chores = Chores()
        stack.push_async_callback(self._drain)
        stack.push_async_callback(chores.cancel)
        chores.start(_keep(self.services.schedules.alarm.run))
        chores.start(_keep(self.services.inbox.announce))

    def _use_broker(self, broker: Broker | None) -> None:
        self.services.events.broker = broker

    def _is_ready(self) -> bool:
        events = self.services.events
        return not self._is_draining and (events.broker is not None or not events.uses_broker)

    async def _drain(self) -> None:
        self._is_draining = True
        deadline = time.monotonic() + self.settings.drain_seconds
        for announce in self._on_drain:
            await announce()
        # Handlers call as themselves, so the doors stay open until they are done.
        busy = self.services.pusher, self.services.tasks
        await asyncio.gather(*(each.drain(self.settings.drain_seconds) for each in busy))
        await self.services.open_calls.drain(max(0, deadline - time.monotonic()))


async def _keep(work: Callable[[], Awaitable[None]]) -> None:
    """Its state is in the database, so after an outage it only needs starting again."""
    for pause in backoff_seconds():
        try:
            await work()
        except Error as error:
            log.warning("%s is held up: %s", work.__qualname__, error)
        await asyncio.sleep(pause)
