"""People in SQL. Each is a key with no secret.

A row of `public_keys` leads from the issuer and subject to the key. It stays when the key is
revoked, which is what keeps that person out, and readmitting them deletes it.
"""

import hashlib
import json
import re

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.errors import FailedPrecondition, NotFound
from hailwire.rpc.ids import new_id
from hailwire.services.keys import records
from hailwire.services.keys.oidc.rules import access_for, space_grants_for, verified_email
from hailwire.services.keys.oidc.settings import Oidc
from hailwire.services.keys.oidc.tokens import Token
from hailwire.services.keys.records import NO_SERVER_KEY, OWNER_ID, PublicKeys, keys, public_keys
from hailwire.services.keys.token_claims import claims_of, with_token
from hailwire.v1.key_pb2 import Key, Person

PREFIX = "person/"
MAX_LABEL = 50


def find(connection: Connection, person: Person) -> Key | None:
    lineage, _ = records.holder(connection, _handle(person))
    return lineage[0] if lineage else None


def sign_in(
    connection: Connection, oidc: Oidc, person: Person, token: Token, is_id_token: bool
) -> Key:
    """Makes their key, or brings it up to date with this token."""
    if key := find(connection, person):
        if not key.HasField("revoke_time"):
            key.person.CopyFrom(with_token(key.person, token, is_id_token))
            _save(connection, key, oidc)
        return key
    name = _new_name(connection, person, token)
    key = Key(id=new_id(), name=name, parent_id=OWNER_ID)
    key.person.CopyFrom(with_token(person, token, is_id_token))
    _apply_rules(key, oidc)
    key.create_time.GetCurrentTime()
    records.add(connection, key, PublicKeys(_handle(person), NO_SERVER_KEY), name)
    return key


def out_of_date(connection: Connection, oidc: Oidc) -> list[Key]:
    """Those to whom these settings give something other than what they have."""
    live = _people(connection, keys.c.live_name.is_not(None))
    return [each for each in live if _apply_rules(each, oidc)]


def follow_settings(connection: Connection, oidc: Oidc) -> None:
    for key in _people(connection, keys.c.live_name.is_not(None)):
        _save(connection, key, oidc)


def barred(connection: Connection) -> list[Key]:
    """Those who have been revoked and not readmitted."""
    return _people(connection, keys.c.live_name.is_(None))


def readmit(connection: Connection, root_id: str, id_or_name: str) -> Key:
    managed = _people(connection, keys.c.live_name.is_(None) & records.in_subtree(root_id))
    found = [each for each in managed if id_or_name in (each.id, each.name)]
    if not found:
        raise NotFound(
            f"you manage no revoked person {id_or_name!r}; see `hailwire keys list --all`"
        )
    if len(found) > 1:
        ids = ", ".join(each.id for each in found)
        raise FailedPrecondition(f"several people are named {id_or_name!r}; give one of {ids}")
    connection.execute(sa.delete(public_keys).filter_by(key_id=found[0].id))
    return found[0]


def _new_name(connection: Connection, person: Person, token: Token) -> str:
    """Tools and the audit record go by the name, so it must never pass for someone else's."""
    label = re.sub(r"[^A-Za-z0-9_.@-]", "_", token.label)[:MAX_LABEL]
    name, handle = PREFIX + label, _handle(person)
    # A revocation frees `live_name`, and leaves the name only in the body.
    rows = sa.select(keys.c.body).filter_by(parent_id=OWNER_ID, live_name=None)
    revoked = map(Key.FromString, connection.scalars(rows).all())
    needs_suffix = (
        ("@" in label and label != verified_email(token.payload))
        or connection.scalar(sa.select(keys.c.id).filter_by(live_name=name))
        or any(each.name == name and _handle(each.person) != handle for each in revoked)
    )
    return f"{name}/{handle.hex()[-12:]}" if needs_suffix else name


def _save(connection: Connection, key: Key, oidc: Oidc) -> None:
    if _apply_rules(key, oidc):
        # The keys that were made with it are bounded by it, so servers must read those again too.
        subtree = sa.select(keys.c.id).where(
            records.in_subtree(key.id), keys.c.live_name.is_not(None)
        )
        for key_id in connection.scalars(subtree).all():
            records.note_change(connection, Key(id=key_id))
    connection.execute(sa.update(keys).filter_by(id=key.id).values(body=key.SerializeToString()))


def _apply_rules(key: Key, oidc: Oidc) -> bool:
    """Gives the key what the rules give its claims. True if that changes it."""
    person, before = key.person, key.SerializeToString()
    rules, claims = oidc.rules if oidc.issuer == person.issuer else [], claims_of(person)
    key.grants[:], key.spaces[:] = access_for(rules, claims)
    del person.space_grants[:]
    person.space_grants.extend(space_grants_for(rules, claims))
    return key.SerializeToString() != before


def _people(connection: Connection, condition: sa.ColumnElement[bool]) -> list[Key]:
    ids = sa.select(public_keys.c.key_id).filter_by(server_public_key=NO_SERVER_KEY)
    bodies = connection.scalars(sa.select(keys.c.body).where(keys.c.id.in_(ids), condition))
    return [Key.FromString(body) for body in bodies]


def _handle(person: Person) -> bytes:
    """Longer than any public key, so that no secret can lead to the row."""
    return b"person" + hashlib.sha256(json.dumps([person.issuer, person.subject]).encode()).digest()
