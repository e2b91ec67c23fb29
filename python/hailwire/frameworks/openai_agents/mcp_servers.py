"""Shares one connection to an MCP server among tasks, and records the tools that it lists."""

import asyncio
import contextvars
from typing import Any

from agents import Agent, UserError

from hailwire.frameworks.durable_run import DurableRun
from hailwire.sdk.effect import Effect

# The asyncio task that holds each connection which the user did not open, and when it is ready.
_connections: dict[Any, tuple[asyncio.Task[None], asyncio.Future[None]]] = {}


def with_journaled_servers(run: DurableRun, agent: Agent[Any]) -> list[Any]:
    return [_JournaledServer(run, server) for server in agent.mcp_servers]


class _JournaledServer:
    """Stands for the user's server. A replay needs no connection to it."""

    def __init__(self, run: DurableRun, server: Any) -> None:
        self._run, self._server = run, server
        self._listed: list[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._server, name)

    async def list_tools(self, run_context: Any = None, agent: Any = None) -> list[Any]:
        from mcp.types import Tool

        async def list_changed() -> list[Any] | None:
            tools = await _request(self._server, self._server.list_tools, run_context, agent)
            listed = [t.model_dump(mode="json", by_alias=True, exclude_none=True) for t in tools]
            return None if listed == self._listed else listed  # The SDK asks on every turn.

        changed = await self._run.step(
            "mcp_tools", {"agent": agent.name}, list_changed, Effect.READ_ONLY
        )
        self._listed = self._listed if changed is None else changed
        return [Tool.model_validate(each) for each in self._listed or ()]

    async def call_tool(self, *positional: Any, **named: Any) -> Any:
        return await _request(self._server, self._server.call_tool, *positional, **named)


async def _request(server: Any, method: Any, *positional: Any, **named: Any) -> Any:
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED

    holder = await _connect(server)
    try:
        return await method(*positional, **named)
    except MCPError as error:
        if error.code != CONNECTION_CLOSED:
            raise
        cause: Exception = error
    except UserError as error:  # The SDK reports a failed HTTP request as this too.
        if "missing required parameters" in str(error):
            raise
        cause = error
    if holder and not holder.cancelling():  # The next request connects again.
        holder.cancel()
    raise ConnectionError("the connection to the MCP server was lost") from cause


async def _connect(server: Any) -> asyncio.Task[None] | None:
    while server in _connections and _connections[server][0].cancelling():
        await asyncio.wait([_connections[server][0]])
    if server not in _connections:
        if getattr(server, "session", True) is not None:
            return None
        ready = asyncio.get_running_loop().create_future()
        # In an empty context, so that it neither ends with the first task nor keeps it in memory.
        holder = asyncio.create_task(_hold(server, ready), context=contextvars.Context())
        _connections[server] = holder, ready
    holder, ready = _connections[server]
    await asyncio.shield(ready)
    return holder


async def _hold(server: Any, ready: asyncio.Future[None]) -> None:
    """A connection must be closed by the asyncio task that opened it."""
    cause = None
    try:
        await server.connect()
        ready.set_result(None)
        await asyncio.Event().wait()
    except Exception as error:
        cause = error
    finally:
        try:
            await server.cleanup()
        finally:
            del _connections[server]
            if not ready.done():  # Refused, since no request was sent and no outcome is unknown.
                ready.set_exception(ConnectionRefusedError(f"cannot reach {server.name}: {cause}"))
