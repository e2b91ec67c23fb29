"""A task, as its caller sees it."""

import asyncio
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Generic, Literal, Protocol, cast

import grpc

from hailwire.rpc.call import Send
from hailwire.rpc.concurrency.backoff import backoff_seconds
from hailwire.rpc.content import DEFAULT_ARTIFACT, fold_artifacts, state_name, text_of
from hailwire.rpc.errors import Error, InvalidArgument, NotFound, Unavailable, retry_seconds_of
from hailwire.rpc.schemas.json_text import dump_json, load_stored_json, string_in
from hailwire.sdk.content import to_message
from hailwire.sdk.targets import Output, typed_result
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1 import task_pb2 as pb
from hailwire.v1.journal_pb2 import JournalEntry, Prompt
from hailwire.v1.message_pb2 import ROLE_USER, Artifact
from hailwire.v1.task_pb2_grpc import TaskServiceStub


class Client(Protocol):
    """The part of `Mesh` that a `Run` uses."""

    @property
    def channel(self) -> grpc.aio.Channel: ...

    def send(self, method: str, request: Any, receive: Send | None = None) -> Awaitable[Any]: ...


class TaskFailed(Error):
    """The task failed, or was cancelled or rejected. `__cause__` is why."""

    REASON = "TASK_FAILED"
    state = ""


@dataclass(frozen=True, slots=True)
class Update:
    """One entry of a task's journal."""

    entry: JournalEntry
    needs_input: bool
    """It is a prompt that is still open."""

    @property
    def sequence(self) -> int:
        return self.entry.sequence

    @property
    def kind(self) -> str:
        """Such as "output", "retracted", "progress", "prompted", "restarted" or "finished"."""
        if self.entry.is_restart:
            return "restarted"
        return kinds.EntryKind.Name(self.entry.kind).removeprefix("ENTRY_KIND_").lower()

    @property
    def state(self) -> str:
        return state_name(self.entry.state)

    @property
    def text(self) -> str:
        """What was emitted, said or asked."""
        payload = self.entry.payload
        return text_of(payload.artifact.parts, "") or text_of(payload.message.parts)

    @property
    def prompt(self) -> Prompt:
        return self.entry.prompt


@dataclass(frozen=True, slots=True)
class Result(Generic[Output]):
    task: pb.Task
    artifacts: Sequence[Artifact]
    result_type: type[Output] | None = None

    @property
    def value(self) -> Output:
        """What the handler returned: as the result type if there is one, or else as JSON values."""
        text, task_id = self.task.result_json or "null", self.task.id
        if self.result_type is None:
            return cast(Output, load_stored_json(text, f"the result of {task_id}"))
        return typed_result(text, self.result_type, f"task {task_id}")

    @property
    def output(self) -> str:
        """The text that it emitted, outside named artifacts."""
        return "".join(
            text_of(each.parts, "") for each in self.artifacts if each.id == DEFAULT_ARTIFACT
        )

    @property
    def text(self) -> str:
        """What it returned; failing that, its reply or its output."""
        if (result := self.task.result_json.strip()) not in ("", "null"):
            return result if (text := string_in(result)) is None else text
        return text_of(self.task.status_message.parts) or self.output


