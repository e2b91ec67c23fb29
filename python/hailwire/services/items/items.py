"""What the memory services share: writing for a caller, searching, and showing what was found."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import Connection, select

from hailwire.cluster.caches import Caches
from hailwire.cluster.partitions import COORDINATOR
from hailwire.cluster.peers import Peers
from hailwire.rpc.call import Call
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.errors import Error
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, page_position, page_token
from hailwire.search import ranking
from hailwire.search.analysis import analyse
from hailwire.search.dates import periods_in
from hailwire.search.embedders import Embedder
from hailwire.search.entries import TIME
from hailwire.search.index import Filter, Index
from hailwire.search.reranker import CANDIDATES, Reranker
from hailwire.services.items import dream_copies, reads
from hailwire.services.items.changes import Changes
from hailwire.services.items.indexes import Indexes, sized
from hailwire.services.items.kinds import CONVERSATION, TURN, WORKING_ENTRY, Kind
from hailwire.services.items.rows import Reading
from hailwire.services.items.tables import items
from hailwire.services.items.vectors import keep_embedding, stored_vectors
from hailwire.store.store import Store
from hailwire.v1.provenance_pb2 import Provenance

DEFAULT_LIMIT = 8
# Up to this length, analysing a text costs about as much as handing it to a thread.
SHORT_TEXT_LENGTH = 1000
# A task that reads more than this at once is taken to have read all of the kind.
MAX_CITATIONS = 20
SWEEP_SECONDS = 60
SWEEP_ROWS = 1000

Result = TypeVar("Result")

log = logging.getLogger(__name__)


class Items:
    def __init__(
        self,
        store: Store,
        caches: Caches,
        peers: Peers,
        max_index_bytes: int,
        embedder: Embedder | None,
        reranker: Reranker | None,
    ) -> None:
        self.store = store
        self.indexes = Indexes(store, caches, max_index_bytes, embedder.name if embedder else "")
        self.lacks_vectors = asyncio.Event()
        self._embedder = embedder
        self._reranker = reranker
        self._peers = peers

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        background = BackgroundTasks()
        expiry = Supervisor("expiry", "expired working memory is not yet removed")
        background.start(expiry.run(self._keep_sweeping))
        if self._embedder:
            background.start(
                keep_embedding(
                    self.store, self._embedder, self.lacks_vectors, self._peers.partitions
                )
            )
        try:
            yield
        finally:
            await background.cancel()

    async def write(
        self,
        call: Call,
        change: Callable[..., Result],
        *arguments: Any,
        drafts: tuple[Kind, Iterable[Any]] | None = None,
    ) -> Result:
        """Runs `change(changes, *arguments)`. `drafts` are like the items that it will store."""
        readings = await self._read_ahead(*drafts) if drafts else {}
        author = Provenance(actor=call.caller)
        if task := call.identity.task:
            author.agent, author.task_id = task.info.agent, task.info.id
            author.conversation_id = task.info.conversation_id
        author.is_untrusted = call.identity.is_untrusted and not call.is_endorsed
        now = self.store.clock.micros()

        def apply(connection: Connection) -> tuple[Result, set[str]]:
            changes = Changes(connection, call.space, author, readings, call.is_approved, now)
            result = change(changes, *arguments)
            return result, dream_copies.erase(connection, call.space, changes.deleted)

        written = self.store.write_in(call.space, apply)
        if self._embedder:
            written.add_done_callback(lambda _: self.lacks_vectors.set())
        result, dream_ids = await (asyncio.shield(written) if self._embedder else written)
        if dream_ids:
            await asyncio.shield(dream_copies.drop_cached(self._peers, dream_ids))
        return result

    async def search(
        self, call: Call, kind: Kind, query: str, limit: int, wanted: Filter, is_whole: bool = True
    ) -> list[tuple[Any, float]]:
        index = await self.indexes.current(call.space, kind)
        return await self.search_in(index, call, kind, query, limit, wanted, is_whole)

    async def search_in(
        self,
        index: Index,
        call: Call,
        kind: Kind,
        query: str,
        limit: int,
        wanted: Filter,
        is_whole: bool = True,
    ) -> list[tuple[Any, float]]:
        if not index.live_count:
            return []
        vector = await self._vector_of(call.space, query) if kind.is_embedded else None
        reranker, limit = self._reranker if kind.is_embedded else None, limit or DEFAULT_LIMIT

        def rank() -> dict[int, float]:
            allowed = index.allowed(wanted)
            scores = ranking.by_words(index, analyse(query), allowed)
            scores = ranking.with_neighbour_boost(index, scores) if kind is TURN else scores
            if kind.is_dated and (periods := periods_in(query)):
                scores += ranking.by_dates(index, periods, allowed)
            if vector is not None:
                scores = ranking.hybrid_scores(index, scores, vector, allowed)
            return ranking.best(index, scores, max(limit, CANDIDATES) if reranker else limit)

        # A short query touches little of an index, unless it is compared with every vector.
        is_light = len(query) <= SHORT_TEXT_LENGTH
        touched = index.size_bytes // (1 if vector is not None else 16) if is_light else 2**62
        scores = await sized(touched, rank)
        if reranker and len(scores) > 1:
            # Before the items are read for the caller, so that one forgotten meanwhile is left out.
            scores = await self._reranked(reranker, call.space, kind, query, scores)
        found = await self.store.peek(reads.fitting, call.space, kind, [*scores][:limit], is_whole)
        show(call, kind, found.values())
        return [(item, scores[position]) for position, item in found.items()]

    async def newest(self, call: Call, kind: Kind, request: Any) -> tuple[list[Any], str]:
        """One page of a kind, and the next page's token."""
        start = page_position(request.page_token, reads.LAST_POSITION)
        page = await self.store.peek(reads.newest, call.space, kind, start, request.page_size)
        return _shown(call, kind, page)

    async def filtered(
        self, call: Call, kind: Kind, request: Any, wanted: Filter
    ) -> tuple[list[Any], str]:
        """Like `newest`, through the index."""
        index = await self.indexes.current(call.space, kind)
        return await self.newest_among(call, kind, request, index.keys[index.allowed(wanted)])

    async def newest_among(
        self, call: Call, kind: Kind, request: Any, positions: NDArray[np.int64]
    ) -> tuple[list[Any], str]:
        start, size = page_position(request.page_token, reads.LAST_POSITION), request.page_size
        positions = positions[positions <= start]
        newest = np.sort(positions)[::-1][: (size or DEFAULT_PAGE_SIZE) + 1].tolist()
        return _shown(call, kind, await self.store.peek(reads.page, call.space, kind, newest, size))

    async def _read_ahead(self, kind: Kind, drafts: Iterable[Any]) -> dict[str, Reading]:
        texts = [*dict.fromkeys(map(kind.searched_text, drafts))]
        is_short = sum(map(len, texts)) <= SHORT_TEXT_LENGTH
        analysing = map(analyse, texts)
        terms: list[list[str]] = (
            [*analysing] if is_short else await asyncio.to_thread(list, analysing)
        )
        readings = [*map(Reading, terms)]
        if self._embedder and kind.is_embedded:
            try:
                vectors = await stored_vectors(self._embedder, texts)
                name = self._embedder.name
                readings = [Reading(t, name, v) for t, v in zip(terms, vectors, strict=True)]
            except Error as error:
                log.warning("saving without a vector, which will follow: %s", error)
        return dict(zip(texts, readings, strict=True))

    async def _vector_of(self, space: str, query: str) -> Any:
        try:
            return await self._embedder.embed_query(space, query) if self._embedder else None
        except Error as error:
            log.warning("searching by words alone: %s", error)
            return None

    async def _reranked(
        self, reranker: Reranker, space: str, kind: Kind, query: str, scores: dict[int, float]
    ) -> dict[int, float]:
        found = await self.store.read(reads.fitting, space, kind, [*scores][:CANDIDATES], False)
        texts = {position: kind.searched_text(item) for position, item in found.items()}
        try:
            return await reranker.rerank(query, texts, scores) if texts else scores
        except Error as error:
            log.warning("searching without reranking: %s", error)
            return scores

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if COORDINATOR not in self._peers.partitions.owned:
                continue
            self.lacks_vectors.set()  # Another server may have died before it made some.
            while await self.store.read(_expired, now := self.store.clock.micros()):
                await self.store.write(_remove_expired, now)


