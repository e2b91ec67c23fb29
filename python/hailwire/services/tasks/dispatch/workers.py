"""A process that runs tasks, and its claims on them."""

import asyncio
import functools
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from hailwire.services.registry.directory import Instance
from hailwire.services.tasks.live_task import LiveTask
from hailwire.v1.worker_pb2 import ClaimTasksRequest, Notice


@dataclass(eq=False)
class Worker:
    instance: Instance
    offer: ClaimTasksRequest
    claims: dict[str, "Claim"] = field(default_factory=dict)
    kept: OrderedDict[str, "KeptClaim"] = field(default_factory=OrderedDict)
    """By claim id, the longest idle first."""
    loading_count: int = 0
    poison_task_id: str = ""
    notices: deque[Notice] = field(default_factory=deque)
    has_notices: asyncio.Event = field(default_factory=asyncio.Event)

    @functools.cached_property
    def deposit(self) -> int:
        """The tries that a claim counts in advance, and gets back when it ends.

        A task can kill the server that hosts it, and then nobody is left to count the try.
        Any other task is not to blame for its server's end.
        """
        return int(self.instance.is_hosted and not self.instance.link)

    def tell(self, notice: Notice) -> None:
        self.notices.append(notice)
        self.has_notices.set()


@dataclass(slots=True, eq=False)
class Claim:
    id: str
    task: LiveTask
    worker: Worker
    acting_for: str
    deposit: int
    """Its worker's, or 1 once the task has called into a server that it may have killed before."""
    has_called_hosted_agent: bool = False
    is_asked_back: bool = False
    may_be_kept: bool = True
    burst_count: int = 0
    """The waits that its handler has begun since it last took a result."""


@dataclass(slots=True, eq=False)
class KeptClaim:
    """The claim of a parked task whose handler is still in its worker's memory."""

    id: str
    task_id: str
    partition: int
    worker: Worker
    is_stalled: bool
    """Its replay is stuck, so it is of use again only if its worker asks for it."""
