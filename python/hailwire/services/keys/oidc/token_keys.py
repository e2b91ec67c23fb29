"""Turns a provider's token, or a credential that was made from an ID token, into an identity."""

import base64
import json
import time
from collections.abc import Callable
from dataclasses import replace

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox

from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.rpc.auth.key_derivation import Purpose, derive
from hailwire.rpc.errors import PermissionDenied, Unauthenticated
from hailwire.services.keys import people
from hailwire.services.keys.keyring import CREDENTIAL_PREFIX, WITHDRAWN, Keyring
from hailwire.services.keys.oidc.provider import Provider
from hailwire.services.keys.oidc.rules import Claims, access_for, deciding
from hailwire.services.keys.oidc.settings import Oidc
from hailwire.services.keys.oidc.tokens import Token
from hailwire.services.keys.token_claims import with_token
from hailwire.store.store import Store
from hailwire.v1.key_pb2 import Person

MAX_CACHED = 10_000
MAX_CACHED_BYTES = 32 * 2**20
NO_ACCESS = "no rule in [oidc] gives {!r} both a grant and a space; ask this server's owner"


class TokenKeys:
    def __init__(self, oidc: Oidc, provider: Provider, store: Store, keyring: Keyring) -> None:
        self._oidc = oidc
        self._provider = provider
        self._store = store
        self._keyring = keyring
        self._box = SecretBox(derive(keyring.data_key, Purpose.SIGN_IN_CREDENTIALS, oidc.issuer))
        self._cache: dict[str, Identity] = {}
        self._cached_bytes = 0
        keyring.max_absence_seconds = oidc.absence_seconds
        keyring.accept_tokens(self.identify)
        keyring.changed.add(self._forget_keys)
        provider.signers_withdrawn.add(self._forget_signers)

    async def identify(self, secret: str) -> Identity:
        if (known := self._cache.get(secret)) and not known.has_expired:
            return known
        if secret.startswith(CREDENTIAL_PREFIX):
            identity = await self._identify_credential(secret)
        else:
            identity = await self._admit(await self._provider.verify(secret, self._oidc.audience))
        self._remember(secret, identity)
        return identity

    async def new_credential(self, token: Token, seconds: float) -> str:
        """What a console session holds in place of a key, since an ID token is no bearer token.

        It never leaves the servers. With 0 seconds, it ends with the token.
        """
        identity = await self._admit(token, is_id_token=True)
        expire_micros = round((time.time() + seconds) * 1e6) if seconds else token.expire_micros
        signer = b"" if seconds else token.signer
        claims = deciding(self._oidc.rules, token.claims)
        text = json.dumps([identity.key_id, expire_micros, signer.hex(), claims], default=sorted)
        sealed = self._box.encrypt(text.encode())
        return CREDENTIAL_PREFIX + base64.urlsafe_b64encode(sealed).decode()

    async def _identify_credential(self, secret: str) -> Identity:
        try:
            text = self._box.decrypt(
                base64.urlsafe_b64decode(secret.removeprefix(CREDENTIAL_PREFIX))
            )
        except (CryptoError, ValueError):
            raise Unauthenticated("this session is unknown here; sign in again") from None
        key_id, expire_micros, signer_hex, listed = json.loads(text)
        if expire_micros <= time.time() * 1e6:
            raise Unauthenticated("this session has expired; sign in again")
        claims = {name: set(values) for name, values in listed.items()}
        if signer := bytes.fromhex(signer_hex):
            await self._provider.require_signer(signer)
        return self._bounded(await self._keyring.identify_id(key_id), claims, expire_micros, signer)

    async def _admit(self, token: Token, is_id_token: bool = False) -> Identity:
        oidc = self._oidc
        person = Person(issuer=oidc.issuer, subject=token.subject)
        key = await self._store.read(people.find, person)
        # Some providers give anyone an account, so a stranger's token must store nothing.
        if not (key or all(access_for(oidc.rules, token.claims))):
            raise PermissionDenied(NO_ACCESS.format(token.label[:100]))
        if not key or not (
            key.HasField("revoke_time") or with_token(key.person, token, is_id_token) == key.person
        ):
            key = await self._keyring.change(people.sign_in, oidc, person, token, is_id_token)
        if key.HasField("revoke_time"):
            raise Unauthenticated.with_advice(
                f"{key.name!r} has been revoked", "the owner can run `hailwire keys readmit`"
            )
        identity = await self._keyring.identify_id(key.id)
        return self._bounded(identity, token.claims, token.expire_micros, token.signer)

    def _bounded(
        self, key: Identity, claims: Claims, expire_micros: int, signer: bytes
    ) -> Identity:
        """What both the person's key and these claims allow."""
        if signer and not self._provider.publishes(signer):  # It went while the key was being read.
            raise Unauthenticated(WITHDRAWN)
        grants, spaces = access_for(self._oidc.rules, claims)
        bound = Patterns(grants, key_name=key.name)
        identity = key.limited_to(bound, Patterns(spaces))
        if not ((listed := key.grants.intersection(bound)) and identity.spaces.listed):
            raise PermissionDenied(NO_ACCESS.format(key.name))
        own = Patterns(listed, identity.grants.bounds, key.name)
        return replace(identity, grants=own, public_key=signer, expire_micros=expire_micros)

    def _remember(self, secret: str, identity: Identity) -> None:
        """When it is full, the oldest go. Each of those costs one more check if it comes again."""
        cache = self._cache
        self._cached_bytes += 0 if secret in cache else len(secret)
        cache[secret] = identity
        while len(cache) > MAX_CACHED or self._cached_bytes > MAX_CACHED_BYTES:
            self._drop(next(iter(cache)))

    def _drop(self, secret: str) -> None:
        del self._cache[secret]
        self._cached_bytes -= len(secret)

    def _forget(self, chosen: Callable[[Identity], bool]) -> None:
        for secret in [secret for secret, each in self._cache.items() if chosen(each)]:
            self._drop(secret)

    def _forget_keys(self, key_ids: set[str]) -> None:
        self._forget(lambda each: each.key_id in key_ids)

    def _forget_signers(self, signers: set[bytes]) -> None:
        self._forget(lambda each: each.public_key in signers)
        self._keyring.signers_withdrawn.emit(signers)
