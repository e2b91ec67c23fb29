"""Starts, cancels, signals and reruns tasks. A form that is sent twice acts once."""

from contextlib import aclosing

from starlette.responses import Response

from hailwire.gateways.console.pages.task_list import typed_labels
from hailwire.gateways.console.rendering import state_label
from hailwire.gateways.console.request_context import RequestContext, get, post
from hailwire.rpc.content import FINAL_STATES, state_name
from hailwire.rpc.errors import (
    AlreadyExists,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
)
from hailwire.rpc.schemas.json_text import dump_json, load_json
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.message_pb2 import ROLE_USER, Message, Part
from hailwire.v1.registry_pb2 import TaskHandler
from hailwire.v1.task_pb2 import Task
from hailwire.views.calls import OPEN, Calls
from hailwire.views.errors import field_faults
from hailwire.views.forms import read_form
from hailwire.views.journal import UNDO, stream_journal
from hailwire.views.schemas import Schema

# After one of these nothing was done, so the form comes back with what was typed.
REFUSALS = (InvalidArgument, FailedPrecondition, ResourceExhausted, AlreadyExists)
MAX_LISTED_STEPS = 1000
# The signal form suggests the waits that began in this many of the latest journal entries.
SEARCHED_ENTRIES = 2000


@get("/start")
@post("/start")
async def start(ctx: RequestContext) -> Response:
    handlers = {
        f"{agent.card.name}.{handler.name}": (agent, handler)
        for agent in await ctx.mesh.discover(include_down=True)
        for handler in agent.card.handlers
        if ctx.may(f"task:{agent.card.name}")
    }
    target, fault = ctx["handler"], None
    if (target or ctx.request.method == "POST") and target not in handlers:
        raise NotFound(f"there is no handler {target!r} that this key can start")
    agent, handler = handlers.get(target, (None, TaskHandler()))
    schema = Schema.of_json(handler.input_schema_json) if handler.input_schema_json else None
    if ctx.request.method == "POST":
        try:
            run = await ctx.mesh.start(
                target,
                _message(ctx, schema),
                conversation=ctx["conversation"].strip(),
                labels=typed_labels(ctx),
                request_id=ctx["request_id"],
            )
            return ctx.go(ctx.url(f"/tasks/{run.id}"), "Started the task.")
        except AlreadyExists:
            fault = Error("This form has started a task already. Send it again to start another.")
        except REFUSALS as error:
            fault = error
    values = {"handlers": handlers, "agent": agent, "handler": handler, "schema": schema}
    return _form(ctx, "task_start", fault, **values)


@post("/tasks/{id}/stop")
async def stop(ctx: RequestContext) -> Response:
    run = ctx.mesh.task(ctx["id"])
    try:
        await run.cancel()
    except FailedPrecondition:
        state = state_label(state_name((await run.get()).state))
        return ctx.back(f"The task had already ended as {state}.")
    return ctx.back()


@get("/tasks/{id}/signal")
@post("/tasks/{id}/signal")
async def signal(ctx: RequestContext) -> Response:
    task, fault = await ctx.mesh.task(ctx["id"]).get(), None
    if ctx.request.method == "POST":
        name, data = ctx["name"].strip(), ctx["data"].strip()
        try:
            load_json(data or "null", "data")
            sent = await ctx.ask(
                "TaskService/SignalTask",
                id=task.id,
                name=name,
                data_json=data,
                signal_id=ctx["request_id"],
            )
            outcome = "had been sent already" if sent.is_repeat else "is sent"
            return ctx.go(ctx.url(f"/tasks/{task.id}"), f"The signal {name} {outcome}.")
        except REFUSALS as error:
            fault = error
    skipped = max(0, task.last_sequence - SEARCHED_ENTRIES)
    calls = Calls(task.id)
    async for entry in stream_journal(ctx.mesh, task.id, task.last_sequence, skipped):
        calls.add(entry)
    waits = (e.begun for e in calls.values() if e.status in OPEN)
    awaited = dict.fromkeys(e.target for e in waits if e.kind == kinds.ENTRY_KIND_RECEIVE)
    return _form(ctx, "task_signal", fault, task=task, awaited=list(awaited), skipped=skipped)


@get("/tasks/{id}/rerun")
async def rerun(ctx: RequestContext) -> Response:
    task = await ctx.mesh.task(ctx["id"]).get(latest=False)
    retry = fork = retry_fault = fork_fault = None
    if task.state in FINAL_STATES and task.state != kinds.TASK_STATE_COMPLETED:
        try:
            # A server too old to know a dry run refuses this sequence, and so does not retry.
            retry = await ctx.ask(
                "TaskService/RetryTask", id=task.id, is_dry_run=True, last_sequence=2**63
            )
        except (FailedPrecondition, PermissionDenied) as error:
            retry_fault = error
    if step := ctx["step"].strip():
        try:
            fork = await ctx.ask("TaskService/ForkTask", id=task.id, step=step, is_dry_run=True)
        except (*REFUSALS, NotFound, PermissionDenied) as error:
            fork_fault = error
    steps = await _first_steps(ctx, task) if task.state in FINAL_STATES else []
    return ctx.page(
        "task_rerun",
        task=task,
        retry=retry,
        retry_fault=retry_fault,
        fork=fork,
        fork_fault=fork_fault,
        steps=steps,
        has_too_many=len(steps) > MAX_LISTED_STEPS,
    )


@post("/tasks/{id}/retry")
async def retry(ctx: RequestContext) -> Response:
    task_id, seen, note = ctx["id"], ctx.number("last"), "The task has been retried."
    try:
        await ctx.ask("TaskService/RetryTask", id=task_id, last_sequence=seen)
    except FailedPrecondition:
        task = await ctx.mesh.task(task_id).get(latest=False)
        if task.state in FINAL_STATES and task.last_sequence == seen:
            raise
        note = "The task had been retried already, so nothing more was done."
    return ctx.go(ctx.url(f"/tasks/{task_id}"), note)


@post("/tasks/{id}/fork")
async def fork(ctx: RequestContext) -> Response:
    made = await ctx.ask(
        "TaskService/ForkTask",
        id=ctx["id"],
        step=ctx["step"],
        may_repeat_effects=bool(ctx["repeats"]),
        request_id=ctx["request_id"],
    )
    return ctx.go(ctx.url(f"/tasks/{made.task.id}"), "This is the fork.")


async def _first_steps(ctx: RequestContext, task: Task) -> list[str]:
    """At most one more than the page can list."""
    calls = Calls(task.id)
    async with aclosing(stream_journal(ctx.mesh, task.id, task.last_sequence)) as entries:
        async for entry in entries:
            if not entry.step.startswith(UNDO):
                calls.add(entry)
            if len(calls) > MAX_LISTED_STEPS:
                break
    return list(calls)


def _message(ctx: RequestContext, schema: Schema | None) -> Message:
    message = Message(role=ROLE_USER)
    if schema:
        message.parts.append(Part(data_json=dump_json(read_form(schema, ctx.__getitem__)).decode()))
        return message
    if text := ctx["text"]:
        message.parts.append(Part(text=text))
    if data := ctx["data"].strip():
        load_json(data, "data")
        message.parts.append(Part(data_json=data))
    return message


def _form(ctx: RequestContext, template: str, fault: Error | None, **values: object) -> Response:
    faults = field_faults(fault) if isinstance(fault, InvalidArgument) else {}
    response = ctx.page(template, fault=fault, faults=faults, **values)
    response.status_code = 400 if fault else 200
    return response
