import asyncio
import logging
from contextlib import suppress
from datetime import datetime

from hailwire.cluster.peers import Peers
from hailwire.rpc.auth.identity import TaskContext, bounds_of
from hailwire.rpc.call import Call
from hailwire.rpc.errors import (
    Aborted,
    AlreadyExists,
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    Unauthenticated,
)
from hailwire.rpc.ids import digest, new_id
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, fill_page, page_position, page_token
from hailwire.rpc.request_ids import RequestId
from hailwire.services.approvals.service import check_approval, may_decide
from hailwire.services.keys.keyring import Keyring
from hailwire.services.schedules import records
from hailwire.services.schedules.records import Row
from hailwire.services.schedules.runs import START_RUN, approvals_notice, request_run, start_run
from hailwire.services.schedules.times import PAST_SECONDS, check_times, cron_text, next_times
from hailwire.services.spaces.time_zones import proper_name, zone_named, zone_of
from hailwire.services.tasks.holder import EngineHolder
from hailwire.services.tasks.service import is_visible
from hailwire.services.tasks.waiting.alarm import Alarm
from hailwire.services.tools.service import ToolService
from hailwire.store.bad_rows import ROW_FAULTS
from hailwire.store.store import Store
from hailwire.v1 import schedule_pb2 as pb
from hailwire.v1.cluster_pb2 import StartRunRequest
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.task_record_pb2 import ScheduleRecord

BATCH = 250
SHOWN_TIMES = 5
REWIND_SECONDS = 1
STAYS_PAUSED = "It is still paused, and will not run until it is resumed. "

log = logging.getLogger(__name__)


