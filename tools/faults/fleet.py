"""The server and its workers, as real processes."""

import asyncio
import signal
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Self

import hailwire as hw
from hailwire.settings import Settings
from tools.bench.processes import HOST, ROOT, START_SECONDS, Process, ProcessFailed, free_addresses
from tools.bench.product import HAILWIRE

WORKER_FILE = Path(__file__).with_name("worker.py")
WORKER_COUNT = 4
LEASE_SECONDS = 1.5


class Member(Process):
    is_doomed = False
    is_frozen = False
    _has_started = False

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def has_started(self) -> bool:
        self._has_started = self._has_started or "Ctrl-C stops" in self.output()
        return self._has_started

    def kill(self) -> None:
        self.is_doomed = True
        self._child.kill()
        self._child.wait()

    def retire(self) -> None:
        if not self.is_doomed:  # A second SIGTERM would cut its steps off.
            self.is_doomed = True
            self._child.terminate()

    def freeze(self, seconds: float) -> None:
        def thaw() -> None:
            self.is_frozen = False
            self._child.send_signal(signal.SIGCONT)

        self.is_frozen = True
        self._child.send_signal(signal.SIGSTOP)
        asyncio.get_running_loop().call_later(seconds, thaw)


class Fleet:
    def __init__(self, folder: Path, broker_url: str, without_intents: bool) -> None:
        self._folder = folder
        self._broker_url = broker_url
        self._without_intents = without_intents
        (self._address,) = free_addresses(1)
        self._url = broker_url or f"grpc://{self._address}"
        self._server: Member | None = None
        self.workers: list[Member] = []
        """Every one that may still be alive."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for member in filter(None, [*self.workers, self._server]):
            member.kill()

    def connect(self) -> AbstractAsyncContextManager[hw.Mesh]:
        return hw.connect(settings=Settings(data=self._folder / ".hailwire", url=self._url))

    async def restart_server(self) -> None:
        if self._server:
            self._server.kill()
        env = {"HAILWIRE_BROKER": self._broker_url, "HAILWIRE_LEASE_SECONDS": str(LEASE_SECONDS)}
        options = ["--grpc", self._address, "--http", f"{HOST}:0"]
        server = self._server = self._start(["serve", *options], env)
        await self.until(lambda: server.has_started, "the server did not start")

    def ready_workers(self) -> list[Member]:
        return [w for w in self.workers if w.has_started and not (w.is_frozen or w.is_doomed)]

    async def until(self, condition: Callable[[], object], complaint: str) -> None:
        deadline = time.monotonic() + START_SECONDS
        while True:
            self.tend()
            if condition():
                return
            if time.monotonic() > deadline:
                raise ProcessFailed(f"{complaint} within {START_SECONDS} s")
            await asyncio.sleep(0.02)

    def tend(self) -> None:
        """Replaces dead workers without waiting for them, so that a kill costs little time."""
        server = self._server
        assert server is not None
        for member in [server, *self.workers]:
            if member.is_alive:
                continue
            # A worker that finds no server as it starts is meant to give up.
            if member is server or (member.has_started and not member.is_doomed):
                raise ProcessFailed(f"a process ended by itself:\n{member.output()[-3000:]}")
            self.workers.remove(member)
        env = {
            "HAILWIRE_URL": self._url,
            "FAULTS_WITHOUT_INTENTS": "1" if self._without_intents else "",
        }
        while server.has_started and len(self.workers) < WORKER_COUNT:
            self.workers.append(self._start(["run", str(WORKER_FILE)], env))

    def _start(self, arguments: list[str], env: dict[str, str]) -> Member:
        common = {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        return Member([*HAILWIRE, *arguments], self._folder, common | env)
