"""Files that a task wrote, and that have outlived it or its content."""

from collections.abc import Collection

import sqlalchemy as sa
from sqlalchemy import Connection

from hailwire.rpc.auth.identity import Identity
from hailwire.services.files import records
from hailwire.services.files.records import files
from hailwire.services.tasks.storage.tables import tasks
from hailwire.store.scrubber import require_scrub
from hailwire.store.statements import Among, Statement

_ERASED = ""  # In place of the id of a task whose content was erased.

_ORPHANS = sa.select(files.c.id, files.c.space, files.c.task_id).where(
    files.c.task_id.is_not(None), ~sa.exists().where(tasks.c.id == files.c.task_id)
)
_ONE = Statement(_ORPHANS.filter_by(space=sa.bindparam("space"), id=sa.bindparam("id")))
_DISOWN = Statement(
    sa.update(files)
    .where(files.c.space == sa.bindparam("in_space"), Among(files.c.task_id))
    .values(task_id=sa.bindparam("new_id"))
)


def listed(connection: Connection) -> dict[str, str]:
    """The space of each, by its id."""
    return {row.id: row.space for row in connection.execute(_ORPHANS)}


def disown(connection: Connection, space: str, task_ids: Collection[str]) -> None:
    """Makes orphans of the files of these tasks, whose content has been erased."""
    if task_ids:
        _DISOWN.rows(connection, in_space=space, new_id=_ERASED, among=[*task_ids])


def is_orphan(connection: Connection, space: str, file_id: str) -> bool:
    return bool(_ONE.rows(connection, space=space, id=file_id))


def adopt(connection: Connection, space: str, file_id: str, task_id: str, reader: Identity) -> None:
    """Keeps it for as long as this task. Fails if it has just been removed."""
    records.readable(connection, space, file_id, reader)
    connection.execute(sa.update(files).filter_by(space=space, id=file_id).values(task_id=task_id))


def remove(connection: Connection, space: str, file_id: str) -> bool:
    """Unless a task has adopted it meanwhile. Gives whether a scrub must follow."""
    if not (row := _ONE.first(connection, space=space, id=file_id)):
        return False
    records.remove(connection, space, file_id)
    if is_erased := bool(row[2] == _ERASED):
        require_scrub(connection)
    return is_erased
