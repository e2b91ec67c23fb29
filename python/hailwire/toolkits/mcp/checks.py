"""What `hailwire doctor` and `hailwire mcp` learn by trying servers."""

import asyncio

from hailwire.rpc.errors import Error
from hailwire.settings import Settings, SetupError
from hailwire.toolkits.mcp.config import Server, read_servers
from hailwire.toolkits.pinning import changed_pins, notice
from hailwire.toolkits.state import State
from hailwire.v1.tool_pb2 import Tool

CHECK_SECONDS = 20
SUBJECT_PREFIX, DISABLED = "MCP server ", "disabled"


async def check(
    settings: Settings, state: State | None = None
) -> list[tuple[str, bool | None, str]]:
    """For each server: its name, whether it is well, and what is wrong and how to fix it."""
    try:
        servers = await read_servers(settings, state)
    except SetupError as error:
        return [("MCP servers", False, str(error))]
    found = await asyncio.gather(*(_check(each, settings, state) for each in servers.values()))
    changed = await changed_pins(settings, [name for name, each in servers.items() if each.entry])
    return [*found, *((SUBJECT_PREFIX + name, None, notice(pin)) for name, pin in changed.items())]


async def offered_tools(server: Server, settings: Settings, state: State | None) -> list[Tool]:
    """Connects on its own, so no Hailwire server need be running."""
    from hailwire.toolkits.mcp.bridge import bridge_agent, offer_of
    from hailwire.toolkits.mcp.link import linked

    async with linked(server, settings, state) as link:
        tools = await link.tools()
        return list(bridge_agent(link, tools, offer_of(link, tools)).card.tools)


async def _check(server: Server, settings: Settings, state: State | None) -> tuple[str, bool, str]:
    subject = SUBJECT_PREFIX + server.name
    fix = "remove it and add it again" if server.record else f"fix its entry in {server.file}"
    if not server.entry:
        return subject, not server.fault, f"{server.fault}; {fix}" if server.fault else DISABLED
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            return subject, True, f"{len(await offered_tools(server, settings, state))} tools"
    except TimeoutError:
        return subject, False, f"no answer in {CHECK_SECONDS} s; try it by hand, or {fix}"
    except Error as error:
        return subject, False, f"{error}; {fix}"
