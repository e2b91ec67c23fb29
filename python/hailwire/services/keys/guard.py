"""The middleware that settles who is calling, in which space, and whether they may."""

import asyncio
import itertools
import time
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from hailwire.rpc.auth.identity import NOBODY, Identity
from hailwire.rpc.call import Call, Handler
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.errors import PermissionDenied, Unauthenticated, Unavailable
from hailwire.rpc.middleware import OpenCalls
from hailwire.services.keys.keyring import EXPIRED, REPLACED, WITHDRAWN, Keyring

LAST_REPLY_SECONDS = 1


@dataclass(slots=True)
class Delegation:
    """A caller's authority, lent to the agent that serves its call."""

    caller: Identity
    space: str
    agent_key_id: str
    has_streams: bool = False
    lent: Identity | None = None


class Guard:
    def __init__(self, keyring: Keyring, open_calls: OpenCalls, server_id: str) -> None:
        self._keyring = keyring
        self._open_calls = open_calls
        self.access_lost: Hook[set[str]] = Hook()
        """With the ids of keys that have been revoked or narrowed, before their streams end."""
        keyring.secret_ended.add(self._end_secret)
        keyring.revoked.add(self._end_keys)
        keyring.narrowed.add(self._check_again)
        keyring.signers_withdrawn.add(self._end_tokens)
        self._delegations: dict[str, Delegation] = {}
        # A handle works only beside its agent's key, so it must be unique but need not be secret.
        # Other servers forward a call to the one that its handle names.
        self._handles = map(f"{server_id}{{}}".format, itertools.count())

    def admit(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """Not a coroutine, since each one in the chain costs every call at every resumption."""
        keyring, identity = self._keyring, call.identity
        if identity is NOBODY:
            if not (known := keyring.known.get(call.secret)):
                return self._admit_stranger(request, call, proceed)
            identity = known
            if call.acting_for:
                identity = self._borrow(call, identity)
        elif identity.key_id in keyring.revoked_ids:  # The server calls, for a task.
            raise PermissionDenied(f"key {identity.name!r} has been revoked")
        elif identity.expire_micros:
            if identity.has_expired:  # A gateway checks once, before it reads the request's body.
                raise Unauthenticated(EXPIRED)
            if call.method.streams_responses:
                proceed = partial(self._until_expiry, identity, proceed)
        call.identity, call.caller = identity, identity.name
        if call.method.grant:
            identity.require(call.method.grant)
        if call.method.needs_space:
            call.space = identity.choose_space(call.space)
            if by_space := keyring.grants_by_space.get(identity.key_id):
                call.identity = by_space.narrow(identity, call.space)
                if call.method.grant:
                    call.identity.require(call.method.grant)
        return proceed(request, call)

    def admit_forwarded(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """Another server has checked the call, and sent a copy of its caller's identity."""
        if call.identity.spaces.bounds:  # True of every person and of the keys that they make.
            return self._follow_person(request, call, proceed)
        return proceed(request, call)

    async def _follow_person(self, request: Any, call: Call, proceed: Handler) -> Any:
        """A task keeps its caller's identity, and a copy would not narrow when the person does."""
        copy = call.identity
        with suppress(Unauthenticated):  # `revoked_ids` stops the work of a revoked key.
            key = await self._keyring.identify_id(copy.key_id)
            if key.spaces.bounds:
                grants, spaces = copy.grants.within(key.grants), copy.spaces.within(key.spaces)
                call.identity = replace(copy, grants=grants, spaces=spaces)
        return await proceed(request, call)

    async def _admit_stranger(self, request: Any, call: Call, proceed: Handler) -> Any:
        identity = await self._keyring.identify(call.secret)
        if call.secret not in self._keyring.known:  # A token, whose expiry each call must check.
            call.identity = self._borrow(call, identity) if call.acting_for else identity
        return await self.admit(request, call, proceed)

    async def _until_expiry(
        self, identity: Identity, proceed: Handler, request: Any, call: Call
    ) -> Any:
        timer = asyncio.get_running_loop().call_later(
            identity.expire_micros / 1e6 - time.time(),
            self._open_calls.end_streams,
            lambda each: each is call,
            Unauthenticated(EXPIRED),
        )
        try:
            return await proceed(request, call)
        finally:
            timer.cancel()

    def delegate(self, caller: Identity, space: str, agent_key_id: str) -> str:
        handle = f"{caller.key_id}/{next(self._handles)}"
        self._delegations[handle] = Delegation(caller, space, agent_key_id)
        return handle

    def recall(self, handle: str) -> None:
        if (delegation := self._delegations.pop(handle, None)) and delegation.has_streams:
            self._open_calls.end_streams(lambda call: call.acting_for == handle, _void())

    def _end_keys(self, key_ids: set[str]) -> None:
        self.access_lost.emit(key_ids)
        error = Unauthenticated("this key has been revoked")
        self._open_calls.end_streams(lambda call: call.identity.key_id in key_ids, error)

    def _end_secret(self, public_key: bytes) -> None:
        def has_it(call: Call) -> bool:
            is_own = call.secret and not call.acting_for
            return bool(is_own and call.identity.public_key == public_key)

        self._open_calls.end_streams(
            lambda call: has_it(call) and call.identity.has_expired, Unauthenticated(EXPIRED)
        )
        # Not at once, or a key that replaces its own secret would never hear the new one.
        asyncio.get_running_loop().call_later(
            LAST_REPLY_SECONDS, self._open_calls.end_streams, has_it, Unauthenticated(REPLACED)
        )

    def _end_tokens(self, signers: set[bytes]) -> None:
        def has_one(call: Call) -> bool:
            return bool(call.identity.expire_micros) and call.identity.public_key in signers

        self._open_calls.end_streams(has_one, Unauthenticated(WITHDRAWN))

    def _check_again(self, key_ids: set[str]) -> None:
        """Streams and registrations were checked only as they began, so they must begin again."""
        self.access_lost.emit(key_ids)
        error = Unavailable("this person's grants or spaces have changed; try again")
        self._open_calls.end_streams(lambda call: call.identity.key_id in key_ids, error)

    def _borrow(self, call: Call, agent: Identity) -> Identity:
        delegation = self._delegations.get(call.acting_for)
        if delegation is None or delegation.agent_key_id != agent.key_id:
            raise _void()
        if delegation.caller.key_id in self._keyring.revoked_ids:
            raise Unauthenticated(f"key {delegation.caller.name!r} has been revoked")
        delegation.has_streams |= call.method.streams_responses
        delegation.lent = delegation.lent or delegation.caller.delegated_to(agent, delegation.space)
        return delegation.lent


def _void() -> PermissionDenied:
    return PermissionDenied("the call that this agent was acting for has ended")
