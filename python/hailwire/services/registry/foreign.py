"""Routes the protobuf services that agents bring, from the descriptors that they register."""

import functools
from typing import Any

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from hailwire.rpc.call import Call
from hailwire.rpc.errors import AlreadyExists, InvalidArgument
from hailwire.rpc.method import SERVED_BY_AGENTS, method_of, service_named
from hailwire.rpc.router import Router
from hailwire.services.registry.directory import Directory
from hailwire.services.registry.forwarding import Forwarder, absent
from hailwire.v1.registry_pb2 import AgentCard, RegisterAgentRequest


class ForeignServices:
    def __init__(self, directory: Directory, forwarder: Forwarder, router: Router) -> None:
        self._directory = directory
        self._forwarder = forwarder
        self._router = router
        self._owners: dict[str, str] = {}
        for entry in directory.entries.values():
            self._route(entry.card, entry.descriptors)
        directory.watchers.add(self._follow_deletion)

    async def prepare(self, request: RegisterAgentRequest, call: Call) -> None:
        card = request.card
        for name in card.services:
            is_reserved = name.startswith(("hailwire.", "grpc.")) or "." not in name
            if is_reserved and SERVED_BY_AGENTS.get(name) != card.name:
                raise InvalidArgument(f"service {name!r} must be in a package of your own")
            if (owner := self._owners.get(name, card.name)) != card.name:
                raise AlreadyExists(f"service {name} belongs to agent {owner!r}")
        self._route(card, request.descriptors)

    def _follow_deletion(self, name: str) -> None:
        if name not in self._directory.entries:
            self._route(AgentCard(name=name), b"")

    def _route(self, card: AgentCard, descriptors: bytes) -> None:
        services = [_describe(name, descriptors) for name in card.services]
        for name in [name for name, owner in self._owners.items() if owner == card.name]:
            del self._owners[name]
            self._router.remove(name)
        forward = functools.partial(self._forward, card.name)
        for service in services:
            self._owners[service.full_name] = card.name
            for method in map(method_of, service.methods):
                if not method.streams_requests:
                    self._router.add_method(method, forward)

    async def _forward(self, agent: str, request: Any, call: Call) -> Any:
        entry = self._directory.entry_or_blank(agent)
        instance = self._forwarder.choose(entry, call.method.service, call)
        if instance is None:
            raise absent(entry, call)
        return await self._forwarder.forward(instance, request, call)


@functools.lru_cache(maxsize=256)
def _describe(name: str, descriptors: bytes) -> ServiceDescriptor:
    try:
        return service_named(name)  # A hosted agent gets its messages as objects of these classes.
    except KeyError:
        pool: Any = DescriptorPool()
    try:
        for file in FileDescriptorSet.FromString(descriptors).file:
            pool.Add(file)
        service: ServiceDescriptor = pool.FindServiceByName(name)
    except (DecodeError, KeyError, TypeError) as error:
        raise InvalidArgument(f"the descriptors do not describe {name}: {error}") from None
    return service
