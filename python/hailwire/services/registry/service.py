import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress

from hailwire.bus.session import Session
from hailwire.cluster import origins
from hailwire.cluster.caches import Caches
from hailwire.cluster.partitions import COORDINATOR
from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.concurrency.polling import until
from hailwire.rpc.errors import (
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotDelivered,
    NotFound,
    Unavailable,
)
from hailwire.rpc.ids import new_id
from hailwire.rpc.method import method_at
from hailwire.rpc.paging import MAX_PAGE_BYTES, fill_page, page_position, page_token
from hailwire.rpc.schemas.task_input import check_schemas
from hailwire.rpc.schemas.tool_arguments import ArgumentSchema
from hailwire.search.cards import agent_passages
from hailwire.services.registry import records, views
from hailwire.services.registry.directory import Deployment, Directory, Instance
from hailwire.services.registry.plain_peer import DialledPeer, PlainPeer, plain_peer
from hailwire.services.registry.relevance import Relevance
from hailwire.services.registry.remote_peer import CHANGE_INSTANCE, RemotePeer
from hailwire.services.registry.replicator import ADD_INSTANCE, SHARE_SECONDS, InstanceReplicator
from hailwire.settings import Settings
from hailwire.store.store import Store
from hailwire.v1 import cluster_pb2, registry_pb2
from hailwire.v1.registry_pb2 import AgentCard, AgentInfo, AgentInstance

STALL_SECONDS = 0.25
# Another server's process gets a call only once this one's have so many more open.
REMOTE_HANDICAP = 4
REGISTER_AGENT = method_at("/hailwire.v1.RegistryService/RegisterAgent")
_END, _EXPIRE = cluster_pb2.INSTANCE_CHANGE_END, cluster_pb2.INSTANCE_CHANGE_EXPIRE

Preparation = Callable[[registry_pb2.RegisterAgentRequest, Call], Awaitable[None]]
"""What another service does before a process joins. It may refuse the process."""

log = logging.getLogger(__name__)


