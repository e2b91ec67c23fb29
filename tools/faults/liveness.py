"""Checks that while /healthz is 200, fresh tasks, timers, schedules and events make progress.

Probes go to each server's own HTTP port, which is never cut, and the hosted agent notes their
arrival in a file. So no fault of a worker or the client can be blamed on the server.
"""

import asyncio
import itertools
import json
import time
from dataclasses import dataclass, field

import httpx

from hailwire.rpc.concurrency.background_tasks import BackgroundTasks
from tools.faults.checks import Violation
from tools.faults.effect_log import PROBES_FILE, EffectLog
from tools.faults.fleet import Fleet
from tools.faults.task_plans import HOSTED_AGENT, PROBE_TOPIC

KINDS = "task", "timer", "schedule", "event"
PROBE_SECONDS = 1
MAX_STALL_SECONDS = 20
"""How long a server may be healthy while no new probe of one kind arrives."""


@dataclass
class _Series:
    """The probes of one kind to one server."""

    address: str
    kind: str
    sent: dict[str, float] = field(default_factory=dict)
    """The send time of each probe that is newer than the last probe to arrive."""
    healthy_seconds: float = 0
    """How long the server has reported itself healthy since a probe last arrived."""
    proven_time: float = 0
    """When the newest probe to arrive was sent."""
    excused_time: float = 0
    """When a /healthz last gave a reason for these probes not to arrive."""
    last_error: str = ""


class LivenessChecker:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._arrivals = EffectLog(fleet.folder / PROBES_FILE)
        self._series = [_Series(each, kind) for each in fleet.http_addresses for kind in KINDS]
        self._sending = BackgroundTasks()
        self.last_fault = "none"
        self.violations: list[Violation] = []

    @property
    def arrival_count(self) -> int:
        return len(self._arrivals.read())

    def has_progressed(self, since: float, excuses_unhealthy: bool = False) -> bool:
        """`excuses_unhealthy` excuses the probes whose delay a /healthz has reported since then."""
        return all(
            each.proven_time > since or (excuses_unhealthy and each.excused_time > since)
            for each in self._series
        )

    async def keep_probing(self) -> None:
        try:
            await asyncio.gather(*map(self._keep_probing, self._fleet.http_addresses))
        finally:
            await self._sending.cancel()

    async def _keep_probing(self, address: str) -> None:
        own = [each for each in self._series if each.address == address]
        for number in itertools.count():
            problems = await self._problems(address)
            for series in own:
                self._note_arrivals(series)
            if not problems:
                self._check_for_stalls(own)
                for series in own:
                    series.healthy_seconds += PROBE_SECONDS
                    series.sent[name := f"{series.kind}/{address}/{number}"] = time.monotonic()
                    self._sending.start(self._send(series, name))
            else:
                for series in own:
                    series.excused_time = time.monotonic()
            if any(each.startswith("schedules") for each in problems):
                # The coordinator runs every server's schedules, and it alone reports on them.
                for series in (each for each in self._series if each.kind == "schedule"):
                    series.excused_time, series.healthy_seconds = time.monotonic(), 0
            await asyncio.sleep(PROBE_SECONDS)

    def _note_arrivals(self, series: _Series) -> None:
        arrivals = self._arrivals.read()
        if times := [at for name, at in series.sent.items() if name in arrivals]:
            series.proven_time, series.healthy_seconds, series.last_error = max(times), 0, ""
            series.sent = {name: at for name, at in series.sent.items() if at > max(times)}

    def _check_for_stalls(self, own: list[_Series]) -> None:
        if stuck := [each for each in own if each.healthy_seconds >= MAX_STALL_SECONDS]:
            detail = (
                f"no fresh {' or '.join(each.kind for each in stuck)} in {MAX_STALL_SECONDS} s; "
                f"last fault: {self.last_fault}; last error: {stuck[0].last_error or 'none'}"
            )
            self.violations.append(("stuck while healthy", detail))
            for each in self._series:  # Reset them all, so that one stall is reported once.
                each.healthy_seconds = 0

    async def _problems(self, address: str) -> list[str]:
        try:
            reply = await self._fleet.request(address, "/healthz")
        except httpx.TransportError:
            return ["unreachable"]
        return [] if reply.status_code == httpx.codes.OK else reply.text.splitlines()

    async def _send(self, series: _Series, name: str) -> None:
        method, body = _request(series.kind, name)
        try:
            reply = await self._fleet.request(series.address, f"/hailwire.v1.{method}", body)
            if reply.is_error:
                series.last_error = f"{reply.status_code} {reply.text.strip()[:200]}"
        except httpx.TransportError as error:
            series.last_error = type(error).__name__


def _request(kind: str, name: str) -> tuple[str, dict[str, object]]:
    if kind == "event":
        event = {"topic": PROBE_TOPIC, "data_json": json.dumps(name)}
        return "BusService/PublishEvents", {"events": [event]}
    if kind == "schedule":  # A cron needs no agreement about what time it is.
        plan = {"name": name, "description": name, "cron": "* * * * * *", "run_once": True}
        return "ScheduleService/SaveSchedule", {"agent": HOSTED_AGENT, **plan}
    return "TaskService/StartTask", {"agent": HOSTED_AGENT, "message": {"parts": [{"text": name}]}}
