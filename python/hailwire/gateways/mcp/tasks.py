"""Tasks as tools: start one, wait for it, answer it or cancel it. Nothing here can approve."""

import asyncio
from contextlib import suppress
from typing import Any

from mcp.types import CallToolResult

from hailwire.gateways.mcp.reports import report_on
from hailwire.gateways.mcp.shapes import result_of
from hailwire.rpc.errors import Error, Unavailable
from hailwire.rpc.schemas.json_text import dump_json
from hailwire.rpc.schemas.task_input import describe_handler
from hailwire.rpc.schemas.tool_arguments import ArgumentSchema
from hailwire.sdk.content import to_message
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.runs import Run
from hailwire.v1.message_pb2 import ROLE_USER
from hailwire.v1.registry_pb2 import AgentCard
from hailwire.v1.task_pb2 import AnswerTaskRequest, AwaitTaskRequest
from hailwire.v1.task_pb2_grpc import TaskServiceStub
from hailwire.v1.tool_pb2 import EFFECT_READ_ONLY, EFFECT_UNSAFE, Effect, Tool

ASK = "ask_"
WAIT_SECONDS = 45  # Many clients give up on a call after 60.
WAIT = {
    "type": "number",
    "minimum": 0,
    "maximum": 600,
    "description": f"How long to wait; {WAIT_SECONDS} unless given. The task goes on regardless.",
}


def _text(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


def _tool(
    name: str, description: str, effect: Effect.ValueType, required: list[str], **properties: Any
) -> Tool:
    schema = {"type": "object", "properties": properties, "required": required}
    return Tool(
        name=name,
        description=description,
        input_schema_json=dump_json(schema | {"additionalProperties": False}).decode(),
        effect=effect,
        is_untrusted=True,  # A task can reach anything.
    )


TASK_ID = _text("From the call that started the task.")
FOLLOW_UPS = {
    each.name: each
    for each in (
        _tool(
            "wait_for_task",
            "Waits until a task has finished or asks something, and tells how it stands.",
            EFFECT_READ_ONLY,
            ["task_id"],
            task_id=TASK_ID,
            wait_seconds=WAIT,
        ),
        _tool(
            "answer_task",
            "Answers a task's question, and waits for the task again. It cannot approve a call.",
            EFFECT_UNSAFE,
            ["task_id", "answer"],
            task_id=TASK_ID,
            answer=_text("Ask the user, unless you know."),
            prompt_id=_text("Which question, if several are open."),
            wait_seconds=WAIT,
        ),
        _tool("cancel_task", "Stops a task for good.", EFFECT_UNSAFE, ["task_id"], task_id=TASK_ID),
    )
}


def tool_for(card: AgentCard) -> Tool:
    kinds = [f"{each.name}: {describe_handler(each)}".removesuffix(": ") for each in card.handlers]
    handler = _text("The kind of task; the first unless given.")
    if card.handlers:
        handler["enum"] = [each.name for each in card.handlers]
    return _tool(
        ASK + card.name,
        f"Gives the agent {card.name} a task, and waits for it. {card.description}\n"
        + "".join(f"- {each}\n" for each in kinds),
        EFFECT_UNSAFE,
        ["message"],
        message=_text("What to do."),
        handler=handler,
        conversation=_text("Tasks with the same one continue one conversation."),
        request_id=_text("Unique to this task. A repeat gives the same task, not a second."),
        wait_seconds=WAIT,
    )


def owns(tool: str) -> bool:
    return tool in FOLLOW_UPS or (tool.startswith(ASK) and "." not in tool)


async def call(
    mesh: Mesh, tool: str, arguments: dict[str, Any], is_trusted: bool
) -> CallToolResult:
    agent, given = tool.removeprefix(ASK), arguments.get
    ArgumentSchema(FOLLOW_UPS.get(tool) or tool_for(AgentCard(name=agent))).check_value(arguments)
    if tool in FOLLOW_UPS:
        run = mesh.task(arguments["task_id"])
    else:
        run = await mesh.start(
            f"{agent}.{given('handler', '')}",
            arguments["message"],
            conversation=given("conversation", ""),
            request_id=given("request_id", ""),
            untrusted=not is_trusted,
        )
    if tool == "answer_task":
        answer = AnswerTaskRequest(
            id=run.id,
            prompt_id=given("prompt_id", ""),
            message=to_message(arguments["answer"], ROLE_USER),
            is_untrusted=not is_trusted,
        )
        await mesh.send("TaskService/AnswerTask", answer)
    elif tool == "cancel_task":
        await run.cancel()
    try:
        report = await _wait(mesh, run, given("wait_seconds", WAIT_SECONDS))
    except Error as error:
        if tool == "wait_for_task" and not isinstance(error, Unavailable):
            raise
        # Without the id, the model could only start it a second time.
        advice = "Only the wait failed. Call wait_for_task with this task_id."
        report = {"task_id": run.id, "error": str(error), "next": advice}
    return result_of(report, is_error="error" in report and tool != "cancel_task")


async def _wait(mesh: Mesh, run: Run, seconds: float) -> dict[str, Any]:
    """Not `run.wait`, which would outlast a stopping server and so never tell the task's id."""
    task, request = None, AwaitTaskRequest(id=run.id, or_prompt=True)
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            async for response in TaskServiceStub(mesh.channel).AwaitTask(request):
                task = response.task
    return await report_on(run, task or await run.get())