class RegistryService:
    def __init__(
        self,
        store: Store,
        peers: Peers,
        caches: Caches,
        directory: Directory,
        settings: Settings,
        preparations: Sequence[Preparation],
        relevance: Relevance,
        recall_tasks: Callable[[Instance], bool],
        allows_direct_calls: bool,
    ) -> None:
        """`recall_tasks` asks a process to give up this server's tasks, and says if any remain."""
        self._recall_tasks = recall_tasks
        self._allows_direct_calls = allows_direct_calls
        self._relevance = relevance
        self._preparations = preparations
        self._store = store
        self._directory = directory
        self._settings, self._lease_seconds = settings, settings.lease_seconds
        self._leases: dict[str, Instance] = {}
        self._joining: dict[PlainPeer, str] = {}
        """With the ids of their keys, which may be revoked meanwhile."""
        self._peers, self._caches = peers, caches
        self.replicator = InstanceReplicator(peers)
        peers.router.add_method(ADD_INSTANCE, self._add_instance)
        peers.router.add_method(CHANGE_INSTANCE, self._change_instance)
        caches.follow(records.TOPIC, self._reload)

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
        info, identity = AgentInstance(id=new_id(), wire=peer.transport), call.identity
        info.register_time.GetCurrentTime()
        if request.address and isinstance(call.secret, bytes) and not request.url:
            info.address = request.address
            info.key.id, info.key.public_key = identity.key_id, identity.public_key
            info.key.spaces.extend(identity.spaces.listed)
        instance = await self._new_instance(request, info, call, isinstance(peer, PlainPeer))

        async def admit(coordinator: Peer | None) -> None:
            if coordinator:
                await self.replicator.ask_admission(instance, coordinator)
                await self._caches.catch_up()
                self._add(instance)
            else:
                await self._admit(instance, request, call)

        self.replicator.note(instance, request)
        try:
            await self._peers.call_owner(COORDINATOR, admit)
        except BaseException:
            self.replicator.tell(instance, _END)
            raise
        self._extend(instance)
        await self.replicator.share(instance)
        lease_ms = round(self._lease_seconds * 1000)
        return registry_pb2.RegisterAgentResponse(lease_id=info.id, lease_ms=lease_ms)

    async def _new_instance(
        self,
        request: registry_pb2.RegisterAgentRequest,
        info: AgentInstance,
        call: Call,
        is_plain: bool,
    ) -> Instance:
        assert call.peer is not None
        card, identity = request.card, call.identity
        schemas = await asyncio.to_thread(_compile_schemas, card)
        deployment = self._directory.deployment_for(card.name, identity.spaces.listed)
        return Instance(
            info, card, schemas, identity, call.peer, deployment, request.descriptors, is_plain
        )

    async def _admit(
        self, instance: Instance, request: registry_pb2.RegisterAgentRequest, call: Call
    ) -> None:
        """Only the coordinator does this, so its locks order each join with each change."""
        name = instance.card.name
        async with self._directory.locks[name]:
            if instance.peer.closed.done():
                raise Unavailable(str(instance.peer.closed.result()))
            for prepare in self._preparations:
                await prepare(request, call)
            instance.deployment = self._directory.deployment_for(name, call.identity.spaces.listed)
            await self._caches.write(records.TOPIC, records.save_card, instance)
            self._add(instance)

    def _add(self, instance: Instance) -> None:
        self._leases[lease_id := instance.info.id] = instance
        self._directory.add(instance)
        instance.peer.closed.add_done_callback(lambda _: self._end(lease_id))
        _report(instance, "joined")

    async def _add_instance(
        self, request: cluster_pb2.AddInstanceRequest, call: Call
    ) -> cluster_pb2.AddInstanceResponse:
        assert call.peer is not None
        if request.needs_admission:
            self._peers.partitions.require(COORDINATOR)
        peer = RemotePeer(call.peer, request, self.replicator.background)
        joining = Call(REGISTER_AGENT, identity=origins.unpack(request.caller), peer=peer)
        joining.caller, registration = joining.identity.name, request.registration
        try:
            instance = await self._new_instance(
                registration, request.info, joining, request.is_plain
            )
            instance.open_calls = REMOTE_HANDICAP
            if request.needs_admission:
                await self._admit(instance, registration, joining)
            else:
                self._add(instance)
        except BaseException:
            peer.end()
            raise
        return cluster_pb2.AddInstanceResponse()

    async def _change_instance(
        self, request: cluster_pb2.ChangeInstanceRequest, call: Call
    ) -> cluster_pb2.ChangeInstanceResponse:
        if request.change == cluster_pb2.INSTANCE_CHANGE_CLOSE:
            if own := self.replicator.local(request.lease_id):
                own.peer.close(Error.from_status(request.reason))
        elif (instance := self._leases.get(request.lease_id)) and isinstance(
            peer := instance.peer, RemotePeer
        ):
            if request.change in (_END, _EXPIRE):
                instance.has_expired = request.change == _EXPIRE
                peer.end()
            else:
                self._release(instance)
            if request.change == cluster_pb2.INSTANCE_CHANGE_RECALL:
                await until(lambda: not self._recall_tasks(instance))
        return cluster_pb2.ChangeInstanceResponse()

    async def _reload(self) -> None:
        if COORDINATOR not in self._peers.partitions.owned:  # It is the one that writes.
            self._directory.follow(await self._store.read(records.load_agents))

    async def renew_lease(
        self, request: registry_pb2.RenewLeaseRequest, call: Call
    ) -> registry_pb2.RenewLeaseResponse:
        if link := (instance := self.held(request.lease_id, call)).link:
            await link.dispatch(request, origins.as_admitted(call, self._peers.server_id))
        else:
            self._extend(instance)
        return registry_pb2.RenewLeaseResponse()

    async def release_lease(
        self, request: registry_pb2.ReleaseLeaseRequest, call: Call
    ) -> registry_pb2.ReleaseLeaseResponse:
        with suppress(NotFound):
            if link := (instance := self.held(request.lease_id, call)).link:
                await link.dispatch(request, origins.as_admitted(call, self._peers.server_id))
            elif telling := self._release(instance):
                await asyncio.wait(telling, timeout=SHARE_SECONDS)
        return registry_pb2.ReleaseLeaseResponse()

    async def discover_agents(
        self, request: registry_pb2.DiscoverAgentsRequest, call: Call
    ) -> registry_pb2.DiscoverAgentsResponse:
        seen = [each for each in self._directory.all_seen_by(call) if _matches(each, "", call)]
        scores: dict[str, float] = {}
        if request.query:
            start, by_name = page_position(request.page_token, 0), {e.card.name: e for e in seen}
            scores = await self._scores(seen, request.query, call)
            seen = [by_name[name] for name in scores]
        else:  # By name, so that an agent that comes or goes between pages moves no other.
            start, after = 0, page_position(request.page_token, "")
            seen = [each for each in seen if each.card.name > after]
        found = (
            self._view(each, call, request.omits_untrusted)
            for each in seen
            if (each.instances or request.include_down) and _matches(each, request.capability, call)
        )
        agents, more = fill_page(itertools.islice(found, start, None), request.page_size)
        for agent in agents if scores else ():
            agent.relevance_score = scores[agent.card.name]
        if not request.omits_untrusted:
            _mark_reader(agents, call)
        token = ""
        if more:
            token = page_token(start + len(agents) if request.query else agents[-1].card.name)
        return registry_pb2.DiscoverAgentsResponse(agents=agents, next_page_token=token)

    async def get_agent(
        self, request: registry_pb2.GetAgentRequest, call: Call
    ) -> registry_pb2.GetAgentResponse:
        deployment = self._directory.seen_by(call, request.name)
        if not (deployment and _matches(deployment, "", call)):
            raise NotFound(f"there is no agent {request.name!r}")
        _mark_reader([agent := self._view(deployment, call)], call)
        return registry_pb2.GetAgentResponse(agent=agent)

    async def delete_agent(
        self, request: registry_pb2.DeleteAgentRequest, call: Call
    ) -> registry_pb2.DeleteAgentResponse:
        self._directory.steered_by(call, request.name)  # So that a wrong name makes no lock.
        async with self._directory.locks[request.name]:
            # Again, since it may have been deleted and have joined again during the wait.
            steered = self._directory.steered_by(call, request.name)
            if not (down := [each for each in steered if not (each.instances or each.leaving)]):
                raise FailedPrecondition(f"agent {request.name!r} is running; shut it down first")
            for each in down:
                await self._caches.write(records.TOPIC, records.remove, each.id)
                self._directory.forget(each)
        await self._caches.announce()
        return registry_pb2.DeleteAgentResponse()

    async def erase_space(self, space: str) -> None:
        """Forgets the cards and configuration of the deployments that serve only this space."""
        for each in self._directory.all():
            if set(each.spaces.listed) == {space}:
                async with self._directory.locks[each.card.name]:
                    await self._caches.write(records.TOPIC, records.remove, each.id)
                    each.is_stored, each.config_json = False, ""
                    if not each.instances:
                        self._directory.forget(each)

    async def watch_agents(
        self, request: registry_pb2.WatchAgentsRequest, call: Call
    ) -> AsyncIterator[registry_pb2.WatchAgentsResponse]:
        # A dict as an ordered set: a slow reader costs at most one entry an agent.
        changed = dict.fromkeys(each.card.name for each in self._directory.all_seen_by(call))
        shown: dict[str, AgentInfo] = {}
        wake = asyncio.Event()

        def notice(name: str) -> None:
            changed[name] = None
            wake.set()

        self._directory.changed.add(notice)
        try:
            while True:
                while not changed:
                    wake.clear()
                    await wake.wait()
                del changed[name := next(iter(changed))]
                seen, agent = self._directory.seen_by(call, name), None
                is_wanted = seen and request.name in ("", name, *seen.card.services)
                if seen and is_wanted and _matches(seen, request.capability, call):
                    _mark_reader([agent := self._view(seen, call)], call)
                if agent and agent.instances:
                    if agent != shown.get(name):  # The change may have been in other spaces.
                        shown[name] = agent
                        yield registry_pb2.WatchAgentsResponse(agent=agent)
                elif shown.pop(name, None):
                    left = agent or AgentInfo(card=AgentCard(name=name))
                    yield registry_pb2.WatchAgentsResponse(agent=left)
        finally:
            self._directory.changed.discard(notice)

    def _view(self, deployment: Deployment, call: Call, omits_untrusted: bool = False) -> AgentInfo:
        # Only the server knows which deployment each of the caller's spaces gets.
        has_rival = any(
            each is not deployment and each.is_active and each.spaces.overlaps(call.identity.spaces)
            for each in self._directory.named(deployment.card.name)
        )
        agent = views.view(deployment, call.identity, self._allows_direct_calls and not has_rival)
        if omits_untrusted and agent.card.is_untrusted:
            agent.card.CopyFrom(views.without_text(agent.card))
        return agent

    async def _scores(self, seen: list[Deployment], query: str, call: Call) -> dict[str, float]:
        """Only what the caller may see counts, or a score would tell of the rest."""
        shown = [(each, views.visible_tools(call.identity, each.card)) for each in seen]
        key = tuple(
            (
                each.revision,
                len(tools) == len(each.card.tools) or tuple(tool.name for tool in tools),
            )
            for each, tools in shown
        )
        return await self._relevance.scores(
            call.space,
            query,
            key,
            lambda: {e.card.name: agent_passages(e.card, tools) for e, tools in shown},
        )

    def held(self, lease_id: str, call: Call) -> Instance:
        instance = self._leases.get(lease_id)
        if instance is None or not instance.is_behind(call):
            raise NotFound(f"lease {lease_id!r} has ended; register again")
        return instance

    async def drain_agents(self) -> None:
        """Ends each connection of an agent to this server once the agent has no work left."""
        by_peer: dict[Peer, list[Instance]] = {}
        for each in self._leases.values():
            if not each.link:
                by_peer.setdefault(each.peer, []).append(each)
        await asyncio.gather(*(self._drain_peer(*each) for each in by_peer.items()))

    async def _drain_peer(self, peer: Peer, instances: list[Instance]) -> None:
        recalls = []
        for each in instances:
            self._release(each)
            recalls += self.replicator.tell(each, cluster_pb2.INSTANCE_CHANGE_RECALL)
        await asyncio.gather(*recalls)
        await until(
            lambda: not any(self._recall_tasks(each) or each.open_calls for each in instances)
        )
        if isinstance(peer, Session):
            await peer.drain(NotDelivered.shutting_down())

    def dismiss(self, key_ids: set[str] | None = None) -> None:
        """Ends these keys' plain registrations, or all. The others end with their connections."""
        for peer, key_id in self._joining.items():
            if key_ids is None or key_id in key_ids:
                peer.close(Unavailable("the registration was ended before it was complete"))
        for each in list(self._leases.values()):
            if (
                each.is_plain
                and not each.link
                and (key_ids is None or each.identity.key_id in key_ids)
            ):
                each.peer.close(Unavailable(f"agent {each.card.name!r} has left"))
                self._end(each.info.id)

    def _release(self, instance: Instance) -> list[asyncio.Task[None]]:
        if instance not in instance.deployment.instances:
            return []
        instance.deployment.leaving.append(instance)
        self._leave(instance)
        return self.replicator.tell(instance, cluster_pb2.INSTANCE_CHANGE_LEAVE)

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
            self.replicator.tell(instance, _EXPIRE if instance.has_expired else _END)
            leaving = instance.deployment.leaving
            if instance in leaving:
                leaving.remove(instance)
            else:
                self._leave(instance)

    def _leave(self, instance: Instance) -> None:
        self._directory.remove(instance)
        _report(instance, "left")


