"""Tools that hand work to other agents, subagents and wisps.

Such work must be steps and children of the turn's own task, which an ordinary tool cannot make. So
these tools are methods of `Delegation`, which the turn runs itself. It first sends each call to the
server, which checks grants, approvals and arguments as for any tool.
"""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from pydantic import Field

from hailwire.assistant import attachments, subagent_reports
from hailwire.assistant.catalogue import Catalogues
from hailwire.rpc.content import FINAL_STATES, state_name, text_of
from hailwire.rpc.errors import FailedPrecondition, NotFound, ResourceExhausted
from hailwire.sdk.agent import Agent
from hailwire.sdk.content import Allowance
from hailwire.sdk.effect import Effect
from hailwire.sdk.served_call import ToolCall
from hailwire.sdk.tasks.task import Task
from hailwire.toolkits.wisps.definitions import Batch, parse_batch
from hailwire.toolkits.wisps.runner import run_wisps
from hailwire.v1.journal_pb2 import TaskState
from hailwire.v1.message_pb2 import Part
from hailwire.v1.task_pb2 import ListTasksRequest
from hailwire.v1.tool_pb2 import Tool

SUBAGENT = "subagent"
SUBAGENTS_AT_ONCE = 3
SUBAGENT_TOKENS = 500_000
SUBAGENT_CHILDREN = 20
LISTED_SUBAGENTS = 10
MAX_MINUTES = 525_600

Method = Callable[..., Awaitable[Any]]


class Delegation:
    """Models read the docstrings of the tools among these methods."""

    def __init__(self, task: Task, catalogues: Catalogues) -> None:
        self._task = task
        self._catalogues = catalogues
        self._spawning = asyncio.Lock()
        """So that each count takes in the spawns before it, once."""

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        """Calls any tool. For one of those below, the server only checks the call."""
        result = await self._task.call(tool, arguments)
        agent, _, name = tool.partition(".")
        if agent == self._task.info.agent and (method := _METHODS.get(name)):
            return await method(self, **arguments)
        return result

    async def invoke_agent(
        self,
        agent_name: str,
        message: str,
        skill: str = "",
        timeout_minutes: int = 60,
        data: dict[str, Any] | None = None,
    ) -> Any:
        """Give another agent a task, and wait for its result.

        Args:
            message: All that it needs to know. It sees nothing of this conversation.
            skill: One of its skills. Empty means its first.
            data: Structured input, for a skill that asks for it.
        """
        target = f"{agent_name}.{skill}" if skill else agent_name
        allowance = Allowance(seconds=_seconds(timeout_minutes))
        content = message if data is None else [Part(text=message), data]
        return await self._task.delegate(target, content, allowance=allowance)

    async def spawn_subagent(
        self, description: str, context: str = "", timeout_minutes: int = 10
    ) -> Any:
        """Have a copy of you do a long job in the background. Its report comes by itself later.

        Args:
            context: All that it needs to know. It sees nothing of this conversation.
        """
        task = self._task
        if task.info.parent_id:
            raise FailedPrecondition("a subagent cannot have subagents; do the work yourself")
        async with self._spawning:
            running = await task.step("count subagents", self._running_ids, effect=Effect.READ_ONLY)
            if len(running) >= SUBAGENTS_AT_ONCE:
                raise ResourceExhausted(f"at most {SUBAGENTS_AT_ONCE} subagents can run at once")
            allowance = Allowance(
                seconds=_seconds(timeout_minutes),
                tokens=SUBAGENT_TOKENS,
                depth=1,
                children=SUBAGENT_CHILDREN,
            )
            job = f"{description}\n\n{context}".strip()
            return {
                "task_id": await task.spawn(
                    f"{task.info.agent}.{SUBAGENT}", job, allowance=allowance
                )
            }

    async def list_subagents(self) -> Any:
        """List this conversation's latest subagents, with their progress or results, and notes."""
        return await self._task.step("list subagents", self._described, effect=Effect.READ_ONLY)

    async def cancel_subagent(self, task_id: str) -> Any:
        """Stop one of this conversation's subagents."""

        async def cancel(task_id: str) -> str:
            if task_id not in await self._running_ids():
                raise NotFound(f"this conversation has no running subagent {task_id!r}")
            await self._task.mesh.task(task_id).cancel()
            return "It is cancelled."

        return await self._task.step("cancel subagent", cancel, task_id, effect=Effect.IDEMPOTENT)

    async def report_progress(self, message: str) -> Any:
        """Tell the user in a line how a long job is going."""
        await self._task.progress(message)
        return "Told."

    async def spawn_wisps(self, definitions: Batch) -> Any:
        """Run fixed pipelines of tool calls side by side, and get only the last result of each.

        Use wisps when you know all the steps beforehand: they cost almost no tokens.
        """
        task = self._task

        async def list_tools() -> dict[str, Tool]:
            known = (await self._catalogues.current(task.mesh)).tools.items()
            usable = [
                (n, tool) for n, tool in known if not tool.name.startswith(f"{task.info.agent}.")
            ]
            return dict(usable) | {tool.name: tool for _, tool in usable}

        return await run_wisps(task, parse_batch(definitions), list_tools)

    async def _running_ids(self) -> Any:
        states = [each for each in TaskState.values() if each and each not in FINAL_STATES]
        return [each for state in states for each in await self._subagent_ids(state)]

    async def _described(self) -> Any:
        described = []
        for task_id in (await self._subagent_ids(0))[:LISTED_SUBAGENTS]:
            each = await self._task.mesh.task(task_id).get()
            job = text_of(each.history[0].parts)[:200] if each.history else ""
            latest = each.error.message or each.result_json or text_of(each.status_message.parts)
            described.append(
                {"task_id": task_id, "job": job, "state": state_name(each.state), "news": latest}
            )
            if each.state in FINAL_STATES:
                described[-1]["notes"], _ = await subagent_reports.notes_left_by(
                    self._task.mesh, task_id
                )
        return described

    async def _subagent_ids(self, state: Any) -> list[str]:
        info = self._task.info
        request = ListTasksRequest(
            agent=info.agent, conversation_id=info.conversation_id, state=state
        )
        request.parent_id = "" if info.conversation_id else info.id
        found = (await self._task.mesh.send("TaskService/ListTasks", request)).tasks
        return [each.id for each in found if each.handler == SUBAGENT]