class ScheduleService:
    def __init__(
        self, store: Store, peers: Peers, keyring: Keyring, holder: EngineHolder, tools: ToolService
    ) -> None:
        self._peers = peers
        self._store = store
        self._keyring = keyring
        self._holder = holder
        self._tools = tools
        self._latest_time, self._rewind_count = 0.0, 0
        self._unchecked_after: tuple[str, str] | None = ("", "")
        """Where `_check_plans` goes on. The clock may have gone back while the server was down."""
        self._turn = asyncio.Lock()
        """Keeps a change from falling between a run's start and its record."""
        self.alarm = Alarm(self._fire_due, self._clock)
        peers.serve_as_owner(START_RUN, lambda run, _: start_run(holder.api, store.clock, run))

    async def save_schedule(
        self, request: pb.SaveScheduleRequest, call: Call
    ) -> pb.SaveScheduleResponse:
        old = await self._row(call.space, request.name)
        request_id, stays_paused = RequestId.of(call, request.request_id), False
        # One whose key is revoked can never run again, so it holds on to nothing.
        if old and not old.is_damaged and await self._holder.api.caller_of(old.record.authority):
            if not is_visible(old.record.authority.task, call):
                raise PermissionDenied(f"another key has a schedule named {request.name!r}")
            if is_repeat := _was_saved_with(old.record, request_id, call):
                is_same = old.record.schedule.definition == await _completed(request, call)
                request_id.require_same(is_same, old.record.saving_task_id, "schedule")
            is_kept = request.keeps_existing and not old.record.schedule.fault
            if is_kept and _reader_to_mark(old, call):  # Making sure of a schedule marks no task.
                times = self._with_times(old).next_times
                return pb.SaveScheduleResponse(schedule=pb.Schedule(next_times=times))
            if is_repeat or is_kept:
                return pb.SaveScheduleResponse(schedule=self._shown(old, call))
            await self._require_may_change(old, call)
            # One that has paused itself goes on, since the change may mend its fault.
            stays_paused = old.record.schedule.is_paused and not old.record.schedule.fault
        _require_expected(old, request, call)
        zone = await self._store.peek(zone_of, call.space)
        row = Row(call.space, None, await self._new_record(request, request_id, call), zone)
        check_times(row.record.schedule.definition, zone, self._clock())
        row.record.schedule.is_paused = stays_paused
        self._plan_next(row)
        if not await self._store.write(records.put, row, old):
            return await self.save_schedule(request, call)
        self.alarm.note(row.due_micros or 0)
        caller = await self._keyring.identify_id(call.identity.key_id)
        notice = STAYS_PAUSED * stays_paused + approvals_notice(request.approvals, caller)
        return pb.SaveScheduleResponse(schedule=self._shown(row, call), notice=notice)

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, call: Call
    ) -> pb.ListSchedulesResponse:
        first, size = page_position(request.page_token, ""), request.page_size or DEFAULT_PAGE_SIZE
        if request.name:
            rows = [row] if (row := await self._row(call.space, request.name)) else []
        else:
            rows = await self._store.read(records.starting_at, call.space, first, size + 1)
        visible = [row for row in rows[:size] if is_visible(row.record.authority.task, call)]
        page, is_cut = fill_page((self._shown(row, call) for row in visible), size)
        rest = visible[len(page) :] if is_cut else rows[size:]
        token = page_token(rest[0].name) if rest else ""
        return pb.ListSchedulesResponse(schedules=page, next_page_token=token)

    async def pause_schedule(
        self, request: pb.PauseScheduleRequest, call: Call
    ) -> pb.PauseScheduleResponse:
        async with self._turn:
            row = await self._own_row(request.name, call)
            if row.record.schedule.is_paused == request.resumes:
                _require_whole(row)
                row.record.schedule.is_paused, row.record.schedule.fault = not request.resumes, ""
                row.record.due_before_rewind_micros = 0
                self._plan_next(row)
                await self._store.write(records.advance, [row])
                self.alarm.note(0)
        return pb.PauseScheduleResponse(schedule=self._shown(row, call))

    async def run_schedule(
        self, request: pb.RunScheduleRequest, call: Call
    ) -> pb.RunScheduleResponse:
        async with self._turn:
            row = await self._own_row(request.name, call)
            # Each run may use the approvals again, so one more run is one more approval.
            _require_approver(row, call)
            _require_whole(row)
            run = StartRunRequest(task_id=new_id(), may_overlap=True, traceparent=call.traceparent)
            if refusal := await self._request_run(row, run):
                raise refusal
            await self._store.write(records.advance, [row])
        return pb.RunScheduleResponse(task_id=row.record.schedule.last_task_id)

    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, call: Call
    ) -> pb.DeleteScheduleResponse:
        async with self._turn:
            await self._store.write(records.remove, await self._own_row(request.name, call))
        return pb.DeleteScheduleResponse()

    async def erase_space(self, space: str) -> None:
        """Before its tasks go, so that no run that was on its way outlasts them."""
        async with self._turn:
            await self._store.write(records.remove_all, space)

    async def follow_zone(self, space: str, old_zone: str) -> None:
        """The space has a new time zone."""
        async with self._turn:
            rows = await self._store.read(records.starting_at, space, "", records.MAX_PER_SPACE)
            zoneless = (row for row in rows if not row.record.schedule.definition.timezone_id)
            ahead = [row for row in zoneless if (row.due_micros or 0) > self._clock() * 1e6]
            for row in ahead:
                row.record.due_before_rewind_micros = 0
                if not row.record.due_local_time:  # The first release did not store it.
                    with suppress(FailedPrecondition, *ROW_FAULTS):
                        due = datetime.fromtimestamp(
                            (row.due_micros or 0) / 1e6, zone_named(old_zone)
                        )
                        row.record.due_local_time = due.isoformat()
                self._plan_next(row, max(self._clock(), _due_in_new_zone(row) - 1))
            await self._store.write(records.advance, ahead)
        self.alarm.note(0)

    def _clock(self) -> float:
        """The time. The alarm reads it every few seconds, so this notices when it goes back."""
        latest, self._latest_time = self._latest_time, self._store.clock.seconds()
        if self._latest_time < latest - REWIND_SECONDS:
            log.warning("the clock has gone back %.0f s", latest - self._latest_time)
            self._unchecked_after, self._rewind_count = ("", ""), self._rewind_count + 1
            asyncio.get_running_loop().call_soon(self.alarm.note, 0)  # The alarm may be the caller.
        return self._latest_time

    async def _check_plans(self, after: tuple[str, str]) -> None:
        """Brings forward one batch of schedules that were planned by a clock that was ahead."""
        rewind_count = self._rewind_count
        rows = await self._store.read(records.after, *after, BATCH)
        now, changed = self._clock(), []
        for row in rows:
            if (due := row.due_micros or 0) > now * 1e6:
                self._plan_next(row, now)
                if row.due_micros is None:
                    changed.append(row)
                elif row.due_micros < due and not _runs_once(row):
                    row.record.due_before_rewind_micros = row.record.due_before_rewind_micros or due
                    changed.append(row)
        if changed:
            await self._store.write(records.advance, changed)
        if rewind_count == self._rewind_count:  # Otherwise the clock has gone back again meanwhile.
            self._unchecked_after = (rows[-1].space, rows[-1].name) if len(rows) == BATCH else None

    async def _fire_due(self, now_micros: int) -> int | None:
        """The task comes first. Its id follows from its time, so a crash repeats nothing."""
        async with self._turn:
            if self._unchecked_after:
                await self._check_plans(self._unchecked_after)
            rows = await self._store.read(records.soonest, BATCH)
            due = [row for row in rows if (row.due_micros or 0) <= now_micros]
            # Together, so that they share commits, and a server that is away delays only its own.
            faults = await asyncio.gather(*map(self._fire, due), return_exceptions=True)
            if fired := [row for row, fault in zip(due, faults, strict=True) if not fault]:
                await self._store.write(records.advance, fired)
            for fault in filter(None, faults):
                raise fault
            return (
                0 if due or self._unchecked_after else next((row.due_micros for row in rows), None)
            )

    async def _fire(self, row: Row) -> None:
        record, now, due_micros = row.record, self._clock(), row.due_micros or 0
        if record.due_before_rewind_micros and now - due_micros / 1e6 > PAST_SECONDS:
            # The clock may have been behind and is now right, so only the earlier plan is owed.
            due_micros = record.due_before_rewind_micros
            if due_micros > now * 1e6:
                self._plan_next(row, now)
                return
        record.due_before_rewind_micros = 0
        if not row.is_damaged:
            run = StartRunRequest(due_micros=due_micros, may_overlap=_runs_once(row))
            run.task_id = digest(record.id, due_micros).hex()[:30]
            if refusal := await self._request_run(row, run):
                _pause(row, refusal)
            else:
                row.is_over = _runs_once(row)
        self._plan_next(row, max(due_micros / 1e6, self._clock(), _due_in_new_zone(row)))

    async def _request_run(self, row: Row, run: StartRunRequest) -> Error | None:
        try:
            await self._keyring.require_current(row.record.authority.task.caller_id)
        except Unauthenticated as fault:
            return FailedPrecondition(f"the schedule {row.name!r} cannot run: {fault}")
        return await request_run(self._peers, row, run)

    def _plan_next(self, row: Row, after: float | None = None) -> None:
        schedule, row.due_micros = row.record.schedule, None
        if schedule.is_paused:
            return
        try:
            for first in next_times(schedule.definition, row.space_zone, after or self._clock(), 1):
                row.due_micros = round(first.timestamp() * 1e6)
                row.record.due_local_time = first.isoformat()
        except FailedPrecondition as fault:
            _pause(row, fault)

    async def _new_record(
        self, request: pb.SaveScheduleRequest, request_id: RequestId, call: Call
    ) -> ScheduleRecord:
        # A retry that comes after a single run then names the same task.
        # An id that only this caller can have is used as given, as earlier versions used it.
        is_unique = request_id.is_from_task_id or not call.identity.acting_agent
        unique = request_id.given if is_unique else request_id.scoped
        seed = call.space, call.identity.key_id, request.name, unique or new_id()
        record, task = ScheduleRecord(id=digest(*seed).hex()), call.identity.task
        schedule, plan = record.schedule, record.schedule.definition
        record.scoped_request_id, record.saving_task_id = request_id.scoped, request_id.task_id
        plan.CopyFrom(await _completed(request, call))
        agent, _, handler = plan.agent.partition(".")
        call.identity.require(f"task:{agent}")
        started = StartTaskRequest(agent=agent, handler=handler)
        started.message.parts.add(text=plan.description)
        self._holder.api.check_startable(started, call.identity, call.space)
        for approval in plan.approvals:
            check_approval(approval)
            if not (call.is_approved or may_decide(approval, call)):
                raise PermissionDenied(
                    f"this needs a person's key with the grant 'approve:{approval.tool}'"
                )
            if not approval.tool.endswith("*"):
                self._tools.require_known(approval.tool, call)
        record.approvals_hold = True
        schedule.conversation_id, schedule.creator = f"schedule/{plan.name}", call.caller
        owner = record.authority.task
        owner.space, owner.agent, owner.caller_id = call.space, agent, call.identity.key_id
        owner.is_untrusted = bool(task and task.is_untrusted and not call.is_endorsed)
        if task:
            owner.allowance.CopyFrom(task.info.allowance)
            owner.allowance.ClearField("deadline_time")
        record.authority.bounds.extend(bounds_of(call.identity.grants))
        return record

    async def _row(self, space: str, name: str) -> Row | None:
        return await self._store.peek(records.named, space, name)

    async def _own_row(self, name: str, call: Call) -> Row:
        row = await self._row(call.space, name)
        if not (row and is_visible(row.record.authority.task, call)):
            raise NotFound(f"this space has no schedule {name!r}")
        await self._require_may_change(row, call)
        return row

    async def _require_may_change(self, row: Row, call: Call) -> None:
        """A schedule acts with its creator's authority, so seeing it is not enough."""
        creator = await self._holder.api.caller_of(row.record.authority)
        if row.is_damaged or creator is None or creator.principal == call.identity.principal:
            return
        if call.identity.is_agent:
            raise PermissionDenied(
                f"the schedule {row.name!r} belongs to another key, so an agent's own key "
                "cannot run, pause, replace or remove it"
            )
        _require_approver(row, call)

    def _shown(self, row: Row, call: Call) -> pb.Schedule:
        if reader := _reader_to_mark(row, call):
            reader.taint()
        return self._with_times(row)

    def _with_times(self, row: Row) -> pb.Schedule:
        shown = pb.Schedule()
        shown.CopyFrom(row.record.schedule)
        shown.cron_text, shown.revision = cron_text(shown.definition.cron), _revision(row)
        if row.due_micros is not None and not shown.is_paused:
            try:
                after = row.due_micros / 1e6 - 1
                times = next_times(shown.definition, row.space_zone, after, SHOWN_TIMES)
                shown.next_times.extend(each.isoformat() for each in times)
            except FailedPrecondition as fault:
                shown.fault = str(fault)
        return shown


