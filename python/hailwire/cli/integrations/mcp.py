"""`hailwire mcp`: the MCP servers of this folder. A running server follows what these change."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from hailwire import process
from hailwire.cli.common.connection import Data, connected
from hailwire.cli.common.output import AsJson, one_line, print_json, print_table, summary
from hailwire.sdk.effect import Effect
from hailwire.sdk.mesh import Mesh
from hailwire.settings import Settings, SetupError, load_settings

if TYPE_CHECKING:
    from hailwire.toolkits.mcp.config import Server
    from hailwire.toolkits.state import State
    from hailwire.v1.pin_pb2 import Pin

app = typer.Typer(name="mcp", help="Use the tools of MCP servers or, with no command, be one.")

Result = TypeVar("Result")
Name = Annotated[str, typer.Argument(metavar="NAME", help="The server's name.")]
EFFECTS = [each.name.lower() for each in Effect]


@app.command()
@connected
async def serve(
    mesh: Mesh,
    trusted: Annotated[
        bool,
        typer.Option("--trusted", help="Count what the client saves or asks as your own word."),
    ] = False,
) -> None:
    """Offer the server's tools, memory and agents to an MCP client on standard input and output."""
    from hailwire.gateways.identity import identity_of
    from hailwire.gateways.mcp.transports import answer_stdio  # Slow to import.

    await identity_of(mesh)  # A wrong space should fail now, where a person sees it.
    await answer_stdio(mesh, trusted)


@app.command("list")
def list_servers(as_json: AsJson = False, data: Data = None) -> None:
    """List the servers, without starting them. A running Hailwire says which are down."""
    from hailwire.toolkits.pinning import read_pins

    servers = _servers(settings := load_settings(data=data))
    names = [name for name, each in servers.items() if each.entry]
    pins = process.run(read_pins(settings, names)) if names else {}
    rows = [_row(each, pins.get(each.name)) for each in servers.values()]
    if as_json:
        print_json(rows)
    else:
        headings = ["NAME", "TYPE", "SPACE", "ADDED BY", "STATE"]
        print_table(headings, [[*row.values()] for row in rows], "There are no MCP servers.")


@app.command()
def add(
    name: Name,
    target: Annotated[
        list[str],
        typer.Argument(metavar="URL | -- COMMAND...", help="Where it is, or what to run."),
    ],
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="For a command. Repeatable.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="For a URL. Repeatable.")
    ] = None,
    sse: Annotated[bool, typer.Option("--sse", help="The URL speaks the older SSE.")] = False,
    space: Annotated[str, typer.Option(metavar="NAME", help="The space that it serves.")] = "",
    shared: Annotated[bool, typer.Option("--shared", help="Serve every space.")] = False,
    in_file: Annotated[bool, typer.Option("--file", help="Write it to mcp.json.")] = False,
    data: Data = None,
) -> None:
    """Add a server. Write a secret as '${NAME}', and set NAME in .env.

    It goes into the database or, in a folder where no server has run, into mcp.json.
    """
    from hailwire.toolkits.mcp.config import add_server, store_server

    settings = load_settings(data=data)
    if name in _servers(settings):
        raise SetupError(f"there is already a server {name!r}; remove it first")
    is_url = "://" in target[0]
    if (env or target[1:]) if is_url else (header or sse):
        raise SetupError("--header and --sse go with a URL; --env and arguments with a command")
    raw: dict[str, Any] = {"command": target[0], "args": target[1:], "env": _pairs(env, "=")}
    if is_url:
        kind = "sse" if sse or target[0].endswith("/sse") else "http"
        raw = {"type": kind, "url": target[0], "headers": _pairs(header, ":")}
    raw |= {"space": space, "shared": shared}
    raw = {key: value for key, value in raw.items() if value}

    async def save(state: "State | None") -> None:
        if state and state.is_direct and not in_file:
            await store_server(state, name, raw)
        else:
            add_server(settings.mcp_file, name, raw)

    _with_state(settings, save)
    fault = (server := _servers(settings)[name]).fault
    then = f"It cannot start yet: {fault}" if fault else f"Try `hailwire mcp review {name}`."
    print(f"Added {name} to {server.place}. {then}")


@app.command()
def remove(name: Name, data: Data = None) -> None:
    """Remove a server, and its stored tokens."""
    from hailwire.toolkits.mcp.config import remove_server

    settings = load_settings(data=data)
    server = _find(settings, name, must_work=False)
    _with_state(settings, lambda state: remove_server(settings, server, state))
    print(f"Removed {name} from {server.place}.")


