"""A person's replies to prompts."""

from hailwire.rpc.call import Call
from hailwire.rpc.content import QUESTIONS, agent_says, has_attachment, state_name, text_of
from hailwire.rpc.errors import (
    FailedPrecondition,
    InvalidArgument,
    PermissionDenied,
    ResolvedAsFailed,
)
from hailwire.rpc.schemas.field_rules import check_rules
from hailwire.rpc.schemas.json_text import load_json
from hailwire.rpc.schemas.tool_arguments import ArgumentSchema
from hailwire.rpc.size_limits import check_content_size
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.human_input.prompts import STALLS, close_prompt
from hailwire.services.tasks.live_task import LiveTask
from hailwire.services.tasks.validation import check_message
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1 import task_pb2 as pb
from hailwire.v1.approval_pb2 import ApprovalChoice
from hailwire.v1.journal_pb2 import JournalEntry, Payload, Prompt
from hailwire.v1.tool_pb2 import Tool, ToolQuestion

LATE_EFFECT = (
    "If its worker was only frozen or cut off, the step may still have its effect, once. "
    "Make sure that process has stopped."
)
_VERBS = {
    **dict.fromkeys(QUESTIONS, "answer"),
    kinds.PROMPT_KIND_APPROVAL: "approve",
    **dict.fromkeys(STALLS, "resolve"),
}


async def answer(
    engine: Engine, shown_on: LiveTask, request: pb.AnswerTaskRequest, call: Call
) -> None:
    check_content_size(request.ByteSize(), "the answer")
    check_message(request.message)
    task, prompt = await _open_prompt(engine, shown_on, request.prompt_id, "answer")
    reaches_model = task.task.is_model_driven or shown_on.task.is_model_driven
    is_from_untrusted = request.is_untrusted or call.identity.is_untrusted
    if is_from_untrusted or (reaches_model and has_attachment(request.message)):
        engine.task_store.taint(task)
        engine.task_store.taint(shown_on)
    said, wait = Payload(message=request.message), task.record.waits.get(prompt.step)
    if wait is None or not wait.HasField("question"):
        engine.lifecycle.settle(task, prompt.step, said, call.caller)
        return
    parts = request.message.parts  # For a tool, whose call now goes on.
    text = next((each.data_json for each in parts if each.data_json), text_of(parts))
    check_rules(ToolQuestion(answer=text))
    wait.question.answer = text
    close_prompt(engine.task_store, task, prompt.id, call.caller, said)
    engine.calls.attempt(task, prompt.step)


async def approve(
    engine: Engine, shown_on: LiveTask, request: pb.ApproveCallRequest, call: Call
) -> None:
    ids = dict.fromkeys([request.prompt_id, *filter(None, request.more_prompt_ids)])
    prompts = [await _open_prompt(engine, shown_on, each, "approve") for each in ids]
    for task, prompt in prompts:
        require_authority(task, prompt.subject, call)
    verdict = f"{'approved' if request.is_approved else 'denied'} by {call.caller}"
    if request.choice_id:
        verdict += f" ({await _approve_later_calls(engine, prompts, request, call)})"
    verdict += f": {request.reason}" if request.reason else ""
    for task, prompt in prompts:  # One may have closed while the others were read.
        _choose(task, prompt.id, "approve")
    for task, prompt in prompts:
        closing, wait = Payload(message=agent_says(verdict)), task.record.waits[prompt.step]
        close_prompt(engine.task_store, task, prompt.id, call.caller, closing)
        if not request.is_approved:
            denial = PermissionDenied(f"the call to {prompt.subject} was {verdict}")
            engine.lifecycle.settle(task, prompt.step, Payload(error=denial.status))
        elif wait.kind == kinds.ENTRY_KIND_APPROVAL:
            engine.lifecycle.settle(task, prompt.step, Payload())
        else:
            wait.is_approved = True
            engine.calls.attempt(task, prompt.step)


async def _approve_later_calls(
    engine: Engine,
    prompts: list[tuple[LiveTask, Prompt]],
    request: pb.ApproveCallRequest,
    call: Call,
) -> str:
    """Makes each approval that the prompts offered under this choice, and gives their labels."""
    offered: dict[str, list[tuple[LiveTask, ApprovalChoice]]] = {}
    for task, prompt in prompts:
        for entry in await engine.task_store.entries(task, prompt.sequence - 1, prompt.sequence):
            for choice in entry.payload.approval.choices:
                if (task, choice) not in (alike := offered.setdefault(choice.id, [])):
                    alike.append((task, choice))
    if not (request.is_approved and (chosen := offered.get(request.choice_id))):
        fault = f"must go with an approval, and be one of: {', '.join(offered) or '(none)'}"
        raise InvalidArgument.for_fields("bad decision", [("choice_id", fault)])
    for task, choice in chosen:
        if choice.is_for_task:
            task.record.approvals.append(choice.approval)
            engine.task_store.touch(task)
        else:
            await engine.policy.add_approval(choice.approval, call)
    return "; ".join(dict.fromkeys(choice.label for _, choice in chosen))


