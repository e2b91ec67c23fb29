"""The server's own tools: each method that has the `tool` option, with no wrapper."""

import functools
from dataclasses import replace

from hailwire.rpc.auth.identity import Identity
from hailwire.rpc.call import Call
from hailwire.rpc.errors import FailedPrecondition
from hailwire.rpc.method import Method
from hailwire.rpc.router import Router
from hailwire.rpc.schemas.json_text import dump_json
from hailwire.rpc.schemas.proto_schema import parse_message, tool_for
from hailwire.rpc.schemas.tool_arguments import ArgumentSchema, arguments_text
from hailwire.v1 import options_pb2
from hailwire.v1.tool_pb2 import EFFECT_IDEMPOTENT, CallToolRequest, CallToolResponse, Tool

# In an untrusted call these reach only untrusted items, so that it can correct what it has saved.
KEPT_IN_BOUNDS_BY_MARK = frozenset(
    {"update_memory", "delete_memory", "delete_entity", "delete_triple"}
)


class ContractTool:
    def __init__(self, method: Method, name: str, router: Router) -> None:
        self.tool = tool_for(method, name)
        self.grant = method.grant
        # A task's idempotency key becomes the request id, which makes a repeat harmless.
        has_request_id = "request_id" in method.request_type.DESCRIPTOR.fields_by_name
        self.as_task_call = Tool(
            name=name,
            description=self.tool.description,
            effect=EFFECT_IDEMPOTENT if has_request_id else self.tool.effect,
            input_schema_json=self.tool.input_schema_json,
        )
        self.option = method.descriptor.GetOptions().Extensions[options_pb2.tool]
        self._method = method
        self._router = router

    @functools.cached_property
    def _schema(self) -> ArgumentSchema:
        return ArgumentSchema(self.tool)

    def allows(self, identity: Identity) -> bool:
        return not self._method.grant or self._method.grant in identity.grants

    async def call(self, request: CallToolRequest, call: Call) -> CallToolResponse:
        name = self.tool.name
        if call.identity.is_marked and self.option.caution and name not in KEPT_IN_BOUNDS_BY_MARK:
            raise FailedPrecondition(
                f"an untrusted call cannot use {name} without a person's approval; ask the user "
                "to do this, or give it to the assistant as a task, which can ask them"
            )
        arguments = self._schema.check(arguments_text(request))
        call = replace(call, method=self._method)
        if request.idempotency_key and "request_id" in self._schema.schema["properties"]:
            # An id that a task or its model chose may be a second call's, and not a retry's.
            call.is_recorded = bool(arguments.get("request_id"))
            arguments["request_id"] = arguments.get("request_id") or request.idempotency_key
        try:
            inner = parse_message(self._method.request_type, arguments)
        except ValueError as error:
            raise self._schema.refuse([("arguments", str(error))]) from None
        response = await self._router.dispatch(inner, call)
        return CallToolResponse(result_json=dump_json(response).decode())


def contract_tools(router: Router) -> dict[str, ContractTool]:
    own = [method for method in router.methods.values() if not method.is_foreign]
    names = {each.descriptor.GetOptions().Extensions[options_pb2.tool].name: each for each in own}
    return {name: ContractTool(method, name, router) for name, method in names.items() if name}
