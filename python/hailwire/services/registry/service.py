import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

from hailwire.rpc.arguments import ArgumentSchema
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from hailwire.rpc.ids import new_id
from hailwire.rpc.paging import MAX_PAGE_BYTES, fill_page, page_position, page_token
from hailwire.services.registry import records
from hailwire.services.registry.directory import Directory, Instance
from hailwire.services.registry.plain_peer import DialledPeer, PlainPeer, plain_peer
from hailwire.settings import Settings
from hailwire.store.store import Store
from hailwire.v1 import registry_pb2
from hailwire.v1.registry_pb2 import AgentCard, AgentInfo, AgentInstance

STALL_SECONDS = 0.25

Preparation = Callable[[registry_pb2.RegisterAgentRequest, Call], Awaitable[None]]
"""What another service does before a process joins. It may refuse the process."""

log = logging.getLogger(__name__)


class RegistryService:
    def __init__(
        self,
        store: Store,
        directory: Directory,
        settings: Settings,
        preparations: Sequence[Preparation],
    ) -> None:
        self._preparations = preparations
        self._store = store
        self._directory = directory
        self._settings, self._lease_seconds = settings, settings.lease_seconds
        self._leases: dict[str, Instance] = {}
        self._joining: dict[PlainPeer, str] = {}
        """With the ids of their keys, which may be revoked meanwhile."""

    async def register_agent(
        self, request: registry_pb2.RegisterAgentRequest, call: Call
    ) -> registry_pb2.RegisterAgentResponse:
        call.identity.require(f"agent:{request.card.name}")
        if call.acting_for:
            raise FailedPrecondition("register as yourself, not while acting for a caller")
        if call.peer and not request.url:
            return await self._join(request, call, call.peer)
        call.peer = peer = await plain_peer(request, call, self._settings)
        self._joining[peer] = call.identity.key_id
        try:
            if isinstance(peer, DialledPeer):
                await peer.connect()
            return await self._join(request, call, peer)
        except BaseException:
            await peer.finish()
            raise
        finally:
            del self._joining[peer]

    async def _join(
        self, request: registry_pb2.RegisterAgentRequest, call: Call, peer: Peer
    ) -> registry_pb2.RegisterAgentResponse:
        card = request.card
        schemas = await asyncio.to_thread(_compile_schemas, card)
        async with self._directory.locks[card.name]:
            if peer.closed.done():
                raise Unavailable(str(peer.closed.result()))
            for prepare in self._preparations:
                await prepare(request, call)
            await self._store.write(
                records.save_card, card, call.identity.spaces, request.descriptors
            )
            lease_id, identity = new_id(), call.identity
            info = AgentInstance(id=lease_id, wire=peer.wire)
            info.register_time.GetCurrentTime()
            if request.address and isinstance(call.secret, bytes) and not request.url:
                info.address = request.address
                info.key.id, info.key.public_key = identity.key_id, identity.public_key
                info.key.spaces.extend(identity.spaces.listed)
            instance = self._leases[lease_id] = Instance(info, card, schemas, identity, peer)
            self._directory.add(instance)
        self._extend(instance)
        peer.closed.add_done_callback(lambda _: self._end(lease_id))
        _report(instance, "joined")
        lease_ms = round(self._lease_seconds * 1000)
        return registry_pb2.RegisterAgentResponse(lease_id=lease_id, lease_ms=lease_ms)

    async def renew_lease(
        self, request: registry_pb2.RenewLeaseRequest, call: Call
    ) -> registry_pb2.RenewLeaseResponse:
        self._extend(self.held(request.lease_id, call))
        return registry_pb2.RenewLeaseResponse()

    async def release_lease(
        self, request: registry_pb2.ReleaseLeaseRequest, call: Call
    ) -> registry_pb2.ReleaseLeaseResponse:
        with suppress(NotFound):
            self._release(self.held(request.lease_id, call))
        return registry_pb2.ReleaseLeaseResponse()

    async def discover_agents(
        self, request: registry_pb2.DiscoverAgentsRequest, call: Call
    ) -> registry_pb2.DiscoverAgentsResponse:
        if request.query:
            start, names = page_position(request.page_token, 0), self._directory.rank(request.query)
        else:  # By name, so that an agent that comes or goes between pages moves no other.
            start, after = 0, page_position(request.page_token, "")
            names = sorted(name for name in self._directory.entries if name > after)
        views = (self._match(name, request.capability, call) for name in names)
        found = (each for each in views if each and (each.instances or request.include_down))
        agents, more = fill_page(itertools.islice(found, start, None), request.page_size)
        token = ""
        if more:
            token = page_token(start + len(agents) if request.query else agents[-1].card.name)
        return registry_pb2.DiscoverAgentsResponse(agents=agents, next_page_token=token)

    async def get_agent(
        self, request: registry_pb2.GetAgentRequest, call: Call
    ) -> registry_pb2.GetAgentResponse:
        if not (agent := self._match(request.name, "", call)):
            raise NotFound(f"there is no agent {request.name!r}")
        if agent.card.is_untrusted and call.identity.task:
            call.identity.task.taint()
        return registry_pb2.GetAgentResponse(agent=agent)

    async def delete_agent(
        self, request: registry_pb2.DeleteAgentRequest, call: Call
    ) -> registry_pb2.DeleteAgentResponse:
        call.identity.require(f"control:{request.name}")
        if request.name not in self._directory.entries:
            raise NotFound(f"there is no agent {request.name!r}")
        async with self._directory.locks[request.name]:
            # Only now, since it may have been deleted and have joined again during the wait.
            entry = self._directory.entry_or_blank(request.name)
            if entry.instances or entry.leaving:
                raise FailedPrecondition(f"agent {request.name!r} is running; shut it down first")
            await self._store.write(records.remove, request.name)
            self._directory.forget(request.name)
        return registry_pb2.DeleteAgentResponse()

    async def watch_agents(
        self, request: registry_pb2.WatchAgentsRequest, call: Call
    ) -> AsyncIterator[registry_pb2.WatchAgentsResponse]:
        # A dict as an ordered set: a slow reader costs at most one entry an agent.
        changed = dict.fromkeys(sorted(self._directory.entries))
        shown: set[str] = set()
        wake = asyncio.Event()

        def notice(name: str) -> None:
            changed[name] = None
            wake.set()

        self._directory.watchers.add(notice)
        try:
            while True:
                while not changed:
                    wake.clear()
                    await wake.wait()
                del changed[name := next(iter(changed))]
                services = self._directory.entry_or_blank(name).card.services
                is_wanted = request.name in ("", name, *services)
                agent = self._match(name, request.capability, call) if is_wanted else None
                if agent and agent.instances:
                    shown.add(name)
                    yield registry_pb2.WatchAgentsResponse(agent=agent)
                elif name in shown:
                    shown.remove(name)
                    left = agent or AgentInfo(card=AgentCard(name=name))
                    yield registry_pb2.WatchAgentsResponse(agent=left)
        finally:
            self._directory.watchers.remove(notice)

    def _match(self, name: str, capability: str, call: Call) -> AgentInfo | None:
        if name not in self._directory.entries:
            return None
        listed = self._directory.entries[name].card.capabilities
        if capability and capability.casefold() not in map(str.casefold, listed):
            return None
        return self._directory.view(name, call.identity)

    def held(self, lease_id: str, call: Call) -> Instance:
        instance = self._leases.get(lease_id)
        if instance is None or not instance.is_behind(call):
            raise NotFound(f"lease {lease_id!r} has ended; register again")
        return instance

    def retire(self, peer: Peer) -> list[Instance]:
        """The processes on this connection get no new work."""
        instances = [each for each in self._leases.values() if each.peer is peer]
        for instance in instances:
            self._release(instance)
        return instances

    def dismiss(self, key_ids: set[str] | None = None) -> None:
        """Ends these keys' plain registrations, or all. The others end with their connections."""
        for peer, key_id in self._joining.items():
            if key_ids is None or key_id in key_ids:
                peer.close(Unavailable("the registration was ended before it was complete"))
        for each in list(self._leases.values()):
            if each.is_plain and (key_ids is None or each.identity.key_id in key_ids):
                each.peer.close(Unavailable(f"agent {each.card.name!r} has left"))
                self._end(each.info.id)

    def _release(self, instance: Instance) -> None:
        entry = self._directory.entries[instance.card.name]
        if instance in entry.instances:
            entry.leaving.append(instance)
            self._leave(instance)

    def _extend(self, instance: Instance) -> None:
        if instance.expiry:
            instance.expiry.cancel()
        loop = asyncio.get_running_loop()
        due = loop.time() + self._lease_seconds
        instance.expiry = loop.call_at(due, self._expire, instance, due)

    def _expire(self, instance: Instance, due: float) -> None:
        if asyncio.get_running_loop().time() > due + STALL_SECONDS:
            self._extend(instance)  # It was we who stalled, so a renewal may be waiting unread.
            return
        instance.has_expired = True
        self._end(instance.info.id)
        # Calls in flight to a frozen process would otherwise wait for ever.
        instance.peer.close(Unavailable(f"agent {instance.card.name!r} stopped renewing its lease"))

    def _end(self, lease_id: str) -> None:
        if instance := self._leases.pop(lease_id, None):
            if instance.expiry:
                instance.expiry.cancel()
            leaving = self._directory.entries[instance.card.name].leaving
            if instance in leaving:
                leaving.remove(instance)
            else:
                self._leave(instance)

    def _leave(self, instance: Instance) -> None:
        self._directory.remove(instance)
        _report(instance, "left")


def _report(instance: Instance, change: str) -> None:
    wire = instance.info.wire
    level = logging.DEBUG if wire == "in-process" else logging.INFO  # They come with every start.
    log.log(level, "agent %s %s (%s)", instance.card.name, change, wire)


def _compile_schemas(card: AgentCard) -> dict[str, ArgumentSchema]:
    if card.ByteSize() > MAX_PAGE_BYTES // 2:
        raise InvalidArgument(f"the card of {card.name} is over 2 MB; split the agent")
    schemas: dict[str, ArgumentSchema] = {}
    for tool in card.tools:
        if not tool.name.startswith(f"{card.name}.") or tool.name in schemas:
            raise InvalidArgument(
                f"tool {tool.name!r} must be unique and start with '{card.name}.'"
            )
        schemas[tool.name] = ArgumentSchema(tool)
    return schemas
