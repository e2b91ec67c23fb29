"""Keys in SQL. Only public halves are stored."""

from collections.abc import Callable

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.errors import AlreadyExists, FailedPrecondition, NotFound
from hailwire.store.schema import metadata
from hailwire.store.sql import upsert
from hailwire.v1.key_pb2 import Key

OWNER_ID = "0"
PUBLIC_ID = "1"
MAX_LINEAGE = 8

keys = sa.Table(
    "keys",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("public_key", sa.LargeBinary, nullable=False, unique=True),
    sa.Column("live_name", sa.Text, unique=True),  # Null once revoked, which frees the name.
    sa.Column("parent_id", sa.Text, nullable=False, index=True),
    sa.Column("body", sa.LargeBinary, nullable=False),
)


def add(connection: Connection, key: Key, public_key: bytes, live_name: str) -> None:
    if len(lineage(connection, keys.c.id == key.parent_id)) >= MAX_LINEAGE:
        raise FailedPrecondition(f"keys may descend from one another at most {MAX_LINEAGE} deep")
    key.public_key = public_key
    row = {"id": key.id, "parent_id": key.parent_id, "body": key.SerializeToString()}
    insert = upsert(connection, keys).values(**row, public_key=public_key, live_name=live_name)
    if not connection.scalar(insert.on_conflict_do_nothing().returning(keys.c.id)):
        raise AlreadyExists(f"a live key is already named {key.name!r}; revoke it or pick another")


def find_or_add(
    connection: Connection, key: Key, live_name: str, public_key_of: Callable[[str], bytes]
) -> Key:
    """The live key of this name, which gets the public key given for its id."""
    found = connection.scalar(sa.select(keys.c.body).where(keys.c.live_name == live_name))
    if found is None:
        add(connection, key, public_key_of(key.id), live_name)
        return key
    stored = Key.FromString(found)
    stored.grants[:] = key.grants
    stored.public_key = public_key_of(stored.id)
    changes = {"public_key": stored.public_key, "body": stored.SerializeToString()}
    connection.execute(sa.update(keys).where(keys.c.id == stored.id).values(changes))
    return stored


def lineage(connection: Connection, first: sa.ColumnElement[bool]) -> list[Key]:
    """The key that meets the condition, its parent, and so on up to the owner."""
    found: list[Key] = []
    while body := connection.scalar(sa.select(keys.c.body).where(first)):
        found.append(Key.FromString(body))
        first = keys.c.id == found[-1].parent_id
    return found


def page(connection: Connection, root_id: str, revoked: bool, after: str, size: int) -> list[Key]:
    query = sa.select(keys.c.body).where(_family(root_id), keys.c.id > after)
    if not revoked:
        query = query.where(keys.c.live_name.is_not(None))
    bodies = connection.scalars(query.order_by(keys.c.id).limit(size))
    return [Key.FromString(body) for body in bodies]


def revoke(connection: Connection, root_id: str, id_or_name: str) -> list[Key]:
    """Revokes a key of this family, given first, and those that descend from it."""
    named = sa.or_(keys.c.id == id_or_name, keys.c.live_name == id_or_name)
    key_id = connection.scalar(
        sa.select(keys.c.id).where(named, _family(root_id)).order_by(keys.c.id)
    )
    if key_id is None:
        raise NotFound(f"you manage no key {id_or_name!r}; for an agent's key, give its id")
    if key_id == OWNER_ID:
        raise FailedPrecondition("to replace the owner's key, delete owner.key and restart")
    bodies = connection.scalars(sa.select(keys.c.body).where(_family(key_id))).all()
    family = sorted(map(Key.FromString, bodies), key=lambda key: key.id != key_id)
    for key in family:
        if not key.HasField("revoke_time"):
            key.revoke_time.GetCurrentTime()
            changes = {"live_name": None, "body": key.SerializeToString()}
            connection.execute(sa.update(keys).where(keys.c.id == key.id).values(changes))
    return family


def _family(root_id: str) -> sa.ColumnElement[bool]:
    tree = sa.select(keys.c.id).where(keys.c.id == root_id).cte(recursive=True)
    tree = tree.union_all(sa.select(keys.c.id).where(keys.c.parent_id == tree.c.id))
    return keys.c.id.in_(sa.select(tree.c.id))