def time_ranges(request: Any) -> list[tuple[int, float, float]]:
    """For a filter, from a message's `since_time` and `before_time`."""
    ranges = []
    if request.HasField("since_time"):
        ranges.append((TIME, request.since_time.ToMicroseconds(), math.inf))
    if request.HasField("before_time"):
        ranges.append((TIME, -math.inf, request.before_time.ToMicroseconds()))
    return ranges


def show(call: Call, kind: Kind, shown: Collection[Any]) -> None:
    """Every item in a response goes through here, so that its mark and its forgetting follow it."""
    if not (task := call.identity.task) or kind is CONVERSATION:
        return
    if any(item.provenance.is_untrusted for item in shown):
        task.taint()
    if kind is TURN:  # Forgetting a turn searches its own conversation's tasks anyway.
        shown = [turn for turn in shown if turn.conversation_id != task.info.conversation_id]
    is_many = len(shown) > MAX_CITATIONS
    task.cite([whole_kind(call.space, kind)] if is_many else [item.id for item in shown])


def _shown(call: Call, kind: Kind, page: reads.Page) -> tuple[list[Any], str]:
    show(call, kind, page.items)
    return page.items, page_token(page.next_position) if page.next_position else ""


def whole_kind(space: str, kind: Kind) -> str:
    return f"any {kind.name} of {space}"


def _expired(connection: Connection, now_micros: int) -> list[Any]:
    query = select(items.c.space, items.c.id).where(items.c.expire_micros <= now_micros)
    return sorted(connection.execute(query.limit(SWEEP_ROWS)))


def _remove_expired(connection: Connection, now_micros: int) -> None:
    for space, item_id in _expired(connection, now_micros):
        Changes(connection, space).remove(WORKING_ENTRY, item_id)
