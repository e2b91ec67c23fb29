"""Which of a model's tool calls need approval, and whether a standing one covers them."""

import enum
import json
import re
import string
from collections.abc import Iterator
from typing import Any

from hailwire.rpc.errors import Unauthenticated
from hailwire.rpc.json_text import dump_json, load_json
from hailwire.services.approvals import records as approvals
from hailwire.services.schedules.times import is_frequent
from hailwire.services.tasks.ledger import Ledger
from hailwire.services.tasks.live import LiveTask
from hailwire.services.tasks.search_words import WEB_SEARCH, has_new_words
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.approval_pb2 import StandingApproval
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.options_pb2 import CAUTION_ALWAYS, CAUTION_WHEN_EXPOSED, ToolOption
from hailwire.v1.tool_pb2 import EFFECT_IDEMPOTENT, EFFECT_READ_ONLY, Tool

_ADDRESS_NAME = re.compile(r"(?i)(ur[li]|link|href|endpoint|host|hostname|domain|site)s?$")
_TELLING = (kinds.ENTRY_KIND_CREATED, kinds.ENTRY_KIND_CALL, kinds.ENTRY_KIND_OUTCOME)


class Verdict(enum.Enum):
    FREE = enum.auto()
    STANDING = enum.auto()
    ASK = enum.auto()


async def judge(
    ledger: Ledger,
    live: LiveTask,
    tool: Tool,
    caution: ToolOption | None,
    call: JournalEntry,
) -> Verdict:
    """`caution` is None unless the tool is the server's own."""
    task, arguments = live.task, load_json(call.payload.json or "{}", "arguments")
    if not isinstance(arguments, dict):  # The tool will refuse it.
        return Verdict.FREE
    needs_pins = task.is_untrusted
    if caution is not None:
        needs_pins |= task.is_unattended
        is_bold = any(map(arguments.get, caution.fields_when_exposed))
        level, is_weighty = caution.caution, any(map(arguments.get, caution.cautious_fields))
        is_weighty |= tool.name == "schedule_task" and is_frequent(str(arguments.get("cron", "")))
        asks = (
            is_weighty
            or level == CAUTION_ALWAYS
            or ((level == CAUTION_WHEN_EXPOSED or is_bold) and needs_pins)
        )
        asks &= arguments.get("is_dry_run") is not True
        needs_pins |= is_weighty
    elif tool.needs_approval or tool.effect not in (EFFECT_READ_ONLY, EFFECT_IDEMPOTENT):
        asks = True
    elif tool.name.startswith(f"{task.agent}.spawn_"):  # Each call that these lead to is judged.
        asks = False
    elif tool.name == WEB_SEARCH:
        asks = task.is_untrusted and await has_new_words(ledger, live, str(arguments.get("query")))
    else:
        asks = task.is_untrusted and (
            tool.effect == EFFECT_IDEMPOTENT or await _has_composed(ledger, live, arguments)
        )
    if not asks:
        return Verdict.FREE
    standing = await ledger.store.read(approvals.matching, {"space": task.space, "tool": tool.name})
    standing = standing if task.is_model_driven else []
    standing += [
        (task.caller_id, each) for above in live.lineage() for each in above.record.approvals
    ]
    for key_id, approval in (each for each in standing if each[1].tool == tool.name):
        if _covers(approval, tool, arguments, needs_pins) and all(
            [await _may_approve(ledger, each, tool) for each in (key_id, task.caller_id)]
        ):
            return Verdict.STANDING
    return Verdict.ASK


def _covers(
    approval: StandingApproval, tool: Tool, given: dict[str, Any], needs_pins: bool
) -> bool:
    if not (pins := json.loads(approval.pinned_json or "{}")):
        return not needs_pins
    required = json.loads(tool.input_schema_json or "{}").get("required", ())
    # As text, since Python takes true for 1.
    are_equal = json.dumps(pins, sort_keys=True) == json.dumps(
        {name: given.get(name) for name in pins}, sort_keys=True
    )
    return are_equal and given.keys() <= {*pins, *required, *approval.free_arguments}


async def _may_approve(ledger: Ledger, key_id: str, tool: Tool) -> bool:
    try:
        return f"approve:{tool.name}" in (await ledger.keyring.identify_id(key_id)).grants
    except Unauthenticated:
        return False


async def _has_composed(ledger: Ledger, live: LiveTask, arguments: dict[str, Any]) -> bool:
    """Whether they hold an address that did not first come from the caller or an agent's tool.

    One that the model makes up can carry a secret out, even in a call that only reads.
    """
    if not (unseen := set(_addresses(arguments, ""))):
        return False
    await ledger.committed()
    return await _is_any_unvouched(ledger, live, unseen)


async def _is_any_unvouched(ledger: Ledger, live: LiveTask, unseen: set[str]) -> bool:
    after = 0
    while unseen and (page := await ledger.entries(live, after, live.saved_sequence, _TELLING)):
        after = page[-1].sequence
        for entry in page:
            data = entry.payload.SerializeToString()
            met = {
                each for each in unseen if each.encode() in data or dump_json(each)[1:-1] in data
            }
            if met and entry.kind == kinds.ENTRY_KIND_CREATED:
                parent = live.swayed_parent
                if parent and await _is_any_unvouched(ledger, parent, {*met}):
                    return True
            elif met and not (entry.kind == kinds.ENTRY_KIND_OUTCOME and _vouches(entry)):
                return True
            unseen -= met
    return bool(unseen)


def _vouches(outcome: JournalEntry) -> bool:
    """An error, a script or one of the server's own tools could give back the model's own words."""
    is_agents = outcome.step.startswith("call:") and "." in outcome.step
    return is_agents and bool(outcome.payload.json) and not outcome.step.startswith("call:scripts.")


def _addresses(value: Any, name: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _addresses(key, "")
            yield from _addresses(inner, key)
    elif isinstance(value, list):
        for inner in value:
            yield from _addresses(inner, name)
    elif isinstance(value, str) and value and ("://" in value or _ADDRESS_NAME.search(name)):
        yield value.strip(string.punctuation + string.whitespace) or value
