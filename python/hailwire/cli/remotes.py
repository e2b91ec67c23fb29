"""The commands of `hailwire agents` that edit the well-known-agents file."""

import re
from typing import Annotated

import typer

from hailwire import process
from hailwire.cli.agents import AgentName
from hailwire.cli.stdin import text_or_stdin
from hailwire.settings import SetupError, load_settings


def add(
    url: Annotated[str, typer.Argument(metavar="URL", help="Of an A2A agent, or of its card.")],
    name: Annotated[str, typer.Option(metavar="NAME", help="Default: the one on its card.")] = "",
    header: Annotated[
        str, typer.Option(metavar="'NAME: VALUE'", help="Its credential, or - for standard input.")
    ] = "",
) -> None:
    """Add a remote A2A agent to this folder's server.

    It goes into the well-known-agents file, which a running server follows.
    """
    from hailwire.toolkits.a2a.peers import load_peers, parse_peer, replace_peer
    from hailwire.toolkits.a2a.remote import Remote

    entry = {"agentName": name or "unnamed", "url": url}
    if header:
        entry["authHeaderName"], _, entry["authHeaderValue"] = text_or_stdin(header).partition(":")
        if not entry["authHeaderValue"].strip():
            raise SetupError("--header takes a name and a value, as in 'Authorization: Bearer KEY'")
    peer = parse_peer(entry, "the remote agent")

    async def name_on_card() -> str:
        remote = Remote(peer, answer_seconds=30)
        try:
            await remote.open()
        finally:
            await remote.close()
        return re.sub(r"[^a-z0-9]+", "-", remote.card.name.lower()).strip("-")[:64]

    on_card, settings = process.run(name_on_card()), load_settings()
    if not (name or on_card):
        raise SetupError("its card has no name that can be used here; give one with --name")
    if not name and (other := load_peers(settings).get(on_card, peer)).url != peer.url:
        raise SetupError(f"{on_card!r} is the agent at {other.url}; give this one a --name")
    name, file = name or on_card, settings.agents_file
    was_there = replace_peer(file, name, peer.model_copy(update={"name": name}))
    print(f"{'Replaced' if was_there else 'Added'} {name} in {file}.")


def remove(name: AgentName) -> None:
    """Remove a remote A2A agent from the well-known-agents file."""
    from hailwire.toolkits.a2a.peers import replace_peer

    file = load_settings().agents_file
    if not (file.exists() and replace_peer(file, name, None)):
        raise SetupError(f"{file} has no agent {name!r}")
    print(f"Removed {name} from {file}.")


COMMANDS = (add, remove)
