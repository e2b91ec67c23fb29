"""Who may use a conversation: its owner, and a key that oversees it, as with files and tasks."""

from typing import Any

from sqlalchemy import Connection, select

from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.call import Call
from hailwire.rpc.errors import NotFound
from hailwire.rpc.ids import digest
from hailwire.services.items import reads
from hailwire.services.items.kinds import CONVERSATION, TURN, Kind, conversation_item_id
from hailwire.services.items.tables import items
from hailwire.store.statements import Statement
from hailwire.v1.conversation_pb2 import Conversation

_ALL = Statement(
    select(items.c.position, items.c.body).where(reads.OF_KIND, items.c.body.is_not(None))
)


def owner_id_of(identity: Identity) -> str:
    """An agent gets a new key at each start, so the key that started it stands in for it."""
    return identity.principal.rpartition("/")[2]


def oversees_all(call: Call) -> bool:
    return "oversee:*" in call.identity.grants


def may_use(connection: Connection, call: Call, conversation: Conversation) -> bool:
    if oversees_all(call):
        return True
    if conversation.owner_id:
        is_own, agent = conversation.owner_id == owner_id_of(call.identity), conversation.agent
    else:  # It was imported, or stored before conversations had owners.
        names = reads.starting_with(digest(conversation.id))
        if not (turns := reads.named_page(connection, call.space, TURN, names, 1).items):
            return False
        is_own, agent = turns[0].provenance.actor == call.caller, turns[0].provenance.agent
    needed = (f"task:{agent}", f"oversee:{agent}")
    return is_own or (bool(agent) and call.identity.grants.covers(needed))


def is_hidden(connection: Connection, call: Call, kind: Kind, item: Any) -> bool:
    """Whether the item is a conversation that the caller may not use, or a turn of one."""
    if kind is TURN:
        return _is_closed(connection, call, item.conversation_id)
    return kind is CONVERSATION and not may_use(connection, call, item)


def require_open(connection: Connection, call: Call, conversation_id: str) -> None:
    if _is_closed(connection, call, conversation_id):
        raise taken(call, conversation_id)


def taken(call: Call, conversation_id: str) -> NotFound:
    return NotFound(
        f"key {call.caller!r} has no conversation {conversation_id!r}, and another key uses that "
        "id; choose another id, or use a key with the grant 'oversee:*'"
    )


def usable(connection: Connection, call: Call) -> dict[int, str]:
    """The ids of the space's conversations that the caller may use, by position."""
    rows = _ALL.rows(connection, space=call.space, kind=CONVERSATION.number)
    found = ((position, Conversation.FromString(bytes(body))) for position, body in rows)
    return {position: each.id for position, each in found if may_use(connection, call, each)}


def _is_closed(connection: Connection, call: Call, conversation_id: str) -> bool:
    if oversees_all(call):
        return False
    stored = reads.by_id(connection, call.space, conversation_item_id(conversation_id))
    return bool(stored and stored.item and not may_use(connection, call, stored.item))
