"""What every adapter shares: model calls and tool calls as steps, approvals and usage."""

import asyncio
import inspect
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn, Protocol, Self, TypeVar
from weakref import WeakKeyDictionary

from hailwire.frameworks.conversation import Conversation, PastTurn
from hailwire.frameworks.cut_off import hides_cut_off
from hailwire.frameworks.deps_changes import Changed, DepsChanges
from hailwire.frameworks.deps_copy import copy_data
from hailwire.frameworks.threads import Check, guard_threads, thread_check
from hailwire.rpc.errors import FailedPrecondition, PermissionDenied, ResolvedAsFailed, suggest
from hailwire.rpc.schemas.json_text import dump_json
from hailwire.sdk.effect import Effect
from hailwire.sdk.functions import is_cut_off
from hailwire.sdk.loop_hooks import running_code
from hailwire.sdk.tasks.steps import current_step
from hailwire.sdk.tasks.task import Task

Reply = TypeVar("Reply")

OWN_KEYWORDS = ("approve", "read_only", "deps", "description", "task_concurrency", "public")

current_run: ContextVar["DurableRun | None"] = ContextVar("current_run", default=None)
"""The innermost run, as seen from its tools and hooks and from any agent that they start."""

_run_numbers: WeakKeyDictionary[Task, Iterator[int]] = WeakKeyDictionary()


def inner_call_check() -> Check | None:
    """`check_inner_call` of the run that the calling code is in, or that started its thread."""
    return run.check_inner_call if (run := current_run.get()) else thread_check.get()


@dataclass(frozen=True, slots=True)
class Options:
    approve: frozenset[str]
    read_only: frozenset[str]
    deps: Any
    run_options: Mapping[str, Any]
    shares_deps: bool = False
    """Whether every task gets these same options, and so the same `deps` object."""

    @classmethod
    def of(
        cls,
        approve: Iterable[str],
        read_only: Iterable[str],
        deps: Any,
        run_options: Mapping[str, Any],
    ) -> Self:
        return cls(_names(approve), _names(read_only), deps, run_options)

    def check_keywords(self, known: Collection[str]) -> None:
        """Given what the framework's run takes. A misspelt `approve` would guard nothing."""
        for name in sorted(self.run_options.keys() - known):
            names = {*OWN_KEYWORDS, *known} - {name}
            hints = (suggest(each, names) for each in (name, *name.split("_")))
            raise TypeError(
                f"neither Hailwire nor the agent's framework takes the keyword {name!r} here"
                f"{next(filter(None, hints), '')}"
            )

    def check_tools(self, known: Collection[str]) -> None:
        """Given every tool that the agent has. A misspelt name would leave a tool unguarded."""
        for option, names in (("approve", self.approve), ("read_only", self.read_only)):
            for name in sorted(names.difference(known)):
                raise ValueError(
                    f"{option} names {name!r}, which is no tool of this agent{suggest(name, known)}"
                )


@dataclass(frozen=True, slots=True)
class Answer:
    output: Any
    """The task's result: text, or the framework's structured output."""
    messages: Callable[[], Any]
    """Gives this run's new messages in the framework's own form, as JSON values."""


class Adapter(Protocol):
    """Each adapter module has `adapt(agent, options)`, which gives one of these."""

    framework: str

    async def run(self, run: "DurableRun", prompt: str, history: list[PastTurn]) -> Answer: ...


class Denied(Exception):
    """A person refused a tool call, or found that it had no effect. The model gets the text."""


