"""The turns in which a fact was told, and what else came from them."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection

from hailwire.rpc.ids import digest
from hailwire.services.forgetting.word_matching import shared, terms_of
from hailwire.services.items import reads, reinforcements
from hailwire.services.items.kinds import TURN, Kind
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.v1.conversation_pb2 import Turn
from hailwire.v1.message_pb2 import ROLE_USER


class Origins:
    def __init__(self, connection: Connection, space: str) -> None:
        self._connection = connection
        self._space = space
        self._turns: dict[str, list[Turn]] = {}

    def turns_in(self, conversation_id: str) -> list[Turn]:
        if conversation_id not in self._turns:
            where = self._connection, self._space, TURN
            positions = reads.named(*where, reads.starting_with(digest(conversation_id)))
            self._turns[conversation_id] = [turn for _, turn in reads.at(*where, positions)]
        return self._turns[conversation_id]

    def exchange(self, conversation_id: str, task_id: str) -> list[Turn]:
        """The user's message that a task took, and its answers. Nothing if it took several."""
        if not (conversation_id and task_id):
            return []
        root_id = StoredTasks(self._connection).root_of(task_id)
        turns = [t for t in self.turns_in(conversation_id) if t.provenance.task_id == root_id]
        return turns if sum(turn.role == ROLE_USER for turn in turns) == 1 else []

    def of(self, kind: Kind, versions: Sequence[Any]) -> tuple[list[Turn], list[Turn]]:
        """Those that told it, and other turns among its sources."""
        told: list[Turn] = []
        others: list[Turn] = []
        texts = [*map(kind.text_of, versions)]
        saves = [
            (item.provenance, text, text != before)
            for item, text, before in zip(versions, texts, [None, *texts], strict=False)
        ]
        again = reinforcements.of(self._connection, self._space, versions[-1].id)
        for made, text, tells_it in [*saves, *((each, texts[-1], True) for each in again)]:
            if tells_it:
                told += self.exchange(made.conversation_id, made.task_id)
            found = (reads.by_id(self._connection, self._space, each) for each in made.source_ids)
            turns = [each.item for each in found if each and each.kind is TURN and each.item]
            # A dream also names turns from which it may have taken only a word.
            terms = terms_of(text)
            counts = [len(shared(turn.content, terms)) for turn in turns]
            least = min(2, max(counts, default=0)) if made.dream_id else 0
            for turn, count in zip(turns, counts, strict=True):
                (told if count >= least else others).append(turn)
        return told, others