def _matches(deployment: Deployment, capability: str, call: Call) -> bool:
    card = deployment.card
    has_it = not capability or capability.casefold() in map(str.casefold, card.capabilities)
    return has_it and views.may_see(call.identity, card)


def _mark_reader(agents: Sequence[AgentInfo], call: Call) -> None:
    if call.identity.task and any(each.card.is_untrusted for each in agents):
        call.identity.task.taint()


def _report(instance: Instance, change: str) -> None:
    transport = instance.info.wire
    is_routine = transport == "in-process" or instance.link  # Hosted ones come with every start.
    level = logging.DEBUG if is_routine else logging.INFO
    log.log(level, "agent %s %s (%s)", instance.card.name, change, transport)


def _compile_schemas(card: AgentCard) -> dict[str, ArgumentSchema]:
    if card.ByteSize() > MAX_PAGE_BYTES // 2:
        raise InvalidArgument(f"the card of {card.name} is over 2 MB; split the agent")
    check_schemas(card)
    if len({ArgumentSchema(each).tool.name for each in card.actions}) < len(card.actions):
        raise InvalidArgument(f"two actions of {card.name} have one name")
    schemas: dict[str, ArgumentSchema] = {}
    for tool in card.tools:
        if not tool.name.startswith(f"{card.name}.") or tool.name in schemas:
            raise InvalidArgument(
                f"tool {tool.name!r} must be unique and start with '{card.name}.'"
            )
        schemas[tool.name] = ArgumentSchema(tool)
    return schemas
