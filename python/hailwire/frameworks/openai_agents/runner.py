"""Gives the SDK's runner a copy of each agent, whose models, tools and guardrails are steps.

An agent that is used as a tool starts a run of its own, which only the default runner sees.
Outside a task, this runner passes everything on unchanged.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import agents
from agents import Agent, Handoff, Model, RunConfig, RunContextWrapper, RunHooks, Tool
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from hailwire.frameworks.durable_run import Denied, DurableRun
from hailwire.frameworks.openai_agents.checks import check_run_options, target_of
from hailwire.frameworks.openai_agents.guardrails import as_steps
from hailwire.frameworks.openai_agents.mcp_servers import with_journaled_servers
from hailwire.frameworks.openai_agents.models import DurableModel, DurableProvider, ModelCalls
from hailwire.frameworks.openai_agents.tools import as_tool, calling_id, durable_tool, parsed
from hailwire.frameworks.threads import Check, thread_check
from hailwire.sdk.tasks.steps import current_step

_current_run: ContextVar[DurableRun | None] = ContextVar("openai_agents_run", default=None)
_is_nested: ContextVar[bool] = ContextVar("openai_agents_is_nested", default=False)


@contextmanager
def intercepting(run: DurableRun) -> Iterator[None]:
    if not isinstance(runner := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(runner))
    token = _current_run.set(run)
    try:
        yield
    finally:
        _current_run.reset(token)


class _Runner(AgentRunner):
    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        agent = _prepared(starting_agent, options)
        token = _is_nested.set(_current_run.get() is not None)
        try:
            return await self._inner.run(agent, input, **options)
        finally:
            _is_nested.reset(token)

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        return self._inner.run_streamed(_prepared(starting_agent, options), input, **options)

    def run_sync(self, starting_agent: Agent[Any], input: Any, **options: Any) -> Any:
        # It has an event loop of its own, from which the task cannot be reached.
        run, agent = _current_run.get(), starting_agent
        if run and (agent.tools or agent.mcp_servers or agent.handoffs):
            run.refuse(
                f"Runner.run_sync would call the tools of {agent.name} unguarded; "
                "use as_tool, or make the function async and await Runner.run"
            )
        if not run:
            _guard_thread(options)
        result = self._inner.run_sync(starting_agent, input, **options)
        if run:
            run.charge_after_step(sum(each.usage.total_tokens for each in result.raw_responses))
        return result


class _CheckingHooks(RunHooks[Any]):
    """The user's hooks, with a check before each tool call."""

    def __init__(self, check: Check, hooks: RunHooks[Any]) -> None:
        self._check, self._hooks = check, hooks
        for name in dir(hooks):
            if name.startswith("on_") and name != "on_tool_start":
                setattr(self, name, getattr(hooks, name))

    async def on_tool_start(self, context: Any, agent: Any, tool: Tool) -> None:
        self._check(tool.name)
        await self._hooks.on_tool_start(context, agent, tool)


def _guard_thread(options: dict[str, Any]) -> None:
    if check := thread_check.get():
        options["hooks"] = _CheckingHooks(check, options.get("hooks") or RunHooks())


def _prepared(agent: Agent[Any], options: dict[str, Any]) -> Agent[Any]:
    if (run := _current_run.get()) is None:
        _guard_thread(options)
        return agent
    if not current_step.get():
        check_run_options(options)
    config = options.get("run_config") or {}
    config = RunConfig(**config) if isinstance(config, dict) else config
    if config.sandbox:
        raise ValueError("the calls of a sandbox agent cannot be recorded")
    copies = _Copies(run, f"{calling_id.get()}/{agent.name}", config)
    options["run_config"] = copies.config
    return copies.of(agent)


class _Copies:
    """The agents of one of the SDK's runs."""

    def __init__(self, run: DurableRun, place: str, config: RunConfig) -> None:
        self._run, self._calls = run, ModelCalls(run, place)
        self._copies: dict[int, Agent[Any]] = {}
        self._may_stream = not (_is_nested.get() or config.output_guardrails)
        self.config = replace(
            config,
            model=self._model(config.model),
            model_provider=DurableProvider(config.model_provider, self._calls),
            input_guardrails=as_steps(run, config.input_guardrails),
            output_guardrails=as_steps(run, config.output_guardrails),
        )

    def of(self, agent: Agent[Any]) -> Agent[Any]:
        """Called as the agent takes over."""
        # Watchers must not see an answer that a guardrail may yet refuse.
        self._calls.is_shown = self._may_stream and not agent.output_guardrails
        if id(agent) in self._copies:
            return self._copies[id(agent)]
        run = self._run
        made = self._copies[id(agent)] = copy.copy(agent)
        made.model = self._model(agent.model)
        made.tools = [as_tool(tool) for tool in agent.tools]
        made.mcp_servers = with_journaled_servers(run, agent)
        made.handoffs = [self._handoff(each) for each in agent.handoffs]
        made.input_guardrails = as_steps(run, agent.input_guardrails)
        made.output_guardrails = as_steps(run, agent.output_guardrails)

        async def get_all_tools(context: RunContextWrapper[Any]) -> list[Tool]:
            return [durable_tool(run, t) for t in await type(made).get_all_tools(made, context)]

        vars(made)["get_all_tools"] = get_all_tools
        return made

    def _model(self, model: str | Model | None) -> str | Model | None:
        return DurableModel(model, self._calls) if isinstance(model, Model) else model

    def _handoff(self, given: Agent[Any] | Handoff[Any, Any]) -> Handoff[Any, Any]:
        run = self._run
        original = agents.handoff(given) if isinstance(given, Agent) else given
        name, target = original.tool_name, target_of(original)

        async def invoke(context: RunContextWrapper[Any], text: str) -> Agent[Any]:
            async def call() -> None:
                await original.on_invoke_handoff(context, text)

            arguments = (parsed(text) or {}) if original is given else {}
            if run.needs_approval(name, arguments):
                await run.approve(name, arguments)
            if original is given:  # Its on_handoff function may do anything that a tool may.
                await run.tool(name, arguments, call)
            return self.of(target)

        def explain(context: RunContextWrapper[Any], error: Exception) -> Any:
            if isinstance(error, Denied):
                return str(error)
            if original.failure_error_function is None:
                raise error
            return original.failure_error_function(context, error)

        made = copy.copy(original)
        made.on_invoke_handoff, made.failure_error_function = invoke, explain
        return made