def _revision(row: Row) -> str:
    plan = row.record.schedule.definition.SerializeToString(deterministic=True)
    return digest(plan.hex()).hex()[:16]


def _require_expected(old: Row | None, request: pb.SaveScheduleRequest, call: Call) -> None:
    seen = _revision(old) if old and is_visible(old.record.authority.task, call) else ""
    if request.is_new and seen:
        raise AlreadyExists(f"there is a schedule {request.name!r} already; choose another name")
    if request.revision not in ("", seen):
        raise Aborted(f"the schedule {request.name!r} has changed or gone; read it again")


def _reader_to_mark(row: Row, call: Call) -> TaskContext | None:
    """The calling task, if it is trusted and an untrusted task wrote the schedule."""
    task = call.identity.task
    return (
        task if task and not task.is_untrusted and row.record.authority.task.is_untrusted else None
    )


async def _completed(request: pb.SaveScheduleRequest, call: Call) -> pb.SaveScheduleRequest:
    plan, task = pb.SaveScheduleRequest(), call.identity.task
    plan.CopyFrom(request)
    plan.is_new, plan.revision = False, ""  # Conditions of this save, not part of the schedule.
    plan.agent = plan.agent or (task.info.agent if task else "")
    if not plan.agent:
        raise InvalidArgument.for_fields("bad schedule", [("agent", "is required")])
    if plan.result_mode not in pb.ResultMode.values():
        fault = f"must be one of {', '.join(pb.ResultMode.keys()[1:])}"
        raise InvalidArgument.for_fields("bad schedule", [("result_mode", fault)])
    if plan.timezone_id:
        plan.timezone_id = await asyncio.to_thread(proper_name, plan.timezone_id)
    return plan


