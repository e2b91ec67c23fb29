"""Erases all that a plan has found, in the transaction that made the plan."""

from hailwire.services.files import records as file_records
from hailwire.services.forgetting import task_artifacts, word_matching
from hailwire.services.forgetting.item_queries import derived_ids
from hailwire.services.forgetting.plan import ErasurePlan
from hailwire.services.forgetting.reasons import REQUEST
from hailwire.services.forgetting.superseded import set_successor
from hailwire.services.items import kinds
from hailwire.services.items.changes import Changes
from hailwire.services.items.kinds import CONVERSATION, TURN
from hailwire.services.schedules import records as schedule_records
from hailwire.v1.message_pb2 import ROLE_AGENT


def apply_plan(plan: ErasurePlan, changes: Changes) -> None:
    connection = plan.connection
    for item_id, (kind, item) in plan.items.items():
        if kind is TURN and item:  # What stays must still go with its conversation.
            conversation = kinds.conversation_item_id(item.conversation_id)
            for kept_id in plan.kept.keys() & derived_ids(connection, plan.space, item_id):
                changes.link(kept_id, [conversation])
        changes.remove(kind, item_id, leaves_tombstone=kind is not CONVERSATION)
    for old, successor_id, is_part in plan.predecessors:
        if successor_id or is_part:
            set_successor(changes, old, successor_id)
    for file_id in plan.files:
        file_records.remove(connection, plan.space, file_id)
    for row in plan.schedules.values():
        schedule_records.remove(connection, row)
    for task_id, entries in plan.payloads.items():
        plan.tasks.erase(task_id, entries)
    if plan.caller_id:
        _mask_request(plan)
    if erased := {f"{t}/{e.sequence}" for t, each in plan.payloads.items() for e in each}:
        task_artifacts.erase_announcements(connection, plan.space, erased)


def _mask_request(plan: ErasurePlan) -> None:
    """Leaves enough of the caller's message to show its language."""
    terms: set[str] = set()
    for item_id, (kind, item) in plan.items.items():
        is_answer = kind is TURN and item and item.role == ROLE_AGENT
        if item and not is_answer and plan.reasons[item_id] != REQUEST:
            terms |= word_matching.terms_of(kind.text_of(item))
    plan.tasks.mask_message(plan.caller_id, lambda text: word_matching.masked(text, terms))
