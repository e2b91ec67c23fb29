"""Sees every model call and tool call that LangChain makes, however deep in a node."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.constants import TAG_NOSTREAM

from hailwire.frameworks.cut_off import hides_cut_off
from hailwire.frameworks.durable_run import DurableRun
from hailwire.frameworks.threads import thread_check
from hailwire.rpc.errors import FailedPrecondition

# Unlike a handler in the config, this also reaches a call that is given a config of its own.
_handler: ContextVar[BaseCallbackHandler | None] = ContextVar("hailwire_handler", default=None)
register_configure_hook(_handler, inheritable=False)


@contextmanager
def use_handler(handler: BaseCallbackHandler | None) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


class _Guard(BaseCallbackHandler):
    raise_error = True
    run_inline = True
    fault: BaseException | None = None
    """Kept, since the graph's own code may catch it and go on."""

    def check(self) -> None:
        if self.fault:
            raise self.fault

    def refuse(self, reason: str) -> None:
        self.fault = self.fault or FailedPrecondition(reason)
        self.check()


class _ThreadGuard(_Guard):
    """For a plain thread that a step has started. It acts as its own context variable."""

    def get(self) -> BaseCallbackHandler | None:
        return self if thread_check.get() else None

    def on_tool_start(self, serialized: Any, input_str: str, **_: Any) -> None:
        if check := thread_check.get():
            check(serialized["name"])


register_configure_hook(_ThreadGuard(), inheritable=False)  # type: ignore[arg-type]


class ReplayGuard(_Guard):
    """For the code between steps, which every replay runs again."""

    def on_llm_start(self, serialized: Any, prompts: Any, **_: Any) -> None:
        self._refuse_call("a model")

    def on_tool_start(self, serialized: Any, input_str: str, **_: Any) -> None:
        self._refuse_call(f"tool {serialized['name']}")

    def _refuse_call(self, what: str) -> None:
        self.refuse(
            f"{what} was called in an edge or in tool middleware, which replay runs again; "
            "call it in a node, or give the tool to the ToolNode or the agent"
        )


class StepMonitor(_Guard):
    """For one try of a step. Its methods may be called in the thread of a sync node."""

    def __init__(
        self, run: DurableRun, refusal_reason: Callable[[str], str], is_streamed: bool
    ) -> None:
        self.tools: list[str] = []
        """Those that the step's code has called by itself."""
        self.own_tool = ""
        self.has_run_graph = False
        self.namespace: str | None = None
        self._run = run
        self._refusal_reason = refusal_reason
        self._is_streamed = is_streamed
        self._loop = asyncio.get_running_loop()
        self._updates: asyncio.Queue[str | int | None] = asyncio.Queue()
        self._prompts: dict[UUID, Any] = {}
        self._streamed: set[UUID] = set()

    @asynccontextmanager
    async def attached(self) -> AsyncIterator[None]:
        reporter = asyncio.create_task(self._report())
        try:
            with use_handler(self):
                yield
        finally:
            self._enqueue(None)
            await reporter

    def on_chain_start(self, serialized: Any, inputs: Any, **given: Any) -> None:
        namespace = (given.get("metadata") or {}).get("langgraph_checkpoint_ns")
        self.has_run_graph |= namespace not in (None, self.namespace)

    def on_chat_model_start(self, serialized: Any, messages: Any, **given: Any) -> None:
        self.check()
        self._prompts[given["run_id"]] = messages[0]

    def on_llm_start(self, serialized: Any, prompts: Any, **given: Any) -> None:
        self.on_chat_model_start(serialized, [prompts], **given)

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **given: Any) -> None:
        self._streamed.add(run_id)
        self._show(getattr(given.get("chunk"), "text", token), given)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **given: Any) -> None:
        prompt = self._prompts.pop(run_id, [])
        for reply in response.generations[0][:1]:
            if run_id not in self._streamed:
                self._show(reply.text, given)
            message = getattr(reply, "message", reply.text)
            usage = getattr(message, "usage_metadata", None)
            # Some clients ask for no usage when they stream, and the allowance must still hold.
            self._enqueue(
                usage["total_tokens"] if usage else count_tokens_approximately([*prompt, message])
            )

    def on_tool_start(self, serialized: Any, input_str: str, **_: Any) -> None:
        self.check()
        if (name := serialized["name"]) == self.own_tool:
            self.own_tool = ""
        elif reason := self._refusal_reason(name):
            self.refuse(reason)
        else:
            self.tools.append(name)

    def on_tool_error(self, error: BaseException, **given: Any) -> None:
        if self.tools and hides_cut_off(error):
            self.fault = self.fault or error

    # A chat model streams only for a handler that has these two methods.
    def tap_output_aiter(self, run_id: UUID, output: Any) -> Any:
        return output

    tap_output_iter = tap_output_aiter

    def _show(self, text: Any, given: dict[str, Any]) -> None:
        if self._is_streamed and text and TAG_NOSTREAM not in (given.get("tags") or ()):
            self._enqueue(str(text))

    def _enqueue(self, update: str | int | None) -> None:
        self._loop.call_soon_threadsafe(self._updates.put_nowait, update)

    async def _report(self) -> None:
        while (update := await self._updates.get()) is not None:
            await (
                self._run.stream(update) if isinstance(update, str) else self._run.charge(update)
            )
