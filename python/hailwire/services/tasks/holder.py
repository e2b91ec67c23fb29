"""Keeps a task engine running, and replaces it with a new one after a commit has failed."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from hailwire.cluster.origins import NOTE_TASK
from hailwire.cluster.peers import Peers
from hailwire.rpc.concurrency.supervisor import Supervisor
from hailwire.rpc.errors import Error, Unavailable
from hailwire.services.registry.directory import Instance
from hailwire.services.tasks.api import EngineApi
from hailwire.services.tasks.calling_task import note_task
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.flow_control.permits import NOTE_GRANTS
from hailwire.services.tasks.probe import EngineProbe
from hailwire.services.tasks.storage import records


class EngineHolder:
    def __init__(self, build: Callable[[], Engine], peers: Peers) -> None:
        self._build = build
        self._engine = self._build()
        self._rebuilding = asyncio.Lock()
        """Without this lock, a partition taken during a rebuild might be read by neither engine."""
        self.supervisor = Supervisor("tasks", "tasks will start again from the database")
        self.timers_supervisor = Supervisor("timers", "timers are held up")
        self.permits_supervisor = Supervisor("permits", "permits are held up")
        peers.router.add_method(NOTE_TASK, lambda note, _: note_task(self.engine.task_store, note))
        peers.router.add_method(NOTE_GRANTS, lambda *_: self.engine.admission.permits.take_hint())

    @property
    def commit_problem(self) -> str:
        is_locked_out = self._engine.task_store.is_locked_out
        return "another session holds a lock that they need" if is_locked_out else ""

    @property
    def api(self) -> EngineApi:
        """For the other services. Raises Unavailable while the engine is being replaced."""
        return EngineApi(self.engine)

    @property
    def probe(self) -> EngineProbe:
        return EngineProbe(self.engine)

    @property
    def engine(self) -> Engine:
        """For this package, and for tests."""
        if self._engine.task_store.broken.done():
            raise Unavailable(f"tasks are held up: {self._engine.task_store.broken.result()}")
        return self._engine

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._engine.recover()
        supervising = asyncio.create_task(self.supervisor.run(self._run_engine))
        try:
            yield
        finally:
            supervising.cancel()
            await asyncio.wait([supervising])
            await self._engine.close()

    async def drain(self, grace_seconds: float) -> None:
        await self._engine.drain(grace_seconds)

    async def take(self, partitions: set[int]) -> None:
        async with self._rebuilding:
            await self.engine.take(partitions)

    def drain_instance(self, instance: Instance) -> bool:
        return not self._engine.task_store.broken.done() and self._engine.claims.drain_instance(
            instance
        )

    def drain_outgoing(self) -> None:
        self._engine.drain_outgoing()

    def resume_staying(self) -> None:
        self._engine.resume_staying()

    def busy_partitions(self) -> set[int]:
        return self._engine.busy_partitions()

    async def drop(self, partitions: set[int]) -> None:
        async with self._rebuilding:
            with suppress(Error):  # A broken engine writes nothing more either.
                await self._engine.drop(partitions)

    async def _run_engine(self) -> None:
        if self._engine.task_store.broken.done():
            async with self._rebuilding:
                await self._engine.close()
                await (rebuilt := self._build()).recover()
                self._engine = rebuilt
        if self.supervisor.problem:  # Recovery only reads, which may have worked all along.
            await self._engine.task_store.store.write(records.try_saving)
        self.supervisor.note_working()
        engine, timers = self._engine, self.timers_supervisor
        engine.loops.start(timers.run(functools.partial(engine.run, timers.note_working)))
        if engine.is_shared:
            watch, permits = engine.admission.permits.watch_others, self.permits_supervisor
            engine.loops.start(permits.run(functools.partial(watch, permits.note_working)))
        reason = await asyncio.shield(engine.task_store.broken)
        await engine.close()
        raise Unavailable(str(reason))
