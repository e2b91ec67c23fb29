"""Makes secrets and turns them back into identities."""

import hashlib
import secrets

from nacl.signing import SigningKey
from sqlalchemy import ColumnElement

from hailwire.rpc.authority import Identity
from hailwire.rpc.errors import AlreadyExists, Unauthenticated
from hailwire.rpc.secrets import format_secret, parse_secret
from hailwire.services.keys import records
from hailwire.store.store import Store
from hailwire.v1.key_pb2 import Key


class Keyring:
    def __init__(self, store: Store, server_key: SigningKey) -> None:
        self._store = store
        self.server_key = server_key
        self._server_public_key = bytes(server_key.verify_key)
        self.known: dict[str | bytes, Identity] = {}
        """By secret, so that only a key's first call pays for cryptography and SQL."""
        self._by_id: dict[str, Identity] = {}
        self.revoked_ids: set[str] = set()

    def new_secret(self) -> str:
        return format_secret(secrets.token_bytes(32), self._server_public_key)

    def derived_secret(self, key_id: str) -> str:
        """The same secret each time, so that an agent's restarts leave no trail of keys."""
        digest = hashlib.blake2b(
            key_id.encode(), digest_size=32, key=bytes(self.server_key), person=b"agent key"
        )
        return format_secret(digest.digest(), self._server_public_key)

    def public_key(self, secret: str) -> bytes:
        seed, server_public_key = parse_secret(secret)
        if server_public_key != self._server_public_key:
            raise Unauthenticated("this key belongs to another Hailwire installation")
        return bytes(SigningKey(seed).verify_key)

    async def install_owner(self, secret: str) -> None:
        owner = Key(id=records.OWNER_ID, name="owner", grants=["*"], spaces=["*"])
        owner.create_time.GetCurrentTime()
        public_key = self.public_key(secret)
        await self._store.write(records.find_or_add, owner, owner.name, lambda _: public_key)

    async def install_public(self, grants: list[str]) -> Identity:
        """The key that callers with no key act under. Nobody has its secret."""
        key = Key(
            id=records.PUBLIC_ID,
            name="anyone/public",
            grants=grants,
            spaces=["public"],
            parent_id=records.OWNER_ID,
        )
        key.create_time.GetCurrentTime()
        try:
            await self._store.write(
                records.find_or_add, key, key.name, lambda _: secrets.token_bytes(32)
            )
        except AlreadyExists:
            raise Unauthenticated("public access has been revoked") from None
        return await self._look_up(records.keys.c.id == key.id)

    async def identify(self, secret: str | bytes) -> Identity:
        public_key = secret if isinstance(secret, bytes) else self.public_key(secret)
        identity = self.known[secret] = await self._look_up(records.keys.c.public_key == public_key)
        return identity

    async def identify_id(self, key_id: str) -> Identity:
        if key_id not in self._by_id:
            await self._look_up(records.keys.c.id == key_id)
        return self._by_id[key_id]

    async def _look_up(self, condition: ColumnElement[bool]) -> Identity:
        lineage = await self._store.read(records.lineage, condition)
        if not lineage:
            raise Unauthenticated("this key is unknown here")
        key, *ancestors = lineage
        # The set covers a revocation that was committed while we read.
        if any(each.HasField("revoke_time") or each.id in self.revoked_ids for each in lineage):
            raise Unauthenticated(f"key {key.name!r} has been revoked")
        identity = self._by_id[key.id] = Identity.of(key, ancestors)
        return identity

    def forget(self, revoked_ids: set[str]) -> None:
        self.revoked_ids |= revoked_ids
        self._by_id = {id: each for id, each in self._by_id.items() if id not in revoked_ids}
        self.known = {s: each for s, each in self.known.items() if each.key_id not in revoked_ids}
