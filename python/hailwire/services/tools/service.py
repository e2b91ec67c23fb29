import copy
import functools
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from pathlib import Path

from hailwire.rpc.call import Call
from hailwire.rpc.effects import least_safe_effect
from hailwire.rpc.errors import (
    Error,
    FailedPrecondition,
    NotDelivered,
    NotFound,
    UnknownTool,
    suggest,
)
from hailwire.rpc.ids import digest
from hailwire.rpc.paging import fill_page, page_of, page_position, page_token
from hailwire.rpc.request_ids import key_for_tool
from hailwire.rpc.router import Router
from hailwire.search.cards import tool_text
from hailwire.services.registry.agent_proxy import AgentProxy, absent
from hailwire.services.registry.directory import Deployment, Directory, Instance
from hailwire.services.registry.relevance import Relevance
from hailwire.services.registry.views import may_see
from hailwire.services.tools.contract_tools import ContractTool, contract_tools
from hailwire.v1 import tool_pb2
from hailwire.v1.options_pb2 import ToolOption
from hailwire.v1.registry_pb2 import AgentCard
from hailwire.v1.task_pb2 import Task
from hailwire.v1.tool_pb2 import EFFECT_UNSAFE, CallToolRequest, CallToolResponse, Tool

MEMORY_GUIDE = Path(__file__).with_name("memory_guide.md").read_text(encoding="utf-8")


