"""Tells the caller what goes and what stays."""

from sqlalchemy import Connection

from hailwire.rpc.call import Call
from hailwire.services.files.access import may_change
from hailwire.services.forgetting import preview_tokens, word_matching
from hailwire.services.forgetting.item_queries import (
    latest,
)
from hailwire.services.forgetting.plan import ErasurePlan
from hailwire.services.forgetting.reasons import (
    ALIKE,
    COPY,
    REQUEST,
)
from hailwire.services.forgetting.target import Target
from hailwire.services.items import reads
from hailwire.services.items.access import may_read
from hailwire.services.items.conversation_access import is_hidden
from hailwire.services.items.items import show
from hailwire.services.items.kinds import MEMORY, TURN
from hailwire.services.tasks.service import is_visible
from hailwire.store.clock import Clock
from hailwire.v1.provenance_pb2 import Forgotten, ForgottenItem

MAX_LISTED = 1000
MAX_KEPT = 100
EXCERPT_CHARACTERS = 100


def look(connection: Connection, target: Target) -> ErasurePlan:
    """For a preview, which also points out recent memories and turns that may say the same."""
    plan = ErasurePlan(connection, target, None)
    for kind in (MEMORY, TURN) if plan.gists else ():
        for item in latest(connection, target.space, kind):
            if item.id not in plan.reasons and any(
                word_matching.has_most(item.content, gist) for gist in plan.gists
            ):
                plan.kept[item.id], plan.reasons[item.id] = reads.Stored(kind, item), ALIKE
    return plan


def receipt(plan: ErasurePlan) -> Forgotten:
    """It has no text."""

    def line(name: str, kind: str) -> ForgottenItem:
        reason = plan.reasons[name]
        return ForgottenItem(id=name, kind=kind, is_copy=reason == COPY, reason=reason)

    erased = [(name, kind.name) for name, (kind, item) in plan.items.items() if item]
    erased += [(name, "file") for name in plan.files]
    erased += [(name, "schedule") for name in plan.schedules]
    kept = [(name, "file") for name in plan.kept_files]
    kept += [(name, "schedule") for name in plan.kept_schedules]
    kept += [(name, each.kind.name) for name, each in plan.kept.items()]
    return Forgotten(
        items=[line(*each) for each in erased[:MAX_LISTED]],
        item_count=len(erased),
        task_ids=plan.task_ids[:MAX_LISTED],
        payload_count=plan.payload_count,
        kept=[line(*each) for each in kept[:MAX_KEPT]],
    )


def hidden_ids(connection: Connection, plan: ErasurePlan, call: Call) -> set[str]:
    """The plan's turns that are in conversations which the caller may not use."""
    return {
        name
        for name, (kind, item) in (*plan.items.items(), *plan.kept.items())
        if item and is_hidden(connection, call, kind, item)
    }


def preview(plan: ErasurePlan, hidden: set[str], call: Call, clock: Clock) -> Forgotten:
    for name, (kind, item) in [*plan.kept.items()]:  # Being listed tells what words it has.
        if plan.reasons[name] == ALIKE and (
            name in hidden or not may_read(call, kind, item, clock)
        ):
            del plan.kept[name]
    report = receipt(plan)
    report.preview_token = preview_tokens.token_for(plan.names())
    for line in (*report.items, *report.kept):
        if line.id not in hidden:
            line.excerpt = _text_for(line, plan, call, clock)[:EXCERPT_CHARACTERS]
    return report


def _text_for(line: ForgottenItem, plan: ErasurePlan, call: Call, clock: Clock) -> str:
    """Empty unless the caller may read it."""
    task = call.identity.task
    if file := plan.files.get(line.id) or plan.kept_files.get(line.id):
        is_safe = not (task and file.is_untrusted)
        return file.name if is_safe and may_change(call.identity, file) else ""
    if row := plan.schedules.get(line.id) or plan.kept_schedules.get(line.id):
        saver = row.record.authority.task
        is_safe = not (task and saver.is_untrusted)
        return row.name if is_safe and is_visible(saver, call) else ""
    kind, item = plan.items.get(line.id) or plan.kept[line.id]
    if line.reason == REQUEST or not may_read(call, kind, item, clock):
        return ""
    if task and line.reason == ALIKE and item.provenance.is_untrusted:  # It would mark the task.
        return ""
    show(call, kind, [item])
    return kind.text_of(item)
