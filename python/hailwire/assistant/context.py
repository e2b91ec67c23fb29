"""All that a turn's model is shown before the turn's own calls.

The journal holds only its plan, which refers to fixed versions, so a resumed turn sees the same.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from typing import Any, Self

from pydantic_core import from_json

from hailwire.assistant import history, question
from hailwire.assistant.fitting import fit
from hailwire.assistant.messages import BYTES_PER_TOKEN, Said, said, size_bytes
from hailwire.assistant.sections import Section, rendered
from hailwire.rpc.errors import NotFound
from hailwire.rpc.limits import MAX_CONTENT_BYTES
from hailwire.sdk.mesh import Mesh
from hailwire.v1.conversation_pb2 import Turn
from hailwire.v1.message_pb2 import Message
from hailwire.v1.space_pb2 import GetItemsRequest, ItemVersion

# The rest of a model's window is left for its reply.
PROMPT_SHARE = 0.85


@dataclass
class Context:
    profile: str
    core_tools: list[Said]
    sections: Sequence[Section]
    turns: Sequence[Turn]
    message: Message
    attached_text: str

    def plan(self) -> dict[str, Any]:
        sections = [
            [
                each.title,
                each.text,
                [[i.id, getattr(i, "version", 0)] for i in each.items],
                each.is_stable,
            ]
            for each in self.sections
        ]
        return {"sections": sections, "turns": [[turn.id, 0] for turn in self.turns]}

    @classmethod
    async def restore(cls, mesh: Mesh, plan: dict[str, Any], message: Message) -> Self:
        """Whatever has been deleted or forgotten since is left out."""
        await mesh.download(plan["file_id"], stored := BytesIO())
        profile, core_tools = from_json(stored.getvalue())
        sections = [
            Section(title, text, await _fetch(mesh, references), is_stable)
            for title, text, references, is_stable in plan["sections"]
        ]
        attached = ""
        with suppress(NotFound):
            attached = await question.attached_text(mesh, message.parts)
        return cls(
            profile, core_tools, sections, await _fetch(mesh, plan["turns"]), message, attached
        )

    def seen(self, since: Sequence[Said], tools: Iterable[Said], tokens: int) -> list[Said]:
        """The messages of one model call. What changes least comes first, so that caches hit."""
        images = question.images_of(self.message)
        room = min(tokens * PROMPT_SHARE * BYTES_PER_TOKEN, MAX_CONTENT_BYTES // 2)
        room -= size_bytes(self._system)
        room -= sum(len(text) for tool in tools for text in tool.values())
        asked = self._question | {"images": images} if images else self._question
        return [self._system, *fit(self._history, asked, since, int(room))]

    @cached_property
    def _system(self) -> Said:
        stable = [rendered(each) for each in self.sections if each.is_stable]
        return said("system", "\n\n".join(filter(None, [self.profile, *stable])))

    @cached_property
    def _history(self) -> list[list[Said]]:
        return history.exchanges(self.turns)

    @cached_property
    def _question(self) -> Said:
        fresh = "\n\n".join(filter(None, (rendered(e) for e in self.sections if not e.is_stable)))
        lead = f"<context>\n{fresh}\n</context>\n\n" if fresh else ""
        return said("user", lead + question.text_of(self.message) + self.attached_text)


async def _fetch(mesh: Mesh, references: list[list[Any]]) -> list[Any]:
    items: list[Any] = []
    while references:
        wanted = [ItemVersion(id=item_id, version=version) for item_id, version in references]
        found = await mesh.send("SpaceService/GetItems", GetItemsRequest(items=wanted))
        items += [getattr(each, each.WhichOneof("kind")) for each in found.items]
        done = [each[0] for each in references].index(items[-1].id) if found.is_truncated else None
        references = [] if done is None else references[done + 1 :]
    return items
