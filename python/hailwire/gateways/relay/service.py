"""The leader's side of the relay, for one follower."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from hailwire.gateways.addresses import Addresses, follower
from hailwire.gateways.doors import Doors
from hailwire.gateways.relay import arrivals
from hailwire.gateways.relay.line import leaving
from hailwire.gateways.relay.relayed_grpc import call_for, call_handler, call_router
from hailwire.gateways.relay.relayed_http import call_app
from hailwire.rpc.call import IN_PROCESS, Call, Peer, pull
from hailwire.rpc.errors import Error
from hailwire.rpc.middleware import OpenCalls, hide_faults
from hailwire.rpc.router import Router
from hailwire.services.keys.keyring import Keyring
from hailwire.v1 import relay_pb2 as pb

LOOK_SECONDS = 0.2


class RelayService:
    def __init__(
        self,
        doors: Awaitable[Doors],
        has_drained: asyncio.Future[None],
        keyring: Keyring,
        open_calls: OpenCalls,
        see_off: Callable[[Peer], Awaitable[None]],
        problems: Callable[[], dict[str, str]],
    ) -> None:
        self._problems = problems
        self._doors = doors
        self._has_drained = has_drained
        self._keyring = keyring
        self._open_calls = open_calls
        self._see_off = see_off
        self._calls: set[Call] = set()
        router = Router([hide_faults])
        router.add_method(arrivals.FOLLOW_LEADER, self._follow_leader)
        router.add_method(arrivals.RELAY_GRPC, self._relay_grpc)
        router.add_method(arrivals.RELAY_HTTP, self._relay_http)
        router.add_method(arrivals.DRAIN_FOLLOWER, self._drain_follower)
        self.dispatch = router.dispatch

    async def _follow_leader(self, request: pb.FollowLeaderRequest, call: Call) -> None:
        keyring, told = self._keyring, None
        while not self._has_drained.done():
            changed = asyncio.ensure_future(keyring.owner_changed.next.wait())
            try:
                keys = pb.FollowLeaderResponse(owner_key=keyring.owner_key, own_key=keyring.own_key)
                keys.problems.update(self._problems())
                if keys != told:
                    await call.send(told := keys)
                endings: list[asyncio.Future[Any]] = [changed, self._has_drained]
                await asyncio.wait(
                    endings, timeout=LOOK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
            finally:
                changed.cancel()

    async def _relay_grpc(self, request: pb.RelayGrpcRequest, call: Call) -> None:
        arrival = request.arrival
        doors = await self._admit(arrival, call)
        method = doors.router.methods.get(arrival.path)
        inner = method and call_for(method, arrival, call)
        if inner and not request.is_hosted:
            self._calls.add(inner)
        inputs = _inputs(arrival, call, has_first=not arrival.input_id)
        try:
            if inner:
                await call_router(doors, inner, inputs)
            else:
                await call_handler(doors, arrival, inputs, call.send)
        except Error as error:
            await call.send(pb.RelayGrpcResponse(error=error.status))
        finally:
            if inner:
                self._calls.discard(inner)

    async def _relay_http(self, request: pb.RelayHttpRequest, call: Call) -> None:
        doors = await self._admit(request.arrival, call)
        await call_app(doors, request, _inputs(request.arrival, call, has_first=True), call.send)

    async def _drain_follower(
        self, request: pb.DrainFollowerRequest, call: Call
    ) -> pb.DrainFollowerResponse:
        peers = {each.peer for each in self._calls if each.peer}
        await asyncio.gather(*map(self._see_off, peers))
        return pb.DrainFollowerResponse()

    async def _admit(self, arrival: pb.Arrival, call: Call) -> Doors:
        doors = await asyncio.shield(self._doors)
        if self._open_calls.draining and not arrivals.finishes_work(arrival):
            raise leaving()
        if call.wire != IN_PROCESS:
            follower.set(Addresses(arrival.http_url, arrival.grpc_address))
        return doors


async def _inputs(arrival: pb.Arrival, call: Call, has_first: bool) -> AsyncGenerator[bytes]:
    if has_first:
        yield arrival.input
    if arrival.input_id:
        assert call.peer is not None
        request = pb.ReadInputRequest(input_id=arrival.input_id)
        async with aclosing(pull(call.peer.dispatch, request, Call(arrivals.READ_INPUT))) as parts:
            async for part in parts:
                yield part.input
