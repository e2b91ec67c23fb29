"""Starts a schedule's task."""

import datetime

from pydantic_core import to_json

from hailwire.rpc.errors import Unauthenticated
from hailwire.services.schedules.records import Row
from hailwire.services.tasks.engine import Engine
from hailwire.v1.message_pb2 import ROLE_USER
from hailwire.v1.task_pb2 import StartTaskRequest


async def start_run(
    engine: Engine, row: Row, task_id: str, due: float, now: float, traceparent: str
) -> None:
    """Does nothing if there is such a task already. The caller waits for the commit."""
    schedule, authority = row.record.schedule, row.record.authority
    plan, caller = schedule.definition, await engine.ledger.identity_of(authority)
    if caller is None:
        raise Unauthenticated(f"the key {schedule.creator!r} has been revoked")
    schedule.last_task_id = task_id
    if await engine.ledger.load(task_id):
        return
    request = StartTaskRequest(conversation_id=schedule.conversation_id, is_unattended=True)
    request.agent, _, request.handler = plan.agent.partition(".")
    request.is_untrusted, request.message.role = authority.task.is_untrusted, ROLE_USER
    request.allowance.CopyFrom(authority.task.allowance)
    request.message.parts.add(text=plan.description)
    facts = {
        "schedule": plan.name,
        "due_time": datetime.datetime.fromtimestamp(due, datetime.UTC),
        "late_seconds": int(now - due),
        "is_patrol": plan.is_patrol,
    }
    request.metadata_json = to_json(facts).decode()
    record = engine.lifecycle.create(task_id, request, caller, row.space).record
    record.traceparent = traceparent
    record.inbox_title, record.is_quiet = plan.name, plan.is_patrol
    record.approvals.extend(plan.approvals)
