"""Cancels, and then perhaps deletes, this server's tasks of a conversation or a space."""

from collections.abc import Collection

from sqlalchemy import Connection, delete, exists, select

from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.errors import Cancelled
from hailwire.services.tasks.deletion import record_content
from hailwire.services.tasks.engine import Engine
from hailwire.services.tasks.storage.tables import TABLES_OF_TASK, labels, tasks
from hailwire.store.scrubber import require_scrub
from hailwire.v1.cluster_pb2 import StopTasksRequest, StopTasksResponse
from hailwire.v1.journal_pb2 import TASK_STATE_CANCELED


async def stop_tasks(engine: Engine, request: StopTasksRequest) -> StopTasksResponse:
    task_store, space, partitions = engine.task_store, request.space, set(request.partitions)
    await _cancel(engine, request)
    if request.conversation_id:  # It is being forgotten.
        labelled = await task_store.store.read(_labelled, request)
        await record_content.erase(task_store, labelled, lambda _: True)
    if not request.deletes:
        return StopTasksResponse()
    task_store.forget_space(space, partitions)  # First, or a change could save one of them again.
    count = await task_store.write_as_owner(partitions, _delete, space, partitions)
    task_store.forget_space(space, partitions)
    return StopTasksResponse(deleted_count=count)


async def _cancel(engine: Engine, request: StopTasksRequest) -> None:
    """Until none is left, since one may start another meanwhile."""
    while True:
        await engine.task_store.committed()
        open_ids = await engine.task_store.store.read(_unfinished, request)
        open_ids += [
            live.id
            for live in list(engine.task_store.in_memory.values())
            if live.task.space == request.space
            and request.conversation_id in ("", live.task.conversation_id)
            and live.partition in request.partitions
            and not live.is_finished
        ]
        if not open_ids:
            return
        for task_id in open_ids:
            if task := await engine.task_store.load(task_id):
                error = Cancelled(request.reason)
                engine.lifecycle.stop(
                    task, TASK_STATE_CANCELED, error, request.actor, cleans_up=False
                )


def _unfinished(connection: Connection, request: StopTasksRequest) -> list[str]:
    query = select(tasks.c.id).filter_by(space=request.space)
    if request.conversation_id:
        query = query.filter_by(conversation_id=request.conversation_id)
    is_open = tasks.c.state.not_in(FINAL_STATES)
    return [*connection.scalars(query.where(is_open, tasks.c.partition.in_([*request.partitions])))]


def _labelled(connection: Connection, request: StopTasksRequest) -> list[str]:
    own = select(tasks.c.id).filter_by(space=request.space, conversation_id=request.conversation_id)
    has_label = exists().where(labels.c.task_id == tasks.c.id)
    return [*connection.scalars(own.where(has_label, tasks.c.partition.in_([*request.partitions])))]


def _delete(connection: Connection, space: str, partitions: Collection[int]) -> int:
    require_scrub(connection)
    chosen = tasks.c.space == space, tasks.c.partition.in_(partitions)
    for table in TABLES_OF_TASK:
        task_ids = select(tasks.c.id).where(*chosen)
        connection.execute(delete(table).where(table.c.task_id.in_(task_ids)))
    return connection.execute(delete(tasks).where(*chosen)).rowcount
