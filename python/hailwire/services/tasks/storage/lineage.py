"""The tasks that share content with a task: its tree, its forks and its successors."""

from collections.abc import Iterable

from sqlalchemy import Connection, bindparam, select

from hailwire.services.tasks.storage import restart_chains
from hailwire.services.tasks.storage.tables import forks, tasks
from hailwire.store.sql import insert_rows
from hailwire.store.statements import Among, Statement

_PARENT = Statement(select(tasks.c.parent_id).filter_by(id=bindparam("id")))
_CHILDREN = Statement(select(tasks.c.id).filter_by(parent_id=bindparam("id")))
_SOURCES = Statement(select(forks.c.source_id).filter_by(task_id=bindparam("id")))
_FORKS = Statement(select(forks.c.task_id).where(Among(forks.c.source_id)))


def root_of(connection: Connection, task_id: str) -> str:
    while (row := _PARENT.first(connection, id=task_id)) and row[0]:
        task_id = row[0]
    return task_id


def tree_of(connection: Connection, task_id: str) -> list[str]:
    tree = [*restart_chains.with_successors(connection, [root_of(connection, task_id)])]
    for each in tree:
        tree += _CHILDREN.column(connection, id=each)
    return tree


def add_fork(connection: Connection, source_id: str, task_id: str) -> None:
    """It gets its source's sources too, so that it is still found once its source is deleted."""
    source_ids = source_id, *_SOURCES.column(connection, id=source_id)
    insert_rows(connection, forks, [(task_id, each) for each in source_ids])


def forks_of(connection: Connection, task_ids: Iterable[str]) -> list[str]:
    return _FORKS.column(connection, among=[*task_ids])


def with_copies(connection: Connection, task_ids: Iterable[str]) -> set[str]:
    """These tasks, their successors and forks, and so on from those."""
    found: set[str] = set()
    while new := restart_chains.with_successors(connection, task_ids) - found:
        found |= new
        task_ids = forks_of(connection, new)
    return found
