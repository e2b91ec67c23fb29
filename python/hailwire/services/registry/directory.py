"""The agents that the server knows, and their live processes."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hailwire.bus.brokers.names import queue_name
from hailwire.bus.consumer import Consumer, Sink
from hailwire.rpc.arguments import ArgumentSchema
from hailwire.rpc.authority import Identity, Patterns
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.ids import new_id
from hailwire.search.ranking import Texts
from hailwire.services.registry.plain_peer import PlainPeer
from hailwire.v1.bus_pb2 import Subscription
from hailwire.v1.registry_pb2 import AgentCard, AgentInfo, AgentInstance


@dataclass(slots=True, eq=False)
class Instance:
    info: AgentInstance
    card: AgentCard
    schemas: dict[str, ArgumentSchema]
    identity: Identity
    peer: Peer
    expiry: asyncio.TimerHandle | None = None
    open_calls: int = 0
    has_expired: bool = False
    sink: Sink | None = None
    consumers: list[Consumer] = field(default_factory=list)

    @property
    def is_plain(self) -> bool:
        return isinstance(self.peer, PlainPeer)

    def is_behind(self, call: Call) -> bool:
        if self.is_plain:
            return call.identity.key_id == self.identity.key_id and not call.acting_for
        return call.peer is self.peer

    def can_serve(self, tool_or_service: str, space: str) -> bool:
        is_offered = tool_or_service in self.schemas or tool_or_service in self.card.services
        return is_offered and space in self.identity.spaces


@dataclass(slots=True)
class Entry:
    card: AgentCard
    spaces: Patterns = field(default=Patterns(()))
    """Of the process that brought the card."""
    descriptors: bytes = b""
    paused: bool = False
    config_json: str = ""
    instances: list[Instance] = field(default_factory=list)
    leaving: list[Instance] = field(default_factory=list)
    """Those that are draining. Calls in flight may still need them."""


class Directory:
    def __init__(self, known: Iterable[Entry], allows_direct_calls: bool) -> None:
        self._allows_direct_calls = allows_direct_calls
        self.entries = {entry.card.name: entry for entry in known}
        self.locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Held while an agent joins or is steered, so that no new process misses a change."""
        self.watchers: set[Callable[[str], None]] = set()
        self._texts: Texts | None = None
        self.revision = new_id()
        """Changes whenever an agent does."""

    def add(self, instance: Instance) -> None:
        self._describe(instance).instances.append(instance)
        self.announce(instance.card.name)

    def remove(self, instance: Instance) -> None:
        instances = self.entries[instance.card.name].instances
        instances.remove(instance)
        if instances:  # After a rollback, the card that left is no longer the one in service.
            self._describe(max(instances, key=lambda each: each.info.id))
        self.announce(instance.card.name)

    def forget(self, name: str) -> None:
        self.entries.pop(name, None)
        self._texts = None
        self.announce(name)

    def entry_or_blank(self, name: str) -> Entry:
        return self.entries.get(name) or Entry(AgentCard(name=name))

    def readers(self, subscription: Subscription) -> list[Instance]:
        """The live processes that take its events."""
        return [
            each
            for each in self.entry_or_blank(subscription.agent).instances
            if each.card.subscriptions
            and queue_name(subscription.agent, each.identity.spaces.listed) == subscription.name
        ]

    def rank(self, query: str) -> list[str]:
        if self._texts is None:
            self._texts = Texts({name: _text_of(each.card) for name, each in self.entries.items()})
        return self._texts.rank(query)

    def view(self, name: str, viewer: Identity) -> AgentInfo | None:
        """The agent as far as this key may see it."""
        entry = self.entries[name]
        grants, card = viewer.grants, entry.card
        sees_all = f"agent:{name}" in grants or f"control:{name}" in grants
        prefixes = [f"tool:{name}.", *(f"service:{each}/" for each in card.services)]
        if not (sees_all or f"task:{name}" in grants or any(map(grants.touches, prefixes))):
            return None
        near = [each for each in entry.instances if each.identity.spaces.overlaps(viewer.spaces)]
        near.sort(key=lambda each: each.info.id)
        if not (sees_all or entry.spaces.overlaps(viewer.spaces)):
            if not near:
                return None
            card = near[-1].card
        info = AgentInfo(card=card, paused=entry.paused)
        for instance in near:
            info.instances.append(instance.info)
            # Only the server knows what a process with another card can do.
            if instance.card != card or not self._allows_direct_calls:
                info.instances[-1].ClearField("address")
        if not sees_all:
            del info.card.tools[:]
            info.card.tools.extend(each for each in card.tools if f"tool:{each.name}" in grants)
        return info

    def _describe(self, instance: Instance) -> Entry:
        card = instance.card
        entry = self.entries.setdefault(card.name, Entry(AgentCard()))
        entry.spaces = instance.identity.spaces
        if entry.card != card:
            entry.card, self._texts = card, None
        return entry

    def announce(self, name: str) -> None:
        self.revision = new_id()
        for watcher in self.watchers:
            watcher(name)


def _text_of(card: AgentCard) -> str:
    offers = [f"{each.name} {each.description}" for each in card.tools]
    offers += [f"{each.name} {each.description}" for each in card.handlers]
    return " ".join([card.name, card.description, *card.capabilities, *offers])
