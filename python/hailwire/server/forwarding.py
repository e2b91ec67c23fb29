"""Sends a call on to the server that has what it is about, and serves those that others send."""

from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from google.protobuf.descriptor_pb2 import MethodOptions

from hailwire.cluster import origins
from hailwire.cluster.partitions import COORDINATOR, NotOwner
from hailwire.cluster.peers import SERVER_ID_LENGTH, Peers
from hailwire.rpc.call import Call, Handler, Peer
from hailwire.rpc.errors import NotDelivered, Unavailable
from hailwire.rpc.method import Method
from hailwire.rpc.router import Router
from hailwire.services.metrics.meter import FOREIGN
from hailwire.v1.cluster_pb2 import Origin
from hailwire.v1.task_pb2 import StartTaskRequest, WatchTaskResponse

# A name stands for a whole service or for one method.
_BY_PARTITION = ("TaskService", "FeedbackService")
_BY_CLAIM = ("AppendJournal", "ReadJournal", "ResumeClaim")
_AT_COORDINATOR = (
    *("BusService", "ControlService", "ScheduleService", "InboxService/WatchInbox"),
    *("RegistryService/DeleteAgent", "SpaceService/EraseSpace", "SpaceService/SetTimeZone"),
)
_ALWAYS_HERE = ("BusService/Exchange", "BusService/LendAuthority")
_CONNECTING = ("Exchange", "RegisterAgent")


class Forwarding:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._routes: dict[str, Callable[[Any, Call, Handler], Awaitable[Any]] | None] = {}
        self.takes_connections = True
        self.counts: Counter[str] = Counter()
        """Of the calls that it has sent on, by method."""

    def route_delegated(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """The first middleware. Only the server that granted a delegation can admit its use."""
        if call.acting_for and not (call.origin or call.method.streams_requests):
            lender = call.acting_for.partition("/")[2][:SERVER_ID_LENGTH]
            if link := self._peers.links.get(lender):
                origin = Origin(wire=call.transport)
                if isinstance(call.secret, bytes):
                    origin.public_key = call.secret
                else:
                    origin.secret = call.secret
                return self._forward(link, request, origins.onward(call, origin))
        elif not self.takes_connections and call.method.name in _CONNECTING:
            raise NotDelivered.shutting_down()
        return proceed(request, call)

    def route(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """The last middleware, so that a call is checked and recorded once, where it came in."""
        if (path := call.method.path) not in self._routes:
            self._routes[path] = self._route_for(call.method)
        route = self._routes[path]
        return route(request, call, proceed) if route else proceed(request, call)

    def require_coordinator(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        """Middleware for the calls that other servers have forwarded."""
        if _is_among(call.method, _AT_COORDINATOR):
            self._peers.partitions.require(COORDINATOR)
        return proceed(request, call)

    def serving(
        self,
        router: Router,
        admitted: Router,
        call_agent: Callable[[str, Any, Call], Awaitable[Any]],
    ) -> Handler:
        """Answers what comes over a link. `admitted` has the services without the checks."""

        def serve(request: Any, call: Call) -> Awaitable[Any]:
            if not call.origin:
                return self._peers.router.dispatch(request, call)
            origin = Origin.FromString(call.origin)
            if origin.lease_id:
                return call_agent(origin.lease_id, request, call)
            if not origin.caller:
                call.secret, call.transport, call.peer = (
                    origin.public_key or origin.secret,
                    origin.wire,
                    None,
                )
                return router.dispatch(request, call)
            task = origins.restore(call, origin)
            if task:
                return _for_task(task, admitted.dispatch, request, call)
            return admitted.dispatch(request, call)

        return serve

    def _forward(self, link: Peer, request: Any, call: Call) -> Awaitable[Any]:
        self.counts[FOREIGN if call.method.is_foreign else call.method.path] += 1
        return link.dispatch(request, call)

    def _route_for(self, method: Method) -> Callable[[Any, Call, Handler], Awaitable[Any]] | None:
        if method.is_foreign or _is_among(method, _ALWAYS_HERE):
            return None
        if method.name in _BY_CLAIM:
            return self._by_claim
        if _is_among(method, _AT_COORDINATOR):
            return self._at_coordinator
        return self._serve_or_forward if _is_among(method, _BY_PARTITION) else None

    def _by_claim(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        if link := self._peers.links.get(request.claim_id[-SERVER_ID_LENGTH:]):
            return self._forward(link, request, origins.as_admitted(call, self._peers.server_id))
        return proceed(request, call)

    def _at_coordinator(self, request: Any, call: Call, proceed: Handler) -> Awaitable[Any]:
        if COORDINATOR in self._peers.partitions.owned:
            return proceed(request, call)
        return self._send_to_owner(COORDINATOR, request, call, proceed)

    async def _serve_or_forward(self, request: Any, call: Call, proceed: Handler) -> Any:
        progress = _Progress(request, call) if call.method.streams_responses else None
        try:
            return await proceed(request, call)
        except NotOwner as refusal:
            if progress and progress.has_sent:
                raise Unavailable(str(refusal)) from None
            partition = refusal.partition
        if call.identity.task:  # A signal passes them on to its receiver.
            await call.identity.task.save_citations()
        return await self._send_to_owner(partition, request, call, proceed)

    async def _send_to_owner(
        self, partition: int, request: Any, call: Call, proceed: Handler
    ) -> Any:
        progress, may_have_started = _Progress(request, call), False
        level = call.method.descriptor.GetOptions().idempotency_level
        # With `wait_ms`, a start is in flight for as long as a quick task runs.
        is_repeatable_start = isinstance(request, StartTaskRequest) and bool(request.request_id)

        async def attempt(link: Peer | None) -> Any:
            nonlocal may_have_started
            try:
                if link is None:
                    return await proceed(request, call)
                return await self._forward(
                    link, request, origins.as_admitted(call, self._peers.server_id)
                )
            except Unavailable as error:
                if progress.has_sent:  # Only its caller knows where to go on from.
                    raise Unavailable(str(error)) from None
                # A server that stops ends the streams that it still has.
                is_cut_off = link and (link.closed.done() or call.method.streams_responses)
                is_safe = level == MethodOptions.NO_SIDE_EFFECTS or is_repeatable_start
                if is_cut_off and is_safe and not isinstance(error, NotOwner):
                    may_have_started = is_repeatable_start
                    raise NotDelivered(str(error)) from None
                raise

        try:
            return await self._peers.call_owner(partition, attempt)
        except NotDelivered as error:
            if may_have_started:
                raise Unavailable(str(error)) from None
            raise


class _Progress:
    """Notes whether a stream has sent anything that making the call again would repeat."""

    def __init__(self, request: Any, call: Call) -> None:
        self._request = request
        self.has_sent = False
        self._send, call.send = call.send, self._note

    def _note(self, item: Any) -> Awaitable[None]:
        if isinstance(item, WatchTaskResponse):
            self._request.after_sequence = item.entries[-1].sequence
        else:
            self.has_sent = True
        return self._send(item)


async def _for_task(task: origins.RemoteTask, serve: Handler, request: Any, call: Call) -> Any:
    send = call.send

    async def report_and_send(item: Any) -> None:
        await task.report()
        await send(item)

    call.send = report_and_send
    try:
        return await serve(request, call)
    finally:
        await task.report()


def _is_among(method: Method, names: tuple[str, ...]) -> bool:
    service = method.service.removeprefix("hailwire.v1.")
    return service in names or f"{service}/{method.name}" in names