class DurableRun:
    """One task's run of a framework's agent.

    No method here raises an unknown outcome, since a framework would pass it to the model or
    retry. The task waits for a person instead, and the framework's run is cancelled.
    """

    def __init__(self, task: Task, options: Options) -> None:
        self.task = task
        self.options = options
        self.deps: Any = options.deps
        outer = current_run.get()
        inherited = outer.tools_to_approve if outer and outer.task is task else ()
        self.tools_to_approve: frozenset[str] = options.approve.union(inherited)
        self._uncharged_tokens: deque[int] = deque()
        self._changes: DepsChanges | None = None
        self._refusal = ""
        self._abandoned = ""
        # Runs that a handler starts together may reach their model calls in any order.
        numbers = _run_numbers.setdefault(task, itertools.count())
        self._number = 0 if current_step.get() else next(numbers)

    async def execute(self, adapter: Adapter, prompt: str | None) -> Any:
        task = self.task
        await self._make_deps()
        # A child shares its parent's conversation id, but is no party to that conversation.
        is_turn = prompt is None and task.info.conversation_id and not task.info.parent_id
        conversation = Conversation(task, adapter.framework) if is_turn else None
        if prompt is None:
            prompt = task.text if task.data is None else f"{task.text}\n{_text(task.data)}".strip()
        history = await conversation.begin(prompt) if conversation else []
        if self.tools_to_approve:
            guard_threads(inner_call_check)
        token = current_run.set(self)
        try:
            answer = await adapter.run(self, prompt, history)
        except Exception:
            self._check_refusal()  # The framework may have wrapped it.
            raise
        finally:
            current_run.reset(token)
        self._check_refusal()
        if conversation:
            await conversation.answer(_text(answer.output), answer.messages)
        return answer.output

    async def _make_deps(self) -> None:
        """Changes are recorded unless the deps are one object that all tasks share."""
        given = self.options.deps
        if inspect.isroutine(given):
            made = given(self.task)
            self.deps = await made if inspect.isawaitable(made) else made
        elif self.options.shares_deps:
            self.deps = copy_data(given, {})
        if self.deps is not None and not (self.options.shares_deps and self.deps is given):
            self._changes = DepsChanges(self.deps)

    def refuse(self, reason: str) -> NoReturn:
        """Fails the run, even if the framework catches the error to tell the model."""
        self._refusal = self._refusal or reason
        raise FailedPrecondition(self._refusal)

    def check_inner_call(self, tool: str) -> None:
        """For a call by an agent that a tool or hook runs by itself, outside the journal."""
        if tool in self.tools_to_approve:
            self.refuse(
                f"{tool} needs approval, which cannot be asked for an agent that a tool or hook "
                f"runs by itself; take {tool} from that agent, or rename it there and approve "
                "the outer tool"
            )

    def _check_refusal(self) -> None:
        if self._refusal:
            self.refuse(self._refusal)

    def _check_can_continue(self) -> None:
        self._check_refusal()
        if self._abandoned:
            self.refuse(
                f"the framework stopped waiting for {self._abandoned}, which may have had its "
                "effect, so the run cannot go on; put any timeout inside the tool or on the node"
            )

    def place(self, within: str) -> str:
        """Tells a place in this run from the same one in the task's other runs."""
        return f"{within} ({self._number})" if self._number else within

    async def model(self, place: str, call: Callable[[], Awaitable[Reply]]) -> Reply:
        """Makes one model call, unless the journal has its reply.

        Replay knows a call only by its order and its `place`, such as an agent's name, which must
        tell concurrent calls apart. Messages hold times and random ids, so they do not count.
        """
        self._check_can_continue()
        if current_step.get():  # A tool is using a model, and is recorded as a whole.
            return await self._call_and_charge(call)

        async def ask_model(place: str) -> Any:
            return await self._call_and_charge(call)

        await self.task.saved()  # So that a crash has at most one call paid for again.
        place = self.place(place)
        reply: Reply = await self.task.step("model", ask_model, place, effect=Effect.READ_ONLY)
        return reply

    async def stream(self, text: str) -> None:
        """Inside a model call: shows watchers a piece of its text."""
        if text:
            await self.task.emit(text)

    async def charge(self, tokens: int) -> None:
        """Inside a model call: counts its tokens against the task's allowance."""
        if tokens:
            await self.task.charge(tokens)

    def charge_after_step(self, tokens: int) -> None:
        """Inside a step, from any thread: counts tokens once the step's code has ended."""
        if current_step.get():
            self._uncharged_tokens.append(tokens)

    async def _call_and_charge(self, call: Callable[[], Awaitable[Reply]]) -> Reply:
        try:
            return await call()
        finally:
            while self._uncharged_tokens:
                await self.charge(self._uncharged_tokens.popleft())

    def may_need_approval(self, name: str) -> bool:
        """If not, there is no need to work out what a person would be shown."""
        return name in self.tools_to_approve or self.task.had_approval(name)

    def needs_approval(
        self,
        name: str,
        arguments: Mapping[str, Any],
        shown: Mapping[str, Any] | None = None,
    ) -> bool:
        """A call that the journal has keeps its decision, and any other follows `approve`.

        `arguments` are those of the call's step, and `shown` those of its approval, if they differ.
        """
        asked = self.task.approval_position(name, arguments if shown is None else shown)
        ran = self.recorded_position(name, arguments)
        if ran is None:
            return asked is not None or name in self.tools_to_approve
        return asked is not None and asked < ran

    def recorded_position(self, name: str, arguments: Mapping[str, Any]) -> int | None:
        # Replay knows a step by its name and arguments, so any plain function stands for it.
        return self.task.recorded_position(name, partial(dict, **arguments))

    async def tool(
        self,
        name: str,
        arguments: Mapping[str, Any],
        call: Callable[[], Awaitable[Any]],
        *,
        returns: Any = Any,
    ) -> Any:
        """Makes one tool call that may go ahead, unless the journal has its result. Raises Denied.

        `arguments` are JSON values, as the model gave them. If the outcome is unknown and a person
        gives the result, it is checked against `returns`, and comes back from here like any other.
        What the call changes in deps that were made for this task is changed again on replay.
        """
        effect = Effect.READ_ONLY if name in self.options.read_only else Effect.UNSAFE
        try:
            return await self.step(name, arguments, call, effect, returns)
        except ResolvedAsFailed:
            raise Denied(f"{name} was cut off, and a person found that it had no effect.") from None

    async def step(
        self,
        name: str,
        arguments: Mapping[str, Any],
        call: Callable[[], Awaitable[Any]],
        effect: Effect,
        returns: Any = Any,
    ) -> Any:
        """Runs users' code as a step, and records what it changes in the task's own deps."""
        self._check_can_continue()
        call = partial(self._call_and_charge, call)
        if current_step.get():
            return await call()
        ran = asyncio.Event()

        async def attempt() -> Any:
            is_retry = ran.is_set()
            ran.set()
            try:
                return await (self._changes.record(call, is_retry) if self._changes else call())
            except Exception as error:
                if effect is Effect.UNSAFE and hides_cut_off(error) and not is_cut_off(error):
                    raise TimeoutError(f"{name} timed out or lost its connection") from error
                raise

        # Replay compares the text in an unsafe step's closure. With none, `read_only` may change.
        async def call_tool(**_: Any) -> Any:
            return await attempt()

        call_tool.__annotations__ = {"return": returns}
        try:
            result = await self.task.step(name, partial(call_tool, **arguments), effect=effect)
        except asyncio.CancelledError:
            if effect is Effect.UNSAFE:  # It runs on, and a retry or the model could repeat it.
                self._abandoned = name
            raise
        if not isinstance(result, Changed):
            return result
        if self._changes and not ran.is_set():
            self._changes.apply(result)
        return result.value

    async def approve(self, name: str, arguments: Mapping[str, Any]) -> None:
        self._check_can_continue()
        if current_step.get():
            raise Denied(f"{name} needs approval, which cannot be asked inside another tool")
        try:
            await self.task.approval(name, arguments)
        except PermissionDenied as denial:
            raise Denied(f"{denial}. It was not run.") from None


@contextmanager
def shared_between_tasks() -> Iterator[None]:
    """Asyncio tasks that start in here, such as an MCP session's, do not end with the handler."""
    token = running_code.set(None)
    try:
        yield
    finally:
        running_code.reset(token)


def _names(given: Iterable[str]) -> frozenset[str]:
    return frozenset([given] if isinstance(given, str) else given)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else dump_json(value).decode()
