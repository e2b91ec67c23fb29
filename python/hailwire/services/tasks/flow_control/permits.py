"""Pools of permits, which limits and rates both are. Only SQL knows who holds or waits for one.

A limit's permit is given back when its task ends. A rate's is spent, and comes back a period later.
Each change shares the transaction of the task's own. A grant is marked undelivered until its task
has recorded it, so a crash in between only delays it.

Any server's commit may grant any waiter its permit. It then sends a hint to the server in charge
of that waiter, which also looks for undelivered grants every second.
"""

import asyncio
import functools
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from hailwire.cluster.partitions import COORDINATOR
from hailwire.cluster.peers import Peers, cluster_method
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.errors import Error
from hailwire.rpc.ids import new_id
from hailwire.services.registry.directory import Directory
from hailwire.services.tasks.flow_control import permit_records
from hailwire.services.tasks.flow_control.permit_records import (
    GRANTS_PER_COMMIT,
    UNDELIVERED,
    Changes,
    Grant,
)
from hailwire.services.tasks.flow_control.pools import Pool
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.storage.task_store import TaskStore
from hailwire.v1.cluster_pb2 import NoteGrantsRequest, NoteGrantsResponse

NOTE_GRANTS = cluster_method("NoteGrants")
POLL_SECONDS = 1


