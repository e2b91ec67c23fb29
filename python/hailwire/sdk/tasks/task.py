"""What a handler is given."""

import asyncio
import copy
import dataclasses
import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn, cast

import grpc
from pydantic_core import from_json

from hailwire.rpc.content import DEFAULT_ARTIFACT
from hailwire.rpc.errors import (
    DataLoss,
    Error,
    FailedPrecondition,
    InvalidArgument,
    OutcomeInDoubt,
    OutcomeUnknown,
)
from hailwire.rpc.schemas.json_text import dump_json
from hailwire.sdk.content import Allowance, Said, to_message, to_parts
from hailwire.sdk.effect import Effect
from hailwire.sdk.loop_hooks import running_code
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.retry import Retry, milliseconds
from hailwire.sdk.targets import Input, Output, Target, resolve, typed_result
from hailwire.sdk.tasks import results, unknown_outcomes
from hailwire.sdk.tasks.abandoned_steps import FirstTry
from hailwire.sdk.tasks.argument_digests import bound_arguments, digest_of
from hailwire.sdk.tasks.execution import Compensation, Execution, Operation
from hailwire.sdk.tasks.options import NO_OPTIONS
from hailwire.sdk.tasks.patches import Patches
from hailwire.sdk.tasks.recorded_errors import raise_recorded
from hailwire.sdk.tasks.scopes import Scope
from hailwire.sdk.tasks.steps import Step, current_step
from hailwire.sdk.tasks.timeouts import journal_timeouts
from hailwire.sdk.tasks.tool_callables import ToolCallable, list_tools, tool_callable
from hailwire.sdk.tasks.waits import Wait
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1 import task_pb2
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import ROLE_AGENT, ROLE_USER, Artifact, Message

_ValueOf = Callable[[JournalEntry], Any]


class Rejection(Exception):
    pass


_AnyResult: Any = object  # With this base, a type checker lets any handler return a Restart.


@dataclasses.dataclass(frozen=True, slots=True)
class Restart(_AnyResult):  # type: ignore[misc]
    message: Message


