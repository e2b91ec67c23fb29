"""A server's way to whichever server leads. Calls wait on it while the lead changes hands."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from hailwire.bus.calling import MAX_OPEN_CALLS
from hailwire.gateways.addresses import Addresses
from hailwire.gateways.relay.arrivals import READ_INPUT, finishes_work, paired
from hailwire.rpc.bell import Bell
from hailwire.rpc.call import SPACE_HEADER, Call, Peer, secret_in
from hailwire.rpc.connection import Dial
from hailwire.rpc.errors import Cancelled, NotDelivered, ResourceExhausted
from hailwire.rpc.middleware import hide_faults
from hailwire.rpc.polling import until
from hailwire.rpc.router import Router
from hailwire.rpc.shares import Shares
from hailwire.rpc.urgent import URGENT_PATHS
from hailwire.v1.relay_pb2 import Arrival, ReadInputRequest, ReadInputResponse

HANDOVER_SECONDS = 10
LAST_REPLY_SECONDS = 1
MAX_RELAYED_CALLS = MAX_OPEN_CALLS - 500  # The link has room left for the server's own.
MAX_RELAYED_BYTES = 256 * 2**20
KEY_GREED = 64  # One key may fill nearly all of the link, as a burst does.
RETRY_SECONDS = 1

Result = TypeVar("Result")


@dataclass
class Route:
    peer: Peer
    """It serves `RelayService`."""
    own_key: str
    local_dial: Dial | None = None
    """Set if this server is the leader."""
    open_count: int = 0


@dataclass(eq=False)
class Passage:
    """A call on its way through."""

    rest: AsyncIterator[bytes] | None
    is_stream: bool
    """Once that is known. A drain waits only for the others."""
    reader: "asyncio.Task[None] | None" = None


class Line:
    def __init__(self, addresses: Addresses) -> None:
        self._addresses = addresses
        self._route: Route | None = None
        self._fault = ""
        self._changed = Bell()
        self._ids = itertools.count(1)
        self._passages: dict[int, Passage] = {}
        self._open_bytes = 0
        self._shares = Shares(KEY_GREED)
        self._is_draining = False
        self.takes_connections = True
        router = Router([hide_faults])
        router.add_method(READ_INPUT, self._read_input)
        self.serve = router.dispatch

    @property
    def route(self) -> Route | None:
        return self._route if self._route and not self._route.peer.closed.done() else None

    def connect(self, route: Route) -> None:
        self._route, self._fault = route, ""
        self._changed.ring()

    async def disconnect(self) -> None:
        """A call that the link's end cut off might have run, so those on their way get a moment."""
        if route := self.route:
            self._route = None
            await until(lambda: not route.open_count, LAST_REPLY_SECONDS)

    def report(self, fault: str) -> None:
        """Says why no leader is to be expected soon, so that calls fail at once; or nothing."""
        self._fault = fault
        self._changed.ring()

    async def through(self, attempt: Callable[[Route], Awaitable[Result]]) -> Result:
        """If a leader on its way out refuses the attempt, it is made again with the next."""
        deadline = time.monotonic() + HANDOVER_SECONDS
        while True:
            route = self.route or await self._next_route(deadline)
            try:
                route.open_count += 1
                try:
                    return await attempt(route)
                finally:
                    route.open_count -= 1
            except NotDelivered:
                await asyncio.wait([route.peer.closed], timeout=deadline - time.monotonic())
                if not route.peer.closed.done():
                    raise

    @contextmanager
    def passing(
        self, arrival: Arrival, passage: Passage, is_hosted: bool = False
    ) -> Iterator[None]:
        """Admits a call, and completes its arrival."""
        if self._is_draining and not (is_hosted or finishes_work(arrival)):
            raise leaving()
        size_bytes = len(arrival.input)
        sender = _sender_of(arrival)
        if not self._has_room(arrival, sender, is_hosted):
            raise ResourceExhausted.for_now("too many calls are open on this server", RETRY_SECONDS)
        passage_id = next(self._ids)
        arrival.input_id = passage_id if passage.rest else 0
        arrival.http_url = self._addresses.http_url
        arrival.grpc_address = self._addresses.grpc_address
        self._passages[passage_id] = passage
        self._open_bytes += size_bytes
        self._shares.take(*sender)
        try:
            yield
        finally:
            del self._passages[passage_id]
            self._open_bytes -= size_bytes
            self._shares.give_back(*sender)
            if passage.reader:
                passage.reader.cancel()

    async def drain(self) -> None:
        """Refuses new calls, and waits until only streams are left."""
        self._is_draining = True
        await until(lambda: all(each.is_stream for each in self._passages.values()))

    def _has_room(self, arrival: Arrival, sender: tuple[str, str], is_hosted: bool) -> bool:
        """No key has been checked yet, so even what claims to be urgent keeps to the cap."""
        if is_hosted:
            return True
        if len(self._passages) >= MAX_RELAYED_CALLS or self._open_bytes > MAX_RELAYED_BYTES:
            return False
        return (
            self._shares.has_room(*sender, MAX_RELAYED_CALLS)
            or arrival.path in URGENT_PATHS
            or finishes_work(arrival)
        )

    async def _next_route(self, deadline: float) -> Route:
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                while not (self.route or self._fault):
                    await self._changed.next.wait()
        if not (route := self.route):
            raise NotDelivered(self._fault or "no server is ready to lead yet")
        return route

    async def _read_input(self, request: ReadInputRequest, call: Call) -> None:
        passage = self._passages.get(request.input_id)
        if not (passage and passage.rest):
            raise Cancelled("the call has ended")
        passage.reader = asyncio.current_task()
        try:
            async for part in passage.rest:
                await call.send(ReadInputResponse(input=part))
        finally:
            passage.reader = None


def _sender_of(arrival: Arrival) -> tuple[str, str]:
    """The key and the space, as they were presented."""
    headers = {
        name.decode("latin-1"): value.decode("latin-1") for name, value in paired(arrival.headers)
    }
    return secret_in(headers), headers.get(SPACE_HEADER, "")


def leaving() -> NotDelivered:
    return NotDelivered("the server is shutting down")
