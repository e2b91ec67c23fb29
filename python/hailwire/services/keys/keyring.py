"""Makes secrets and turns them back into identities."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar, TypeVarTuple

from nacl.signing import SigningKey
from sqlalchemy import Connection

from hailwire.bus.event_sealing import KEY_ID_BYTES
from hailwire.cluster.caches import Caches
from hailwire.rpc.auth.identity import Identity, Patterns, grants_of
from hailwire.rpc.auth.key_derivation import Purpose, derive
from hailwire.rpc.auth.key_secrets import format_secret, is_jwt, parse_secret
from hailwire.rpc.auth.space_grants import GrantsBySpace
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.concurrency.notifier import Notifier
from hailwire.rpc.errors import AlreadyExists, Unauthenticated
from hailwire.services.keys import records, server_keys
from hailwire.services.keys.records import Change, PublicKeys
from hailwire.store.store import Store
from hailwire.v1.key_pb2 import Key

REPLACED = "this key's secret has been replaced; use the new one"
EXPIRED = "this key or token has expired; get a new one"
WITHDRAWN = "the provider has withdrawn the key that signed this token"
CREDENTIAL_PREFIX = "hws_"
TOPIC = "keys"
MAX_ABSENCE_SECONDS = 30 * 86_400

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Keyring:
    data_key: bytes
    owner_key: str

    def __init__(self, store: Store, caches: Caches, own_keys: Sequence[SigningKey]) -> None:
        """New secrets come from the first of the server's keys."""
        self._store = store
        self._caches = caches
        self._sequence = 0
        """Of the last change that it has followed."""
        self.server_keys = own_keys
        self._server_public_keys = [bytes(each.verify_key) for each in own_keys]
        self.own_key = self.new_secret()
        """Stands for the owner in the servers' own calls. It is never stored, nor rotated."""
        self.known: dict[str | bytes, Identity] = {}
        """By secret, so that only a key's first call pays for cryptography and SQL."""
        self._by_id: dict[str, Identity] = {}
        self.revoked_ids: set[str] = set()
        self.end_micros: dict[bytes, int] = {}
        """By public key, for secrets that have been replaced or will expire."""
        self._timers: dict[bytes, asyncio.TimerHandle] = {}
        self.secret_ended: Hook[bytes] = Hook()
        """With the public key of a secret that has expired or been replaced."""
        self.revoked: Hook[set[str]] = Hook()
        self.changed: Hook[set[str]] = Hook()
        self.narrowed: Hook[set[str]] = Hook()
        """With the ids of a person who has lost a grant or a space, and of that person's keys."""
        self.signers_withdrawn: Hook[set[bytes]] = Hook()
        self._identify_token: Callable[[str], Awaitable[Identity]] = _refuse_token
        self._limits: dict[str, tuple[Patterns, Patterns]] = {}
        """Each person's grants and spaces. They change in place, to narrow work under way."""
        self.grants_by_space: dict[str, GrantsBySpace] = {}
        """By key id, for people whose grants differ by space, and for the keys that they made."""
        self._person_ids: dict[str, str] = {}
        self.max_absence_seconds: float = MAX_ABSENCE_SECONDS
        self._current_until: dict[str, float] = {}
        """By key id, the time until which `require_current` need not read the key again."""
        self._renew_event_keys()
        self.owner_changed = Notifier()
        caches.follow(TOPIC, self._catch_up)

    async def install(self) -> None:
        self.data_key = await self._store.write(server_keys.install, self.server_keys)
        self._sequence = await self._store.read(records.last_sequence)
        # Their holders may call only other servers, and the event keys must still change here.
        self._end_by(await self._store.read(records.ending_after, round(time.time() * 1e6)))
        owner = await self._install_owner()
        self.owner_key = self.derived_secret(owner)
        self.known[self.own_key] = replace(Identity.of(owner), public_key=b"")

    def accept_tokens(self, identify: Callable[[str], Awaitable[Identity]]) -> None:
        """Turns on OIDC. Until then, a provider's tokens are refused."""
        self._identify_token = identify

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()

    def new_secret(self) -> str:
        return format_secret(secrets.token_bytes(32), self._server_public_keys[0])

    def derived_secret(self, key: Key) -> str:
        """The same on each server and at each start, for the owner and for agents."""
        name = f"{key.id} {key.rotate_time.ToMicroseconds()}"
        seed = derive(bytes(self.server_keys[0]), Purpose.ISSUED_KEY, name)
        return format_secret(seed, self._server_public_keys[0])

    def derived_public_keys(self, key: Key) -> PublicKeys:
        return self.public_keys_for(self.derived_secret(key))

    def public_keys_for(self, secret: str) -> PublicKeys:
        return PublicKeys(self.public_key(secret), self._server_public_keys[0])

    def public_key(self, secret: str) -> bytes:
        seed, server_public_key = parse_secret(secret)
        if server_public_key not in self._server_public_keys:
            raise Unauthenticated(
                "this key belongs to another Hailwire installation, or to a retired server key"
            )
        return bytes(SigningKey(seed).verify_key)

    async def install_public(self, grants: list[str]) -> Identity:
        """The key that callers with no key act under. Nobody has its secret."""
        key = Key(
            id=records.PUBLIC_ID,
            name="anyone/public",
            grants=grants,
            spaces=[records.PUBLIC_SPACE],
            parent_id=records.OWNER_ID,
        )
        key.create_time.GetCurrentTime()
        try:
            public = PublicKeys(b"", self._server_public_keys[0])
            await self.change(records.find_or_add, key, key.name, lambda _: public)
        except AlreadyExists:
            raise Unauthenticated("public access has been revoked") from None
        return await self.identify_id(key.id)

    async def add(self, key: Key, secret: str, may_expire: bool) -> None:
        if may_expire:  # Every server must then change its event keys, so each has to know.
            await self.change(records.add, key, self.public_keys_for(secret), key.name)
        else:
            await self._store.write(records.add, key, self.public_keys_for(secret), key.name)

    async def install_derived(self, key: Key, live_name: str) -> Key:
        """The live key of this name, which gets these grants."""
        return await self.change(records.find_or_add, key, live_name, self.derived_public_keys)

    async def identify(self, secret: str | bytes) -> Identity:
        if isinstance(secret, str) and (is_jwt(secret) or secret.startswith(CREDENTIAL_PREFIX)):
            return await self._identify_token(secret)
        public_key = secret if isinstance(secret, bytes) else self.public_key(secret)
        sequence = self._sequence
        lineage, end_micros = await self._store.read(records.holder, public_key)
        if sequence != self._sequence:  # What was read may be out of date already.
            return await self.identify(secret)
        identity, key = self._admit(lineage), lineage[0]
        if records.has_expired(key):
            raise Unauthenticated(f"key {key.name!r} has expired")
        identity = replace(
            identity, public_key=public_key, expire_micros=records.expire_micros(key)
        )
        if end_micros:
            self._end_by({public_key: end_micros})
        if self._has_ended(public_key):
            raise Unauthenticated(REPLACED)
        self.known[secret] = identity
        return identity

    async def identify_id(self, key_id: str) -> Identity:
        if known := self._by_id.get(key_id):
            return known
        sequence, lineage = self._sequence, await self._store.read(records.lineage, key_id)
        if sequence != self._sequence:
            return await self.identify_id(key_id)
        return self._admit(lineage)

    async def require_current(self, key_id: str) -> None:
        """For new work that starts under a key although nobody has shown its secret or a token."""
        if time.time() < self._current_until.get(key_id, 0):
            return
        until = float("inf")
        for key in await self._store.read(records.lineage, key_id):
            if records.has_expired(key):
                raise Unauthenticated(f"key {key.name!r} has expired")
            until = min(until, records.expire_micros(key) / 1e6 or until)
            if key.HasField("person"):  # A provider does not tell us when it disables someone.
                until = min(until, key.person.issue_time.seconds + self.max_absence_seconds)
                if until <= time.time():
                    raise Unauthenticated(
                        f"{key.name!r} has not signed in since "
                        f"{key.person.issue_time.ToDatetime():%Y-%m-%d}, and must do so first"
                    )
        self._current_until[key_id] = until

    async def rotate(self, root_id: str, id_or_name: str, overlap_seconds: int) -> tuple[Key, str]:
        secret, end_micros = self.new_secret(), round((time.time() + overlap_seconds) * 1e6)

        def public_keys_of(key: Key) -> PublicKeys:
            is_owner = key.id == records.OWNER_ID
            return self.public_keys_for(self.derived_secret(key) if is_owner else secret)

        key = await self.change(records.rotate, root_id, id_or_name, end_micros, public_keys_of)
        return key, self.derived_secret(key) if key.id == records.OWNER_ID else secret

    async def revoke(self, root_id: str, id_or_name: str) -> Key:
        return await self.change(records.revoke, root_id, id_or_name)

    def event_key(self, queue: str, key_id: bytes) -> bytes:
        """An empty id gives the key of the events that were stored before keys had ids."""
        return derive(self.data_key, Purpose.EVENTS, f"{queue} {key_id.hex()}" if key_id else queue)

    def require_live(self, identity: Identity) -> None:
        """For a call that was admitted a moment ago, and is about to be given a key."""
        if identity.key_id in self.revoked_ids:
            raise Unauthenticated(f"key {identity.name!r} has been revoked")
        if identity.has_expired:
            raise Unauthenticated(EXPIRED)
        if self._has_ended(identity.public_key):
            raise Unauthenticated(REPLACED)

    def is_replaced(self, identity: Identity) -> bool:
        """Whether the caller's secret has a successor, even if it still works."""
        never = float("inf")
        return self.end_micros.get(identity.public_key, never) < (identity.expire_micros or never)

    async def _install_owner(self) -> Key:
        owner = Key(id=records.OWNER_ID, name="owner", grants=["*"], spaces=["*"])
        owner.create_time.GetCurrentTime()
        return await self._store.write(
            records.find_or_add, owner, owner.name, self.derived_public_keys
        )

    async def change(
        self, function: Callable[[Connection, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Returns once this server, and every other that answers, acts on the change."""

        def change(connection: Connection) -> tuple[Result, list[Change]]:
            return function(connection, *arguments), records.changes_after(connection, sequence)

        async def spread() -> Result:
            result, changes = await self._caches.write(TOPIC, change)
            self._follow(changes)
            await self._caches.announce()
            return result

        sequence = self._sequence
        # A caller that hangs up must not leave a key revoked on disk but live in memory.
        return await asyncio.shield(spread())

    async def _catch_up(self) -> None:
        changes = await self._store.read(records.changes_after, self._sequence)
        for _, key, _ in changes:
            if (
                key.id == records.OWNER_ID
                and key.public_key != self.derived_public_keys(key).public_key
            ):
                await self._install_owner()  # It was rotated under the other of two server keys.
        self._follow(changes)

    def _follow(self, changes: list[Change]) -> None:
        if not (changes := [each for each in changes if each.sequence > self._sequence]):
            return
        self._sequence = changes[-1].sequence
        ids = {each.key.id for each in changes}
        self._by_id = {id: each for id, each in self._by_id.items() if id not in ids}
        self.known = {
            secret: each
            for secret, each in self.known.items()
            if each.key_id not in ids or secret == self.own_key
        }
        self.changed.emit(ids)
        for _, key, end_micros in changes:
            self._end_by(end_micros)
            if key.id in self._limits:
                self._follow_person(key, changes)
            if key.id == records.OWNER_ID:
                self.owner_key = self.derived_secret(key)
                self.owner_changed.notify_all()
        if revoked := {each.key.id for each in changes if each.key.HasField("revoke_time")}:
            self.revoked_ids |= revoked
            self._renew_event_keys()
            self.revoked.emit(revoked)

    def _follow_person(self, key: Key, changes: list[Change]) -> None:
        grants, spaces = self._limits[key.id]
        had = grants.listed, spaces.listed
        grants.replace_with(key.grants)
        spaces.replace_with(key.spaces)
        by_space, was = GrantsBySpace(key.person.space_grants), self.grants_by_space.get(key.id)
        for key_id in [each for each, its in self._person_ids.items() if its == key.id]:
            self._set_grants_by_space(key_id, by_space)
        is_split_anew = by_space.given and not (was and was.given == by_space.given)
        if is_split_anew or not (grants.covers(had[0]) and spaces.covers(had[1])):
            subtree = {key.id}
            for _ in range(records.MAX_LINEAGE):
                subtree |= {each.key.id for each in changes if each.key.parent_id in subtree}
            self.narrowed.emit(subtree)

    def _set_grants_by_space(self, key_id: str, by_space: GrantsBySpace) -> None:
        if by_space.given:
            self.grants_by_space[key_id] = by_space
        else:
            self.grants_by_space.pop(key_id, None)

    def _end_by(self, end_micros: dict[bytes, int]) -> None:
        for public_key, micros in end_micros.items():
            if micros < self.end_micros.get(public_key, float("inf")):
                self._end_at(public_key, micros)

    def _has_ended(self, public_key: bytes) -> bool:
        return self.end_micros.get(public_key, float("inf")) <= time.time() * 1e6

    def _renew_event_keys(self) -> None:
        """The id is random, so nobody can fetch its keys ahead, and a restart has none to store."""
        self.event_key_id = secrets.token_bytes(KEY_ID_BYTES)

    def _admit(self, lineage: list[Key]) -> Identity:
        if not lineage:
            raise Unauthenticated("this key is unknown here")
        key, *ancestors = lineage
        if any(each.HasField("revoke_time") for each in lineage):
            raise Unauthenticated(f"key {key.name!r} has been revoked")
        identity = Identity.of(key, ancestors)
        for each in lineage:
            if each.HasField("person"):
                limits = grants_of(each), Patterns(each.spaces)
                identity = identity.limited_to(*self._limits.setdefault(each.id, limits))
                self._person_ids[key.id] = each.id
                self._set_grants_by_space(key.id, GrantsBySpace(each.person.space_grants))
        self._by_id[key.id] = identity
        return identity

    def _end_at(self, public_key: bytes, end_micros: int) -> None:
        self.end_micros[public_key] = end_micros
        if earlier := self._timers.pop(public_key, None):
            earlier.cancel()
        if (seconds := end_micros / 1e6 - time.time()) > 0:
            # The loop's clock stops while a laptop sleeps, so look again within a minute.
            self._timers[public_key] = asyncio.get_running_loop().call_later(
                min(seconds, 60), self._end_at, public_key, end_micros
            )
        else:
            self.known = {s: i for s, i in self.known.items() if i.public_key != public_key}
            self._renew_event_keys()
            self.secret_ended.emit(public_key)


async def _refuse_token(_: str) -> Identity:
    raise Unauthenticated("this server takes no provider's tokens; send a key, or set up [oidc]")
