"""Which task runs next. It holds a small entry per task, and is rebuilt from SQL at each start."""

import heapq
import itertools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hailwire.cluster.partitions import Partitions
from hailwire.rpc.concurrency.fair_quota import FairQuota
from hailwire.services.tasks.storage.records import partition_in
from hailwire.v1.task_pb2 import Task
from hailwire.v1.task_record_pb2 import TaskRecord

POISON_TRIES = 2
MICROS_PER_PRIORITY = 10 * 60 * 10**6


@dataclass(slots=True, eq=False)
class QueueEntry:
    task_id: str
    agent: str
    key_id: str
    space: str
    deployment_id: str
    conversation_id: str
    priority: int
    partition: int
    ready_micros: int
    is_poison: bool
    """Its workers keep dying. A worker takes one such at a time, so that the guilty fail alone."""
    is_void: bool = False
    rank_micros: int = 0


Lane = tuple[str, str]
"""A space, and the id of a deployment."""
Lanes = OrderedDict[Lane, list[tuple[int, int, QueueEntry]]]
"""One key's entries for one agent, in heaps by rank."""


def rank_micros(since_micros: int, priority: int) -> int:
    """The least goes first. Priority is a head start, so whatever waits long enough outranks it."""
    return since_micros - priority * MICROS_PER_PRIORITY


def _is_poison(record: TaskRecord) -> bool:
    return record.try_count + record.silence_count >= POISON_TRIES


class TaskQueue:
    def __init__(self, partitions: Partitions) -> None:
        self._partitions = partitions
        self._paused: list[QueueEntry] = []
        """Those whose turn came while their partitions were moving."""
        self._entries: dict[str, QueueEntry] = {}
        self._lanes: defaultdict[tuple[str, bool], OrderedDict[str, Lanes]] = defaultdict(
            OrderedDict
        )
        self._turns: dict[tuple[str, str], deque[QueueEntry]] = {}
        """For each conversation, the first has the turn."""
        self.shares = FairQuota()
        self._latest_micros = 0
        self._tie_breakers = itertools.count()

    @property
    def entry_count(self) -> int:
        """A running task keeps its entry."""
        return len(self._entries)

    def last_ready_micros(self, task: Task) -> int:
        """Of the last task that is queued in its conversation."""
        turns = self._turns.get((task.space, task.conversation_id))
        return turns[-1].ready_micros if turns else 0

    def add(self, record: TaskRecord) -> None:
        """A task that is restarting only keeps its conversation's turn, for its successor."""
        task = record.task
        conversation_id = "" if task.parent_id else task.conversation_id
        entry = self._entries[task.id] = QueueEntry(
            task.id,
            task.agent,
            task.caller_id,
            task.space,
            task.deployment_id,
            conversation_id,
            task.priority,
            partition_in(record),
            record.ready_micros,
            _is_poison(record),
        )
        self.shares.take(entry.key_id, entry.space)
        self._latest_micros = max(self._latest_micros, record.ready_micros)
        if conversation_id:
            turns = self._turns.setdefault((task.space, conversation_id), deque())
            goes_on = turns and turns[0].task_id == task.previous_id
            turns.insert(1 if goes_on else len(turns), entry)
            if len(turns) > 1:
                return
        if not record.pending_end.is_restart:
            self._join(entry)

    def put_back(self, record: TaskRecord) -> None:
        """It keeps its turn and its rank."""
        self.put_back_id(record.task.id, _is_poison(record))

    def put_back_id(self, task_id: str, is_poison: bool) -> None:
        if entry := self._entries.get(task_id):
            entry.is_poison = is_poison
            self._push(entry)

    def remove(self, task_id: str) -> str | None:
        """Gives the agent of the task whose turn has now come, if any."""
        if not (entry := self._entries.pop(task_id, None)):
            return None
        entry.is_void = True
        self.shares.give_back(entry.key_id, entry.space)
        conversation = entry.space, entry.conversation_id
        turns = self._turns.get(conversation)
        if not turns or turns[0] is not entry:
            return None
        while turns and turns[0].is_void:
            turns.popleft()
        if not turns:
            del self._turns[conversation]
            return None
        self._join(turns[0])
        return turns[0].agent

    def take(
        self, agent: str, accepts: Callable[[str, str], bool], is_poison: bool
    ) -> QueueEntry | None:
        """The keys take turns, and so do the spaces of each."""
        by_key = self._lanes.get((agent, is_poison))
        while by_key and (turn := _next_turn(by_key, accepts)):
            key_id, lane = turn
            lanes = by_key[key_id]
            entry = heapq.heappop(lanes[lane])[-1]
            _send_back(lanes, lane)
            _send_back(by_key, key_id)
            if entry.is_void:
                continue
            if entry.partition not in self._partitions.outgoing:
                return entry
            self._paused.append(entry)
        return None

    def count(
        self, agent: str, accepts: Callable[[str, str], bool], is_poison: bool, most: int
    ) -> int:
        """Of the entries that `take` would look at, up to `most`."""
        found = 0
        for lanes in self._lanes.get((agent, is_poison), OrderedDict()).values():
            for lane, entries in lanes.items():
                if accepts(*lane) and (found := found + len(entries)) >= most:
                    return most
        return found

    def resume(self) -> set[str]:
        """Takes back the entries of partitions that stay after all, and gives their agents."""
        staying = [e for e in self._paused if e.partition not in self._partitions.outgoing]
        self._paused = [e for e in self._paused if e.partition in self._partitions.outgoing]
        for entry in staying:
            self._push(entry)
        return {each.agent for each in staying}

    def drop(self, partitions: set[int]) -> None:
        for entry in [each for each in self._entries.values() if each.partition in partitions]:
            self.remove(entry.task_id)

    def _join(self, entry: QueueEntry) -> None:
        self._latest_micros += 1
        entry.rank_micros = rank_micros(self._latest_micros, entry.priority)
        self._push(entry)

    def _push(self, entry: QueueEntry) -> None:
        lanes = self._lanes[entry.agent, entry.is_poison].setdefault(entry.key_id, Lanes())
        lane = lanes.setdefault((entry.space, entry.deployment_id), [])
        heapq.heappush(lane, (entry.rank_micros, next(self._tie_breakers), entry))


def _next_turn(
    by_key: OrderedDict[str, Lanes], accepts: Callable[[str, str], bool]
) -> tuple[str, Lane] | None:
    waiting = ((key_id, lane) for key_id, lanes in by_key.items() for lane in lanes)
    return next((each for each in waiting if accepts(*each[1])), None)


def _send_back(rotation: OrderedDict[Any, Any], name: object) -> None:
    if rotation[name]:
        rotation.move_to_end(name)
    else:
        del rotation[name]
