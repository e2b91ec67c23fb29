"""Refuses new work, before any of it is done, when the server holds too much or is behind."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

from hailwire.rpc.call import IN_PROCESS, Call, Handler
from hailwire.rpc.chores import Chores
from hailwire.rpc.errors import ResourceExhausted
from hailwire.rpc.shares import Shares
from hailwire.rpc.urgent import URGENT_PATHS
from hailwire.settings import Settings
from hailwire.store.store import Store

BYTES_PER_CALL = 16 * 1024
"""A request counts as one more call for each of these, so that one limit bounds both."""
LEAST_RATION = 128
RATION_GROWTH = 1.25
LOOK_SECONDS = 0.25
LATE_SECONDS = 0.5
RETRY_SECONDS = 1
START_TASK = "/hailwire.v1.TaskService/StartTask"

log = logging.getLogger(__name__)


class Overload:
    """Middleware. It stands behind the guard, which settles the key and the space."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._limit = settings.max_open_calls
        self._patience_seconds = settings.overload_seconds
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._calls, self._streams = Shares(), Shares()
        self._finished = 0
        """How much has been served since the server was last on time."""
        self._ration = 0
        """How many calls each key may have open while the server is behind; otherwise 0."""

    def admit(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        method = call.method
        if call.acting_for or call.identity.task or method.path in URGENT_PATHS:
            return proceed(request, call)
        # The guard has not checked a space that the method does not need.
        space = call.space if method.needs_space else ""
        if method.streams_responses:
            return self._hold_stream(request, call, proceed, space)
        return (
            proceed(request, call)
            if call.is_admitted
            else self._hold(request, call, proceed, space)
        )

    async def watch(self) -> None:
        """Sets the ration. Most queues are out of sight, so it goes by how long a probe waits."""
        probes, behind_seconds = Chores(), 0.0
        try:
            while True:
                start = time.monotonic()
                await asyncio.sleep(LOOK_SECONDS)
                if self._calls.total >= LEAST_RATION and not probes.tasks:
                    probes.start(self._probe(self._store.write))
                    probes.start(self._probe(self._store.read))
                await probes.wait(LATE_SECONDS)
                elapsed = time.monotonic() - start
                is_late = bool(probes.tasks) or elapsed > LOOK_SECONDS + LATE_SECONDS
                if is_late:  # One stall, however long, may be a machine that slept.
                    behind_seconds += min(elapsed, self._patience_seconds / 15)
                else:
                    behind_seconds = self._finished = 0
                if self._ration:
                    self._adjust(is_late)
                elif self._is_swamped(behind_seconds):
                    log.warning("the server is overloaded, and refuses the busiest keys' calls")
                    self._ration = LEAST_RATION
        finally:
            await probes.cancel()

    def _is_swamped(self, behind_seconds: float) -> bool:
        """A burst puts a server behind too, but at the pace so far it ends in good time."""
        if behind_seconds < self._patience_seconds / 10:  # Too soon to know the pace.
            return False
        ahead_seconds = behind_seconds * self._calls.total / max(self._finished, 1)
        return behind_seconds + ahead_seconds > self._patience_seconds

    def _adjust(self, is_late: bool) -> None:
        self._ration = max(LEAST_RATION, int(self._ration * (0.5 if is_late else RATION_GROWTH)))
        if self._ration > self._limit and not is_late:
            log.info("the server has caught up")
            self._ration = 0

    @staticmethod
    async def _probe(run: Callable[[Callable[[Any], None]], Awaitable[None]]) -> None:
        await run(lambda _: None)

    async def _hold(self, request: Any, call: Call, proceed: Handler, space: str) -> Any:
        calls, key = self._calls, call.identity.key_id
        if not calls.has_room(key, space, self._limit):
            raise _refusal("too many calls are open", call)
        if self._ration and not calls.is_within(key, space, self._ration):
            raise _refusal("the server is behind with its calls", call)
        # Waiting for a task takes a stream, and by then a refusal would be too late.
        if call.method.path == START_TASK and not self._streams.has_room(key, space, self._limit):
            raise _refusal("too many streams are open", call)
        amount = 1 + request.ByteSize() // BYTES_PER_CALL
        calls.take(key, space, amount)
        call.is_admitted = True
        try:
            return await proceed(request, call)
        finally:
            self._finished += amount
            if self._ration and call.wire != IN_PROCESS:
                # Calls that never wait are never open together, so each counts for its loop turn.
                self._loop.call_soon(calls.give_back, key, space, amount)
            else:
                calls.give_back(key, space, amount)

    async def _hold_stream(self, request: Any, call: Call, proceed: Handler, space: str) -> Any:
        streams, key = self._streams, call.identity.key_id
        if not (call.is_admitted or streams.has_room(key, space, self._limit)):
            raise _refusal("too many streams are open", call)
        amount = 1 if call.method.streams_requests else 1 + request.ByteSize() // BYTES_PER_CALL
        streams.take(key, space, amount)
        try:
            return await proceed(request, call)
        finally:
            streams.give_back(key, space, amount)


def _refusal(fault: str, call: Call) -> ResourceExhausted:
    return ResourceExhausted.for_now(
        f"{fault}, and key {call.caller!r} has its share", RETRY_SECONDS
    )
