"""Who may see or remove an item that is reached by its id, whatever its kind."""

import functools
from typing import Any

from google.protobuf.descriptor_pb2 import MethodOptions

from hailwire.rpc.call import Call
from hailwire.rpc.method import method_of, service_named
from hailwire.rpc.size_limits import SUMMARY_NAMESPACES, TASK_RESULT_CATEGORY
from hailwire.services.items.kinds import TURN, WORKING_ENTRY, Kind
from hailwire.store.clock import Clock

DEFAULT_NAMESPACE = "default"
PRIVATE_NAMESPACES = ("conversation/", "task/")


def may_read(call: Call, kind: Kind, item: Any, clock: Clock) -> bool:
    """It needs the grant for some method of the kind's service that only reads."""
    if kind is WORKING_ENTRY and not is_open_to(item, call, clock):
        return False
    return reads_kind(call, kind)


def is_open_to(entry: Any, call: Call, clock: Clock) -> bool:
    return is_visible(entry, call, clock) and may_use(entry.namespace, call)


def is_visible(entry: Any, call: Call, clock: Clock) -> bool:
    """It has not expired and, if it is private to a task, the caller could read that task."""
    author, grants = entry.provenance, call.identity.grants
    is_private = author.agent and (
        entry.category == TASK_RESULT_CATEGORY
        or entry.namespace.startswith((*PRIVATE_NAMESPACES, SUMMARY_NAMESPACES))
    )
    needed = (f"{sort}:{author.agent}" for sort in ("task", "oversee"))
    if is_private and author.actor != call.caller and not all(each in grants for each in needed):
        return False
    return bool(entry.expire_time.ToNanoseconds() > clock.nanos())


def own_namespace(call: Call) -> str:
    if not call.identity.task:
        return DEFAULT_NAMESPACE
    task = call.identity.task.info
    if task.conversation_id and not (task.parent_id and task.is_unattended):
        return f"conversation/{task.conversation_id}"
    return f"task/{task.root_id}"


def may_use(namespace: str, call: Call) -> bool:
    if namespace.startswith(SUMMARY_NAMESPACES):
        return reads_kind(call, TURN)
    is_open = not (call.identity.task and namespace.startswith(PRIVATE_NAMESPACES))
    return is_open or namespace == own_namespace(call)


def reads_kind(call: Call, kind: Kind) -> bool:
    return any(grant in call.identity.grants for grant in _reading_grants(kind))


@functools.cache
def _reading_grants(kind: Kind) -> list[str]:
    methods = service_named(f"hailwire.v1.{kind.remover.partition('/')[0]}").methods
    reading = (
        m for m in methods if m.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    )
    return [
        method_of(each).grant for each in reading if each.name not in ("ListCategories", "ReadNews")
    ]
