from dataclasses import replace

import numpy as np
from sqlalchemy import Connection

from hailwire.rpc.call import Call
from hailwire.rpc.ids import digest, new_id
from hailwire.rpc.paging import page_position, page_token
from hailwire.rpc.request_ids import RequestId
from hailwire.rpc.schemas.json_text import load_json
from hailwire.rpc.size_limits import check_content_size
from hailwire.search.entries import label
from hailwire.search.index import Filter
from hailwire.services.forgetting.eraser import Eraser
from hailwire.services.items import conversation_access as access
from hailwire.services.items import reads, repeats
from hailwire.services.items.changes import Changes
from hailwire.services.items.items import Items, show, time_ranges
from hailwire.services.items.kinds import (
    CONVERSATION,
    TURN,
    conversation_item_id,
    turn_name,
)
from hailwire.services.items.rows import copy_of
from hailwire.v1 import conversation_pb2 as pb
from hailwire.v1.message_pb2 import ROLE_USER

LAST_NUMBER = 2**32 - 1
TITLE_CHARACTERS = 80


class ConversationService:
    def __init__(self, items: Items, eraser: Eraser) -> None:
        self._items = items
        self._eraser = eraser

    async def append_turns(
        self, request: pb.AppendTurnsRequest, call: Call
    ) -> pb.AppendTurnsResponse:
        check_content_size(request.ByteSize(), "the request")
        for position, turn in enumerate(request.turns):
            load_json(turn.detail_json or "null", f"turns[{position}].detail_json")
        request_id, drafts = RequestId.of(call, request.request_id), (TURN, request.turns)
        task, has_users_turn = call.identity.task, any(t.role == ROLE_USER for t in request.turns)
        trusted_text = (
            await task.trusted_text() if task and task.is_untrusted and has_users_turn else ""
        )
        appended = await self._items.write(
            call, _append, call, request, request_id, trusted_text, drafts=drafts
        )
        if task and task.info.conversation_id != request.conversation_id:
            task.cite(appended.ids)
        return appended

    async def list_turns(self, request: pb.ListTurnsRequest, call: Call) -> pb.ListTurnsResponse:
        is_backwards = request.is_newest_first
        start = page_position(
            request.page_token, request.start_number or LAST_NUMBER * is_backwards
        )
        start = min(start, LAST_NUMBER)
        first, last = (0, start) if is_backwards else (start, LAST_NUMBER)
        names = turn_name(request.conversation_id, first), turn_name(request.conversation_id, last)
        turns, more = await self._items.store.peek(_turns, call, request, names)
        show(call, TURN, turns)
        token = page_token(turns[-1].number + (-1 if is_backwards else 1)) if turns and more else ""
        return pb.ListTurnsResponse(turns=turns, next_page_token=token)

    async def search_turns(
        self, request: pb.SearchTurnsRequest, call: Call
    ) -> pb.SearchTurnsResponse:
        within = [label("conversation", request.conversation_id)] if request.conversation_id else []
        wanted = Filter(within, ranges=time_ranges(request))
        if not access.oversees_all(call):
            usable = await self._items.store.read(access.usable, call)
            wanted = replace(wanted, any_labels=[label("conversation", c) for c in usable.values()])
        found = await self._items.search(
            call, TURN, request.query, request.limit, wanted, is_whole=False
        )
        return pb.SearchTurnsResponse(
            results=[pb.TurnResult(turn=turn, score=score) for turn, score in found]
        )

    async def list_conversations(
        self, request: pb.ListConversationsRequest, call: Call
    ) -> pb.ListConversationsResponse:
        if access.oversees_all(call):
            listing = self._items.newest(call, CONVERSATION, request)
        else:
            positions = np.fromiter(await self._items.store.read(access.usable, call), np.int64)
            listing = self._items.newest_among(call, CONVERSATION, request, positions)
        conversations, token = await listing
        show(call, TURN, await self._items.store.read(_add_titles, call.space, conversations))
        return pb.ListConversationsResponse(conversations=conversations, next_page_token=token)

    async def forget_conversation(
        self, request: pb.ForgetConversationRequest, call: Call
    ) -> pb.ForgetConversationResponse:
        forgetting = self._eraser.forget_conversation(call, request)
        return pb.ForgetConversationResponse(forgotten=await forgetting)