_READS = {"effect": Effect.READ_ONLY, "open_world": False}
_CHANGES = {"effect": Effect.IDEMPOTENT, "open_world": False}
_TOOL_OPTIONS: dict[Method, dict[str, Any]] = {
    # An agent's task may do anything, so this stands for it when approval is asked.
    Delegation.invoke_agent: {"effect": Effect.IDEMPOTENT, "needs_approval": True},
    Delegation.spawn_subagent: _CHANGES,
    Delegation.list_subagents: _READS,
    Delegation.cancel_subagent: _CHANGES,
    Delegation.report_progress: _READS,
    Delegation.spawn_wisps: _CHANGES,
}
_METHODS = {method.__name__: method for method in _TOOL_OPTIONS}


def add_delegating_tools(agent: Agent) -> None:
    for method, options in _TOOL_OPTIONS.items():
        agent.tool(**options)(_check_for(method))
        if method in (Delegation.spawn_subagent, Delegation.spawn_wisps):
            agent.card.tools[-1].runs_instructions = True

    # The id may be that of any file, such as an attachment, which an outsider may have written.
    @agent.tool(effect=Effect.READ_ONLY, open_world=False, untrusted=True)
    async def read_output_file(call: ToolCall, file_id: Annotated[str, Field(min_length=1)]) -> str:
        """Read the text of a file that a wisp or a tool has stored."""
        return await attachments.read(call.mesh, Part(file_id=file_id))


def _check_for(method: Method) -> Method:
    """What the server calls. It has the method's name, docstring and arguments, but no work."""

    @functools.wraps(method)
    async def check(call: ToolCall, **_: Any) -> None:
        if not call.idempotency_key:
            raise FailedPrecondition(f"{call.tool} works only in the assistant's own turns")

    own, *arguments = inspect.signature(method).parameters.values()
    parameters = [own.replace(name="call", annotation=ToolCall), *arguments]
    check.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
    return check


def _seconds(minutes: float) -> float:
    return 60 * min(max(1, minutes), MAX_MINUTES)
