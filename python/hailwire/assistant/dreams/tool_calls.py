"""The tool calls behind the assistant's answers, which their turns keep as detail."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from hailwire.assistant import history
from hailwire.assistant.messages import shortened
from hailwire.assistant.tool_use import FAILED, UNTRUSTED
from hailwire.sdk.mesh import Mesh
from hailwire.v1.conversation_pb2 import Turn
from hailwire.v1.message_pb2 import ROLE_AGENT
from hailwire.v1.space_pb2 import GetItemsRequest, ItemVersion

MAX_CALLS = 20
MAX_PART_CHARACTERS, LEAST_PART_CHARACTERS = 1000, 60
WISPS = "spawn_wisps"

# A turn keeps only the ends of a long result, so that need not be whole JSON.
_FAILED_WISP = re.compile(r'"failed":\s*[1-9]|"status":\s*"failed"')


class ToolCall(NamedTuple):
    name: str
    has_failed: bool
    arguments: str
    result: str

    @property
    def is_wisp(self) -> bool:
        return self.name.endswith(WISPS)


async def add_calls(mesh: Mesh, items: Sequence[Any], room: int) -> None:
    """Makes the detail of each answer a list of its calls, of about `room` characters in all."""
    answers = {e.id: e for e in items if isinstance(e, Turn) and e.role == ROLE_AGENT}
    waiting, found = [*answers], dict[str, list[ToolCall]]()
    while waiting:
        request = GetItemsRequest(items=[ItemVersion(id=each) for each in waiting])
        page = await mesh.send("SpaceService/GetItems", request)
        found |= {each.turn.id: _calls_in(each.turn) for each in page.items}
        if not (page.is_truncated and page.items):
            break
        waiting = waiting[waiting.index(page.items[-1].turn.id) + 1 :]
    share = room // (2 * sum(map(len, found.values())) or 1)
    size = max(LEAST_PART_CHARACTERS, min(share, MAX_PART_CHARACTERS))
    for turn_id, calls in found.items():
        brief = [(*c[:2], shortened(c.arguments, size), shortened(c.result, size)) for c in calls]
        answers[turn_id].detail_json = to_json(brief).decode()


def calls_of(item: Any) -> list[ToolCall]:
    """Those that `add_calls` gave it."""
    return [ToolCall(*each) for each in from_json(getattr(item, "detail_json", "") or "[]")]


def described(calls: Iterable[ToolCall]) -> str:
    return "".join(
        f"\n  {call.name}({call.arguments}) {'failed' if call.has_failed else 'gave'}: "
        + " ".join(call.result.split())
        for call in calls
    )


def _calls_in(turn: Turn) -> list[ToolCall]:
    try:
        steps = history.detail_of(turn).get("steps", ())
        results = {each.get("tool_call_id"): str(each["text"]) for each in steps}
        made = [call for each in steps for call in each.get("tool_calls", ())][-MAX_CALLS:]
        return [_call(each, results.get(each["id"], "")) for each in made]
    except (AttributeError, KeyError, TypeError, ValueError):  # Any program may write a detail.
        return []


def _call(made: dict[str, Any], result: str) -> ToolCall:
    result = result.removeprefix(UNTRUSTED)
    call = ToolCall(str(made["name"])[:64], False, str(made["arguments_json"]), result)
    has_failed = result.startswith(FAILED) or (call.is_wisp and _FAILED_WISP.search(result))
    return call._replace(has_failed=bool(has_failed))
