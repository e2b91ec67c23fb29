"""Makes an agent of a connected server."""

import asyncio
import copy
import logging
import re
from typing import Any

from mcp import types

from hailwire.rpc.arguments import ArgumentSchema
from hailwire.rpc.errors import FailedPrecondition, InvalidArgument, clip
from hailwire.rpc.ids import digest
from hailwire.rpc.json_text import dump_json
from hailwire.rpc.rules import check_rules
from hailwire.sdk.agent import Agent
from hailwire.sdk.effect import Effect
from hailwire.sdk.served_call import ToolCall
from hailwire.toolkits.mcp import library
from hailwire.toolkits.mcp.attachments import FileArguments
from hailwire.toolkits.mcp.entries import ADDED, BRIDGED, Entry
from hailwire.toolkits.mcp.link import Link
from hailwire.toolkits.mcp.results import tool_result
from hailwire.v1.tool_pb2 import Tool

ANY_OBJECT = {"type": "object"}

log = logging.getLogger(__name__)


def bridge_agent(link: Link, tools: list[types.Tool]) -> Agent:
    entry, server = link.entry, link.server
    _check_guards(entry, tools)
    agent = Agent(
        server.name,
        entry.description or f"The MCP server {server.name}.",
        [BRIDGED, ADDED] if server.is_added else [BRIDGED],
        # A guide is read as advice, with no untrusted mark.
        guide="" if server.is_added else clip(link.client.instructions or "", 20_000),
    )
    for tool in {each.name: each for each in tools if entry.offers(each.name)}.values():
        _add_tool(agent, link, tool)
    for function in library.library_tools(link):
        name = function.__name__
        # A resource's URI would be a way round a guard on paths.
        if name in (entry.allowed_tools or ()) if entry.arg_guards else entry.offers(name):
            effect = _effect(entry, name, types.ToolAnnotations(read_only_hint=True))
            agent.tool(effect=effect, untrusted=True)(function)
    return agent


def tool_name(name: str) -> str:
    """Depends on no other tool, so that it holds across restarts and upgrades."""
    if re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name) and name not in library.NAMES:
        return name
    return f"{re.sub(r'[^A-Za-z0-9_.-]+', '_', name)[:100]}-{digest(name).hex()[:12]}"


def _add_tool(agent: Agent, link: Link, tool: types.Tool) -> None:
    entry, name = link.entry, tool_name(tool.name)
    guards = [each.options for each in entry.arg_guards if each.covers(tool.name)]
    schema = copy.deepcopy(_usable(f"{agent.name}.{name}", tool.input_schema))
    files = FileArguments(schema, entry.attachments.outbound.param_paths)
    schema_json = dump_json(schema).decode()
    expected = ArgumentSchema(Tool(name=f"{agent.name}.{name}", input_schema_json=schema_json))

    async def forward(_hailwire_call: ToolCall, **arguments: Any) -> Any:
        expected.check_value(arguments)  # A direct call on a broker has met only ANY_OBJECT.
        for guard in guards:
            await asyncio.to_thread(guard.check, arguments)
        if files.places:
            await files.fill(arguments, _hailwire_call.mesh)
        result = await link.ask(link.shortcut.call_tool(link.client, tool.name, arguments))
        return await tool_result(result, _hailwire_call)

    agent.tool(
        name=name,
        description=clip(tool.description or tool.title or "", 19_000),
        effect=_effect(entry, name, tool.annotations),
        schema=ANY_OBJECT,
        untrusted=True,
    )(forward)
    # Not through `schema=`, which would fill in defaults and examples that the caller left out.
    agent.card.tools[-1].input_schema_json = schema_json


def _effect(entry: Entry, name: str, hints: types.ToolAnnotations | None) -> Effect:
    if name in entry.effects:
        return Effect[entry.effects[name].upper()]
    if hints and entry.trust_annotations:
        if hints.read_only_hint:
            return Effect.READ_ONLY
        # The assistant does not ask before an idempotent call, so it must destroy nothing.
        if hints.idempotent_hint and hints.destructive_hint is False:
            return Effect.IDEMPOTENT
    return Effect.UNSAFE


def _usable(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    try:
        check_rules(tool := Tool(name=name, input_schema_json=dump_json(schema).decode()))
        ArgumentSchema(tool)
    except (InvalidArgument, ValueError) as error:
        log.warning("only its server will check the arguments of %s: %s", name, error)
        return ANY_OBJECT | {"description": f"Its schema: {clip(str(schema), 4000)}"}
    return schema


def _check_guards(entry: Entry, tools: list[types.Tool]) -> None:
    """A misspelt name would guard nothing."""
    for guard in entry.arg_guards:
        if unknown := set(guard.tools) - {each.name for each in tools}:
            raise FailedPrecondition(f"argGuards names the tool {min(unknown)!r}, which it lacks")
        schemas = [each.input_schema for each in tools if guard.covers(each.name)]
        known = {name for each in schemas for name in each.get("properties", ())}
        if unknown := set(guard.options.args) - known:
            raise FailedPrecondition(f"argGuards names {min(unknown)!r}, which no such tool takes")
