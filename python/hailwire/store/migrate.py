"""Brings a database to this version's schema, in one transaction."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, Engine, func, select
from sqlalchemy.exc import DBAPIError

from hailwire.settings import SetupError
from hailwire.store.engine import begin_writing

# Not Alembic's default, so that the database can be shared with a user's own application.
VERSION_TABLE = "hailwire_version"
ADVISORY_LOCK = 0x4841494C

_alembic_in_use = threading.Lock()  # Its context is one for the whole process.


def migrate(engine: Engine) -> None:
    config = _config()
    with _alembic_in_use, _opened(engine) as connection:
        begin_writing(connection)
        if engine.dialect.name == "postgresql":  # Servers may start together.
            connection.execute(select(func.pg_advisory_xact_lock(ADVISORY_LOCK)))
        _refuse_newer(connection, config)
        config.attributes.update(connection=connection, version_table=VERSION_TABLE)
        command.upgrade(config, "head")


def check_database(engine: Engine) -> str:
    """Says where it is, if this version could open it. Writes nothing."""
    with _opened(engine) as connection:
        _refuse_newer(connection, _config())
    return _where(engine)


def _config() -> Config:
    config = Config()
    scripts = str(Path(__file__).with_name("migrations"))
    config.set_main_option("script_location", scripts.replace("%", "%%"))
    return config


@contextmanager
def _opened(engine: Engine) -> Iterator[Connection]:
    try:
        with engine.begin() as connection:
            yield connection
    except DBAPIError as error:
        cause = str(error.orig).strip().splitlines()[0]
        raise SetupError(f"cannot open the database {_where(engine)}: {cause}") from error


def _refuse_newer(connection: Connection, config: Config) -> None:
    known = {each.revision for each in ScriptDirectory.from_config(config).walk_revisions()}
    context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
    if (found := context.get_current_revision()) and found not in known:
        where = _where(connection.engine)
        raise SetupError(f"{where} was written by a newer Hailwire; upgrade to open it")


def _where(engine: Engine) -> str:
    return engine.url.set(query={}).render_as_string(hide_password=True)
