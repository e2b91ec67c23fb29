"""Runs an agent of the OpenAI Agents SDK as a task."""

from typing import Any

from agents import Agent, AgentsException, RunConfig, RunContextWrapper, Runner

from hailwire.frameworks.conversation import PastTurn
from hailwire.frameworks.durable_run import Answer, DurableRun, Options
from hailwire.frameworks.openai_agents.checks import check_run_options, tool_names
from hailwire.frameworks.openai_agents.mcp_servers import with_journaled_servers
from hailwire.frameworks.openai_agents.runner import intercepting
from hailwire.frameworks.signatures import keywords_of
from hailwire.rpc.errors import Error, InvalidArgument


class OpenAIAgentsAdapter:
    framework = "openai-agents"

    def __init__(self, agent: Agent[Any], options: Options) -> None:
        self._agent, self._run_options = agent, dict(options.run_options)
        options.check_keywords(keywords_of(Runner.run, "starting_agent", "input", "context"))
        check_run_options(self._run_options)
        config = self._run_options.get("run_config") or {}
        self._run_options["run_config"] = RunConfig(**config) if type(config) is dict else config
        self._names, self._mcp_agents = tool_names(agent, options)
        if not self._mcp_agents:
            options.check_tools(self._names)

    async def run(self, run: DurableRun, prompt: str, history: list[PastTurn]) -> Answer:
        if self._mcp_agents:
            await self._check_mcp_names(run)
        asked: Any = {"role": "user", "content": prompt}
        items = [item for turn in history for item in _items_of(turn)]
        try:
            with intercepting(run):
                result = await Runner.run(
                    self._agent, [*items, asked], context=run.deps, **self._run_options
                )
        except AgentsException as error:
            if isinstance(error.__cause__, Error):  # The SDK wraps what a tool raises.
                raise error.__cause__ from None
            raise
        return Answer(
            result.final_output,
            lambda: [asked, *(item.to_input_item() for item in result.new_items)],
        )

    async def _check_mcp_names(self, run: DurableRun) -> None:
        names = set(self._names)
        for agent in self._mcp_agents:
            if names >= run.options.approve | run.options.read_only:
                return
            listing = agent.clone(mcp_servers=with_journaled_servers(run, agent))
            names |= {
                tool.name for tool in await listing.get_mcp_tools(RunContextWrapper(run.deps))
            }
        try:
            run.options.check_tools(names)
        except ValueError as error:
            raise InvalidArgument(str(error)) from None


def adapt(agent: object, options: Options) -> OpenAIAgentsAdapter:
    if not isinstance(agent, Agent):
        raise TypeError(f"{type(agent).__name__} is not an agents.Agent")
    return OpenAIAgentsAdapter(agent, options)


def _items_of(turn: PastTurn) -> Any:
    return turn.messages or [
        {"role": "user" if turn.is_user else "assistant", "content": turn.text}
    ]
