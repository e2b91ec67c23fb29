import signal
from pathlib import Path
from typing import Annotated

import typer

from hailwire.cli.connection import Data, Database
from hailwire.settings import load_settings


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder to make.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Copy the database and the keys. The server may be running."""
    from hailwire.server.backups import back_up

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Both remove the partial copy.
    back_up(load_settings(data=data, database=database), folder)
    print(f"Backed up to {folder}. It holds the keys, so keep it private.")


def restore(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="From `hailwire backup`.")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Put a backup into an unused data folder or database."""
    from hailwire.server import backups

    paused = backups.restore(folder, settings := load_settings(data=data, database=database))
    print(f"Restored to {settings.data}.")
    if paused:
        print(
            "Its unfinished tasks and schedules may have run since, so these agents are paused: "
            f"{', '.join(paused)}.\nStart the server, cancel what is done already, and run "
            "`hailwire agents resume NAME` for each."
        )


def copy_database(
    url: Annotated[str, typer.Argument(metavar="URL", help="An unused database: postgresql://...")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Copy a stopped server's database to another, such as from SQLite to PostgreSQL."""
    from hailwire.server.backups import move_database

    move_database(load_settings(data=data, database=database), url)
    print("Copied. From now on, start the server with that URL as its setting `database`.")


def forget_server_key(data: Data = None, database: Database = None) -> None:
    """Let a database whose server key is lost take a new one.

    Every client's key then needs `hailwire keys rotate`. Events that wait on a broker are lost,
    and so are A2A push settings.
    """
    from hailwire.server import backups

    backups.forget_server_key(load_settings(data=data, database=database))
    print("Forgotten. The next server to start sets the server key.")


COMMANDS = (backup, restore, copy_database, forget_server_key)
