"""Builds the services, and puts them behind the router."""

from collections.abc import Sequence
from dataclasses import dataclass

from hailwire.rpc.call import Middleware
from hailwire.rpc.deadlines import TimeLimits
from hailwire.rpc.middleware import OpenCalls, check_messages, hide_faults
from hailwire.rpc.router import Router
from hailwire.services.bus.pushing import Pusher
from hailwire.services.bus.service import BusService
from hailwire.services.bus.sql_queues import SqlQueues
from hailwire.services.bus.storage import EventStorage
from hailwire.services.bus.subscriptions import Subscriptions
from hailwire.services.control import ControlService
from hailwire.services.files.service import FileService
from hailwire.services.keys.guard import Guard
from hailwire.services.keys.keyring import Keyring
from hailwire.services.keys.service import KeyService
from hailwire.services.memory.service import MemoryService
from hailwire.services.registry.directory import Directory
from hailwire.services.registry.foreign import ForeignServices
from hailwire.services.registry.forwarding import Forwarder
from hailwire.services.registry.records import load_agents
from hailwire.services.registry.service import RegistryService
from hailwire.services.tasks.engine import Engine, EngineHolder
from hailwire.services.tasks.service import TaskService
from hailwire.services.tasks.worker_service import WorkerService
from hailwire.services.tools.service import ToolService
from hailwire.settings import Settings
from hailwire.store.store import Store


@dataclass(frozen=True)
class Services:
    router: Router
    open_calls: OpenCalls
    events: EventStorage
    pusher: Pusher
    tasks: EngineHolder
    directory: Directory


async def build_services(
    settings: Settings, store: Store, keyring: Keyring, middleware: Sequence[Middleware]
) -> Services:
    open_calls = OpenCalls("the server")
    guard = Guard(keyring, open_calls)
    checks = [hide_faults, guard.admit, open_calls.track, check_messages, TimeLimits().enforce]
    router = Router([*checks, *middleware])
    directory, forwarder = Directory(await store.read(load_agents)), Forwarder(guard)

    subscriptions, queues = Subscriptions(store), SqlQueues(store, settings.max_queued_events)
    await subscriptions.load()
    await queues.recover()
    events = EventStorage(queues, bytes(keyring.server_key), settings)
    events.report_moves(subscriptions.by_name.values())
    bus = BusService(store, router, guard, directory, subscriptions, events)
    control = ControlService(store, directory)
    foreign = ForeignServices(directory, forwarder, router)
    preparations = [foreign.prepare, bus.prepare, control.prepare]

    registry = RegistryService(store, directory, settings.lease_seconds, preparations)
    tools = ToolService(directory, forwarder, router)
    tasks = EngineHolder(lambda: Engine(store, keyring, guard, directory, tools, router))

    def method_grants() -> list[str]:
        return [method.grant for method in router.methods.values() if method.grant]

    for service in (
        bus,
        control,
        KeyService(store, keyring, guard, method_grants, settings.pass_seconds),
        MemoryService(store),
        FileService(store),
        registry,
        tools,
        TaskService(tasks, store, directory),
        WorkerService(tasks, registry),
    ):
        router.add(type(service).__name__, service)
    return Services(router, open_calls, events, Pusher(store, directory, events), tasks, directory)
