import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, select

from hailwire.rpc.call import Call
from hailwire.rpc.errors import InvalidArgument
from hailwire.rpc.ids import DIGEST_BYTES
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, MAX_PAGE_BYTES, page_position, page_token
from hailwire.rpc.request_ids import RequestId
from hailwire.search.index import Filter
from hailwire.services.forgetting import superseded
from hailwire.services.forgetting.eraser import Eraser
from hailwire.services.items import reads, repeats
from hailwire.services.items.changes import (
    Changes,
    require_version,
)
from hailwire.services.items.decay import importance_of, note_fading
from hailwire.services.items.items import Items, show, time_ranges
from hailwire.services.items.kinds import MEMORY, SUPERSEDED, UNTRUSTED, filter_labels
from hailwire.services.items.rows import copy_of
from hailwire.services.items.tables import items
from hailwire.services.memory.core import core_of
from hailwire.v1 import memory_pb2 as pb
from hailwire.v1.memory_pb2 import Memory

EDITABLE = ("content", "tags", "category", "importance", "event_time")
IDENTIFYING = ("content", "category", "event_time")


class MemoryService:
    def __init__(self, items: Items, eraser: Eraser) -> None:
        self._items = items
        self._eraser = eraser

    async def save_memory(self, request: pb.SaveMemoryRequest, call: Call) -> pb.SaveMemoryResponse:
        [memory] = await self._save([request], call)
        return pb.SaveMemoryResponse(memory=memory)

    async def batch_save_memories(
        self, request: pb.BatchSaveMemoriesRequest, call: Call
    ) -> pb.BatchSaveMemoriesResponse:
        saved = await self._save(request.requests, call)
        return pb.BatchSaveMemoriesResponse(ids=[memory.id for memory in saved])

    async def get_memory(self, request: pb.GetMemoryRequest, call: Call) -> pb.GetMemoryResponse:
        peek = self._items.store.peek
        latest = await peek(reads.live, call.space, MEMORY, request.id)
        memory = await peek(reads.at_version, call.space, MEMORY, latest, request.version)
        show(call, MEMORY, [memory])
        if memory.version == latest.version:
            self._note_fading([memory])
        return pb.GetMemoryResponse(memory=memory)

    async def update_memory(
        self, request: pb.UpdateMemoryRequest, call: Call
    ) -> pb.UpdateMemoryResponse:
        fields = _fields_to_change(request)
        old = await self._items.store.peek(reads.live, call.space, MEMORY, request.id)
        drafts = MEMORY, [_edited(old, request, fields)]
        memory = await self._items.write(call, _update, request, fields, drafts=drafts)
        show(call, MEMORY, [memory])
        self._note_fading([memory])
        return pb.UpdateMemoryResponse(memory=memory)

    async def delete_memory(
        self, request: pb.DeleteMemoryRequest, call: Call
    ) -> pb.DeleteMemoryResponse:
        await self._items.write(call, superseded.delete_memory, request.id)
        return pb.DeleteMemoryResponse()

    async def forget_memory(
        self, request: pb.ForgetMemoryRequest, call: Call
    ) -> pb.ForgetMemoryResponse:
        forgotten = await self._eraser.forget_item(call, request)
        return pb.ForgetMemoryResponse(forgotten=forgotten)

    async def list_memories(
        self, request: pb.ListMemoriesRequest, call: Call
    ) -> pb.ListMemoriesResponse:
        memories, token = await self._items.filtered(call, MEMORY, request, _filter(request.filter))
        self._note_fading(memories)
        return pb.ListMemoriesResponse(memories=memories, next_page_token=token)

    async def list_categories(
        self, request: pb.ListCategoriesRequest, call: Call
    ) -> pb.ListCategoriesResponse:
        after, size = page_position(request.page_token, ""), request.page_size or DEFAULT_PAGE_SIZE
        found = await self._items.store.read(_categories, call.space, after, size + 1)
        if task := call.identity.task:  # An outsider may have chosen a name.
            index = await self._items.indexes.current(call.space, MEMORY)
            listed = index.labelled(filter_labels(each.name, ())[0] for each in found[:size])
            if np.intersect1d(listed, index.labelled([UNTRUSTED])).size:
                task.taint()
        token = page_token(found[size - 1].name) if len(found) > size else ""
        return pb.ListCategoriesResponse(categories=found[:size], next_page_token=token)

    async def search_memories(
        self, request: pb.SearchMemoriesRequest, call: Call
    ) -> pb.SearchMemoriesResponse:
        wanted = _filter(request.filter)
        found = await self._items.search(call, MEMORY, request.query, request.limit, wanted)
        self._note_fading(memory for memory, _ in found)
        response = pb.SearchMemoriesResponse(
            results=[pb.MemoryResult(memory=memory, score=score) for memory, score in found]
        )
        if request.core_size:
            response.core.extend(await core_of(self._items, call, request.core_size))
            self._note_fading(response.core)
            while response.ByteSize() > MAX_PAGE_BYTES:
                del response.results[-1]
        return response

    async def _save(self, requests: Sequence[pb.SaveMemoryRequest], call: Call) -> list[Memory]:
        drafts = [_edited(Memory(), each, EDITABLE) for each in requests]
        ids = [RequestId.of(call, each.request_id) for each in requests]
        # Within one batch, a second use of an id is no retry.
        ids = [
            each._replace(is_exact=True) if each in ids[:n] else each for n, each in enumerate(ids)
        ]
        saves = [*zip(requests, drafts, ids, strict=True)]
        saved = await self._items.write(
            call,
            lambda changes: [_save(changes, *each) for each in saves],
            drafts=(MEMORY, drafts),
        )
        show(call, MEMORY, saved)
        self._note_fading(saved)
        return saved

    def _note_fading(self, memories: Iterable[Memory]) -> None:
        now = self._items.store.clock.micros()
        for memory in memories:
            note_fading(memory, now)


