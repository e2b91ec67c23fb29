"""Long-term memory."""

import asyncio
from collections.abc import Collection

from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, InvalidArgument
from hailwire.rpc.ids import new_id
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, page_position
from hailwire.search.analysis import analyse
from hailwire.services.memory import reads, writes
from hailwire.services.memory.indexes import Indexes
from hailwire.services.memory.tables import MAX_SEQUENCE
from hailwire.store.store import Store
from hailwire.v1.memory_pb2 import (
    DeleteMemoryRequest,
    DeleteMemoryResponse,
    GetMemoryRequest,
    GetMemoryResponse,
    ListMemoriesRequest,
    ListMemoriesResponse,
    Memory,
    SaveMemoryRequest,
    SaveMemoryResponse,
    SearchMemoriesRequest,
    SearchMemoriesResponse,
    UpdateMemoryRequest,
    UpdateMemoryResponse,
)

DEFAULT_LIMIT = 8
MAX_INDEX_BYTES = 256 * 1024 * 1024
# Up to this length, analysing a text costs about as much as handing it to a thread.
SHORT_TEXT_LENGTH = 500
EDITABLE = ("content", "tags")


class MemoryService:
    def __init__(self, store: Store, max_index_bytes: int = MAX_INDEX_BYTES) -> None:
        self._store = store
        self._indexes = Indexes(store, max_index_bytes)

    async def save_memory(self, request: SaveMemoryRequest, call: Call) -> SaveMemoryResponse:
        terms = await _stored_terms(request, EDITABLE)
        memory = Memory(id=new_id(), content=request.content, tags=request.tags, version=1)
        memory.create_time.GetCurrentTime()
        memory.update_time.CopyFrom(memory.create_time)
        saved = await self._store.write(
            writes.save_memory, call.space, memory, request.request_id, terms
        )
        if isinstance(saved, Error):
            raise saved
        return SaveMemoryResponse(memory=saved)

    async def get_memory(self, request: GetMemoryRequest, call: Call) -> GetMemoryResponse:
        memory = await self._store.read(reads.get_memory, call.space, request.id)
        if memory is None:
            raise reads.unknown_memory(request.id)
        return GetMemoryResponse(memory=memory)

    async def update_memory(self, request: UpdateMemoryRequest, call: Call) -> UpdateMemoryResponse:
        terms = await _stored_terms(request, _fields_to_change(request))
        updated = await self._store.write(writes.update_memory, call.space, request, terms)
        if isinstance(updated, Error):
            raise updated
        return UpdateMemoryResponse(memory=updated)

    async def delete_memory(self, request: DeleteMemoryRequest, call: Call) -> DeleteMemoryResponse:
        if not await self._store.write(writes.delete_memory, call.space, request.id):
            raise reads.unknown_memory(request.id)
        return DeleteMemoryResponse()

    async def list_memories(self, request: ListMemoriesRequest, call: Call) -> ListMemoriesResponse:
        before = page_position(request.page_token, MAX_SEQUENCE)
        page_size = request.page_size or DEFAULT_PAGE_SIZE
        return await self._store.read(reads.list_memories, call.space, before, page_size)

    async def search_memories(
        self, request: SearchMemoriesRequest, call: Call
    ) -> SearchMemoriesResponse:
        terms = await _analyse(request.query)
        scores = await self._indexes.search(call.space, terms, request.limit or DEFAULT_LIMIT)
        return await self._store.read(reads.load_results, call.space, scores)


def _fields_to_change(request: UpdateMemoryRequest) -> Collection[str]:
    fields = request.update_mask.paths or [name for name in EDITABLE if getattr(request, name)]
    violations = []
    if not fields:
        violations.append(("update_mask", 'nothing to change; give content or tags, or say "tags"'))
    if unknown := set(fields).difference(EDITABLE):
        violations.append(("update_mask", f'may name "content" and "tags", not {min(unknown)!r}'))
    if "content" in fields and not request.content:
        violations.append(("content", "cannot be emptied; delete the memory instead"))
    if violations:
        raise InvalidArgument.for_fields("UpdateMemoryRequest", violations)
    return fields


async def _stored_terms(
    request: SaveMemoryRequest | UpdateMemoryRequest, fields: Collection[str]
) -> writes.Terms:
    texts = {}
    if "content" in fields:
        texts["content_terms"] = request.content
    if "tags" in fields:
        texts["tag_terms"] = " ".join(request.tags)
    return {column: " ".join(await _analyse(text)).encode() for column, text in texts.items()}


async def _analyse(text: str) -> list[str]:
    if len(text) <= SHORT_TEXT_LENGTH:
        return analyse(text)
    return await asyncio.to_thread(analyse, text)
