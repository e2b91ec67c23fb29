"""Erases what dreams' journals hold of a deleted item.

Nobody asked a dream to read the item, and once the item is gone, forgetting cannot find its text.
"""

from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection

from hailwire.cluster.partitions import ALL_PARTITIONS
from hailwire.cluster.peers import Peers, cluster_method
from hailwire.rpc.errors import Unavailable
from hailwire.services.forgetting.quotes import Quotes
from hailwire.services.items.reads import Stored
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.v1.cluster_pb2 import NoteErasureRequest

DREAM_HANDLER = "dream"
NOTE_ERASURE = cluster_method("NoteErasure")


def erase(connection: Connection, space: str, deleted: dict[str, Stored]) -> set[str]:
    """Gives the ids of the dreams whose journals have changed."""
    tasks, changed = StoredTasks(connection), set()
    for item_id, (kind, item) in deleted.items():
        (quotes := Quotes()).add(kind, item_id, [item] if item else [])
        for task_id in tasks.citing(space, item_id, DREAM_HANDLER):
            if entries := tasks.quoting(task_id, quotes.are_in_entry):
                tasks.erase(task_id, entries)
                changed.add(task_id)
    return changed


async def drop_cached(peers: Peers, task_ids: Iterable[str]) -> None:
    """An owner that cannot be reached loses its tasks, and the next one reads them from SQL."""
    with suppress(Unavailable):
        await peers.ask_owners(NOTE_ERASURE, NoteErasureRequest(task_ids=task_ids), ALL_PARTITIONS)