class Permits:
    def __init__(
        self,
        task_store: TaskStore,
        directory: Directory,
        peers: Peers,
        deliver: Callable[[list[Grant]], Awaitable[None]],
    ) -> None:
        self._task_store = task_store
        self._directory = directory
        self._peers = peers
        self._deliver = deliver
        self._own: dict[str, Callable[[str], None]] = {}
        """What to call for each permit that this server itself waits for."""
        self._wants_poll = asyncio.Event()
        self._pending: Changes | None = None
        self._in_order = asyncio.Lock()
        self._soonest_micros = 0.0
        self._settings = {name: self._settings_of(name) for name in directory.names()}

    def ask(self, pool: Pool, task: LiveTask, rank_micros: int) -> str:
        """Gives the id of the permit, which is delivered once it is granted."""
        row = (permit_id := new_id(), task.id, pool.name, task.task.caller_id, rank_micros)
        self._changes(pool).asked.append((*row, None, None, None, None, task.partition))
        return permit_id

    def ask_for_server(
        self, pool: Pool, key_id: str, rank_micros: int, on_grant: Callable[[str], None]
    ) -> str:
        """For a waiter that only memory knows of. Unless spent, the permit ends with the server."""
        self._own[permit_id := new_id()] = on_grant
        row = (permit_id, None, pool.name, key_id, rank_micros, None, None, None)
        in_charge = self._peers.server_id, self._task_store.partitions.pick()
        self._changes(pool).asked.append((*row, *in_charge))
        return permit_id

    def confirm(self, permit_id: str) -> None:
        self._changes().confirmed.append(permit_id)

    def discard(self, grant: Grant) -> None:
        """For a grant that nobody waits for. It changes nothing if it was delivered before."""
        self._changes(Pool.named(grant.pool)).discarded.append(grant.id)

    def transfer(self, permit_id: str, task_id: str) -> None:
        self._changes().transferred.append((permit_id, task_id))

    def give_back(self, permit_id: str, pool: Pool) -> None:
        """Also gives up the wait for one."""
        self._own.pop(permit_id, None)
        self._changes(pool, pool.lent_by("")).deleted.append(permit_id)

    def end_loan(self, lent: Pool) -> None:
        """A borrower that outlasts its lender counts as a holder of its own."""
        self._changes(lent).moved.append((lent.name, lent.lent_by("").name))

    def spend(self, permit_id: str, pool: Pool) -> None:
        self._changes().spent.append((permit_id, self._plan_return(pool)))

    def refill(self, names: Iterable[str]) -> None:
        for pool in map(Pool.named, names):
            self._changes(pool, pool.lent_by(""))

    def note_cards(self, agent: str) -> None:
        if (settings := self._settings_of(agent)) != self._settings.get(agent, {}):
            self._settings[agent] = settings
            self._task_store.background.start(
                self._or_abandon(functools.partial(self.refresh, agent))
            )

    async def refresh(self, agent: str = "") -> None:
        """Brings pools into line with the cards and the clock."""
        await self._task_store.committed()
        for pool in map(Pool.named, await self._task_store.store.read(permit_records.busy_pools)):
            if agent in ("", pool.target.partition(".")[0]):
                changes = self._changes(pool)
                if pool.is_rate and self._knows_latest_cards:
                    changes.hastened.append((pool.name, self._plan_return(pool)))

    async def recover(self) -> None:
        """Gives back what an earlier engine or run of this server has left."""
        own = {self._peers.server_id}
        self._give_all_back(await self._task_store.store.read(permit_records.of_servers, own))
        await self._reclaim()

    async def watch_others(self, on_working: Callable[[], None]) -> None:
        """Follows what other servers' commits and deaths mean for the permits."""
        was_coordinator, reclaim_time = False, 0.0
        while True:
            self._wants_poll.clear()
            await self._fire_due(self._task_store.clock.micros())
            if is_coordinator := self._knows_latest_cards:
                if not was_coordinator:  # The last one may have died as a card changed.
                    await self.refresh()
                if time.monotonic() >= reclaim_time:
                    reclaim_time = time.monotonic() + POLL_SECONDS
                    await self._reclaim()
            was_coordinator = is_coordinator
            on_working()
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._wants_poll.wait()

    def look_again(self) -> None:
        self._note_due(0)

    async def take_hint(self) -> NoteGrantsResponse:
        self._wants_poll.set()
        return NoteGrantsResponse()

    async def fire_due(self, now: int) -> int | None:
        """Takes back spent permits, delivers what a crash left, and gives the next time to look."""
        if self._soonest_micros <= now:
            self._soonest_micros = math.inf
            try:
                await self._fire_due(now)
            except Exception:
                self._soonest_micros = 0
                raise
        return None if self._soonest_micros == math.inf else int(self._soonest_micros)

    async def _fire_due(self, now: int) -> None:
        await self._task_store.committed()
        ours = self._peers.server_id, self._task_store.partitions.of_tasks
        rows = await self._task_store.store.read(
            permit_records.soonest, *ours, now, GRANTS_PER_COMMIT
        )
        undelivered = []
        for due_micros, grant in rows:
            if due_micros == UNDELIVERED:
                undelivered.append(grant)
            elif due_micros <= now:
                self.give_back(grant.id, Pool.named(grant.pool))
        if rows and (due_micros > now or len(rows) == GRANTS_PER_COMMIT):
            self._note_due(due_micros)
        await self._deliver_in_order(undelivered)
        await self._task_store.committed()

    @property
    def _knows_latest_cards(self) -> bool:
        return not self._peers.is_shared or COORDINATOR in self._task_store.partitions.owned

    async def _reclaim(self) -> None:
        """Gives back the permits of servers that have gone."""
        store, peers = self._task_store.store, self._peers
        asking = await store.read(permit_records.asking_servers)
        if unknown := asking - {peers.server_id, *peers.members}:
            self._give_all_back(
                await store.read(permit_records.abandoned, peers.is_shared, unknown)
            )

    def _give_all_back(self, permits: Iterable[tuple[str, str]]) -> None:
        for permit_id, name in permits:
            self.give_back(permit_id, Pool.named(name))

    def _note_due(self, micros: int) -> None:
        self._soonest_micros = min(self._soonest_micros, micros)
        self._task_store.timer_saved.emit(micros)

    def _plan_return(self, pool: Pool) -> int:
        """When a permit that is spent now comes back."""
        micros = self._task_store.clock.micros() + pool.rate(self._directory).period_seconds * 10**6
        self._note_due(micros)
        return micros

    def _changes(self, *pools_to_fill: Pool) -> Changes:
        if self._pending is None:
            self._pending = Changes()
            self._task_store.before_commit(functools.partial(self._save, self._pending))
        for pool in pools_to_fill:
            self._pending.sizes[pool.name] = pool.size(self._directory)
        return self._pending

    def _save(self, changes: Changes) -> None:
        self._pending = None
        self._task_store.also_write(changes.save, self._note_grants)

    def _note_grants(self, by_pool: list[list[Grant]]) -> None:
        self.refill(each[0].pool for each in by_pool if len(each) == GRANTS_PER_COMMIT)
        ours, links, peers = [], set(), self._peers
        for grant in (grant for each in by_pool for grant in each):
            if (server_id := grant.server_id or peers.owner_of(grant.partition)) == peers.server_id:
                ours.append(grant)
            elif link := peers.links.get(server_id):
                links.add(link)
        for link in links:
            self._task_store.background.start(_hint(link))
        if ours:
            delivering = functools.partial(self._deliver_in_order, ours)
            self._task_store.background.start(self._or_abandon(delivering))

    async def _deliver_in_order(self, grants: list[Grant]) -> None:
        async with self._in_order:
            for start in range(0, len(grants), GRANTS_PER_COMMIT):
                page = grants[start : start + GRANTS_PER_COMMIT]
                for grant in page:
                    if not grant.task_id:
                        self._deliver_own(grant)
                await self._deliver([each for each in page if each.task_id])

    def _deliver_own(self, grant: Grant) -> None:
        pool, on_grant = Pool.named(grant.pool), self._own.pop(grant.id, None)
        if not on_grant:
            self.discard(grant)
        elif grant.pool_size <= pool.size(self._directory):
            self.confirm(grant.id)
            on_grant(grant.id)
        else:  # Its granter had an outdated card.
            self._own[grant.id] = on_grant
            self._changes(pool).returned.append(grant)

    async def _or_abandon(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Error as error:
            self._task_store.abandon(error)

    def _settings_of(self, agent: str) -> dict[str, object]:
        return {
            each.id: (each.limits, each.start_rates, each.call_rates)
            for each in self._directory.named(agent)
            if each.limits or each.start_rates or each.call_rates
        }


async def _hint(link: Peer) -> None:
    await link.dispatch(NoteGrantsRequest(), Call(NOTE_GRANTS))
