"""Leads when it can, and follows otherwise. The ports stay open through each change."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
from sqlalchemy import Connection
from starlette.types import Receive, Scope, Send

from hailwire.gateways.doors import Doors
from hailwire.gateways.relay.arrivals import DRAIN_FOLLOWER
from hailwire.gateways.relay.grpc_relay import GrpcRelay
from hailwire.gateways.relay.http_relay import HttpRelay
from hailwire.gateways.relay.line import Line, leaving
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error
from hailwire.rpc.supervisor import Supervisor
from hailwire.server.following import LOOK_SECONDS, Following
from hailwire.server.installation import save_owner_key
from hailwire.server.term import Lasting, Term
from hailwire.settings import SetupError
from hailwire.v1.relay_pb2 import DrainFollowerRequest

REST_SECONDS = 2

log = logging.getLogger(__name__)


class Roles(grpc.GenericRpcHandler):
    owner_key: str

    def __init__(
        self, lasting: Lasting, await_agents: Callable[[Term], Awaitable[None]], has_toolkits: bool
    ) -> None:
        self._lasting = lasting
        self._await_agents = await_agents
        self._has_toolkits = has_toolkits
        self._line = Line(lasting.addresses)
        self._grpc_relay, self._http_relay = GrpcRelay(self._line), HttpRelay(self._line)
        self.dial = self._grpc_relay.dial
        self._following = Following(lasting, self._line, self._note_owner_key)
        self.term: Term | None = None
        """Set while this server leads, with its doors open."""
        self._doors: Doors | None = None
        loop = asyncio.get_running_loop()
        self._has_key: asyncio.Future[None] = loop.create_future()
        self._is_open: asyncio.Future[None] = loop.create_future()
        self._is_stopping: asyncio.Future[None] = loop.create_future()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        return (self._doors or self._grpc_relay).service(details)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._doors or self._http_relay)(scope, receive, send)

    def problems(self) -> dict[str, str]:
        if self.term:
            return self.term.readiness.problems()
        route, fault = self._line.route, self._following.fault
        if route and not (route.local_dial or fault):
            return self._following.leaders_problems
        return {"leader": fault or "this server neither leads nor follows a leader yet"}

    async def start(self) -> None:
        """After this, hosted agents can join."""
        self._running = asyncio.create_task(self._run())
        await self._unless_failed(self._has_key)

    async def opened(self) -> None:
        """Waits until callers find all that the server has to offer."""
        if (route := self._line.route) and route.local_dial:
            await self._unless_failed(self._is_open)
        self._following.has_started = True

    async def drain(self, grace_seconds: float, drain_agents: Callable[[], Awaitable[Any]]) -> None:
        self._following.rests_until = math.inf
        if self.term:
            await self.term.drain(grace_seconds)
            return
        self._line.takes_connections = False
        with suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                await asyncio.gather(self._drain_connections(), asyncio.shield(drain_agents()))
                await self._line.drain()

    async def close(self) -> None:
        self._is_stopping.set_result(None)
        if not self.term:
            self._running.cancel()
        await asyncio.wait([self._running])
        self._line.report(str(leaving()))

    async def _unless_failed(self, stage: asyncio.Future[None]) -> None:
        await asyncio.wait([stage, self._running], return_when=asyncio.FIRST_COMPLETED)
        if self._running.done():
            self._running.result()

    async def _run(self) -> None:
        is_shared = self._lasting.engine.dialect.name == "postgresql"
        while not self._is_stopping.done():
            try:
                await self._lead(await self._following.until_lead() if is_shared else None)
            except Exception as fault:
                if not self._following.has_started:
                    raise
                is_expected = isinstance(fault, SetupError | Error)
                log.error("this server cannot lead: %s", fault, exc_info=not is_expected)
                rest_end = time.monotonic() + REST_SECONDS
                self._following.rests_until = max(self._following.rests_until, rest_end)
                await asyncio.sleep(LOOK_SECONDS)

    async def _lead(self, lead: Connection | None) -> None:
        async with Term(self._lasting, lead, self._following.label) as term:
            self._line.connect(await term.start(self._line.serve))
            self._note_owner_key(term.keyring.owner_key)
            saving = Supervisor("owner_key", "the owner's key file is out of date")
            following_key = saving.run(functools.partial(self._follow_owner_key, term))
            term.callback(asyncio.create_task(following_key).cancel)
            await self._await_agents(term)
            is_takeover = self._following.has_started
            if self._has_toolkits and not is_takeover:
                await term.start_toolkits()
            self._doors, self.term = await term.open(), term
            _settle(self._is_open)
            try:
                if is_takeover:
                    log.info("this server now leads")
                    await self._restart_toolkits(term)
                endings = [term.store.lost, self._is_stopping]
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self._doors = self.term = None
            if term.store.lost.done():
                log.error("this server has lost its connection to the database, and the lead")
                await term.cut_off()

    async def _restart_toolkits(self, term: Term) -> None:
        """With the doors already open, since every caller would wait for a slow MCP server."""
        try:
            if self._has_toolkits:
                await term.start_toolkits()
        except (SetupError, Error) as error:
            log.error("leading without some toolkits: %s", error)

    async def _drain_connections(self) -> None:
        if route := self._line.route:
            with suppress(Error):  # Then they have ended anyway.
                await route.peer.dispatch(DrainFollowerRequest(), Call(DRAIN_FOLLOWER))

    async def _follow_owner_key(self, term: Term) -> None:
        while True:
            self._note_owner_key(term.keyring.owner_key)
            await term.keyring.owner_changed.next.wait()

    def _note_owner_key(self, secret: str) -> None:
        self.owner_key = secret
        save_owner_key(self._lasting.settings.data, secret)
        _settle(self._has_key)


def _settle(stage: asyncio.Future[None]) -> None:
    if not stage.done():
        stage.set_result(None)
