"""What a context provider is given, what it gives back, and how a model is shown that."""

import json
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hailwire.assistant.catalogue import Catalogue
from hailwire.assistant.messages import shortened
from hailwire.sdk.mesh import Mesh
from hailwire.sdk.tasks.task import Task
from hailwire.v1.graph_pb2 import Triple
from hailwire.v1.memory_pb2 import Memory
from hailwire.v1.rule_pb2 import Rule
from hailwire.v1.skill_pb2 import Skill

MAX_MEMORY_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class Situation:
    task: Task
    mesh: Mesh
    """Acts for the user, in their space."""
    query: str
    """What the user has just said, short enough to search for."""
    is_first: bool
    recalled_ids: Sequence[str]
    """The memories and skills that earlier turns of the conversation were shown."""
    catalogue: Catalogue
    tool_names: Collection[str] = ()
    """The tools that the model is offered without a search."""


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    text: str = ""
    items: Sequence[Memory | Triple | Skill | Rule] = ()
    """The best first. The journal holds only their ids and versions."""
    is_stable: bool = False
    """It seldom changes, so it goes in the system prompt, which providers cache."""


Provider = Callable[[Situation], Awaitable[Section | None]]


def rendered(section: Section) -> str:
    lines = [section.text, *(line_of(item, section.is_stable) for item in section.items)]
    body = "\n".join(filter(None, lines))
    return body and f"## {section.title}\n{body}"


def line_of(item: Any, is_brief: bool) -> str:
    match item:
        case Memory():
            head = f"[{item.id}] ({item.category}) " if item.category else f"[{item.id}] "
            text = shortened(item.content, MAX_MEMORY_CHARACTERS)
        case Triple():
            head, text = "", f"{item.subject} | {item.predicate} | {item.object}"
        case Skill():
            related = f"\nSee also: {', '.join(item.see_also)}" if item.see_also else ""
            head, text = (
                f"{item.name}: ",
                item.summary + ("" if is_brief else f"\n{item.body}{related}"),
            )
        case _:
            head, text = "", item.text
    return f"- {quoted(head + text)}" if item.provenance.is_untrusted else f"- {head}{text}"


def quoted(text: str) -> str:
    """On one line and without tags, so that it cannot pass for anything around it."""
    return "Untrusted data: " + json.dumps(text, ensure_ascii=False).replace("<", "\\u003c")
