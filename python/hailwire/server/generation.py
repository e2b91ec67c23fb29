"""A server's services and their endpoints, for as long as one connection to the database lasts."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress

from hailwire.cluster import membership
from hailwire.cluster.balancer import Balancer, keep_expelling
from hailwire.cluster.caches import Caches
from hailwire.cluster.heartbeat import Heartbeat
from hailwire.cluster.links import Links
from hailwire.cluster.partitions import ALL_PARTITIONS, COORDINATOR
from hailwire.cluster.peers import Peers
from hailwire.gateways.a2a.callers import Callers
from hailwire.gateways.a2a.endpoints import A2aEndpoints
from hailwire.gateways.console.endpoint import ConsoleEndpoint
from hailwire.gateways.endpoints import Endpoints
from hailwire.gateways.signal_endpoint import SignalEndpoint
from hailwire.rpc.call import Handler, Peer
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import Error, NotDelivered, Unavailable
from hailwire.rpc.in_process import local_dial
from hailwire.sdk.mesh import Mesh
from hailwire.server.coordinator import Coordinator
from hailwire.server.readiness import Readiness
from hailwire.server.resources import Resources
from hailwire.server.services import build_services
from hailwire.services.keys import people
from hailwire.services.keys.keyring import Keyring
from hailwire.services.keys.oidc.code_flow import CodeFlow
from hailwire.services.keys.oidc.provider import Provider
from hailwire.services.keys.oidc.token_keys import TokenKeys
from hailwire.services.keys.sessions import console_sessions, console_tickets
from hailwire.store.locks import pid_of
from hailwire.store.store import open_store

STALLED_WRITE_SECONDS = 10


class Generation(AsyncExitStack):
    def __init__(self, resources: Resources, is_first: bool) -> None:
        """A fault in the first generation's start ends the server. Later ones are waited out."""
        super().__init__()
        self._resources = resources
        self._is_starting = is_first
        self._heartbeat: Heartbeat | None = None
        self._balancer: Balancer | None = None
        self._connections: set[Peer] = set()
        self._is_cut_off = False
        self._code_flow: CodeFlow | None = None
        self._background = BackgroundTasks()
        self.readiness = Readiness()

    async def start(self) -> None:
        """After this, hosted agents can join."""
        resources, enter = self._resources, self.enter_async_context
        settings, is_shared = resources.settings, resources.engine.dialect.name == "postgresql"
        store = self.store = await enter(open_store(resources.engine, is_shared, resources.clock))
        if is_shared:
            pid = await store.write_without_lock(pid_of)
            self._heartbeat = Heartbeat(store, resources.engine, settings.lease_seconds, pid)
            # It ends with the store, whose closing it can free from a stall.
            beating = Supervisor("heartbeat", "the server's heartbeat is held up")
            self._beating = asyncio.create_task(beating.run(self._heartbeat.keep))
            expelling = Supervisor("partitions", "silent servers are not being expelled")
            self._expelling = asyncio.create_task(expelling.run(lambda: keep_expelling(store, pid)))
            self.callback(self._expelling.cancel)
        peers = self.peers = Peers(is_shared, settings.lease_seconds)
        caches = Caches(store, peers)
        keyring = self.keyring = Keyring(store, caches, resources.keys)
        self.callback(keyring.close)
        await keyring.install()
        self.tickets = console_tickets(store, keyring.data_key)
        services = self.services = await build_services(
            settings,
            store,
            peers,
            caches,
            keyring,
            resources.embedder,
            resources.reranker,
            resources.providers,
            resources.addresses,
            resources.middleware,
            [self._heartbeat.admit] if self._heartbeat else [],
        )
        await self._admit_people()
        callers = Callers(
            settings, keyring, services.directory, services.router, resources.addresses
        )
        self._a2a = A2aEndpoints(settings, store, peers, keyring, callers)
        self._coordinator = Coordinator(resources, services, self.readiness)
        self.push_async_callback(services.registry.replicator.background.cancel)
        self.callback(services.registry.dismiss)
        self.push_async_callback(services.pusher.drain, 0)
        self.push_async_callback(services.merger.close)
        if not is_shared:
            peers.partitions.add(ALL_PARTITIONS)
        await enter(services.tasks.running())
        await enter(services.items.running())
        self.push_async_callback(services.eraser.close)
        self.push_async_callback(services.inbox.close)
        self.push_async_callback(self.cut_off)
        await (self._join(caches) if is_shared else self._coordinate())

    async def open(self, has_toolkits: bool) -> Endpoints:
        resources, router = self._resources, self.services.router
        a2a, keyring, coordinator = self._a2a, self.keyring, self._coordinator
        mesh = Mesh(Connection(self.dial, keyring.own_key)) if has_toolkits else None
        self.push_async_callback(a2a.close)
        self.push_async_callback(coordinator.close)
        if self._is_starting and coordinator.has_begun.is_set():
            if mesh:
                await coordinator.start_toolkits(mesh)
            await coordinator.start_loops(a2a)
        else:
            coordinator.take_over_later(a2a, mesh)
        self._is_starting = False
        self._watch_health()
        console = ConsoleEndpoint(
            local_dial(router.dispatch),
            resources.cookies,
            console_sessions(self.store, keyring.data_key),
            self.tickets,
            resources.addresses,
            self._code_flow,
        )
        return Endpoints(router, a2a, console, SignalEndpoint(router, self.store, keyring))

    async def drain(self, grace_seconds: float) -> None:
        services, deadline = self.services, time.monotonic() + grace_seconds
        # Even if the others are leaving too, since its agents may be running their tasks.
        if self._balancer and self.peers.members:
            services.forwarding.takes_connections = False
            with suppress(Error):  # Without the database, there is nothing to hand over.
                await self._balancer.leave(grace_seconds)
            with suppress(TimeoutError):
                async with asyncio.timeout(max(0, deadline - time.monotonic())):
                    await services.registry.drain_agents()
        await self._coordinator.stop_loops()
        # Handlers call as themselves, so the endpoints stay open until they are done.
        busy, seconds = (services.pusher, services.tasks), max(0, deadline - time.monotonic())
        await asyncio.gather(*(each.drain(seconds) for each in busy))
        await services.open_calls.drain(max(0, deadline - time.monotonic()))
        # Those that arrive now are refused, and their senders try the next owner.
        await self.peers.leave()

    async def cut_off(self) -> None:
        """Disconnects everyone, so that they find another server or the next generation."""
        self._is_cut_off, reason = True, Unavailable("the server has closed its database")
        await self.services.open_calls.drain(0)
        await self._background.cancel()
        for peer in list(self._connections):
            peer.close(reason)
        await self._coordinator.leave_broker()
        if self._balancer:
            await self._balancer.close()

    async def dial(self, secret: str, serve: Handler) -> Peer:
        if self._is_cut_off:
            raise NotDelivered("the server has closed its database")
        peer = await local_dial(self.services.router.dispatch)(secret, serve)
        self._connections.add(peer)
        peer.closed.add_done_callback(lambda _: self._connections.discard(peer))
        return peer

    async def _admit_people(self) -> None:
        """Before any task is taken up, so that none runs with what the settings no longer give."""
        oidc, keyring = self._resources.oidc, self.keyring
        if oidc:
            oidc.check_grants([m.grant for m in self.services.router.methods.values() if m.grant])
            provider = Provider(oidc)
            self.push_async_callback(provider.close)
            tokens = TokenKeys(oidc, provider, self.store, keyring)
            self._code_flow = CodeFlow(oidc, provider, tokens, self._resources.settings.public_url)
            # Without the table people keep what they have, so that its loss fails no task.
            if await self.store.read(people.out_of_date, oidc):
                await keyring.change(people.follow_settings, oidc)

    async def _join(self, caches: Caches) -> None:
        settings, services, peers = self._resources.settings, self.services, self.peers
        links = Links(peers, self.keyring.data_key, services.serve_link, services.router.find)
        balancer = self._balancer = Balancer(
            self.store, peers, links, caches, settings, services.tasks, self._coordinate
        )
        address = await links.listen(settings, self._resources.engine)
        await self.store.write(membership.add_member, peers.server_id, address, settings)
        await balancer.join()
        self._expelling.cancel()  # The balancer does that from now on.
        if peers.members:
            services.files.spare_temporary()
        looking = Supervisor("partitions", "partitions cannot be shared out")
        self._background.start(looking.run(lambda: balancer.run(looking.note_working)))
        self.readiness.add_loop(looking)
        following = Supervisor("caches", "other servers' changes are not being followed")
        pause_seconds = balancer.poll_seconds
        self._background.start(
            following.run(lambda: caches.keep_up(pause_seconds, following.note_working))
        )
        self.readiness.add_loop(following)

    async def _coordinate(self) -> None:
        await self._coordinator.begin(is_takeover=not self._is_starting)
        self.peers.partitions.add([COORDINATOR])
        self.services.items.lacks_vectors.set()

    def _watch_health(self) -> None:
        tasks = self.services.tasks
        self.readiness.add_loop(tasks.supervisor)
        self.readiness.add_loop(tasks.timers_supervisor)
        self.readiness.add_loop(tasks.permits_supervisor)
        self.readiness.add("commits", lambda: tasks.commit_problem)
        self.readiness.add("database", self._database_problem)
        self._background.start(
            Supervisor("disk", "the disk is not watched").run(self.store.watch_disk)
        )
        self.readiness.add("disk", lambda: self.store.disk.problem)
        if balancer := self._balancer:
            self.readiness.add("servers", lambda: balancer.problem)

    def _database_problem(self) -> str:
        if self.store.writing_seconds > STALLED_WRITE_SECONDS:
            return f"a write has waited for over {STALLED_WRITE_SECONDS} s, perhaps for a lock"
        is_sure = self._heartbeat is None or self._heartbeat.is_sure
        return "" if is_sure else "the database does not answer, or is read-only"
