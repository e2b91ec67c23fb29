"""Claims an agent's tasks, for as long as its process holds a lease."""

import asyncio
import logging
from collections.abc import Mapping

from hailwire.rpc.backoff import backoff_seconds
from hailwire.rpc.call import Call, Peer
from hailwire.rpc.chores import Chores
from hailwire.rpc.connection import Connection
from hailwire.rpc.errors import Error, Unavailable
from hailwire.rpc.method import method_at
from hailwire.sdk.lease import Lease
from hailwire.sdk.tasks.claimed import Claimed, TaskHandler
from hailwire.v1.worker_pb2 import ClaimTasksRequest, ClaimTasksResponse, Notice

CLAIM_TASKS = method_at("/hailwire.v1.WorkerService/ClaimTasks")

log = logging.getLogger(__name__)


class Worker:
    def __init__(
        self, handlers: Mapping[str, TaskHandler], connection: Connection, lease: Lease
    ) -> None:
        self._handlers = dict(handlers)
        self._connection = connection
        self._lease = lease
        self._claiming = Chores()
        self._runs = Chores()
        self._is_draining = False
        self.claims: dict[str, Claimed] = {}

    def start(self) -> None:
        if self._handlers:
            self._claiming.start(self._keep_claiming())

    async def drain(self, grace_seconds: float) -> None:
        """Each task gives up its claim as soon as none of its steps is running."""
        self._is_draining = True
        for claimed in self.claims.values():
            claimed.receive(Notice(please_yield=True))
        await self._runs.wait(grace_seconds)
        await self._claiming.cancel()
        await self._runs.cancel()

    async def _keep_claiming(self) -> None:
        for pause in backoff_seconds(longest=0.5):
            try:
                await self._claim(*await self._lease.current())
            except Error as error:
                log.debug("claims have ended: %s", error)
            for claimed in self.claims.values():
                claimed.receive(Notice(revoked=Unavailable("the claim was lost").status))
            await asyncio.sleep(pause)

    async def _claim(self, peer: Peer, lease_id: str) -> None:
        async def receive(news: ClaimTasksResponse) -> None:
            for notice in news.notices:
                if notice.HasField("claim"):
                    self._begin(notice, peer)
                elif claimed := self.claims.get(notice.claim_id):
                    claimed.receive(notice)

        await peer.dispatch(ClaimTasksRequest(lease_id=lease_id), Call(CLAIM_TASKS, send=receive))

    def _begin(self, notice: Notice, peer: Peer) -> None:
        claim_id = notice.claim_id
        claimed = self.claims[claim_id] = Claimed(claim_id, notice.claim, peer, self._connection)
        if self._is_draining:
            claimed.receive(Notice(please_yield=True))
        self._runs.start(claimed.run(self._handlers)).add_done_callback(
            lambda _: self.claims.pop(claim_id)
        )