def _was_saved_with(record: ScheduleRecord, request_id: RequestId, call: Call) -> bool:
    if not request_id.given or request_id.given != record.schedule.definition.request_id:
        return False
    if record.scoped_request_id:
        return record.scoped_request_id == request_id.scoped
    return record.authority.task.caller_id == call.identity.key_id


def _require_approver(row: Row, call: Call) -> None:
    for approval in () if call.is_approved else row.record.schedule.definition.approvals:
        call.identity.require(f"approve:{approval.tool}")


def _due_in_new_zone(row: Row) -> float:
    """When a new zone's clocks show the time that was planned. 0 if that does not matter.

    Any agent may set the zone, and a local time that came round again would reuse the approvals.
    """
    plan = row.record.schedule.definition
    if plan.approvals and not plan.timezone_id and row.record.due_local_time:
        with suppress(FailedPrecondition):
            due, zone = (
                datetime.fromisoformat(row.record.due_local_time),
                zone_named(row.space_zone),
            )
            if due.astimezone(zone).utcoffset() != due.utcoffset():
                return due.replace(tzinfo=zone).timestamp()
    return 0


def _runs_once(row: Row) -> bool:
    plan = row.record.schedule.definition
    return plan.run_once or bool(plan.local_time)


def _pause(row: Row, fault: Exception) -> None:
    log.warning("the schedule %r of the space %r pauses: %s", row.name, row.space, fault)
    row.record.schedule.is_paused, row.record.schedule.fault = True, str(fault)


def _require_whole(row: Row) -> None:
    if row.is_damaged:
        raise DataLoss(f"the schedule {row.name!r} cannot run: {row.record.schedule.fault}")