class Run(Generic[Output]):
    """Waiting and watching carry on through lost connections, server restarts and overload."""

    def __init__(
        self,
        mesh: Client,
        task_id: str,
        result_type: type[Output] | None = None,
        ended: pb.Task | None = None,
    ) -> None:
        self._ended = ended
        """It serves one wait only, since a retry can reopen the task."""
        self.id = task_id
        self._result_type = result_type
        self._mesh = mesh

    def __aiter__(self) -> AsyncIterator[Update]:
        return self.follow()

    async def follow(self, after: int = 0) -> AsyncGenerator[Update]:
        """The journal as it grows and, after a restart, all of the next task's."""
        task_id = self.id
        while task_id:
            run, last = Run[Any](self._mesh, task_id), None
            try:
                async with aclosing(run.watch(after)) as updates:
                    async for last in updates:
                        yield last
            except NotFound:  # The earlier tasks of a line may have been deleted.
                if (latest_id := (await self.get()).id) == task_id:
                    raise
                task_id, after = latest_id, 0
                continue
            if last:
                task_id = last.entry.child_id if last.entry.is_restart else ""
            else:  # `after` was its last entry.
                task_id = (await run.get(latest=False)).next_id
            after = 0

    async def watch(self, after: int = 0) -> AsyncGenerator[Update]:
        """The journal from this sequence number on, as it grows."""
        pauses = backoff_seconds()
        while True:
            try:
                request = pb.WatchTaskRequest(id=self.id, after_sequence=after)
                async for response in TaskServiceStub(self._mesh.channel).WatchTask(request):
                    pauses = backoff_seconds()
                    for entry in response.entries:
                        after, is_prompt = entry.sequence, entry.kind == kinds.ENTRY_KIND_PROMPTED
                        yield Update(
                            entry, is_prompt and entry.prompt.id in response.open_prompt_ids
                        )
                return
            except Error as error:
                await _wait_out(error, pauses)

    async def get(self, *, latest: bool = True) -> pb.Task:
        """The task as it stands. If it has restarted, `latest` gives its latest successor."""
        request = pb.GetTaskRequest(id=self.id, wants_latest=latest)
        task: pb.Task = (await self._ask("GetTask", request)).task
        return task

    async def wait(self) -> pb.Task:
        """Waits until it has finished or has an open prompt."""
        return await self._await(or_prompt=True)

    async def result(self) -> Result[Output]:
        """Waits until it has finished, however long people take. Raises TaskFailed."""
        task = await self._await(or_prompt=False)
        if task.state != kinds.TASK_STATE_COMPLETED:
            state = state_name(task.state)
            failure = TaskFailed(f"task {task.id} ended as {state}: {task.error.message}")
            failure.state = state
            raise failure from Error.from_status(task.error)
        if task.is_truncated:
            updates = Run(self._mesh, task.id).watch()
            return Result(
                task, fold_artifacts([update.entry async for update in updates]), self._result_type
            )
        return Result(task, task.artifacts, self._result_type)

    async def answer(self, content: Any, prompt_id: str = "") -> None:
        """Answers the one open question, or the one named. It never approves."""
        message = to_message(content, ROLE_USER)
        await self._ask(
            "AnswerTask", pb.AnswerTaskRequest(id=self.id, prompt_id=prompt_id, message=message)
        )

    async def signal(
        self, name: str, data: Any = None, *, id: str = "", untrusted: bool = False
    ) -> bool:
        """Sends data that the task keeps until it receives it. False if `id` was sent before."""
        try:
            text = dump_json(data).decode()
        except ValueError as error:
            raise InvalidArgument(f"the data of signal {name} is not JSON: {error}") from None
        request = pb.SignalTaskRequest(
            id=self.id, name=name, data_json=text, signal_id=id, is_untrusted=untrusted
        )
        return not (await self._ask("SignalTask", request)).is_repeat

    async def signal_url(self, name: str, *, rotate: bool = False) -> str:
        """A secret URL to which a system with no key can POST this signal.

        `rotate` withdraws the earlier URLs for this name.
        """
        request = pb.GetSignalUrlRequest(id=self.id, name=name, rotates=rotate)
        return str((await self._ask("GetSignalUrl", request)).url)

    async def approve(self, prompt_id: str, *more_ids: str, choice: str = "") -> None:
        """Allows the calls that these prompts show.

        `choice` names one of the prompts' `approval.choices`, to allow later calls too.
        """
        request = pb.ApproveCallRequest(id=self.id, prompt_id=prompt_id, is_approved=True)
        request.more_prompt_ids.extend(more_ids)
        request.choice_id = choice
        await self._ask("ApproveCall", request)

    async def deny(self, prompt_id: str, reason: str = "") -> None:
        await self._ask(
            "ApproveCall", pb.ApproveCallRequest(id=self.id, prompt_id=prompt_id, reason=reason)
        )

    async def resolve(
        self, prompt_id: str, how: Literal["retry", "done", "fail"], result: Any = None
    ) -> str:
        """Settles an unknown outcome, and gives a warning for the person who decided, if any."""
        request = pb.ResolveStepRequest(
            id=self.id, prompt_id=prompt_id, result_json=dump_json(result).decode()
        )
        request.resolution = kinds.Resolution.Value(f"RESOLUTION_{how.upper()}")
        warning: str = (await self._ask("ResolveStep", request)).warning
        return warning

    async def cancel(self, reason: str = "", *, force: bool = False) -> None:
        """With `force` it ends at once, and gives up its compensations and its clean-up."""
        request = pb.CancelTaskRequest(id=self.id, reason=reason, is_forced=force)
        await self._ask("CancelTask", request)

    async def retry(self) -> "Run[Output]":
        """Has a task that failed or was cancelled go on, with its id and its recorded results."""
        self._ended = None
        await self._ask("RetryTask", pb.RetryTaskRequest(id=self.id))
        return self

    async def fork(
        self, step: str, *, repeat_effects: bool = False, request_id: str = ""
    ) -> "Run[Output]":
        """Starts a new task with this one's results from before the step, such as "pay#1".

        Unless `repeat_effects`, it raises FailedPrecondition if steps with effects would run again.
        """
        request = pb.ForkTaskRequest(
            id=self.id, step=step, may_repeat_effects=repeat_effects, request_id=request_id
        )
        return Run(self._mesh, (await self._ask("ForkTask", request)).task.id, self._result_type)

    async def delete(self) -> None:
        await self._ask("DeleteTask", pb.DeleteTaskRequest(id=self.id))

    async def _ask(self, name: str, request: Any) -> Any:
        return await self._mesh.send(f"TaskService/{name}", request)

    async def _await(self, or_prompt: bool) -> pb.Task:
        if ended := self._ended:
            self._ended = None
            return ended
        tasks: list[pb.Task] = []

        async def receive(item: pb.AwaitTaskResponse) -> None:
            tasks.append(item.task)

        request, pauses = pb.AwaitTaskRequest(id=self.id, or_prompt=or_prompt), backoff_seconds()
        while not tasks:
            try:
                await self._mesh.send("TaskService/AwaitTask", request, receive)
            except Error as error:
                await _wait_out(error, pauses)
        return tasks[0]


async def _wait_out(error: Error, pauses: Iterator[float]) -> None:
    """Raises it unless it may pass."""
    if isinstance(error, Unavailable):
        await asyncio.sleep(next(pauses))
    elif (seconds := retry_seconds_of(error)) is not None:
        await asyncio.sleep(seconds * random.uniform(1, 2))  # Or all would come back in step.
    else:
        raise error


class ListedRun(Run):
    def __init__(self, mesh: Client, info: pb.Task) -> None:
        super().__init__(mesh, info.id)
        self.info = info
        """The task as it was listed, without its content."""