@app.command()
def review(
    name: Name,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TOOL=EFFECT]...", help=f"{', '.join(EFFECTS)} or default."),
    ] = None,
    as_json: AsJson = False,
    data: Data = None,
) -> None:
    """Show a server's tools with their effects, and override those."""
    from hailwire.rpc.errors import suggest
    from hailwire.toolkits.mcp.checks import offered_tools
    from hailwire.toolkits.mcp.config import rewrite_server

    settings = load_settings(data=data)
    server = _find(settings, name)
    assert server.entry

    def offered() -> dict[str, Any]:
        latest = _find(settings, name)
        tools = _with_state(settings, lambda state: offered_tools(latest, settings, state))
        return {each.name.partition(".")[2]: each for each in tools}

    tools, effects = offered(), dict[str, str](server.entry.effects)
    for spelled, wanted in _pairs(overrides, "=").items():
        tool = spelled if spelled in tools else spelled.removeprefix(f"{name}.")
        if tool not in tools.keys() | effects.keys():
            raise SetupError(f"{name} has no tool {tool!r}{suggest(tool, tools)}")
        effects[tool] = wanted.lower().replace("-", "_")
        if effects[tool] not in [*EFFECTS, "default"]:
            raise SetupError(f"an effect is {', '.join(EFFECTS)} or default, not {wanted!r}")
    if overrides:
        effects = {tool: effect for tool, effect in effects.items() if effect != "default"}
        raw = server.raw | {"effects": effects}
        _with_state(settings, lambda state: rewrite_server(server, raw, state))
        tools = offered()
    rows = []
    for tool, each in tools.items():
        effect = Effect(each.effect).name.lower()
        source = "you" if tool in effects else "default" if effect == "unsafe" else "the server"
        said = summary(each.description)[:100]
        rows.append({"tool": tool, "effect": effect, "set_by": source, "description": said})
    if as_json:
        print_json(rows)
    else:
        headings = ["TOOL", "EFFECT", "SET BY", "DESCRIPTION"]
        print_table(headings, [[*row.values()] for row in rows], f"{name} has no tools.")


@app.command()
def login(
    name: Name,
    browser: Annotated[bool, typer.Option(help="Open the address, or only print it.")] = True,
    data: Data = None,
) -> None:
    """Log in to a server with OAuth. The tokens go into the database, and are kept fresh."""
    from hailwire.toolkits.mcp.login import log_in

    settings = load_settings(data=data)
    server = _find(settings, name)
    was_asked = _with_state(settings, lambda state: log_in(server, settings, state, browser))
    print(f"Logged in to {name}." if was_asked else f"{name} answers without a new login.")


def _with_state(settings: Settings, work: Callable[["State | None"], Awaitable[Result]]) -> Result:
    from hailwire.server.toolkit_state import open_state

    async def run() -> Result:
        async with open_state(settings, "mcp") as state:
            return await work(state)

    return process.run(run())


def _servers(settings: Settings) -> dict[str, "Server"]:
    from hailwire.toolkits.mcp.config import read_servers

    return _with_state(settings, lambda state: read_servers(settings, state))


def _find(settings: Settings, name: str, must_work: bool = True) -> "Server":
    from hailwire.rpc.errors import suggest

    if name not in (servers := _servers(settings)):
        raise SetupError(f"there is no MCP server {name!r}{suggest(name, servers)}")
    if must_work and not servers[name].entry:
        raise SetupError(f"{name} in {servers[name].place}: {servers[name].fault or 'disabled'}")
    return servers[name]


def _row(server: "Server", pin: "Pin | None") -> dict[str, str]:
    from hailwire.toolkits.pinning import has_changes

    entry, state = server.entry, "enabled"
    if pin and pin.outage.detail:
        state = f"down: {one_line(pin.outage.detail)}"
    elif pin and has_changes(pin):
        state = f"changed; see `hailwire accept {server.name}`"
    return {
        "name": server.name,
        "type": entry.type if entry else "",
        "space": "" if not entry else "*" if entry.shared else entry.space,
        "added_by": "a model" if server.is_added else "the owner",
        "state": state if entry else server.fault or "disabled",
    }


def _pairs(texts: list[str] | None, between: str) -> dict[str, str]:
    parts = [each.partition(between) for each in texts or ()]
    if not all(name.strip() and found for name, found, _ in parts):
        raise SetupError(f"expected a name and a value, with {between!r} between them")
    return {name.strip(): value.strip() for name, _, value in parts}