def _save(
    changes: Changes, request: pb.SaveMemoryRequest, draft: Memory, request_id: RequestId
) -> Memory:
    def is_same(saved: Memory, was_merged: bool) -> bool:
        fields = IDENTIFYING if was_merged else EDITABLE
        return _edited(Memory(), saved, fields) == _edited(Memory(), draft, fields)

    connection, space = changes.connection, changes.space
    memory: Memory = repeats.earlier(changes, MEMORY, request_id, is_same)
    if memory:
        return memory
    provenance = changes.provenance(request.source_ids, request.is_untrusted)
    if twin := changes.twin_of(MEMORY, draft):
        memory = copy_of(twin)
        if twin.provenance.is_untrusted and not provenance.is_untrusted:
            # Whoever said it first must not keep the power to change it, or leave tags on it.
            memory = copy_of(draft)
            memory.MergeFrom(Memory(id=twin.id, version=twin.version, create_time=twin.create_time))
            memory = changes.revise(MEMORY, twin, memory, provenance, keeps_mark=False)
        elif changes.may_change(twin, provenance):  # Otherwise it is known, which is enough.
            memory.tags.extend(dict.fromkeys(tag for tag in draft.tags if tag not in twin.tags))
            if draft.importance > importance_of(twin):
                memory.importance = draft.importance
            memory = changes.revise(MEMORY, twin, memory, provenance)
        memory = changes.reinforce(memory, provenance)
        if request.request_id:
            changes.add_receipt(MEMORY, request_id, memory.id)
    else:
        (memory := copy_of(draft)).provenance.CopyFrom(provenance)
        changes.add(MEMORY, memory, request_id)
    if request.supersedes not in ("", memory.id):
        old = reads.live(connection, space, MEMORY, request.supersedes)
        changes.require_may_change(MEMORY, old, provenance)
        (outdated := copy_of(old)).superseded_by = memory.id
        changes.rewrite(MEMORY, outdated, old)
    return memory


def _update(changes: Changes, request: pb.UpdateMemoryRequest, fields: Collection[str]) -> Any:
    old = reads.live(changes.connection, changes.space, MEMORY, request.id)
    require_version(MEMORY, request.id, old.version, request.version)
    provenance = changes.provenance(request.source_ids)
    if (new := _edited(old, request, fields)) != old:
        new.last_seen_time.FromMicroseconds(changes.now_micros)
    return changes.revise(MEMORY, old, new, provenance)


def _edited(old: Memory, request: Any, fields: Collection[str]) -> Memory:
    given = {field.name: value for field, value in request.ListFields() if field.name in fields}
    memory: Memory = copy_of(old)
    for name in fields:
        memory.ClearField(name)  # type: ignore[arg-type]
    memory.MergeFrom(Memory(**given))
    return memory


def _fields_to_change(request: pb.UpdateMemoryRequest) -> Collection[str]:
    given = [field.name for field, _ in request.ListFields() if field.name in EDITABLE]
    fields, violations = request.update_mask.paths or given, []
    if not fields:
        violations.append(("update_mask", "nothing to change; give a field, or name one to clear"))
    if unknown := set(fields).difference(EDITABLE):
        violations.append(("update_mask", f"may name {', '.join(EDITABLE)}, not {min(unknown)!r}"))
    if "content" in fields and not request.content:
        violations.append(("content", "cannot be emptied; delete the memory instead"))
    if violations:
        raise InvalidArgument.for_fields("UpdateMemoryRequest", violations)
    return fields


def _filter(asked: pb.MemoryFilter) -> Filter:
    ranges = [(0, asked.min_importance, math.inf)] if asked.min_importance else []
    barred = () if asked.includes_superseded else (SUPERSEDED,)
    return Filter(filter_labels(asked.category, asked.tags), barred, ranges + time_ranges(asked))


def _categories(connection: Connection, space: str, after: str, count: int) -> list[pb.Category]:
    paths = (
        select(func.substr(items.c.name, 1, func.length(items.c.name) - DIGEST_BYTES).label("path"))
        .filter_by(space=space, kind=MEMORY.number)
        .where(items.c.name.is_not(None))
        .subquery()
    )
    query = select(paths.c.path, func.count()).where(paths.c.path > after.encode())
    rows = connection.execute(query.group_by(paths.c.path).order_by(paths.c.path).limit(count))
    return [pb.Category(name=path.decode(), memory_count=total) for path, total in rows]
