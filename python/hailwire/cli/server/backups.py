import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from hailwire.cli.common.connection import Data, Database
from hailwire.settings import SetupError, load_settings

RESTORE_WARNING = (
    "A restore without newer data brings back the keys, secrets and standing approvals that were "
    "revoked since the backup, and all that was forgotten or erased."
)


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
    newer: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A later data folder or backup. Default: the one in use."),
    ] = None,
    newer_database: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The later database, if it has a URL."),
    ] = None,
    undo_erasures: Annotated[
        bool,
        typer.Option("--undo-erasures", help="Bring back what was deleted or forgotten since."),
    ] = False,
    yes: Annotated[
        bool, typer.Option("--yes", help="With no newer data, restore without asking.")
    ] = False,
) -> None:
    """Put a backup into an unused data folder or database.

    What the newer data shows to be revoked or erased since the backup stays so.
    """
    from hailwire.server import backups
    from hailwire.server.backups import Place

    settings, usual = load_settings(data=data, database=database), load_settings()
    if newer or newer_database:
        later: Place | None = Place(newer_database, newer or usual.data)
    else:
        places = (Place(usual.database, usual.data), Place(None, settings.data))
        later = backups.find_newer(folder, places)
    if not (later or yes):
        _confirm_restore()
    restored = backups.restore(folder, settings, later, undo_erasures)
    print(f"Restored to {settings.data}.")
    if not later:
        print(f"{RESTORE_WARNING} Revoke and erase them again.")
    else:
        counts = ", ".join(f"{name}: {count}" for name, count in restored.carried.items())
        sorts = "Revocations" if undo_erasures else "Revocations and erasures"
        print(f"{sorts} carried over from {later}: {counts or 'none'}.")
    if paused := restored.paused:
        print(
            "Its unfinished tasks and schedules may have run since, so these agents are paused: "
            f"{', '.join(paused)}.\nStart the server, cancel what is done already, and run "
            f"`hailwire agents resume {' '.join(paused)}`."
        )


def _confirm_restore() -> None:
    warning = f"No newer data of this installation was found. {RESTORE_WARNING}"
    if not sys.stdin.isatty():
        raise SetupError(f"{warning} Give --newer DIR, or --yes to accept that")
    if not typer.confirm(f"{warning}\nName newer data with --newer DIR. Restore without any?"):
        raise SetupError("nothing was restored")


def copy_database(
    url: Annotated[str, typer.Argument(metavar="URL", help="An unused database: postgresql://...")],
    data: Data = None,
    database: Database = None,
) -> None:
    """Copy a stopped server's database to another, such as from SQLite to PostgreSQL."""
    from hailwire.server.backups import move_database

    move_database(load_settings(data=data, database=database), url)
    print("Copied. From now on, start the server with that URL as its setting `database`.")
    print("Delete the old database once all is well, since forgetting no longer reaches it.")


def forget_server_key(data: Data = None, database: Database = None) -> None:
    """Let a database whose server key is lost take a new one.

    Every client's key then needs `hailwire keys rotate`. Events that wait on a broker are lost,
    and so are A2A push settings.
    """
    from hailwire.server import backups

    backups.forget_server_key(load_settings(data=data, database=database))
    print("Forgotten. The next server to start sets the server key.")


COMMANDS = (backup, restore, copy_database, forget_server_key)
