"""Tool calls written straight to a pipe, since the library's dispatcher doubles their cost."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

from mcp import Client, types
from mcp.shared.exceptions import MCPError
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from hailwire.rpc import tracing
from hailwire.rpc.json_text import dump_json


class Shortcut:
    write: Callable[[bytes], None] | None = None
    """Set by a transport that passes what it reads to `settle`."""

    def __init__(self) -> None:
        self._ids = (f"call-{number}" for number in itertools.count())  # The library's are numbers.
        self._waiting: dict[str, asyncio.Future[dict[str, Any]]] = {}

    async def call_tool(
        self, client: Client, name: str, arguments: dict[str, Any]
    ) -> types.CallToolResult:
        trace: Any = tracing.carrier() or None
        if not self.write:
            return await client.call_tool(name, arguments, meta=trace)
        params: dict[str, Any] = {"name": name, "arguments": arguments}
        if client.protocol_version in MODERN_PROTOCOL_VERSIONS:
            params["_meta"] = {
                types.PROTOCOL_VERSION_META_KEY: client.protocol_version,
                types.CLIENT_CAPABILITIES_META_KEY: {},
            }
        if trace:
            params["_meta"] = params.get("_meta", {}) | trace
        reply = await self._request(params)
        if reply.get("error"):
            error = types.ErrorData.model_validate(reply["error"])
            raise MCPError(error.code, error.message)
        result = reply["result"]
        if result.get("resultType") != "input_required":
            return types.CallToolResult.model_validate(result, by_name=False)
        if result.get("inputRequests") or not (state := result.get("requestState")):
            raise MCPError(types.INVALID_REQUEST, "it asks for input, which we cannot give")
        return await client.call_tool(name, arguments, request_state=state, meta=trace)

    def settle(self, message: Any) -> bool:
        """Gives whether this was the answer to a call that is waiting."""
        if not isinstance(message, dict) or "method" in message:
            return False
        if (reply := self._waiting.get(str(message.get("id")))) and not reply.done():
            reply.set_result(message)
        return reply is not None

    def close(self) -> None:
        self.write = None
        for call_id in self._waiting:
            self.settle({"id": call_id, "error": {"code": 0, "message": "the connection closed"}})

    async def _request(self, params: dict[str, Any]) -> dict[str, Any]:
        call_id = next(self._ids)
        reply = self._waiting[call_id] = asyncio.Future[dict[str, Any]]()
        try:
            self._send(id=call_id, method="tools/call", params=params)
            return await reply
        except asyncio.CancelledError:
            self._send(method="notifications/cancelled", params={"requestId": call_id})
            raise
        finally:
            del self._waiting[call_id]

    def _send(self, **message: Any) -> None:
        if self.write:
            self.write(dump_json({"jsonrpc": "2.0", **message}) + b"\n")
