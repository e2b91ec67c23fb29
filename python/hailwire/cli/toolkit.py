from contextlib import AsyncExitStack
from typing import Annotated

import typer

from hailwire import connect, process
from hailwire.cli.connection import Data, Key, Url
from hailwire.cli.logs import start_logging
from hailwire.settings import TOOLKITS, Settings, load_settings
from hailwire.toolkits.hosting import toolkits


def toolkit(
    names: Annotated[list[str], typer.Argument(metavar="NAME", help=", ".join(TOOLKITS))],
    url: Url = None,
    key: Key = None,
    data: Data = None,
) -> None:
    """Run toolkits in a process of their own, which alone holds their secrets.

    They read this folder's settings. Leave them out of the server's setting `toolkits`.
    """
    settings = load_settings(url=url, key=key, data=data, toolkits=names)
    start_logging(settings.log_level)
    process.run(_run(settings))


async def _run(settings: Settings) -> None:
    stop = process.stop_requested()
    async with AsyncExitStack() as stack:
        async with process.abandoned_on(stop):
            mesh = await stack.enter_async_context(connect(settings=settings))
            await stack.enter_async_context(toolkits(settings.toolkits, settings, mesh))
        print(f"Running {', '.join(settings.toolkits)}. Ctrl-C stops.")
        await stop.wait()