async def resolve(
    engine: Engine,
    shown_on: LiveTask,
    request: pb.ResolveStepRequest,
    call: Call,
    outcome: Payload | None = None,
) -> str:
    """Gives the warning."""
    resolution, result = request.resolution, request.result_json or "null"
    if resolution not in kinds.Resolution.values():
        raise InvalidArgument.for_fields("bad resolution", [("resolution", "is unknown")])
    check_content_size(request.ByteSize(), "the result")
    value = load_json(result, "result_json")
    task, prompt = await _open_prompt(engine, shown_on, request.prompt_id, "resolve")
    is_unknown = prompt.kind == kinds.PROMPT_KIND_UNKNOWN_OUTCOME
    # A task whose code cannot use a step's result names that step, and can be given another.
    is_about_code = prompt.kind == kinds.PROMPT_KIND_CHANGED_CODE
    settles_step = not is_about_code or (prompt.step and resolution != kinds.RESOLUTION_RETRY)
    if settles_step:
        require_authority(task, prompt.subject, call)
        if resolution == kinds.RESOLUTION_DONE and not outcome:
            _check_result(prompt, value)
    elif resolution != kinds.RESOLUTION_RETRY:
        raise FailedPrecondition(
            f"task {task.id} waits for its code: put that back, retry, or cancel it"
        )
    close_prompt(engine.task_store, task, prompt.id, call.caller)
    if settles_step:
        entry = JournalEntry(
            kind=kinds.ENTRY_KIND_RESOLVED,
            step=prompt.step,
            resolution=resolution,
            actor=call.caller,
        )
        engine.task_store.append(task, entry)
        if resolution == kinds.RESOLUTION_DONE:
            engine.lifecycle.record_outcome(task, prompt.step, outcome or Payload(json=result))
        elif resolution == kinds.RESOLUTION_FAIL:
            failure = ResolvedAsFailed(
                f"{call.caller} said that {prompt.step} of task {task.id} had failed"
            )
            engine.lifecycle.record_outcome(task, prompt.step, Payload(error=failure.status))
    engine.lifecycle.wake(task)
    return LATE_EFFECT if is_unknown and resolution != kinds.RESOLUTION_DONE else ""


def _check_result(prompt: Prompt, value: object) -> None:
    schema = ArgumentSchema(Tool(name=prompt.step, input_schema_json=prompt.result_schema_json))
    try:
        schema.check_value(value)
    except InvalidArgument as error:
        faults = [
            ("result" if field == "arguments" else f"result.{field}", fault)
            for field, fault in error.fields.items()
        ]
        raise InvalidArgument.for_fields(f"that is no result for {prompt.step}", faults) from None


def require_unfinished(task: LiveTask, verb: str) -> None:
    if task.is_finished:
        raise FailedPrecondition(
            f"cannot {verb} task {task.id}: it has finished as {state_name(task.task.state)}"
        )


async def _open_prompt(
    engine: Engine, shown_on: LiveTask, prompt_id: str, verb: str
) -> tuple[LiveTask, Prompt]:
    prompt = _choose(shown_on, prompt_id, verb)
    task = await engine.task_store.load(prompt.task_id)
    assert task is not None
    return task, _choose(task, prompt.id, verb)  # It may have closed meanwhile.


def _choose(task: LiveTask, prompt_id: str, verb: str) -> Prompt:
    require_unfinished(task, verb)
    named = [prompt for prompt in task.task.prompts if prompt_id in ("", prompt.id)]
    fitting = [prompt for prompt in named if _VERBS[prompt.kind] == verb]
    if len(fitting) == 1:
        prompt = Prompt()
        prompt.CopyFrom(fitting[0])
        return prompt
    if fitting:
        ids = ", ".join(prompt.id for prompt in fitting)
        raise FailedPrecondition(
            f"task {task.id} has {len(fitting)} open questions; name one of {ids}"
        )
    if named:
        raise FailedPrecondition(
            f"task {task.id} waits for someone to {_VERBS[named[0].kind]} it, not to {verb} it"
        )
    raise FailedPrecondition(
        f"task {task.id} has no open prompt{f' {prompt_id}' if prompt_id else ''}"
    )


def require_authority(task: LiveTask, subject: str, call: Call) -> None:
    if call.acting_for or call.identity.comes_from(task.worker_key_ids()):
        raise PermissionDenied(
            f"a decision on task {task.id} cannot come from an agent that works on it"
        )
    call.identity.require(f"approve:{subject}")
