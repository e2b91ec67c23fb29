"""Carries a call's caller to the server that the call is forwarded to."""

import functools
from collections.abc import Iterable
from dataclasses import replace

from hailwire.cluster.peers import cluster_method
from hailwire.rpc.auth.identity import Identity, Patterns
from hailwire.rpc.call import Call, Peer
from hailwire.v1.cluster_pb2 import Caller, NoteTaskRequest, Origin, PatternSet
from hailwire.v1.task_pb2 import Task

NOTE_TASK = cluster_method("NoteTask")
_FLAGS = ("is_approved", "is_endorsed", "trusts_result", "is_recorded", "has_permit", "is_admitted")


def onward(call: Call, origin: Origin) -> Call:
    other = Call(call.method, call.space, call.deadline, call.acting_for, call.caller)
    other.send, other.traceparent = call.send, call.traceparent
    other.origin = origin.SerializeToString()
    return other


def as_admitted(call: Call, server_id: str) -> Call:
    """For a call that has passed this server's checks."""
    identity = call.identity
    origin = Origin(caller=pack(identity), wire=call.transport)
    origin.connection_id = call.connection_id or connection_id(server_id, call.peer)
    origin.flags.extend(name for name in _FLAGS if getattr(call, name))
    if identity.task:
        origin.task.CopyFrom(identity.task.info)
    return onward(call, origin)


def restore(call: Call, origin: Origin) -> "RemoteTask | None":
    """Makes the call as it was at the first server. Gives its task, if it is made for one."""
    assert call.peer is not None
    task = RemoteTask(origin.task, call.peer) if origin.HasField("task") else None
    identity = unpack(origin.caller)
    call.identity = identity.inside(task) if task else identity
    call.transport, call.connection_id = origin.wire, origin.connection_id
    for name in origin.flags:
        if name in _FLAGS:
            setattr(call, name, True)
    return task


def connection_id(server_id: str, peer: Peer | None) -> str:
    return f"{server_id}/{id(peer)}"


def pack(identity: Identity) -> bytes:
    return _pack(replace(identity, task=None) if identity.task else identity)


@functools.lru_cache(maxsize=1024)
def unpack(packed: bytes) -> Identity:
    caller = Caller.FromString(packed)
    return Identity(
        caller.key_id,
        caller.name,
        _patterns(caller.grants),
        _patterns(caller.spaces),
        caller.usual_space,
        caller.public_key,
        principal=caller.principal,
        acting_agent=caller.acting_agent,
        owner=caller.owner,
        maker_ids=frozenset(caller.maker_ids),
        is_marked=caller.is_marked,
    )


class RemoteTask:
    """A task on another server, as the services that it calls here see it."""

    def __init__(self, info: Task, link: Peer) -> None:
        self.info = info
        self._link = link
        self._note: NoteTaskRequest | None = None

    @property
    def is_untrusted(self) -> bool:
        return self.info.is_untrusted

    async def trusted_text(self) -> str:
        return ""

    def cite(self, source_ids: Iterable[str]) -> None:
        self._next_note().source_ids.extend(source_ids)

    async def save_citations(self) -> None:
        """Its own server has done so before forwarding the call."""

    def charge(self, token_count: int, input_token_count: int) -> None:
        note = self._next_note()
        note.token_count += token_count
        note.input_token_count += input_token_count

    def taint(self) -> None:
        if not self.info.is_untrusted:
            self._next_note().is_untrusted = self.info.is_untrusted = True

    def may_reach(self, lineage: Iterable[str]) -> bool:
        return not self.info.allowance.HasField("tools") or self.info.id in lineage

    async def report(self) -> None:
        """Goes before any answer, so that the task is marked before it can read that."""
        if note := self._note:
            self._note = None
            await self._link.dispatch(note, Call(NOTE_TASK))

    def _next_note(self) -> NoteTaskRequest:
        self._note = self._note or NoteTaskRequest(task_id=self.info.id)
        return self._note


@functools.lru_cache(maxsize=1024)
def _pack(identity: Identity) -> bytes:
    return Caller(
        key_id=identity.key_id,
        name=identity.name,
        grants=_sets(identity.grants),
        spaces=_sets(identity.spaces),
        usual_space=identity.usual_space,
        public_key=identity.public_key,
        principal=identity.principal,
        acting_agent=identity.acting_agent,
        owner=identity.owner,
        maker_ids=sorted(identity.maker_ids),
        is_marked=identity.is_marked,
    ).SerializeToString()


def _sets(patterns: Patterns) -> list[PatternSet]:
    return [PatternSet(patterns=each.listed, key_name=each.key_name) for each in patterns.parts()]


def _patterns(sets: Iterable[PatternSet]) -> Patterns:
    parts = (Patterns(each.patterns, key_name=each.key_name) for each in sets)
    return functools.reduce(Patterns.within, parts)
