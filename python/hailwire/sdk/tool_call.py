import time
from typing import Any

from hailwire.rpc.call import Call
from hailwire.rpc.connection import Connection
from hailwire.sdk.mesh import Mesh
from hailwire.v1.tool_pb2 import CallToolRequest


class ToolCall:
    """The call that a tool is serving. To get it, give the tool a parameter of this type."""

    __slots__ = ("_call", "_connection", "_request", "arguments", "cancelled")

    def __init__(
        self, request: CallToolRequest, arguments: dict[str, Any], call: Call, via: Connection
    ) -> None:
        self._request = request
        self._call = call
        self._connection = via
        self.arguments = arguments
        """Checked and converted. Middleware may change them."""
        self.cancelled = False
        """Whether the caller has stopped waiting. A sync tool must look; an async one is told."""

    @property
    def tool(self) -> str:
        return self._request.tool

    @property
    def caller(self) -> str:
        """The name of the caller's key."""
        return self._call.caller

    @property
    def space(self) -> str:
        return self._call.space

    @property
    def idempotency_key(self) -> str:
        """The same for each repeat of one call. Empty if the caller gave none."""
        return self._request.idempotency_key

    @property
    def time_left(self) -> float | None:
        """Seconds until the caller's deadline, if it has one."""
        deadline = self._call.deadline
        return None if deadline is None else max(0, deadline - time.monotonic())

    @property
    def mesh(self) -> Mesh:
        """Acts for the caller: in their space, within their grants and until this call ends."""
        return Mesh(self._connection, self._call.space, self._call)
