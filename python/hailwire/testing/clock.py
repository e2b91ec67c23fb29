"""Skips time, so that a test of a three-day wait need not take three days."""

import asyncio
import datetime
import math
import time
from collections.abc import Iterator

from hailwire.sdk.tasks.execution import Execution
from hailwire.sdk.tasks.history import name_of
from hailwire.sdk.tasks.scopes import Timer
from hailwire.server.server import Server
from hailwire.services.tasks.waiting.alarm import Alarm
from hailwire.store.clock import Clock

POLL_SECONDS = 0.001
# Enough for a parked handler that has gone on by itself to ask for its claim again.
QUIET_TURNS = 30


class SkippingClock(Clock):
    """Runs like the real clock, except while `advance` moves it from one timer to the next."""

    server: Server

    def __init__(self) -> None:
        super().__init__(self._read)
        self._offset_nanos = 0
        self._stopped_micros: int | None = None
        self._advancing = asyncio.Lock()

    def now(self) -> datetime.datetime:
        """The server's time, in UTC."""
        return datetime.datetime.fromtimestamp(self.seconds(), datetime.UTC)

    async def advance(
        self,
        *,
        days: float = 0,
        hours: float = 0,
        minutes: float = 0,
        seconds: float = 0,
        timeout: float = 10,
    ) -> None:
        """Fires the timers of that period in order. Before and after each, every task runs on
        until it waits or ends, and that takes no time on this clock.

        Raises TimeoutError if they have not done so within `timeout` real seconds.
        """
        period = datetime.timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        if period < datetime.timedelta():
            raise ValueError("the clock cannot be advanced by a negative time")
        async with self._advancing:
            now = self._stopped_micros = self.micros()
            end = now + period // datetime.timedelta(microseconds=1)
            try:
                await self._settle(timeout)
                while now < end:
                    now = self._skip(now, min(end, self._next_micros(now)))
                    await self._settle(timeout)
            finally:
                self._offset_nanos, self._stopped_micros = now * 1000 - time.time_ns(), None
                self._wake_alarms()

    def _read(self) -> int:
        stopped = self._stopped_micros
        return time.time_ns() + self._offset_nanos if stopped is None else stopped * 1000

    def _next_micros(self, now: int) -> float:
        loop_time = asyncio.get_running_loop().time()
        in_handlers = (now + (each.when() - loop_time) * 1e6 for each in self._handlers_timers())
        # A sweep of old tasks is due every few minutes, and one that is late does the same.
        alarms = (each for name, each in self._alarms().items() if name != "sweeps")
        return min([*(each.next_micros for each in alarms), *in_handlers])

    def _skip(self, now: int, until: float) -> int:
        self._stopped_micros = later = max(now, math.ceil(until))
        for timer in self._handlers_timers():
            timer.bring_forward((later - now) / 1e6)
        self._wake_alarms()
        return later

    def _wake_alarms(self) -> None:
        for alarm in self._alarms().values():
            alarm.look_again()

    async def _settle(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for _ in range(QUIET_TURNS):
                if activity := next(self._activities(), ""):
                    break
                await asyncio.sleep(0)
            else:
                return
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"the clock cannot advance: after {seconds:g} s, {activity}. It moves only "
                    "while every task waits. If this one is merely slow, pass a longer timeout."
                )
            if not self.server.services.tasks.probe.is_calling_tools:
                for execution in self._executions().values():
                    execution.park_at_once()

    def _activities(self) -> Iterator[str]:
        """Whatever may yet set a timer without time passing."""
        engine, executions = self.server.services.tasks.probe, self._executions()
        if engine.is_calling_tools:
            for task_id, step in engine.open_calls():
                yield f"{name_of(step)} of task {task_id} is still running"
        for claim_id, task in engine.claimed_tasks().items():
            execution = executions.get(claim_id)
            whose = f"task {task.id} ({task.agent}.{task.handler})"
            for step in execution.steps.tasks if execution else ():
                yield f"the step {name_of(step)!r} of {whose} is still running"
            if not (execution and execution.is_in_plain_sleep):
                yield f"the handler of {whose} is still running"
        if engine.is_saving:
            yield "the server is still saving tasks"
        for name, alarm in self._alarms().items():
            if alarm.next_micros <= self.micros():
                yield f"the server's {name} are still firing"

    def _alarms(self) -> dict[str, Alarm]:
        services = self.server.services
        timers, schedules = services.tasks.probe.timers_alarm, services.schedules.alarm
        return {"timers": timers, "schedules": schedules, "sweeps": services.retention.alarm}

    def _executions(self) -> dict[str, Execution]:
        """By claim. Any other worker's tasks park after their usual pause."""
        claims = (each for agent in self.server.hosted for each in agent.worker.claims.values())
        return {each.id: each.execution for each in claims if each.execution}

    def _handlers_timers(self) -> list[Timer]:
        """Those of asyncio, such as an `asyncio.sleep`, which the server does not count down."""
        return [timer for each in self._executions().values() for timer in each.timers]