class Task:
    """After a crash or a long wait the handler runs again from the top, and each method here gives
    what the journal recorded. So do everything that is slow, random or has an effect inside a step.
    """

    def __init__(self, first: JournalEntry, execution: Execution, mesh: Mesh) -> None:
        self.id = execution.task_id
        self.message = first.payload.message
        self.mesh = mesh
        """Acts for the task's caller, within its allowance. Not journaled: use it inside steps."""
        self.metadata_json = first.payload.json
        self._execution = execution
        self._patches = Patches(execution)
        self._options = NO_OPTIONS

    @property
    def info(self) -> task_pb2.Task:
        """As it stood when the task last got a worker: `caller`, `space`, `labels`..."""
        return self._execution.info

    @property
    def text(self) -> str:
        return Said(self.message).text

    @property
    def data(self) -> Any:
        return Said(self.message).data

    @property
    def metadata(self) -> Any:
        return from_json(self.metadata_json or "{}")

    @property
    def channel(self) -> grpc.aio.Channel:
        return self.mesh.channel

    @property
    def idempotency_key(self) -> str:
        """The same for every try of the step that is running."""
        return f"{self.id}/{self._running_step('idempotency_key').key}"

    def with_options(
        self,
        *,
        retry: Retry | None = None,
        timeout: float | None = None,
        undo: Callable[[Any], Any] | None = None,
        undo_effect: Effect | None = None,
    ) -> "Task":
        """The same task, with these options for the steps and calls that are made through it.

        `timeout` is in seconds, for each try. `undo` is given the step's result if the task later
        fails or is cancelled, and runs as a step with the effect `undo_effect`.
        """
        given: dict[str, Any] = {"retry": retry, "timeout": timeout}
        given |= {"undo": undo, "undo_effect": undo_effect}
        other = copy.copy(self)
        other._options = dataclasses.replace(
            self._options, **{name: value for name, value in given.items() if value is not None}
        )
        return other

    async def step(
        self,
        name: str,
        function: Callable[..., Any],
        /,
        *positional: Any,
        effect: Effect = Effect.UNSAFE,
        **named: Any,
    ) -> Any:
        """Runs a sync or async function, and records its result or its error."""
        if not (
            isinstance(name, str)
            and name.isprintable()
            and 0 < len(name) <= 200
            and callable(function)
        ):
            raise TypeError(
                'a step takes a name and a function, as in task.step("pay", pay, order)'
            )
        if not isinstance(effect, Effect):
            raise TypeError(
                f"the effect of step {name} must be an Effect, such as Effect.READ_ONLY"
            )
        if effect is Effect.READ_ONLY and self._options.undo:
            raise TypeError(f"step {name} is read-only, so it has nothing to undo")
        digest = _step_digest(function, positional, named, effect)
        if not self._execution.history.has_step(name, digest):
            results.check_restorable(function)
        step = Step(
            self._execution, name, digest, function, positional, named, effect, self._options
        )
        result = await self._perform(step, lambda entry: results.restore(entry, function))
        try:
            return results.restore(result, function)
        except results.Unrestorable as fault:
            text = f"Task {self.id} cannot use the result of {result.step}, which is kept: {fault}"
            await self._wait_for_person(
                self._execution.stall_for(kinds.PROMPT_KIND_CHANGED_CODE, result.step, step, text)
            )

    async def call(
        self, tool: str, arguments: dict[str, Any] | None = None, /, **named: Any
    ) -> Any:
        """Has the server call a tool, once a person has approved it if the tool needs that."""
        return await self.call_within(
            self._options.timeout or 0, tool, {**(arguments or {}), **named}
        )

    async def call_within(self, seconds: float, tool: str, arguments: dict[str, Any]) -> Any:
        """Like `call`, giving each try this long instead of 60 s."""
        entry = JournalEntry(kind=kinds.ENTRY_KIND_CALL, target=tool, wait_ms=milliseconds(seconds))
        entry.payload.json = _arguments_json(tool, arguments)
        if self._options.retry:
            entry.retry.CopyFrom(self._options.retry.to_message())
        return _value_of(await self._wait(f"call:{tool}", arguments, entry, _value_of))

    async def approval(self, name: str, arguments: Mapping[str, Any] | None = None) -> None:
        """Waits until a person allows what the handler is about to do. Raises PermissionDenied.

        The person is shown the name and the arguments, and needs the grant `approve:AGENT.NAME`.
        """
        entry = JournalEntry(kind=kinds.ENTRY_KIND_APPROVAL, target=name)
        entry.payload.json = _arguments_json(name, given := dict(arguments or {}))
        await self._wait(f"approval:{name}", given, entry)

    async def ask(
        self, question: Any, *, timeout: float | None = None, sign_in: bool = False
    ) -> Said:
        """Waits for a person's answer. Raises DeadlineExceeded after `timeout` seconds."""
        entry = JournalEntry(kind=kinds.ENTRY_KIND_ASK, wait_ms=_timeout_ms(timeout))
        entry.prompt.kind = kinds.PROMPT_KIND_SIGN_IN if sign_in else kinds.PROMPT_KIND_QUESTION
        entry.payload.message.CopyFrom(to_message(question, ROLE_AGENT))
        return Said((await self._wait("ask", question, entry)).payload.message)

    async def receive(self, name: str, *, timeout: float | None = None) -> Any:
        """Gives the data of the oldest signal of this name that the task has not received yet.

        Waits if there is none. Raises DeadlineExceeded after `timeout` seconds.
        """
        entry = JournalEntry(kind=kinds.ENTRY_KIND_RECEIVE, target=name)
        entry.wait_ms = _timeout_ms(timeout)
        return _value_of(await self._wait(f"receive:{name}", None, entry))

    async def signal_url(self, name: str) -> str:
        """A secret URL to which a system with no key can POST the signal of this name."""

        async def fetch(name: str) -> str:
            return await self.mesh.task(self.id).signal_url(name)

        if current_step.get():
            return await fetch(name)
        # Recorded, so that a replay has the same one even if the server's address has changed.
        return str(await self.step("signal_url", fetch, name, effect=Effect.READ_ONLY))

    async def sleep(self, seconds: float) -> None:
        entry = JournalEntry(kind=kinds.ENTRY_KIND_SLEEP, wait_ms=milliseconds(seconds))
        with suppress(DataLoss):  # A sleep has no result, so it does not mind being erased.
            await self._wait("sleep", None, entry)

    async def delegate(
        self,
        agent: "Target[Input, Output]",
        content: Input | None = None,
        *,
        result_type: type[Output] | None = None,
        allowance: Allowance | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> Output:
        """Starts a child, as `Mesh.start` does, and gives what it returns or replies."""
        agent, result_type = resolve(agent, result_type)
        entry = JournalEntry(kind=kinds.ENTRY_KIND_DELEGATE, labels=labels, priority=priority)
        child = self._start_child("delegate", entry, agent, content, allowance, result_type)
        return cast(Output, await child)

    async def spawn(
        self,
        agent: "Target[Input, Any]",
        content: Input | None = None,
        *,
        allowance: Allowance | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int | None = None,
    ) -> str:
        """Starts a child that may outlive this task, and gives its id."""
        agent, _ = resolve(agent)
        entry = JournalEntry(kind=kinds.ENTRY_KIND_SPAWN, labels=labels, priority=priority)
        child_id: str = await self._start_child("spawn", entry, agent, content, allowance)
        return child_id

    async def emit(
        self,
        content: Any,
        *,
        artifact: str = DEFAULT_ARTIFACT,
        replace: bool = False,
        close: bool = False,
    ) -> None:
        """Adds text, bytes, a stored file, data or parts to an artifact. Or pass an `Artifact`."""
        entry = JournalEntry(kind=kinds.ENTRY_KIND_OUTPUT, replaces=replace)
        update = entry.payload.artifact
        if isinstance(content, Artifact):
            update.CopyFrom(content)
        elif content is not None:
            update.parts.extend(to_parts(content))
        update.id, update.is_closed = update.id or artifact, update.is_closed or close
        if not (isinstance(content, str) and len(content) < 2**19 and len(artifact) <= 200):
            self._execution.writer.check(entry, "an output")
        await self._note(entry)

    async def progress(self, note: Any) -> None:
        """Tells watchers how it is going."""
        entry = JournalEntry(
            kind=kinds.ENTRY_KIND_PROGRESS,
            payload=kinds.Payload(message=to_message(note, ROLE_AGENT)),
        )
        self._execution.writer.check(entry, "a note")
        await self._note(entry)

    async def charge(self, tokens: int) -> None:
        """Counts model tokens against the allowance. The server fails a task that passes it."""
        await self._note(JournalEntry(kind=kinds.ENTRY_KIND_USAGE, token_count=tokens))

    async def saved(self) -> None:
        """Waits until the results so far are on disk. Only a read-only step would start sooner."""
        if self._execution.writer.has_unsaved_result:
            await self._execution.writer.committed()
            self._execution.check_alive()

    def cite(self, *source_ids: str) -> None:
        """Names the memories or turns in the running step's result, so that it can be erased."""
        self._running_step("cite").source_ids.extend(source_ids)

    def patched(self, name: str) -> bool:
        """False where the task passed this point before the change of this name, else True."""
        return self._patches.is_patched(name[:200])

    def recorded_position(self, name: str, function: Callable[..., Any]) -> int | None:
        """Where the journal has this step, if this run has yet to begin it. For `frameworks`."""
        digest = _step_digest(function, (), {}, Effect.UNSAFE)
        return self._execution.history.position_of(name, digest)

    def approval_position(self, name: str, arguments: Mapping[str, Any]) -> int | None:
        """The same for an approval."""
        return self._execution.history.position_of(f"approval:{name}", digest_of(dict(arguments)))

    def had_approval(self, name: str) -> bool:
        """Whether an earlier run of the handler asked for an approval of this name."""
        return f"approval:{name}#1" in self._execution.history.digests

    def reply(self, content: Any) -> Message:
        """Return this to end the task with a message, in place of a result."""
        return to_message(content, ROLE_AGENT)

    def restart(self, content: Any = None) -> Restart:
        """Return this to go on as a new task with an empty journal, and this input or the same.

        Signals that have not been received go with it, and `run.result()` follows it.
        """
        return Restart(self.message if content is None else to_message(content, ROLE_USER))

    def reject(self, reason: str) -> NoReturn:
        raise Rejection(reason)

    async def tools(self, *names: str) -> list[ToolCallable]:
        """Journaled callables for another framework: these tools, or all that the task may call.

        Each has a `__name__` that a model accepts, a `__doc__` and a JSON `schema`.
        """
        listed = await self.step("tools", list_tools, self.mesh, names, effect=Effect.READ_ONLY)
        return [tool_callable(self.call, *each) for each in listed]

    async def _start_child(
        self,
        verb: str,
        entry: JournalEntry,
        agent: str,
        content: Any,
        allowance: Allowance | None,
        result_type: Any = None,
    ) -> Any:
        if self._options.retry or self._options.timeout:
            raise TypeError(
                f"retry and timeout are for steps and calls, not for {verb}; "
                "a child retries its own steps, and Allowance(seconds=) limits its time"
            )
        entry.target = agent
        if allowance:
            entry.allowance.CopyFrom(allowance.to_message())
        entry.payload.message.CopyFrom(to_message(content, ROLE_USER))
        value_of = functools.partial(_result_of_child, agent, result_type)
        return value_of(await self._wait(f"{verb}:{agent}", content, entry, value_of))

    def _wait(
        self, name: str, arguments: Any, entry: JournalEntry, value_of: _ValueOf | None = None
    ) -> Awaitable[JournalEntry]:
        entry.digest, entry.has_undo = digest_of(arguments), bool(value_of and self._options.undo)
        self._execution.writer.check(entry, name)
        return self._perform(Wait(self._execution, name, entry.digest, entry), value_of)

    async def _perform(
        self, operation: Operation, value_of: _ValueOf | None = None
    ) -> JournalEntry:
        """Gives the entry with its result, or raises the error that the entry has.

        `value_of` comes with what can be undone, and gives the compensation its argument.
        """
        if outer := current_step.get():
            raise FailedPrecondition(
                f"{operation.name} cannot be inside step {outer.key}, which replay skips"
            )
        execution = self._execution
        execution.check_alive()
        execution.add_branch(asyncio.current_task())
        first = execution.abandoned.take(operation.name, operation.digest)
        step, pending = self._begin(operation, first)
        if value_of and self._options.undo:
            execution.note_compensation(step, Compensation(operation, self._options, value_of))
        try:
            result = await pending
        except asyncio.CancelledError:
            execution.give_up(step, operation, pending)
            raise
        if first and _has_surely_failed(result):
            return await self._perform(operation, value_of)
        try:
            raise_recorded(result)
        except OutcomeInDoubt as doubt:
            if not doubt.step_of(self.id):
                raise
            if unknown_outcomes.is_expected():
                raise OutcomeUnknown(str(doubt)) from None
            await self._wait_for_person(
                execution.stall_for(
                    kinds.PROMPT_KIND_UNKNOWN_OUTCOME, result.step, operation, str(doubt)
                )
            )
        return result

    def _begin(
        self, operation: Operation, first: FirstTry | None
    ) -> tuple[str, asyncio.Future[JournalEntry]]:
        execution, scope = self._execution, running_code.get()
        if not (isinstance(scope, Scope) and scope.timers):
            return (first.step, execution.rejoin(first)) if first else execution.begin(operation)
        record_timeouts = functools.partial(journal_timeouts, execution, scope)
        if first:
            step, pending = first.step, execution.rejoin(first)
            record_timeouts(f"{step}/{execution.abandoned.retry_count}")
        else:
            step, pending = execution.begin(operation, record_timeouts)
            record_timeouts(step, only_recorded=not execution.is_live)
        return step, pending

    async def _wait_for_person(self, stall: JournalEntry) -> NoReturn:
        """Ends this run. The next one starts from the top, with what the person decided."""
        self._execution.end(stall)
        await asyncio.Event().wait()
        raise asyncio.CancelledError

    async def _note(self, entry: JournalEntry) -> None:
        step = current_step.get()
        execution = step.execution if step else self._execution  # A compensation has its own.
        history = execution.history
        if step:
            entry.step = step.key
            if entry.kind == kinds.ENTRY_KIND_OUTPUT:
                history.with_output.add(step.key)
        else:
            execution.check_alive()
            if history.has_noted(entry):
                return
        execution.writer.add(entry)
        if execution.writer.is_full:
            await execution.writer.committed()

    def _running_step(self, what: str) -> Step:
        if not (step := current_step.get()):
            raise FailedPrecondition(f"task.{what} works only inside a step")
        return step


def _step_digest(function: Any, positional: Any, named: Any, effect: Effect) -> bytes:
    return digest_of([positional, named, bound_arguments(function, effect is Effect.UNSAFE)])


def _arguments_json(name: str, arguments: Mapping[str, Any]) -> str:
    try:
        return dump_json(arguments).decode()
    except ValueError as error:
        raise InvalidArgument(f"the arguments for {name} are not JSON: {error}") from None


def _has_surely_failed(result: JournalEntry) -> bool:
    payload = result.payload
    return payload.HasField("error") and not isinstance(
        Error.from_status(payload.error), OutcomeInDoubt
    )


def _value_of(outcome: JournalEntry) -> Any:
    return from_json(outcome.payload.json or "null")


def _result_of_child(agent: str, result_type: Any, outcome: JournalEntry) -> Any:
    if result_type is not None:
        return typed_result(outcome.payload.json or "null", result_type, agent)
    value, reply = _value_of(outcome), outcome.payload.message
    return Said(reply).text if value is None and reply.parts else value


def _timeout_ms(seconds: float | None) -> int:
    return 0 if seconds is None else max(1, milliseconds(seconds))
