"""Carries a framework's messages from one task of a conversation to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from hailwire.rpc.errors import clip
from hailwire.rpc.json_text import dump_json
from hailwire.sdk.effect import Effect
from hailwire.sdk.tasks.task import Task
from hailwire.v1.conversation_pb2 import AppendTurnsRequest, ListTurnsRequest, Turn
from hailwire.v1.message_pb2 import ROLE_AGENT, ROLE_USER

MAX_HISTORY_BYTES = 8 * 1024 * 1024
MAX_DETAIL_BYTES = 2_000_000
MAX_TEXT_BYTES = 1_000_000


@dataclass(frozen=True, slots=True)
class PastTurn:
    """Something that was said earlier, as plain text or else in the framework's own form."""

    is_user: bool
    text: str
    messages: Any = None
    """If set, `Answer.messages` of a whole earlier run, which includes the user's words."""


class Conversation:
    def __init__(self, task: Task, framework: str) -> None:
        self._task = task
        self._format = f"{framework}/{task.info.agent}"
        self._turns: list[Turn] | None = None

    async def read(self) -> list[PastTurn]:
        """The journal keeps only where the history ended, or each task would store all of it."""
        last = await self._task.step("history", self._find_end, effect=Effect.READ_ONLY)
        if self._turns is None:
            self._turns = await self._turns_up_to(last) if last else []
        history: list[PastTurn] = []
        for before, turn in zip([None, *self._turns], self._turns, strict=False):
            # If the user's turn has been forgotten, its words must not come back with the answer.
            is_paired = before and before.role == ROLE_USER and before.number == turn.number - 1
            if is_paired and (messages := self._messages_in(turn)) is not None:
                history[-1] = PastTurn(False, turn.content, messages)
            else:
                history.append(PastTurn(turn.role == ROLE_USER, turn.content))
        return history

    async def add(self, prompt: str, answer: str, messages: Callable[[], Any]) -> None:
        async def append() -> None:
            detail = dump_json({"format": self._format, "messages": messages()})
            said = Turn(
                role=ROLE_AGENT, speaker=task.info.agent, content=clip(answer, MAX_TEXT_BYTES)
            )
            if len(detail) <= MAX_DETAIL_BYTES:
                said.detail_json = detail.decode()
            request = AppendTurnsRequest(
                conversation_id=task.info.conversation_id,
                turns=[Turn(role=ROLE_USER, content=clip(prompt, MAX_TEXT_BYTES)), said],
                request_id=task.idempotency_key,
            )
            await task.mesh.send("ConversationService/AppendTurns", request)

        task = self._task
        await task.step("remember", append, effect=Effect.IDEMPOTENT)

    async def _find_end(self) -> int:
        self._turns = await self._turns_up_to(0)
        return self._turns[-1].number if self._turns else 0

    async def _turns_up_to(self, last: int) -> list[Turn]:
        request = ListTurnsRequest(
            conversation_id=self._task.info.conversation_id, is_newest_first=True, start_number=last
        )
        turns: list[Turn] = []
        room = MAX_HISTORY_BYTES
        while True:
            page = await self._task.mesh.send("ConversationService/ListTurns", request)
            for turn in page.turns:
                if (room := room - turn.ByteSize()) >= 0:
                    turns.append(turn)
            request.page_token = page.next_page_token
            if room < 0 or not request.page_token:
                return turns[::-1]

    def _messages_in(self, turn: Turn) -> Any:
        detail = from_json(turn.detail_json or "null")
        is_ours = isinstance(detail, dict) and detail.get("format") == self._format
        return detail["messages"] if is_ours else None
