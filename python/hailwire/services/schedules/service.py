import asyncio
import itertools
import logging

from hailwire.rpc import tracing
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, InvalidArgument, NotFound, PermissionDenied, Unavailable
from hailwire.rpc.ids import digest, new_id
from hailwire.rpc.paging import DEFAULT_PAGE_SIZE, fill_page, page_position, page_token
from hailwire.services.approvals.service import check_pins
from hailwire.services.schedules import records
from hailwire.services.schedules.records import Row
from hailwire.services.schedules.runs import start_run
from hailwire.services.schedules.times import check_times, times_after
from hailwire.services.spaces.clock import proper_name, zone_of
from hailwire.services.tasks.alarm import Alarm, Clock
from hailwire.services.tasks.engine import EngineHolder
from hailwire.services.tasks.lifecycle import note_bounds
from hailwire.services.tasks.service import is_visible
from hailwire.services.tools.service import ToolService
from hailwire.store.store import Store
from hailwire.v1 import schedule_pb2 as pb
from hailwire.v1.task_pb2 import StartTaskRequest
from hailwire.v1.task_record_pb2 import ScheduleRecord

BATCH = 250
SHOWN_TIMES = 5

log = logging.getLogger(__name__)


class ScheduleService:
    def __init__(
        self, store: Store, holder: EngineHolder, tools: ToolService, clock: Clock
    ) -> None:
        self._store = store
        self._holder = holder
        self._tools = tools
        self._clock = clock
        self._turn = asyncio.Lock()
        """Keeps a change from falling between a run's start and its record."""
        self.alarm = Alarm(self._fire_due, clock)

    async def save_schedule(
        self, request: pb.SaveScheduleRequest, call: Call
    ) -> pb.SaveScheduleResponse:
        old = await self._row(call.space, request.name)
        # One whose key is revoked can never run again, so it holds on to nothing.
        if old and await self._holder.engine.ledger.identity_of(old.record.authority):
            if not is_visible(old.record.authority.task, call):
                raise PermissionDenied(f"another key has a schedule named {request.name!r}")
            saved = old.record.schedule
            is_repeat = request.request_id and saved.definition.request_id == request.request_id
            if is_repeat or (request.keeps_existing and not saved.fault):
                return pb.SaveScheduleResponse(schedule=self._shown(old, call))
        zone = await self._store.peek(zone_of, call.space)
        row = Row(call.space, None, await self._new_record(request, call), zone)
        check_times(row.record.schedule.definition, zone, self._clock())
        self._plan_next(row)
        if not await self._store.write(records.put, row, old.record.id if old else ""):
            return await self.save_schedule(request, call)
        self.alarm.note(row.due_micros or 0)
        return pb.SaveScheduleResponse(schedule=self._shown(row, call))

    async def list_schedules(
        self, request: pb.ListSchedulesRequest, call: Call
    ) -> pb.ListSchedulesResponse:
        first, size = page_position(request.page_token, ""), request.page_size or DEFAULT_PAGE_SIZE
        rows = await self._store.read(records.starting_at, call.space, first, size + 1)
        visible = [row for row in rows[:size] if is_visible(row.record.authority.task, call)]
        page, is_cut = fill_page((self._shown(row, call) for row in visible), size)
        rest = visible[len(page) :] if is_cut else rows[size:]
        token = page_token(rest[0].record.schedule.definition.name) if rest else ""
        return pb.ListSchedulesResponse(schedules=page, next_page_token=token)

    async def pause_schedule(
        self, request: pb.PauseScheduleRequest, call: Call
    ) -> pb.PauseScheduleResponse:
        async with self._turn:
            row = await self._own_row(request.name, call)
            if row.record.schedule.is_paused == request.resumes:
                row.record.schedule.is_paused, row.record.schedule.fault = not request.resumes, ""
                self._plan_next(row)
                await self._store.write(records.advance, [row])
                self.alarm.note(0)
        return pb.PauseScheduleResponse(schedule=self._shown(row, call))

    async def run_schedule(
        self, request: pb.RunScheduleRequest, call: Call
    ) -> pb.RunScheduleResponse:
        async with self._turn:
            row = await self._own_row(request.name, call)
            engine, now = self._holder.engine, self._clock()
            await start_run(engine, row, new_id(), now, now, call.traceparent)
            await engine.ledger.committed()
            await self._store.write(records.advance, [row])
        return pb.RunScheduleResponse(task_id=row.record.schedule.last_task_id)

    async def delete_schedule(
        self, request: pb.DeleteScheduleRequest, call: Call
    ) -> pb.DeleteScheduleResponse:
        async with self._turn:
            await self._store.write(records.remove, await self._own_row(request.name, call))
        return pb.DeleteScheduleResponse()

    async def follow_zone(self, space: str) -> None:
        """The space has a new time zone."""
        async with self._turn:
            rows = await self._store.read(records.starting_at, space, "", records.MAX_PER_SPACE)
            zoneless = (row for row in rows if not row.record.schedule.definition.timezone_id)
            ahead = [row for row in zoneless if (row.due_micros or 0) > self._clock() * 1e6]
            for row in ahead:
                self._plan_next(row)
            await self._store.write(records.advance, ahead)
        self.alarm.note(0)

    async def _fire_due(self, now_micros: int) -> int | None:
        """The task comes first. Its id follows from its time, so a crash repeats nothing."""
        async with self._turn:
            engine, rows = self._holder.engine, await self._store.read(records.soonest, BATCH)
            due = [row for row in rows if (row.due_micros or 0) <= now_micros]
            for row in due:
                await self._fire(row)
            if due:
                await engine.ledger.committed()
                await self._store.write(records.advance, due)
            return 0 if due else next((row.due_micros for row in rows), None)

    async def _fire(self, row: Row) -> None:
        engine, schedule = self._holder.engine, row.record.schedule
        due = (row.due_micros or 0) / 1e6
        last = await engine.ledger.load(schedule.last_task_id) if schedule.last_task_id else None
        is_last = schedule.definition.run_once or bool(schedule.definition.local_time)
        try:
            # One run may queue behind another, but no more, however long its agent is down.
            if is_last or last is None or last.is_finished or last.record.worker_key_id:
                task_id = digest(row.record.id, row.due_micros).hex()[:30]
                with tracing.schedule_span(task_id):
                    await start_run(engine, row, task_id, due, self._clock(), tracing.current())
            row.is_over = is_last
        except Unavailable:
            raise
        except Error as error:
            log.warning("the schedule %r pauses: %s", schedule.definition.name, error)
            schedule.is_paused, schedule.fault = True, str(error)
        self._plan_next(row, max(due, self._clock()))

    def _plan_next(self, row: Row, after: float | None = None) -> None:
        schedule = row.record.schedule
        times = times_after(schedule.definition, row.space_zone, after or self._clock())
        first = None if schedule.is_paused else next(times, None)
        row.due_micros = round(first.timestamp() * 1e6) if first else None

    async def _new_record(self, request: pb.SaveScheduleRequest, call: Call) -> ScheduleRecord:
        # A retry that comes after a single run then names the same task.
        seed = call.space, call.identity.key_id, request.name, request.request_id or new_id()
        record, task = ScheduleRecord(id=digest(*seed).hex()), call.identity.task
        schedule, plan = record.schedule, record.schedule.definition
        plan.CopyFrom(request)
        plan.agent = plan.agent or (task.info.agent if task else "")
        if not plan.agent:
            raise InvalidArgument.for_fields("bad schedule", [("agent", "is required")])
        agent, _, handler = plan.agent.partition(".")
        call.identity.require(f"task:{agent}")
        started = StartTaskRequest(agent=agent, handler=handler)
        self._holder.engine.lifecycle.handler_for(started, call.identity)
        if plan.timezone_id:
            plan.timezone_id = await asyncio.to_thread(proper_name, plan.timezone_id)
        for approval in plan.approvals:
            check_pins(approval)
            if not call.is_approved:
                call.identity.require(f"approve:{approval.tool}")
            self._tools.require_known(approval.tool, call)
        schedule.conversation_id, schedule.creator = f"schedule/{plan.name}", call.caller
        owner = record.authority.task
        owner.space, owner.agent, owner.caller_id = call.space, agent, call.identity.key_id
        # Even if approved: a standing approval has not read the description.
        owner.is_untrusted = bool(task and task.is_untrusted)
        if task:
            owner.allowance.CopyFrom(task.info.allowance)
            owner.allowance.ClearField("deadline_time")
        note_bounds(record.authority, call.identity)
        return record

    async def _row(self, space: str, name: str) -> Row | None:
        return await self._store.peek(records.named, space, name)

    async def _own_row(self, name: str, call: Call) -> Row:
        row = await self._row(call.space, name)
        if not (row and is_visible(row.record.authority.task, call)):
            raise NotFound(f"this space has no schedule {name!r}")
        return row

    def _shown(self, row: Row, call: Call) -> pb.Schedule:
        if row.record.authority.task.is_untrusted and call.identity.task:
            call.identity.task.taint()
        shown = pb.Schedule()
        shown.CopyFrom(row.record.schedule)
        if row.due_micros is not None:
            times = times_after(shown.definition, row.space_zone, row.due_micros / 1e6 - 1)
            shown.next_times.extend(
                each.isoformat() for each in itertools.islice(times, SHOWN_TIMES)
            )
        return shown