def _turns(
    connection: Connection, call: Call, request: pb.ListTurnsRequest, names: tuple[bytes, bytes]
) -> reads.Page:
    size, is_whole = request.page_size, not request.omits_details
    page = reads.named_page(
        connection, call.space, TURN, names, size, is_whole, request.is_newest_first
    )
    # After the turns, in case another key begins the conversation between the two reads.
    access.require_open(connection, call, request.conversation_id)
    return page


def _append(
    changes: Changes,
    call: Call,
    request: pb.AppendTurnsRequest,
    request_id: RequestId,
    trusted_text: str,
) -> pb.AppendTurnsResponse:
    connection, space, count = changes.connection, changes.space, len(request.turns)
    if first := repeats.earlier(
        changes, TURN, request_id, lambda first, _: _is_same(changes, request, first)
    ):
        return pb.AppendTurnsResponse(
            ids=_ids(first.id, count), last_number=first.number + count - 1
        )
    stored = reads.by_id(connection, space, conversation_item_id(request.conversation_id))
    if not stored:
        conversation = pb.Conversation(id=request.conversation_id, agent=changes.author.agent)
        conversation.owner_id = access.owner_id_of(call.identity)
    elif not access.may_use(connection, call, conversation := stored.item):
        raise access.taken(call, request.conversation_id)
    ids = _ids(new_id(), count)
    for turn_id, given in zip(ids, request.turns, strict=True):
        conversation.turn_count += 1
        turn = copy_of(given)
        turn.id, turn.conversation_id = turn_id, conversation.id
        turn.number = conversation.turn_count
        told = given.provenance
        # The words that started the task are the user's, whatever the task has read since.
        is_users = bool(trusted_text) and (given.role, given.content) == (ROLE_USER, trusted_text)
        provenance = changes.provenance(told.source_ids, told.is_untrusted, heeds_task=not is_users)
        turn.provenance.CopyFrom(provenance)
        changes.add(TURN, turn, request_id if turn_id == ids[0] else None)
        if not conversation.HasField("create_time"):
            conversation.create_time.CopyFrom(turn.create_time)
        conversation.update_time.CopyFrom(turn.create_time)
    (changes.rewrite if stored else changes.add)(CONVERSATION, conversation)
    return pb.AppendTurnsResponse(ids=ids, last_number=conversation.turn_count)


def _is_same(changes: Changes, request: pb.AppendTurnsRequest, first: pb.Turn) -> bool:
    """Whether the call that added `first` had these turns. A forgotten turn matches any."""

    def said(turn: pb.Turn) -> tuple[object, ...]:
        return turn.role, turn.speaker, turn.content, turn.detail_json

    ids = _ids(first.id, len(request.turns) + 1)
    *found, further = (reads.by_id(changes.connection, changes.space, each) for each in ids)
    return (first.conversation_id, further) == (request.conversation_id, None) and all(
        stored and (stored.item is None or said(stored.item) == said(given))
        for stored, given in zip(found, request.turns, strict=True)
    )


def _ids(first_id: str, count: int) -> list[str]:
    """A retry can tell them all from the first."""
    return [first_id, *(f"{first_id}{position:03x}" for position in range(1, count))]


def _add_titles(
    connection: Connection, space: str, conversations: list[pb.Conversation]
) -> list[pb.Turn]:
    """A title is never stored, so it goes when its turn is forgotten."""
    firsts = []
    for conversation in conversations:
        names = reads.starting_with(digest(conversation.id))
        for turn in reads.named_page(connection, space, TURN, names, 1).items:
            conversation.title = turn.content = turn.content[:TITLE_CHARACTERS]
            firsts.append(turn)
    return firsts
