"""One process of a server or a worker."""

import asyncio
import math
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from tools.bench.processes import START_SECONDS, Process, ProcessFailed


class Member(Process):
    is_doomed = False
    is_frozen = False
    _has_started = False
    _leave_by = math.inf

    def __init__(self, argv: Sequence[str], folder: Path, env: dict[str, str]) -> None:
        self.birth_time = time.time()
        super().__init__(argv, folder, env)

    def __str__(self) -> str:
        return self._log.name

    @property
    def is_alive(self) -> bool:
        return self._child.poll() is None

    @property
    def has_started(self) -> bool:
        self._has_started = self._has_started or "Ctrl-C stops" in self.output()
        return self._has_started

    @property
    def is_ready(self) -> bool:
        return self.has_started and not (self.is_frozen or self.is_doomed)

    def check(self) -> None:
        """One that misses what it needs as it starts is meant to give up, but never later."""
        if self.is_alive:
            if time.monotonic() > self._leave_by:
                raise self._broken(f"did not stop within {START_SECONDS} s of SIGTERM")
        elif self.has_started and not self.is_doomed:
            raise self._broken(f"ended by itself, with status {self._child.returncode}")

    def kill(self) -> None:
        self.is_doomed = True
        self._child.kill()
        self._child.wait()

    def retire(self) -> None:
        if not self.is_doomed:  # A second SIGTERM would cut its steps off.
            self.is_doomed, self._leave_by = True, time.monotonic() + START_SECONDS
            self._child.terminate()

    async def freeze(self, seconds: float) -> None:
        self.is_frozen = True
        self._child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self.is_frozen = False
        self._child.send_signal(signal.SIGCONT)

    def _broken(self, fault: str) -> ProcessFailed:
        return ProcessFailed(f"the process of {self} {fault}:\n{self.output()[-3000:]}")
