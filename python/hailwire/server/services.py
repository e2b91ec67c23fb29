"""Builds the services, and puts them behind the router."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from hailwire.cluster.caches import Caches
from hailwire.cluster.peers import Peers
from hailwire.gateways.addresses import Addresses
from hailwire.rpc.auth.key_derivation import Purpose, derive
from hailwire.rpc.call import Call, Handler, Middleware
from hailwire.rpc.concurrency.deadlines import DeadlineEnforcer
from hailwire.rpc.middleware import OpenCalls, check_messages, mask_internal_errors
from hailwire.rpc.router import Router
from hailwire.rpc.tracing_middleware import call_spans
from hailwire.search.embedders import Embedder
from hailwire.search.reranker import Reranker
from hailwire.server.audit import Audit
from hailwire.server.forwarding import Forwarding
from hailwire.server.full_disk import DiskLimit
from hailwire.server.overload import Overload
from hailwire.services.approvals.service import ApprovalService
from hailwire.services.bus.broker_guard import BrokerGuard
from hailwire.services.bus.merger import Merger
from hailwire.services.bus.pusher import Pusher
from hailwire.services.bus.service import BusService
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.services.bus.storage import EventStorage
from hailwire.services.bus.subscriptions import Subscriptions
from hailwire.services.control import ControlService
from hailwire.services.dreams.service import DreamService
from hailwire.services.files.service import FileService
from hailwire.services.forgetting.eraser import Eraser
from hailwire.services.forgetting.space_eraser import SpaceEraser
from hailwire.services.forgetting.task_owners import TaskOwners
from hailwire.services.inbox.service import InboxService
from hailwire.services.items.items import Items
from hailwire.services.keys.guard import Guard
from hailwire.services.keys.keyring import Keyring
from hailwire.services.keys.service import KeyService
from hailwire.services.memory.conversations import ConversationService
from hailwire.services.memory.feedback import FeedbackService
from hailwire.services.memory.graph import GraphService
from hailwire.services.memory.long_term import MemoryService
from hailwire.services.memory.rules import RuleService
from hailwire.services.memory.skills import SkillService
from hailwire.services.memory.working import WorkingMemoryService
from hailwire.services.metrics.activity import ActivityReader
from hailwire.services.metrics.history import History
from hailwire.services.metrics.meter import CallMeter
from hailwire.services.metrics.service import MetricsService
from hailwire.services.models.accounts import AccountService
from hailwire.services.models.providers import Providers
from hailwire.services.models.service import ModelService
from hailwire.services.pins import PinService
from hailwire.services.registry.agent_proxy import AgentProxy
from hailwire.services.registry.custom_services import CustomServices
from hailwire.services.registry.directory import Deployment, Directory
from hailwire.services.registry.records import load_agents
from hailwire.services.registry.relevance import Relevance
from hailwire.services.registry.service import RegistryService
from hailwire.services.retention import Retention
from hailwire.services.schedules.service import ScheduleService
from hailwire.services.spaces.service import SpaceService
from hailwire.services.tasks.calling_task import note_hosted_call
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.holder import EngineHolder
from hailwire.services.tasks.service import TaskService
from hailwire.services.tasks.worker_service import WorkerService
from hailwire.services.toolkit_state import ToolkitStateService
from hailwire.services.tools.service import ToolService
from hailwire.services.trust.policy import TrustPolicy
from hailwire.settings import Settings, seconds_in
from hailwire.store.store import Store


@dataclass(frozen=True)
class Services:
    router: Router
    serve_link: Handler
    forwarding: Forwarding
    bus: BusService
    open_calls: OpenCalls
    events: EventStorage
    broker_guard: BrokerGuard
    subscriptions: Subscriptions
    pusher: Pusher
    merger: Merger
    tasks: EngineHolder
    directory: Directory
    items: Items
    eraser: Eraser
    space_eraser: SpaceEraser
    schedules: ScheduleService
    inbox: InboxService
    registry: RegistryService
    files: FileService
    history: History
    retention: Retention


async def build_services(
    settings: Settings,
    store: Store,
    peers: Peers,
    caches: Caches,
    keyring: Keyring,
    embedder: Embedder | None,
    reranker: Reranker | None,
    providers: Providers,
    addresses: Addresses,
    middleware: Sequence[Middleware],
    gates: Sequence[Middleware],
) -> Services:
    """`gates` stand before the checks of a call, and `middleware` after them."""
    open_calls = OpenCalls("the server")
    guard = Guard(keyring, open_calls, peers.server_id)
    checks = [
        mask_internal_errors,
        *gates,
        guard.admit,
        *call_spans(runs_tools=False),  # Only a caller with a key may add to a trace.
        open_calls.track,
        DeadlineEnforcer().enforce,
        Overload(settings).admit,
        DiskLimit(store.disk).admit,
        check_messages,
    ]
    audit, meter = Audit(), CallMeter()
    observers: list[Middleware] = [meter.count, audit.record]
    forwarding, chain = Forwarding(peers), [*observers, *checks, *middleware]
    router = Router(
        [forwarding.route_delegated, *chain, forwarding.route] if peers.is_shared else chain
    )
    # For the calls that another server has checked.
    admitted = Router(
        [
            mask_internal_errors,
            *gates,
            forwarding.require_coordinator,
            guard.admit_forwarded,
            open_calls.track,
            DeadlineEnforcer().enforce,
        ]
    )
    allows_direct_calls = not middleware  # They would go past it.
    directory = Directory(await store.read(load_agents))
    agent_proxy = AgentProxy(guard, note_hosted_call)

    subscriptions, queues = Subscriptions(store), SqlQueues(store, settings.max_queued_events)
    events = EventStorage(queues, keyring, settings)
    bus = BusService(store, router, guard, directory, subscriptions, events)
    control = ControlService(caches, directory)
    foreign = CustomServices(directory, agent_proxy, router)
    preparations = [foreign.prepare, bus.prepare, control.prepare]

    def wait_for_rate(deployment: Deployment, tool: str, call: Call) -> Awaitable[None]:
        """Refers ahead to `tasks`, since the engine calls tools and also counts their rates."""
        return tasks.api.wait_for_rate(deployment, tool, call)

    accounts, pins = AccountService(settings, providers), PinService(store, directory)
    relevance = Relevance(embedder)
    tools = ToolService(
        directory,
        agent_proxy,
        router,
        accounts.unusable_tools,
        relevance,
        wait_for_rate,
        pins.outage_of,
    )
    approvals = ApprovalService(store)
    policy = TrustPolicy(store, keyring, tools, approvals, router)
    inbox = InboxService(store, peers, bus)
    tasks = EngineHolder(
        lambda: Engine(
            store, keyring, guard, directory, tools, router, policy, peers, inbox.note_entries
        ),
        peers,
    )
    registry = RegistryService(
        store,
        peers,
        caches,
        directory,
        settings,
        preparations,
        relevance,
        tasks.drain_instance,
        allows_direct_calls,
    )
    guard.access_lost.add(registry.dismiss)

    index_bytes = int(settings.index_megabytes * 2**20)
    items = Items(store, caches, peers, index_bytes, embedder, reranker)

    task_service = TaskService(
        tasks, store, peers, settings.max_queued_tasks, lambda: addresses.http_url
    )

    schedules = ScheduleService(store, peers, keyring, tasks, tools)
    files = FileService(store, int(settings.file_quota_gigabytes * 2**30))
    models = ModelService(settings, store, providers)

    toolkit_state = ToolkitStateService(store, keyring.data_key)
    history = History(store)
    other_erasers: list[Callable[[str], Awaitable[None]]] = [
        toolkit_state.erase_space,
        registry.erase_space,
        pins.erase_space,
        bus.erase_space,
        schedules.erase_space,
        history.erase_space,
    ]
    erasure_key = derive(keyring.data_key, Purpose.ERASURES)
    owners = TaskOwners(items, peers, tasks)
    eraser = Eraser(items, peers, tasks, owners, erasure_key)
    space_eraser = SpaceEraser(items, peers, owners, queues, other_erasers)

    def method_grants() -> list[str]:
        return [method.grant for method in router.methods.values() if method.grant]

    for service in (
        bus,
        control,
        KeyService(store, keyring, method_grants, settings.pass_seconds, allows_direct_calls),
        MemoryService(items, eraser),
        WorkingMemoryService(items, settings.working_memory_entries),
        ConversationService(items, eraser),
        GraphService(items, settings.graph_hops, settings.graph_triples),
        SkillService(items, directory),
        RuleService(items),
        SpaceService(items, space_eraser, schedules.follow_zone),
        schedules,
        inbox,
        DreamService(items),
        FeedbackService(items, task_service),
        approvals,
        pins,
        toolkit_state,
        models,
        accounts,
        MetricsService(
            settings,
            meter,
            ActivityReader(store),
            tasks,
            peers,
            forwarding.counts,
            models.token_counts,
            models.costs,
        ),
        files,
        registry,
        tools,
        task_service,
        WorkerService(tasks, registry, peers),
    ):
        for each in (router, admitted) if peers.is_shared else (router,):
            each.add(type(service).__name__, service)
    audit.note_tools(router.methods.values())
    pusher = Pusher(store, directory, events)
    return Services(
        router,
        forwarding.serving(router, admitted, registry.replicator.call_agent),
        forwarding,
        bus,
        open_calls,
        events,
        BrokerGuard(store, events, settings),
        subscriptions,
        pusher,
        Merger(directory, subscriptions, events),
        tasks,
        directory,
        items,
        eraser,
        space_eraser,
        schedules,
        inbox,
        registry,
        files,
        history,
        Retention(peers, store, seconds_in(age) if (age := settings.task_retention) else None),
    )
