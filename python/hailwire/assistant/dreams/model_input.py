"""Finds the known items that a pass's new items bear on, and formats both for its model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hailwire.assistant.dreams.passes import Pass
from hailwire.assistant.dreams.tool_calls import add_calls, calls_of, described
from hailwire.assistant.messages import shortened
from hailwire.rpc.errors import NotFound, PermissionDenied
from hailwire.sdk.mesh import Mesh
from hailwire.v1.conversation_pb2 import ListTurnsRequest, SearchTurnsRequest, Turn
from hailwire.v1.feedback_pb2 import Feedback, FeedbackKind, Grade
from hailwire.v1.graph_pb2 import ExpandGraphRequest, Triple
from hailwire.v1.memory_pb2 import Memory, SearchMemoriesRequest
from hailwire.v1.message_pb2 import ROLE_USER
from hailwire.v1.skill_pb2 import SearchSkillsRequest, Skill

SHOWN_CHARACTERS = 4000
ORDINARY_IMPORTANCE, PROTECTED_IMPORTANCE = 0.5, 0.8
MAX_QUERY_CHARACTERS = 20_000
KNOWN = {"memory": 30, "triple": 30, "skill": 5, "turn": 20}


async def related_items(
    mesh: Mesh, dream_pass: Pass, new_items: Sequence[Any], room: int
) -> list[Any]:
    """Up to `room` characters of them."""
    found = await _rated_turns(mesh, new_items)
    for kind in dream_pass.compares_with:
        found += filter(dream_pass.shows_known, await _related(mesh, dream_pass, kind, new_items))
    if dream_pass.shows_calls:
        await add_calls(mesh, found, room // 2)
    shown, kept = {each.id for each in new_items}, []
    for item in found:
        if item.id not in shown and (room := room - len(line_of(item))) > 0:
            shown.add(item.id)
            kept.append(item)
    return kept


async def _related(mesh: Mesh, dream_pass: Pass, kind: str, new_items: Sequence[Any]) -> list[Any]:
    # The names of tools lead to the skills that mention them.
    words = [
        *map(text_of, new_items),
        *(call.name for each in new_items for call in calls_of(each)),
    ]
    query, count = " ".join(words)[:MAX_QUERY_CHARACTERS].strip() or "?", KNOWN[kind]
    if kind == "memory":
        request = SearchMemoriesRequest(
            query=query, limit=min(len(new_items) * dream_pass.merges + count, 200)
        )
        request.filter.category = dream_pass.category
        return [
            r.memory for r in (await mesh.send("MemoryService/SearchMemories", request)).results
        ]
    if kind == "triple":
        expansion = ExpandGraphRequest(text=query, max_hops=1, max_triples=count)
        return [*(await mesh.send("GraphService/ExpandGraph", expansion)).triples]
    if kind == "skill":
        search = SearchSkillsRequest(query=query, limit=count)
        return [*(await mesh.send("SkillService/SearchSkills", search)).skills]
    earlier = SearchTurnsRequest(query=query, limit=count, before_time=new_items[0].create_time)
    results = (await mesh.send("ConversationService/SearchTurns", earlier)).results
    turns = [each.turn for each in results]
    return await _with_answers(mesh, turns) if dream_pass.shows_calls else turns


async def _with_answers(mesh: Mesh, turns: Sequence[Turn]) -> list[Turn]:
    """A search mostly finds the request, but the calls are in the turn after it."""
    found = []
    for turn in turns:
        found.append(turn)
        if turn.role == ROLE_USER:
            request = ListTurnsRequest(conversation_id=turn.conversation_id, omits_details=True)
            request.start_number, request.page_size = turn.number + 1, 1
            found += (await mesh.send("ConversationService/ListTurns", request)).turns
    return [*{each.id: each for each in found}.values()]


def text_of(item: Any) -> str:
    match item:
        case Triple():
            return f"{item.subject} | {item.predicate} | {item.object}"
        case Skill():
            return f"{item.summary}\n{item.body}"
        case Feedback():
            tools = {"worked": item.worked_tools, "failed": item.failed_tools}
            lists = (f" Tools that {how}: {', '.join(e)}." for how, e in tools.items() if e)
            return "".join([item.comment, *lists])
    return str(item.content)


def is_protected(item: Any) -> bool:
    is_important = getattr(item, "importance", 0) >= PROTECTED_IMPORTANCE
    return is_important or len(text_of(item)) > SHOWN_CHARACTERS


def line_of(item: Any) -> str:
    match item:
        case Turn():
            who = "user" if item.role == ROLE_USER else "assistant"
            head = f"{who}, in {item.conversation_id[-8:]} on {item.create_time.ToDatetime():%F}"
        case Feedback() if item.kind:
            head = FeedbackKind.Name(item.kind).removeprefix("FEEDBACK_KIND_").lower()
            if item.grade in Grade.values()[1:]:
                head += f", graded {Grade.Name(item.grade).removeprefix('GRADE_').lower()}"
        case Feedback():
            head = "thumbs up" if item.is_positive else "thumbs down"
        case Memory():
            head = f"memory in {item.category or 'no category'}"
            head += f", saved on {item.create_time.ToDatetime():%F}" + ", important" * (
                item.importance > ORDINARY_IMPORTANCE
            )
        case Skill():
            head = f"skill {item.name}"
        case _:
            head = "triple"
    head += "; never replace it" * is_protected(item)
    return f"({head}) {shortened(text_of(item), SHOWN_CHARACTERS)}{described(calls_of(item))}"


async def _rated_turns(mesh: Mesh, new_items: Sequence[Any]) -> list[Any]:
    """A thumb means little without the exchange that it is about."""
    rated = [
        each for each in new_items if isinstance(each, Feedback) and each.provenance.conversation_id
    ]
    task_ids, turns = {each.task_id for each in rated}, []
    for conversation_id in dict.fromkeys(each.provenance.conversation_id for each in rated):
        request = ListTurnsRequest(conversation_id=conversation_id, omits_details=True)
        request.is_newest_first = True
        with suppress(PermissionDenied, NotFound):  # It may be another key's conversation.
            recent = (await mesh.send("ConversationService/ListTurns", request)).turns
            turns += [turn for turn in reversed(recent) if turn.provenance.task_id in task_ids]
    return turns
