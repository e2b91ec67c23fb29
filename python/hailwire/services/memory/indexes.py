"""The search index of each space: loaded on demand, caught up from SQL, dropped when unused."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, select

from hailwire.search.index import Index
from hailwire.services.memory.tables import MAX_SEQUENCE, memories, sequences
from hailwire.store.store import Store

# A cold load goes in steps of this size, so that other reads get their turn.
STEP_ROWS = 2000
STEP_BYTES = 256 * 1024

_LATEST = select(sequences.c.sequence).where(sequences.c.space == bindparam("space"))
_UNSEEN = (memories.c.space == bindparam("space"), memories.c.sequence > bindparam("seen"))
_SIZES = (
    select(
        memories.c.sequence,
        func.coalesce(func.length(memories.c.content_terms) + func.length(memories.c.tag_terms), 0),
    )
    .where(*_UNSEEN)
    .order_by(memories.c.sequence)
    .limit(STEP_ROWS)
)
_CHANGES = (
    select(memories.c.sequence, memories.c.id, memories.c.content_terms, memories.c.tag_terms)
    .where(*_UNSEEN, memories.c.sequence <= bindparam("until"))
    .order_by(memories.c.sequence)
)


class SpaceIndex:
    def __init__(self, space: str) -> None:
        self.index = Index()
        self.counted_bytes = 0
        # Searches queue on the loop, where waiting holds no reader thread. A cancelled search
        # gives up its turn while its thread runs on, hence the second lock.
        self.turn = asyncio.Lock()
        self._working = threading.Lock()
        self._space = space
        self._seen = 0

    def search(
        self, connection: Connection, terms: Sequence[str], limit: int
    ) -> dict[str, float] | None:
        """Scores by id, best first, or None if catching up takes another call."""
        with self._working:
            latest = connection.scalar(_LATEST, {"space": self._space}) or 0
            if self._seen < latest and not self._catch_up(connection, latest):
                return None
            return dict(self.index.search(terms, limit))

    def _catch_up(self, connection: Connection, latest: int) -> bool:
        """Applies one step of changes, and says whether that was the last."""
        unseen = {"space": self._space, "seen": self._seen}
        until = _end_of_step(connection.execute(_SIZES, unseen).all())
        # The last step has no end, or it would miss a memory that an update has just moved on.
        changes = connection.execute(_CHANGES, {**unseen, "until": until or MAX_SEQUENCE}).all()
        for _, memory_id, content_terms, tag_terms in changes:
            if content_terms is None:
                self.index.remove(memory_id)
            else:
                self.index.put(memory_id, (content_terms + b" " + tag_terms).decode().split())
        self._seen = until or max(latest, changes[-1].sequence if changes else 0)
        return until is None


def _end_of_step(sizes: Sequence[Sequence[int]]) -> int | None:
    """The sequence number at which a step is full, if it gets full."""
    room_bytes = STEP_BYTES
    for count, (sequence, size_bytes) in enumerate(sizes, 1):
        room_bytes -= size_bytes
        if room_bytes < 0 or count == STEP_ROWS:
            return sequence
    return None


class Indexes:
    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store = store
        self._room_bytes = max_bytes
        self._loaded: OrderedDict[str, SpaceIndex] = OrderedDict()

    async def search(self, space: str, terms: Sequence[str], limit: int) -> dict[str, float]:
        """Scores by id, best first. Every write acknowledged by any server counts."""
        loaded = self._loaded[space] = self._loaded.get(space) or SpaceIndex(space)
        self._loaded.move_to_end(space)
        async with loaded.turn:
            scores = None
            while scores is None:
                try:
                    scores = await self._store.read(loaded.search, terms, limit)
                finally:
                    self._make_room(space, loaded)
            return scores

    def _make_room(self, space: str, grown: SpaceIndex) -> None:
        """Drops the least recently used indexes, except those being searched."""
        if self._loaded.get(space) is not grown:  # Dropped between two searches in its queue.
            return
        size_bytes = grown.index.size_bytes
        self._room_bytes -= size_bytes - grown.counted_bytes
        grown.counted_bytes = size_bytes
        while self._room_bytes < 0:
            idle = (name for name, each in self._loaded.items() if not each.turn.locked())
            if (oldest := next(idle, None)) is None:
                break
            self._room_bytes += self._loaded.pop(oldest).counted_bytes
