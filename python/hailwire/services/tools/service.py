import functools

from hailwire.rpc.authority import Identity
from hailwire.rpc.call import Call
from hailwire.rpc.errors import Error, NotFound, suggest
from hailwire.rpc.paging import fill_page, page_position, page_token
from hailwire.rpc.router import Router
from hailwire.services.registry.directory import Directory
from hailwire.services.registry.forwarding import Forwarder, absent
from hailwire.services.tools.contract_tools import ContractTool, contract_tools
from hailwire.v1 import tool_pb2
from hailwire.v1.tool_pb2 import CallToolRequest, CallToolResponse, Tool


class ToolService:
    def __init__(self, directory: Directory, forwarder: Forwarder, router: Router) -> None:
        self._directory = directory
        self._forwarder = forwarder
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
        entry = self._directory.entries.get(name.partition(".")[0])
        instance = self._forwarder.choose(entry, name, call) if entry else None
        if instance is None:
            if entry is None or all(name != each.name for each in entry.card.tools):
                raise self._unknown(name, call)
            raise absent(entry, call)
        response: CallToolResponse = await self._forwarder.forward(
            instance, instance.schemas[name].checked(request), call
        )
        return response

    def _offered(self, identity: Identity) -> dict[str, Tool]:
        offered = {name: own.tool for name, own in self._own.items() if own.allows(identity)}
        for entry in self._directory.entries.values():
            for instance in entry.instances:
                is_shared = instance.identity.spaces.overlaps(identity.spaces)
                tools = instance.card.tools if is_shared else ()
                offered |= {t.name: t for t in tools if f"tool:{t.name}" in identity.grants}
        return offered

    def _unknown(self, tool: str, call: Call) -> Error:
        return NotFound(f"there is no tool {tool!r}{suggest(tool, self._offered(call.identity))}")
