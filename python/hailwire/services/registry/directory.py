"""The agents that the server knows, and their live processes."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from hailwire.rpc.arguments import ArgumentSchema
from hailwire.rpc.authority import Identity
from hailwire.rpc.call import Peer
from hailwire.search.analysis import analyse
from hailwire.search.index import Index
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


@dataclass(slots=True)
class Entry:
    card: AgentCard
    instances: list[Instance] = field(default_factory=list)


class Directory:
    def __init__(self, cards: Iterable[AgentCard]) -> None:
        self.entries: dict[str, Entry] = {}
        self.watchers: set[Callable[[str], None]] = set()
        self._index = Index()
        for card in cards:
            self._describe(card)

    def add(self, instance: Instance) -> None:
        self._describe(instance.card).instances.append(instance)
        self._announce(instance.card.name)

    def remove(self, instance: Instance) -> None:
        instances = self.entries[instance.card.name].instances
        instances.remove(instance)
        if instances:  # After a rollback, the card that left is no longer the one in service.
            self._describe(max(instances, key=lambda each: each.info.id).card)
        self._announce(instance.card.name)

    def rank(self, query: str) -> list[str]:
        return [name for name, _ in self._index.search(analyse(query), len(self.entries))]

    def view(self, name: str, viewer: Identity) -> AgentInfo | None:
        """The agent as far as this key may see it."""
        entry = self.entries[name]
        runs_it = f"agent:{name}" in viewer.grants
        if not (runs_it or viewer.grants.touches(f"tool:{name}.")):
            return None
        instances = sorted((each.info for each in entry.instances), key=lambda info: info.id)
        info = AgentInfo(card=entry.card, instances=instances)
        if not runs_it:
            del info.card.tools[:]
            tools = entry.card.tools
            info.card.tools.extend(each for each in tools if f"tool:{each.name}" in viewer.grants)
        return info

    def _describe(self, card: AgentCard) -> Entry:
        entry = self.entries.setdefault(card.name, Entry(AgentCard()))
        if entry.card != card:
            entry.card = card
            texts = [card.name, card.description, *card.capabilities]
            texts += [f"{tool.name} {tool.description}" for tool in card.tools]
            self._index.put(card.name, analyse(" ".join(texts).replace("_", " ").replace(".", " ")))
        return entry

    def _announce(self, name: str) -> None:
        for watcher in self.watchers:
            watcher(name)
