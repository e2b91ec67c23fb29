"""Sleeps until the soonest of many times that wait in SQL."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

# The loop's clock stops while a laptop sleeps, so look at the wall clock this often.
LONGEST_NAP_SECONDS = 2

Clock = Callable[[], float]


class Alarm:
    def __init__(
        self, fire: Callable[[int], Awaitable[int | None]], clock: Clock = time.time
    ) -> None:
        """`fire` does some of what is due by now, and gives the next time. All in microseconds."""
        self._fire = fire
        self._clock = clock
        self._soonest_micros: float = 0
        self._is_sooner = asyncio.Event()

    def note(self, due_micros: int) -> None:
        if due_micros < self._soonest_micros:
            self._soonest_micros = due_micros
            self._is_sooner.set()

    async def run(self, on_fired: Callable[[], None]) -> None:
        self._soonest_micros = 0
        while True:
            while (seconds := self._soonest_micros / 1e6 - self._clock()) > 0:
                self._is_sooner.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, LONGEST_NAP_SECONDS)):
                        await self._is_sooner.wait()
            self._soonest_micros = math.inf
            if (due_micros := await self._fire(math.ceil(self._clock() * 1e6))) is not None:
                self.note(due_micros)
            on_fired()
