import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection

from hailwire.rpc.call import Call
from hailwire.rpc.errors import InvalidArgument, PermissionDenied
from hailwire.rpc.request_ids import RequestId
from hailwire.services.dreams import applier, pruning
from hailwire.services.dreams.applier import DreamApplier
from hailwire.services.dreams.unread import UnreadItems
from hailwire.services.items import kinds, reads
from hailwire.services.items.access import may_read
from hailwire.services.items.changes import Changes
from hailwire.services.items.conversation_access import is_hidden
from hailwire.services.items.items import Items, show
from hailwire.services.items.kinds import DREAM, DREAM_CHANGE, KINDS_BY_NAME, TURN, Kind
from hailwire.v1 import dream_pb2 as pb

READABLE = ("memory", "turn", "triple", "skill", "feedback")
HIDDEN_TURN_WAIT_SECONDS = 7 * 86_400


class _DryRunError(Exception):
    """Has the store roll a dream back."""


class DreamService:
    def __init__(self, items: Items) -> None:
        self._items = items
        self._store = items.store

    async def read_news(self, request: pb.ReadNewsRequest, call: Call) -> pb.ReadNewsResponse:
        names, wanted = set(request.kinds), list[Kind]()
        read: Callable[[UnreadItems], pb.ReadNewsResponse]
        if names == {"conversation"}:
            wanted, read = (
                [TURN],
                UnreadItems.wait if request.asks_only_wait else UnreadItems.by_conversation,
            )
        elif request.asks_only_wait:
            fault = 'needs the kind "conversation" alone'
            raise InvalidArgument.for_fields("bad reading", [("asks_only_wait", fault)])
        elif names == {"dead_letter"}:
            call.identity.require("method:BusService/ListDeadLetters")
            read = UnreadItems.dead_letters
        elif names <= set(READABLE):
            wanted = [KINDS_BY_NAME[name] for name in names]
            read = functools.partial(UnreadItems.in_order, kinds=wanted)
        else:
            fault = f"may be {', '.join(READABLE)}, or else conversation or dead_letter alone"
            raise InvalidArgument.for_fields("bad kinds", [("kinds", fault)])
        self._require_may_read(call, wanted)
        found = await self._store.read(lambda c: read(UnreadItems(c, call.space, request)))
        if TURN in wanted:
            await self._store.read(_omit_hidden_turns, call, found)
        for kind in wanted:
            show(call, kind, [item for k, item in map(kinds.unwrapped, found.items) if k is kind])
        return found

    async def apply_dream(self, request: pb.ApplyDreamRequest, call: Call) -> pb.ApplyDreamResponse:
        pruned_kinds = pruning.PRUNED_KINDS if request.prunes else ()
        self._require_may_read(call, pruned_kinds)
        for kind in (*(kinds.unwrapped(each.item)[0] for each in request.proposals), *pruned_kinds):
            if kind:
                call.identity.require(f"method:{kind.remover}")
        # The search reads the whole graph, so it must not hold up the store's writer.
        prunable = await self._store.read(pruning.prunable, call.space) if request.prunes else []
        try:
            applier = await self._items.write(
                call, _apply, request, RequestId.of(call, request.request_id), prunable
            )
        except _DryRunError as dry:
            applier = dry.args[0]
            applier.dream.id = ""
        show(call, DREAM_CHANGE, applier.made)
        shown = applier.made if request.is_dry_run else ()
        if task := call.identity.task:
            task.cite(each.provenance.source_ids[0] for each in applier.made)
        return pb.ApplyDreamResponse(dream=applier.dream, changes=shown)

    async def list_dreams(self, request: pb.ListDreamsRequest, call: Call) -> pb.ListDreamsResponse:
        dreams, token = await self._items.newest(call, DREAM, request)
        return pb.ListDreamsResponse(dreams=dreams, next_page_token=token)

    async def get_dream(self, request: pb.GetDreamRequest, call: Call) -> pb.GetDreamResponse:
        dream = await self._store.peek(reads.live, call.space, DREAM, request.id)
        positions = await self._store.peek(applier.change_positions, call.space, dream.id)
        changes = await self._store.read(reads.fitting, call.space, DREAM_CHANGE, positions)
        show(call, DREAM_CHANGE, changes.values())
        return pb.GetDreamResponse(dream=dream, changes=changes.values())

    async def undo_dream(self, request: pb.UndoDreamRequest, call: Call) -> pb.UndoDreamResponse:
        await self._items.write(call, applier.undo, request.id)
        return pb.UndoDreamResponse()

    def _require_may_read(self, call: Call, wanted: Sequence[Kind]) -> None:
        for kind in wanted:
            if not may_read(call, kind, None, self._store.clock):
                raise PermissionDenied(f"key {call.caller!r} has no grant to read a {kind.name}")


def _omit_hidden_turns(connection: Connection, call: Call, found: pb.ReadNewsResponse) -> None:
    """The space's keys share a pass's cursor, so a turn that is left out will never be read.

    So a recent one waits for a dream that may read it. An old one must not stop the pass for ever.
    """
    turns = {each.turn.conversation_id: each.turn for each in found.items if each.HasField("turn")}
    hidden_ids = {name for name, each in turns.items() if is_hidden(connection, call, TURN, each)}
    for index, each in reversed([*enumerate(found.items)]):
        if each.turn.conversation_id in hidden_ids:
            if abs(time.time() - each.turn.create_time.seconds) < HIDDEN_TURN_WAIT_SECONDS:
                raise PermissionDenied(
                    f"key {call.caller!r} needs the grant 'oversee:*' "
                    "to read another key's conversation"
                )
            del found.items[index]


def _apply(
    changes: Changes,
    request: pb.ApplyDreamRequest,
    request_id: RequestId,
    prunable: Sequence[tuple[Kind, Any]],
) -> DreamApplier:
    applier = DreamApplier(changes, request, request_id, prunable)
    if request.is_dry_run:
        raise _DryRunError(applier)
    return applier