class ToolService:
    def __init__(
        self,
        directory: Directory,
        agent_proxy: AgentProxy,
        router: Router,
        unlisted: Collection[str],
        relevance: Relevance,
        wait_for_rate: Callable[[Deployment, str, Call], Awaitable[None]],
        outage_of: Callable[[str, str], Awaitable[str]],
    ) -> None:
        self._directory = directory
        self._agent_proxy = agent_proxy
        self._router = router
        self._unlisted = unlisted
        """The server's own tools that cannot work with its settings."""
        self._relevance = relevance
        self._wait_for_rate = wait_for_rate
        """Waits until the tool's rate allows the call, or refuses it."""
        self._outage_of = outage_of
        """Why an agent is down, if that is known and a caller in this space may know."""

    @functools.cached_property
    def _own(self) -> dict[str, ContractTool]:
        return contract_tools(self._router)

    async def list_tools(
        self, request: tool_pb2.ListToolsRequest, call: Call
    ) -> tool_pb2.ListToolsResponse:
        offered, seen = self._offered(call), self._directory.all_seen_by(call)
        revisions = [each.revision for each in seen if may_see(call.identity, each.card)]
        # It names the viewpoint too, so that a cache behind it cannot mix up keys or spaces.
        viewpoint = call.identity.key_id, call.space, call.identity.usual_space
        etag = digest(*viewpoint, request.agent, revisions, list(offered)).hex()
        response = tool_pb2.ListToolsResponse(
            etag=etag, searches_by_meaning=self._relevance.uses_meaning
        )
        if request.etag == etag and not request.query:
            return response
        prefix = f"{request.agent}." if request.agent else ""
        wanted = {name: tool for name, tool in offered.items() if name.startswith(prefix)}
        if request.query:
            start = page_position(request.page_token, 0)
            scores = await self._scores(call.space, request.query, etag, wanted, seen)
            tools, more = fill_page([wanted[name] for name in scores][start:], request.page_size)
            response.next_page_token = page_token(start + len(tools)) if more else ""
            response.relevance_scores.update({each.name: scores[each.name] for each in tools})
        else:
            after = page_position(request.page_token, "")
            later = (wanted[name] for name in sorted(wanted) if name > after)
            tools, response.next_page_token = page_of(later, request.page_size, lambda t: t.name)
        response.tools.extend(tools)
        return response

    async def _scores(
        self, space: str, query: str, etag: str, tools: dict[str, Tool], seen: list[Deployment]
    ) -> dict[str, float]:
        def passages() -> dict[str, list[str]]:
            owners = {each.card.name: each.card.description for each in seen}
            return {
                name: [tool_text(tool, owners.get(name.partition(".")[0], ""))]
                for name, tool in tools.items()
            }

        return await self._relevance.scores(space, query, etag, passages)

    async def list_guides(
        self, request: tool_pb2.ListGuidesRequest, call: Call
    ) -> tool_pb2.ListGuidesResponse:
        guides = self._guides(call).items()
        return tool_pb2.ListGuidesResponse(
            summaries={name: text.strip().partition("\n")[0][:200] for name, text in guides}
        )

    async def get_guide(
        self, request: tool_pb2.GetGuideRequest, call: Call
    ) -> tool_pb2.GetGuideResponse:
        if request.name not in (guides := self._guides(call)):
            raise NotFound(f"there is no guide {request.name!r}{suggest(request.name, guides)}")
        return tool_pb2.GetGuideResponse(text=guides[request.name])

    async def call_tool(self, request: CallToolRequest, call: Call) -> CallToolResponse:
        if request.is_untrusted:
            call.identity = replace(call.identity, is_marked=True)
        if own := self._own.get(request.tool):
            return await own.call(request, call)
        try:
            instance = self._choose(request.tool, call)
        except (NotFound, NotDelivered) as error:
            raise await self._explained(error, request.tool, call) from None
        if request.HasField("answered"):
            able = (each for each in instance.deployment.instances if each.can_serve(request.tool))
            instance = next(
                (e for e in able if e.info.id == request.answered.instance_id), instance
            )
        schema = instance.schemas[request.tool]
        if schema.tool.needs_approval and not call.is_approved:
            raise FailedPrecondition(
                f"{request.tool} needs approval, so only `task.call` can call it"
            )
        request = schema.checked(request)
        if request.tool in instance.deployment.call_rates and not call.has_permit:
            await self._wait_for_rate(instance.deployment, request.tool, call)
            call.has_permit = True
            return await self.call_tool(request, call)  # That process may have left meanwhile.
        if (key := key_for_tool(call, request.idempotency_key)) != request.idempotency_key:
            request = copy.deepcopy(request)
            request.idempotency_key = key
        if schema.tool.is_untrusted and call.identity.task and not call.trusts_result:
            call.identity.task.taint()
        response: CallToolResponse = await self._agent_proxy.forward(instance, request, call)
        if response.HasField("question"):
            response.question.instance_id = instance.info.id
        return response

    async def _explained(self, error: Error, tool: str, call: Call) -> Error:
        agent, dot, _ = tool.partition(".")
        if dot and not self._deployment(tool, call).is_active:
            why = await self._outage_of(agent, call.space)
            return type(error)(f"{why} ({error})") if why else error
        return error

    def vet(self, request: CallToolRequest, call: Call) -> Tool:
        """The tool that this call would run now. Raises whatever would refuse the call."""
        if own := self._own.get(request.tool):
            return own.as_task_call
        name, deployment = request.tool, self._deployment(request.tool, call)
        able = [each.schemas[name] for each in deployment.instances if each.can_serve(name)]
        if deployment.paused or not able or f"tool:{name}" not in call.identity.grants:
            self._choose(name, call)
        able[0].checked(request)
        return _least_safe([each.tool for each in able])

    def require_known(self, tool: str, call: Call) -> None:
        """Its agent need not be running."""
        if tool not in self._own and all(
            tool != each.name for each in self._deployment(tool, call).card.tools
        ):
            raise self._unknown(tool, call)

    def declared(self, tool: str, task: Task) -> Tool | None:
        """None if it is unknown, or is the server's own."""
        found = self._directory.resolve(tool.partition(".")[0], task.space, task.deployment_id)
        return (
            next((each for each in found.card.tools if each.name == tool), None) if found else None
        )

    def hosted_instances(self, tool: str, task: Task) -> list[Instance]:
        """Those that would run it inside a server."""
        found = self._directory.resolve(tool.partition(".")[0], task.space, task.deployment_id)
        return [each for each in found.instances if each.is_hosted] if found else []

    def effect_of(self, tool: str, task: Task) -> tool_pb2.Effect.ValueType:
        """One that is unknown counts as unsafe."""
        found = self._own[tool].tool if tool in self._own else self.declared(tool, task)
        return found.effect if found and found.effect else EFFECT_UNSAFE

    def option_of(self, tool: str) -> ToolOption | None:
        """None unless the tool is the server's own."""
        return self._own[tool].option if tool in self._own else None

    def own_grants(self) -> dict[str, str]:
        return {name: own.grant for name, own in self._own.items()}

    def _deployment(self, tool: str, call: Call) -> Deployment:
        agent = tool.partition(".")[0]
        deployment = self._directory.seen_by(call, agent) or Deployment(AgentCard(name=agent))
        if deployment.card.is_untrusted and call.identity.task:
            call.identity.task.taint()  # Even a refusal may quote the tool's schema.
        return deployment

    def _choose(self, tool: str, call: Call) -> Instance:
        if "." not in tool:
            raise self._unknown(tool, call)
        call.identity.require(f"tool:{tool}")
        deployment = self._deployment(tool, call)
        if instance := self._agent_proxy.choose(deployment, tool, call):
            return instance
        self.require_known(tool, call)
        raise absent(deployment)

    def _offered(self, call: Call) -> dict[str, Tool]:
        identity = call.identity
        offered = {
            name: own.tool
            for name, own in self._own.items()
            if own.allows(identity) and name not in self._unlisted
        }
        for deployment in self._directory.all_seen_by(call):
            # A task learns of an untrusted agent's tools from its card, which marks the task.
            for card in (each.card for each in deployment.instances):
                tools = () if card.is_untrusted and identity.task else card.tools
                offered |= {t.name: t for t in tools if f"tool:{t.name}" in identity.grants}
        return offered

    def _guides(self, call: Call) -> dict[str, str]:
        offered = self._offered(call)
        agents = {name.partition(".")[0] for name in offered if "." in name}
        guides = {name: self._deployment(name, call).card.guide for name in agents}
        if "save_memory" in offered:
            guides["memory"] = MEMORY_GUIDE
        return {name: text for name, text in guides.items() if text}

    def _unknown(self, tool: str, call: Call) -> Error:
        return UnknownTool(f"there is no tool {tool!r}{suggest(tool, self._offered(call))}")


def _least_safe(versions: list[Tool]) -> Tool:
    """While several versions run, any may get the call."""
    if len(versions) == 1:
        return versions[0]
    tool = Tool()
    tool.CopyFrom(versions[0])
    tool.effect = least_safe_effect(each.effect for each in versions)
    tool.needs_approval = any(each.needs_approval for each in versions)
    tool.is_untrusted = any(each.is_untrusted for each in versions)
    tool.is_closed_world = all(each.is_closed_world for each in versions)
    tool.runs_instructions = all(each.runs_instructions for each in versions)
    return tool
