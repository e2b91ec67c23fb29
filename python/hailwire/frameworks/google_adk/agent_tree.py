"""A copy of the user's agents that tasks can share, without any part that replay would repeat."""

import asyncio
import copy
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent, LoopAgent, ParallelAgent, SequentialAgent
from google.adk.agents.context import Context
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.code_executors import BuiltInCodeExecutor
from google.adk.models.llm_request import LlmRequest
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.base_toolset import BaseToolset
from google.adk.tools.function_tool import FunctionTool
from google.adk.workflow import START, BaseNode, FunctionNode, JoinNode, Workflow

from hailwire.frameworks.durable_run import Options, shared_between_tasks
from hailwire.frameworks.google_adk.function_nodes import as_step
from hailwire.rpc.errors import FailedPrecondition

_RECORDED_AGENTS = (LlmAgent, SequentialAgent, ParallelAgent, LoopAgent)


class AgentTree:
    def __init__(self, root: BaseNode, options: Options) -> None:
        self.agents: dict[str, BaseAgent] = {}
        self._options = options
        self._tool_names: set[str] = set()
        self._toolsets: list[BaseToolset] = []
        self._copies: dict[int, Any] = {}
        self.root: BaseNode = self._node(root)
        if not self._toolsets:
            options.check_tools(self._tool_names)

    async def check_toolsets(self, context: ReadonlyContext) -> None:
        """A toolset's names are known only once it has been asked, which takes a running agent."""
        if not (self._options.approve | self._options.read_only) <= self._tool_names:
            for toolset in self._toolsets:
                self._tool_names |= {tool.name for tool in await toolset.get_tools(context)}
            self._options.check_tools(self._tool_names)

    def check_tool(self, tool: BaseTool) -> None:
        """A toolset or a custom agent may bring a tool that was not seen when the tree was made."""
        node = tool.agent if isinstance(tool, AgentTool) else getattr(tool, "node", None)
        is_unseen = isinstance(node, BaseNode) and not (
            isinstance(node, BaseAgent) or any(node is each for each in self._copies.values())
        )
        if is_unseen or not getattr(tool, "include_plugins", True):
            raise FailedPrecondition(
                f"Hailwire cannot record what {tool.name} runs; put it in the agent's own tools"
            )

    def _node(self, node: BaseNode) -> Any:
        if id(node) not in self._copies:
            self._copies[id(node)] = self._copy_of(node)
        return self._copies[id(node)]

    def _copy_of(self, node: BaseNode) -> BaseNode:
        if isinstance(node, FunctionNode):
            self._tool_names.add(node.name)
            return as_step(node, self._options)
        if node.timeout is not None:
            raise TypeError(
                f"the timeout of {node.name} would count the wait for a person, and could leave "
                "a tool's outcome unknown; put timeouts inside the tools"
            )
        if isinstance(node, BaseAgent):
            return self._agent(node)
        if isinstance(node, Workflow) and node.graph:
            edges = [
                edge.model_copy(
                    update={
                        "from_node": self._node(edge.from_node),
                        "to_node": self._node(edge.to_node),
                    }
                )
                for edge in node.graph.edges
            ]
            graph = type(node.graph)(edges=edges)
            graph.validate_graph()
            return node.model_copy(update={"graph": graph})
        if isinstance(tool := getattr(node, "tool", None), BaseTool) and _is_adks(type(node)):
            return node.model_copy(update={"tool": self._tool(tool)})
        if node is START or type(node) is JoinNode:
            return node
        raise TypeError(
            f"Hailwire cannot record what node {node.name} ({type(node).__name__}) does, so replay "
            "would repeat it; use an agent, a tool or a function"
        )

    def _agent(self, agent: BaseAgent) -> BaseAgent:
        check_agent(agent)
        if getattr(agent, "mode", None) == "task" and agent.name in self._options.approve:
            raise TypeError(f"ADK starts task agent {agent.name} unasked; approve its tools")
        copied = agent.clone({"sub_agents": [self._node(each) for each in agent.sub_agents]})
        if isinstance(copied, LlmAgent):
            copied.tools = [self._tool(each) for each in copied.tools]
        self.agents[agent.name] = copied
        self._copies[id(copied)] = copied
        return copied

    def _tool(self, tool: Any) -> Any:
        if isinstance(tool, BaseToolset):
            self._toolsets.append(shared := _SharedToolset(tool))
            return shared
        if not isinstance(tool, BaseTool):  # ADK would wrap it again for each model call.
            tool = FunctionTool(tool)
        self._tool_names.add(tool.name)
        if isinstance(tool, AgentTool):
            if not tool.include_plugins:
                raise TypeError(f"AgentTool {tool.name} needs include_plugins=True to be recorded")
            tool = copy.copy(tool)
            tool.agent = self._node(tool.agent)
        elif isinstance(node := getattr(tool, "node", None), BaseNode):
            tool = copy.copy(tool)
            tool.node = self._node(node)
        elif tool.name in self._options.approve and type(tool).run_async is BaseTool.run_async:
            raise TypeError(f"the model's provider runs {tool.name}, so it cannot be approved")
        return tool


def check_agent(agent: BaseAgent) -> None:
    kind = next(each for each in type(agent).__mro__ if _is_adks(each))
    if kind is not BaseAgent and not isinstance(agent, _RECORDED_AGENTS):
        raise TypeError(
            f"Hailwire cannot record what {agent.name} ({kind.__name__}) does, so replay would "
            "repeat it; call it from a tool"
        )
    if not isinstance(getattr(agent, "code_executor", None), BuiltInCodeExecutor | None):
        raise TypeError(
            f"replay would run the code_executor of {agent.name} again; run the code in a tool"
        )


def _is_adks(kind: type) -> bool:
    return kind.__module__.startswith("google.adk.")


class _SharedToolset(BaseToolset):
    """Its connection outlives each task. `close` does nothing, as AgentTool calls it every time."""

    def __init__(self, toolset: BaseToolset) -> None:
        super().__init__(disable_invocation_cache=not toolset.use_invocation_cache)
        self._toolset = toolset

    async def get_tools(self, readonly_context: ReadonlyContext | None = None) -> list[BaseTool]:
        listing = self._toolset.get_tools_with_prefix(readonly_context)
        with shared_between_tasks():
            running = asyncio.create_task(listing)
        return await asyncio.shield(running)

    async def process_llm_request(self, *, tool_context: Context, llm_request: LlmRequest) -> None:
        await self._toolset.process_llm_request(tool_context=tool_context, llm_request=llm_request)

    def get_auth_config(self) -> Any:
        return self._toolset.get_auth_config()
