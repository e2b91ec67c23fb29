"""The one place where the parts are wired together."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Self

from google.protobuf import descriptor_pool

from hailwire.process import lock_folder, write_private
from hailwire.rpc.call import Middleware
from hailwire.rpc.connection import Connection
from hailwire.rpc.deadlines import TimeLimits
from hailwire.rpc.local import local_dial
from hailwire.rpc.middleware import OpenCalls, check_messages, hide_faults
from hailwire.rpc.router import Router
from hailwire.sdk.agent import Agent
from hailwire.sdk.mesh import Mesh
from hailwire.server.installation import owner_secret, server_key
from hailwire.server.listeners import check_exposure, listen_grpc, listen_http
from hailwire.services.bus import BusService
from hailwire.services.keys.guard import Guard
from hailwire.services.keys.keyring import Keyring
from hailwire.services.keys.service import KeyService
from hailwire.services.memory.service import MemoryService
from hailwire.services.registry.directory import Directory
from hailwire.services.registry.records import load_cards
from hailwire.services.registry.service import RegistryService
from hailwire.services.tools.service import ToolService
from hailwire.settings import URL_FILE, Settings
from hailwire.store.store import Store, open_store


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
    ) -> None:
        self.settings = settings
        self._agents = agents
        self._middleware = middleware
        self._open_calls = OpenCalls("the server")
        self._on_drain: list[Callable[[], Awaitable[None]]] = []

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._start(stack)
            self._running = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()

    async def _start(self, stack: AsyncExitStack) -> None:
        settings, enter = self.settings, stack.enter_async_context
        check_exposure(settings)
        stack.enter_context(lock_folder(settings.data))
        store = await enter(open_store(settings.database, settings.data))
        keyring = Keyring(store, server_key(settings.data))
        self.owner_key = await owner_secret(settings.data, keyring)
        router = await self._route(store, keyring)
        self.mesh = Mesh(Connection(local_dial(router.dispatch), self.owner_key))
        # Hosted agents come first, so that no caller finds the server up and them missing.
        for agent in self._agents:
            await enter(agent.serve(self.mesh, drain_seconds=0))
        self.grpc_url = await enter(listen_grpc(settings, router, self._on_drain))
        write_private(settings.data / URL_FILE, self.grpc_url + "\n")
        self.http_url = await enter(listen_http(settings, router, self._is_ready))
        stack.push_async_callback(self._drain)

    async def _route(self, store: Store, keyring: Keyring) -> Router:
        guard = Guard(keyring, self._open_calls)
        checks = [hide_faults, guard.admit, self._open_calls.track, check_messages]
        router = Router([*checks, TimeLimits().enforce, *self._middleware])
        directory = Directory(await store.read(load_cards))

        def method_grants() -> list[str]:
            return [method.grant for method in router.handlers if method.grant]

        for service in (
            BusService(router.dispatch),
            KeyService(store, keyring, guard, method_grants),
            MemoryService(store),
            RegistryService(store, directory, self.settings.lease_seconds),
            ToolService(directory, guard, router),
        ):
            name = f"hailwire.v1.{type(service).__name__}"
            router.add(descriptor_pool.Default().FindServiceByName(name), service)
        return router

    def _is_ready(self) -> bool:
        return not self._open_calls.draining

    async def _drain(self) -> None:
        for announce in self._on_drain:
            await announce()
        await self._open_calls.drain(self.settings.drain_seconds)
