"""The other servers, and how to call them. A server on SQLite has none."""

import asyncio
import copy
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from hailwire.cluster.membership import Member, Phase
from hailwire.cluster.partitions import NotOwner, Partitions
from hailwire.rpc.call import Call, Handler, Peer
from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from hailwire.rpc.concurrency.hook import Hook
from hailwire.rpc.concurrency.notifier import Notifier
from hailwire.rpc.errors import Error, NotDelivered, Unavailable
from hailwire.rpc.method import Method, method_of
from hailwire.rpc.middleware import mask_internal_errors
from hailwire.rpc.router import Router
from hailwire.v1 import cluster_pb2

SERVER_ID_LENGTH = 12
RETRY_SECONDS = 0.05
ASK_AGAIN_SECONDS = 0.5
# Beyond a lease, which is how long a frozen server keeps its partitions.
TAKEOVER_SECONDS = 5
LEAVE_SECONDS = 2
NO_OWNER = "no server has taken this work over yet; try again"

Result = TypeVar("Result")

log = logging.getLogger(__name__)


def cluster_method(name: str) -> Method:
    services = cluster_pb2.DESCRIPTOR.services_by_name.values()
    return method_of(next(m for each in services for m in each.methods if m.name == name))


class Peers:
    def __init__(self, is_shared: bool, lease_seconds: float) -> None:
        self.is_shared = is_shared
        """Whether other servers can use the database."""
        self.server_id = secrets.token_hex(SERVER_ID_LENGTH // 2)
        self.partitions = Partitions()
        self.links: dict[str, Peer] = {}
        self.members: dict[str, Member] = {}
        """The others, as of the last look."""
        self.router = Router([mask_internal_errors])
        """Serves ClusterService and OwnerService."""
        self.on_link: list[Callable[[Peer], Awaitable[None]]] = []
        self.server_left: Hook[()] = Hook()
        """Called when another server has gone, and so can commit nothing more."""
        self.changed = Notifier()
        self.wants_rebalance = asyncio.Event()
        self.handover_seconds = lease_seconds + TAKEOVER_SECONDS
        self.is_leaving = False
        self._owners: dict[int, str] = {}
        self._closing: set[Peer] = set()
        """The links of servers that have said that they leave."""
        self._leaver_ids: set[str] = set()
        """Those servers, for as long as they are members. That outlasts their links."""
        self.router.add_method(cluster_method("Leave"), self._note_leaving)

    async def add(self, server_id: str, link: Peer) -> None:
        if earlier := self.links.get(server_id):
            earlier.close(Unavailable("the other server has connected again"))
        self.links[server_id] = link
        link.closed.add_done_callback(lambda _: self._remove(server_id, link))
        self._note_change()
        for hook in self.on_link:
            await hook(link)

    def update(self, others: Sequence[Member]) -> None:
        members = {each.id: each for each in others if each.id}
        for server_id in self.members.keys() - members.keys():
            address = self.members[server_id].address
            if server_id in self._leaver_ids:
                log.info("the server at %s has left", address)
            else:
                log.warning("the server at %s has died or lost the database", address)
            self._leaver_ids.discard(server_id)
            if link := self.links.get(server_id):
                link.close(Unavailable("another server has left"))
            self.server_left.emit()
        self.members = members
        self._owners = {number: each.id for each in others for number in each.partitions}
        self.changed.notify_all()

    def owner_of(self, partition: int) -> str:
        """The id of its server as of the last look, if it had one."""
        is_own = partition in self.partitions.owned
        return self.server_id if is_own else self._owners.get(partition, "")

    async def call_owner(
        self, partition: int, attempt: Callable[[Peer | None], Awaitable[Result]]
    ) -> Result:
        """Makes the attempt with the link to the owner, or with None if that is this server.

        While the partition has no owner that can be reached, it waits and tries again.
        """
        deadline, refused = time.monotonic() + self.handover_seconds, None
        cause = NO_OWNER
        while True:
            link = self.links.get(self._owners.get(partition, ""))
            link = None if link in self._closing else link
            is_own = partition in self.partitions.owned
            # An attempt costs a read, so many waiting calls would starve the move they wait for.
            is_news = refused is None or refused[0] is not link or time.monotonic() > refused[1]
            if is_own or (link and is_news):
                began = time.monotonic()
                try:
                    return await attempt(None if is_own else link)
                except NotOwner as refusal:
                    deadline += time.monotonic() - began  # A wait for a task may last for days.
                    if refusal.partition != partition and time.monotonic() < deadline:
                        partition = refusal.partition
                        continue
                    cause = NO_OWNER
                except NotDelivered as refusal:
                    if is_own:
                        raise
                    cause = NO_OWNER if link and link.closed.done() else str(refusal)
                    deadline += time.monotonic() - began
                refused = link, time.monotonic() + ASK_AGAIN_SECONDS
            if self.is_leaving and all(e.phase == Phase.LEAVING for e in self.members.values()):
                raise NotDelivered.shutting_down()  # And nobody will take over.
            if time.monotonic() > deadline:
                raise NotDelivered(cause)
            self.wants_rebalance.set()
            await asyncio.sleep(RETRY_SECONDS)

    def serve_as_owner(self, method: Method, handler: Handler) -> None:
        """Answers `ask_owners`."""

        def serve(request: Any, call: Call) -> Awaitable[Any]:
            for partition in request.partitions:
                self.partitions.require(partition)
            return handler(request, call)

        self.router.add_method(method, serve)

    async def ask_owners(
        self, method: Method, request: Any, partitions: Iterable[int]
    ) -> list[Any]:
        """Gives an answer from each owner of these partitions, which may be this server.

        Each finds its share in `request.partitions`. If that moves, or the owner dies, the next
        owner is asked, so the call must be safe to repeat.
        """
        left = set(partitions)

        async def ask(link: Peer | None) -> Any:
            theirs = (e for e in left if self.links.get(self._owners.get(e, "")) is link)
            share, addressed = (
                set(theirs) if link else left & self.partitions.owned,
                copy.copy(request),
            )
            addressed.partitions.extend(sorted(share))
            try:
                answer = await (link or self.router).dispatch(addressed, Call(method))
            except Unavailable as error:
                raise NotDelivered(str(error)) if link and link.closed.done() else error from None
            left.difference_update(share)
            return answer

        answers = []
        while left:
            answers.append(await self.call_owner(min(left), ask))
        return answers

    async def ask_all(self, method: Method, request: Any) -> list[Any]:
        """Gives each other server's answer. It waits for any that is cut off, or until it has left.

        The call may be made twice, so it must be safe to repeat.
        """

        async def ask(server_id: str) -> Any:
            deadline = time.monotonic() + self.handover_seconds
            while (link := self.links.get(server_id)) or server_id in self.members:
                try:
                    if link:
                        return await link.dispatch(request, Call(method))
                except Unavailable:
                    if not (link and link.closed.done()):
                        raise
                if time.monotonic() > deadline:
                    raise Unavailable("another server cannot be reached; try again")
                self.wants_rebalance.set()
                await asyncio.sleep(RETRY_SECONDS)
            return None

        answers = await asyncio.gather(*map(ask, {*self.members, *self.links}))
        return [each for each in answers if each is not None]

    async def hint(self, method: Method, request: Any, seconds: float) -> list[Any]:
        """Calls those that can be reached, and gives the answers that come within this time."""

        async def call(link: Peer) -> Any:
            with suppress(Error):
                return await link.dispatch(
                    request, Call(method, deadline=time.monotonic() + seconds)
                )

        answers = await asyncio.gather(*map(call, self.links.values()))
        return [each for each in answers if each is not None]

    async def leave(self) -> None:
        """Returns once no call for this server's partitions is still on its way here."""
        await self.hint(cluster_method("Leave"), cluster_pb2.LeaveRequest(), LEAVE_SECONDS)

    async def with_each_link(self, work: Callable[[Peer], Coroutine[Any, Any, None]]) -> None:
        """Runs `work` once for each link that there is or will be, until this is cancelled."""
        running, served = BackgroundTasks(), set[Peer]()
        try:
            while True:
                changed, current = self.changed.next, set(self.links.values())
                for link in current - served:
                    running.start(work(link))
                served = current
                await changed.wait()
        finally:
            await running.cancel()

    async def _note_leaving(self, _: object, call: Call) -> cluster_pb2.LeaveResponse:
        assert call.peer is not None
        self._closing.add(call.peer)
        self._leaver_ids.update(each for each, link in self.links.items() if link is call.peer)
        return cluster_pb2.LeaveResponse()

    def _remove(self, server_id: str, link: Peer) -> None:
        self._closing.discard(link)
        if self.links.get(server_id) is link:
            del self.links[server_id]
            self._note_change()

    def _note_change(self) -> None:
        self.wants_rebalance.set()
        self.changed.notify_all()
