import functools

from hailwire.rpc.arguments import arguments_text
from hailwire.rpc.authority import Identity
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, NotDelivered, NotFound, suggest
from hailwire.rpc.paging import fill_page, page_position, page_token
from hailwire.rpc.router import Router
from hailwire.services.keys.guard import Guard
from hailwire.services.registry.directory import Directory, Instance
from hailwire.services.tools.contract_tools import ContractTool, contract_tools
from hailwire.v1 import tool_pb2
from hailwire.v1.tool_pb2 import CallToolRequest, CallToolResponse, Tool


class ToolService:
    def __init__(self, directory: Directory, guard: Guard, router: Router) -> None:
        self._directory = directory
        self._guard = guard
        self._router = router

    @functools.cached_property
    def _own(self) -> dict[str, ContractTool]:
        return contract_tools(self._router)

    async def list_tools(
        self, request: tool_pb2.ListToolsRequest, call: Call
    ) -> tool_pb2.ListToolsResponse:
        after, offered = page_position(request.page_token, ""), self._offered(call.identity)
        prefix = f"{request.agent}." if request.agent else ""
        names = sorted(name for name in offered if name > after and name.startswith(prefix))
        tools, more = fill_page((offered[name] for name in names), request.page_size)
        token = page_token(tools[-1].name) if more else ""
        return tool_pb2.ListToolsResponse(tools=tools, next_page_token=token)

    async def call_tool(self, request: CallToolRequest, call: Call) -> CallToolResponse:
        name = request.tool
        if "." not in name:
            if own := self._own.get(name):
                return await own.call(request, call)
            raise self._unknown(name, call)
        call.identity.require(f"tool:{name}")
        instance = self._choose(name, call)
        text = arguments_text(request)
        instance.schemas[name].check(text)
        if request.WhichOneof("input") != "arguments_json":  # Agents need read only one form.
            key = request.idempotency_key
            request = CallToolRequest(tool=name, arguments_json=text, idempotency_key=key)
        handle = self._guard.lend(call.identity, call.space, instance.identity)
        instance.open_calls += 1
        try:
            onward = Call(call.method, call.space, call.deadline, handle, call.caller)
            response: CallToolResponse = await instance.peer.dispatch(request, onward)
            return response
        finally:
            instance.open_calls -= 1
            self._guard.recall(handle)

    def _choose(self, tool: str, call: Call) -> Instance:
        """The least busy process that has the tool; among equals, each takes its turn."""
        agent = tool.partition(".")[0]
        entry = self._directory.entries.get(agent)
        if entry is None:
            raise self._unknown(tool, call)
        best = None
        for each in entry.instances:
            able = tool in each.schemas and call.space in each.identity.spaces
            if able and (best is None or each.open_calls < best.open_calls):
                best = each
        if best is None:
            if all(tool != each.name for each in entry.card.tools):
                raise self._unknown(tool, call)
            where = f" for the space {call.space!r}" if entry.instances else ""
            raise NotDelivered(f"agent {agent!r} is not running{where}")
        if len(entry.instances) > 1:
            entry.instances.remove(best)
            entry.instances.append(best)
        return best

    def _offered(self, identity: Identity) -> dict[str, Tool]:
        offered = {name: own.tool for name, own in self._own.items() if own.allows(identity)}
        for entry in self._directory.entries.values():
            for instance in entry.instances:
                tools = instance.card.tools
                offered |= {t.name: t for t in tools if f"tool:{t.name}" in identity.grants}
        return offered

    def _unknown(self, tool: str, call: Call) -> Error:
        return NotFound(f"there is no tool {tool!r}{suggest(tool, self._offered(call.identity))}")
