"""Removes tasks that are older than `task_retention`, and the files of removed or erased tasks."""

import re
import time
from collections.abc import Collection
from typing import Any

from sqlalchemy import Column, Connection, func, select, tuple_

from hailwire.cluster.peers import Peers
from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.services.bus.tables import dead_letters, events
from hailwire.services.files import orphans
from hailwire.services.items.tables import items, versions
from hailwire.services.schedules.records import schedules
from hailwire.services.tasks.deletion import removal
from hailwire.services.tasks.search.query import Query
from hailwire.services.tasks.storage.tables import journal, tasks
from hailwire.services.tasks.waiting.alarm import Alarm
from hailwire.store.store import Store
from hailwire.v1.task_pb2 import ListTasksRequest

SWEEPS_PER_PERIOD = 10
LONGEST_PAUSE_MICROS = 600 * 10**6
# A search reads most of the database, so the next waits this many times as long as it took.
PAUSE_PER_SEARCH = 100
SEARCHED_ROWS = 1000
SEARCHED_BYTES = 2**20
ID_LENGTH = 30

# Where a file's id may be held, in a message's part or in any text.
_HOLDERS = (
    *(table.c.body for table in (tasks, journal, items, versions, schedules, events)),
    *(items.c.bulk, dead_letters.c.event),
)
_HEX = re.compile(rb"[0-9a-f]{%d,}" % ID_LENGTH)
_EVERYONE = Identity("", "", Patterns(["*"]), Patterns(["*"]))


class Retention:
    def __init__(self, peers: Peers, store: Store, seconds: float | None) -> None:
        """With no `seconds`, tasks stay until someone deletes them."""
        self._peers = peers
        self._store = store
        self._period_micros = None if seconds is None else int(seconds * 1e6)
        self._orphans: dict[str, str] = {}
        self._files_due_micros = 0
        self.alarm = Alarm(self._sweep, store.clock.seconds)

    async def _sweep(self, now_micros: int) -> int:
        # Only the last sweep's orphans go, so that their readers have had time to name them.
        if self._orphans and now_micros >= self._files_due_micros:
            began = time.monotonic()
            await self._remove_files(self._orphans)
            spent_micros = int((time.monotonic() - began) * 1e6)
            self._files_due_micros = now_micros + spent_micros * PAUSE_PER_SEARCH
        pause = LONGEST_PAUSE_MICROS
        if self._period_micros is not None:
            await self._remove_tasks(max(0, now_micros - self._period_micros))
            pause = min(pause, self._period_micros // SWEEPS_PER_PERIOD)
        self._orphans = await self._store.read(orphans.listed)
        return now_micros + pause

    async def _remove_tasks(self, cutoff_micros: int) -> None:
        request = ListTasksRequest()
        request.before_time.FromMicroseconds(cutoff_micros)
        while True:
            batch = await removal.prune(self._store, self._peers, Query(request, _EVERYONE, None))
            if not batch.next_page_token:
                return
            request.page_token = batch.next_page_token

    async def _remove_files(self, candidates: dict[str, str]) -> None:
        """A search for their ids costs tasks nothing, where counting references would."""
        unused = dict(candidates)
        for column in _HOLDERS:
            after: Any = ()
            while unused and after is not None:
                named, after = await self._store.read(_search, column, after, unused)
                for file_id in named:
                    del unused[file_id]
        needs_scrub = False
        for file_id, space in unused.items():
            needs_scrub |= await self._store.write(orphans.remove, space, file_id)
        if needs_scrub:
            await self._store.scrub()


def _search(
    connection: Connection, column: Column[bytes], after: Any, file_ids: Collection[str]
) -> tuple[set[str], Any]:
    """The ids that the next rows hold, and the last row's key, or None at the table's end."""
    key = [*column.table.primary_key]
    later = [tuple_(*key) > after] if after else []
    sizes = select(func.length(column), *key).where(*later).order_by(*key).limit(SEARCHED_ROWS)
    last, room = None, SEARCHED_BYTES
    for size, *row_key in connection.execute(sizes).all():
        last, room = tuple(row_key), room - (size or 0)
        if room < 0:
            break
    if last is None:
        return set(), None
    bodies = connection.scalars(select(column).where(*later, tuple_(*key) <= last))
    # An id may lie next to other bytes that pass for digits.
    runs = (run.decode() for body in bodies for run in _HEX.findall(body or b""))
    ids = (run[at : at + ID_LENGTH] for run in runs for at in range(len(run) - ID_LENGTH + 1))
    return {each for each in ids if each in file_ids}, last
