"""Gives each server an equal share of the partitions, as servers join, leave and die."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Protocol

from hailwire.cluster import membership
from hailwire.cluster.caches import Caches
from hailwire.cluster.links import Links
from hailwire.cluster.membership import Member, Phase
from hailwire.cluster.partitions import ALL_PARTITIONS, COORDINATOR, PARTITION_COUNT
from hailwire.cluster.peers import RETRY_SECONDS, Peers
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.errors import Unavailable
from hailwire.settings import Settings, SetupError
from hailwire.store import locks
from hailwire.store.store import Store

MAX_POLL_SECONDS = 1
# After a partition has stayed busy for a whole drain time, and so has not moved.
REST_SECONDS = 60

log = logging.getLogger(__name__)


class PartitionHost(Protocol):
    async def take(self, partitions: set[int]) -> None:
        """Reads their state, and adds them to those that are owned."""

    def drain_outgoing(self) -> None:
        """Asks the workers to give back their claims in `Partitions.outgoing`."""

    def resume_staying(self) -> None:
        """Resumes the work that was paused in partitions that are no longer outgoing."""

    def busy_partitions(self) -> set[int]:
        """The partitions that have a claim or a tool call in flight."""

    async def drop(self, partitions: set[int]) -> None:
        """Cuts off what is left of their work, and returns once it can write nothing more."""


class Balancer:
    def __init__(
        self,
        store: Store,
        peers: Peers,
        links: Links,
        caches: Caches,
        settings: Settings,
        host: PartitionHost,
        coordinate: Callable[[], Awaitable[None]],
    ) -> None:
        self._store, self._peers, self._links, self._caches = store, peers, links, caches
        self._host, self._coordinate = host, coordinate
        self._partitions = peers.partitions
        self._drain_seconds = settings.drain_seconds
        self.poll_seconds = min(MAX_POLL_SECONDS, settings.lease_seconds / 5)
        self._phase = Phase.LINKING
        self._locked: set[int] = set()
        self._moves_until = self._rests_until = 0.0
        self._is_settled = False
        self._rebalancing = asyncio.Lock()
        self._unlinked_since: dict[str, float] = {}
        self._earlier: list[Member] = []
        self._background = BackgroundTasks()

    @property
    def problem(self) -> str:
        """Why a server has been out of reach for longer than it takes to be expelled."""
        limit = time.monotonic() - self._peers.handover_seconds
        for server_id, since in self._unlinked_since.items():
            if since < limit:
                return self._links.problem(server_id) or "another server has not connected"
        return ""

    async def join(self) -> None:
        """Links to the others first, so that a server that cannot do so is given no work."""
        while True:
            await self._rebalance()
            if all(each.id in self._links.greeted for each in self._earlier):
                break
            if problem := self.problem:
                raise SetupError(f"{problem}; give each server a --peer that the others can reach")
            await asyncio.sleep(RETRY_SECONDS)
        await self._caches.catch_up()
        await self._enter(Phase.SERVING)

    async def run(self, on_working: Callable[[], None]) -> None:
        while True:
            await self._rebalance()
            on_working()
            await asyncio.sleep(RETRY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.poll_seconds if self._is_settled else 0):
                    await self._peers.wants_rebalance.wait()

    async def leave(self, grace_seconds: float) -> None:
        """Hands each partition over as soon as it is idle, and the rest when the time is up."""
        self._moves_until = time.monotonic() + grace_seconds
        self._peers.is_leaving = True
        await self._enter(Phase.LEAVING)
        while self._locked - {COORDINATOR}:
            await asyncio.sleep(RETRY_SECONDS)
            await self._rebalance()

    async def close(self) -> None:
        await self._background.cancel()
        await self._links.close()

    async def _enter(self, phase: Phase) -> None:
        await self._store.write(membership.set_phase, self._peers.server_id, phase)
        self._phase = phase
        await self._rebalance()
        self._ask_others_to_rebalance()

    async def _rebalance(self) -> None:
        async with self._rebalancing:
            self._peers.wants_rebalance.clear()
            own, members = await self._read_members()
            if self._phase.has_started:
                # A move waits for commits, and those may wait for a lock of a frozen server.
                reading = self._background.start(self._keep_reading_members())
                try:
                    await self._adjust_share(own, members)
                finally:
                    reading.cancel()

    async def _keep_reading_members(self) -> None:
        while True:
            await asyncio.sleep(self.poll_seconds)
            await self._read_members()

    async def _read_members(self) -> tuple[Member, list[Member]]:
        members = await self._store.run_urgently(membership.find_members)
        own = next((each for each in members if each.id == self._peers.server_id), None)
        if own is None:
            raise Unavailable("the server has lost its connection to the database")
        others = [each for each in members if each is not own]
        if await _expel_lapsed(self._store, others):
            self._peers.wants_rebalance.set()
        self._update_links(own, others)
        return own, members

    def _update_links(self, own: Member, others: Sequence[Member]) -> None:
        peers = self._peers
        peers.update(others)
        self._earlier = [each for each in others if 0 < each.rank < own.rank]
        self._links.dial(self._earlier)
        expected = (e for e in others if e.phase.has_started or e in self._earlier)
        self._unlinked_since = {
            each.id: self._unlinked_since.get(each.id, time.monotonic())
            for each in expected
            if each.id not in peers.links
        }

    async def _adjust_share(self, own: Member, members: Sequence[Member]) -> None:
        serving = [each for each in members if each.phase == Phase.SERVING]
        share = 0
        if own in serving:
            each_gets, left_over = divmod(PARTITION_COUNT, len(serving))
            share = each_gets + (serving.index(own) < left_over)
        vacant = {*ALL_PARTITIONS, COORDINATOR}.difference(*(e.partitions for e in members))
        if share:
            await self._take_vacant(vacant, share)
        await self._release_surplus(len(self._locked - {COORDINATOR}) - share)
        self._is_settled = not ((vacant and serving) or self._partitions.outgoing)

    async def _take_vacant(self, vacant: set[int], share: int) -> None:
        wanted = random.sample(sorted(vacant - {COORDINATOR}), len(vacant - {COORDINATOR}))
        if wanted and (room := share - len(self._locked - {COORDINATOR})) > 0:
            self._locked |= await self._store.run_alone(locks.lock_partitions, wanted, room)
        if COORDINATOR in vacant:
            self._locked |= await self._store.run_alone(locks.lock_partitions, [COORDINATOR], 1)
        if new := self._locked - self._partitions.owned:
            await self._caches.catch_up()
            if new - {COORDINATOR}:
                await self._host.take(new - {COORDINATOR})
            if COORDINATOR in new:
                await self._coordinate()
            self._ask_others_to_rebalance()

    async def _release_surplus(self, surplus: int) -> None:
        partitions, now = self._partitions, time.monotonic()
        is_leaving = self._phase == Phase.LEAVING
        if surplus <= 0 and not partitions.outgoing:
            return
        if not is_leaving and partitions.outgoing and now > self._moves_until:
            self._rests_until = now + REST_SECONDS  # A long step is worth more than even shares.
        elif not (is_leaving or partitions.outgoing):
            self._moves_until = now + self._drain_seconds
        busy = self._host.busy_partitions()
        # Idle ones first, since those move with no pause.
        ranked = sorted(
            partitions.of_tasks, key=lambda e: (e in busy, e not in partitions.outgoing)
        )
        chosen = set(ranked[: max(0, surplus)])
        if now < self._rests_until and not is_leaving:
            chosen -= busy
        partitions.set_outgoing(chosen)
        self._host.drain_outgoing()
        self._host.resume_staying()
        busy = self._host.busy_partitions()
        idle = chosen if is_leaving and now > self._moves_until else chosen - busy
        if idle:
            await self._host.drop(idle)
        if dropped := self._locked - partitions.owned - {COORDINATOR}:
            await self._store.run_alone(locks.unlock_partitions, dropped)
            self._locked -= dropped
            self._ask_others_to_rebalance()

    def _ask_others_to_rebalance(self) -> None:
        """A server that gets a cache hint also reads the members again."""
        self._background.start(self._caches.announce())


async def keep_expelling(store: Store, own_pid: int) -> None:
    """For a server that is starting, whose first writes may wait for a frozen server's lock."""
    while True:
        await asyncio.sleep(MAX_POLL_SECONDS)
        members = await store.run_urgently(membership.find_members)
        await _expel_lapsed(store, [each for each in members if each.pid != own_pid])


async def _expel_lapsed(store: Store, others: Sequence[Member]) -> bool:
    lapsed = [each for each in others if each.has_lapsed]
    for each in lapsed:
        log.warning("the server at %s has gone silent, so it is expelled", each.address)
        await store.run_urgently(membership.expel, each.pid)
    return bool(lapsed)
