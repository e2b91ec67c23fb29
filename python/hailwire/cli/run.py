import asyncio
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated

import typer

from hailwire import Agent, connect, process
from hailwire.cli.agent_files import load_agents, locate_faults
from hailwire.cli.connection import Data, Key, Space, Url
from hailwire.cli.logs import start_logging
from hailwire.settings import Settings, load_settings


def run(
    paths: Annotated[
        list[Path], typer.Argument(metavar="FILE|DIR", help="Python files that define agents.")
    ],
    url: Url = None,
    key: Key = None,
    space: Space = "",
    data: Data = None,
) -> None:
    """Run agents in a process of their own.

    They join a server that is already running, and join it again if it restarts. Run the same
    file twice and the two processes share its calls. Ctrl-C lets calls in flight finish.
    """
    settings = load_settings(url=url, key=key, data=data)
    start_logging(settings.log_level)
    agents = load_agents(paths)
    with locate_faults(paths):
        process.run(_run(agents, settings, space))


async def _run(agents: list[Agent], settings: Settings, space: str) -> None:
    stop = process.stop_requested()
    async with connect(space=space, settings=settings) as mesh, AsyncExitStack() as stack:
        running = [
            await stack.enter_async_context(agent.serve(mesh, drain_seconds=settings.drain_seconds))
            for agent in agents
        ]
        print(f"Running {', '.join(agent.name for agent in agents)}. Ctrl-C stops.")
        endings = [*map(asyncio.ensure_future, [stop.wait(), *(each.wait() for each in running)])]
        try:
            await next(asyncio.as_completed(endings))
        finally:
            for ending in endings:
                ending.cancel()
            await asyncio.gather(*endings, return_exceptions=True)
