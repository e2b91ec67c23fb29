"""The tasks that may hold a copy of an item.

Content passes freely within a conversation or a tree of tasks, so one reader stands for all.
"""

from typing import Any, Self

from sqlalchemy import Connection

from hailwire.services.tasks.stored_tasks import StoredTasks


class Readers:
    def __init__(self, space: str) -> None:
        self._space = space
        self.conversation_ids: set[str] = set()
        self.task_ids: set[str] = set()
        self._source_ids: set[str] = set()
        self.of_turns: Readers | None = None
        """Those among them that may have read an erased turn, if that is known."""

    def dump(self) -> list[Any]:
        of_turns = self.of_turns and self.of_turns.dump()
        return [of_turns, [*self.conversation_ids], [*self.task_ids], [*self._source_ids]]

    @classmethod
    def load(cls, space: str, dumped: list[Any]) -> Self:
        readers = cls(space)
        readers.conversation_ids, readers.task_ids, readers._source_ids = map(set, dumped[1:])
        readers.of_turns = dumped[0] and cls.load(space, dumped[0])
        return readers

    def add_those_of(self, connection: Connection, source_id: str) -> None:
        self._source_ids.add(source_id)
        citing = StoredTasks(connection).citing(self._space, source_id)
        for task_id, conversation_id in citing.items():
            self.add_task(connection, task_id, conversation_id)

    def add_latecomers(self, connection: Connection) -> None:
        """Those whose citations have been saved since it looked."""
        for source_id in [*self._source_ids]:
            self.add_those_of(connection, source_id)
        if self.of_turns:
            self.of_turns.add_latecomers(connection)

    def add_task(self, connection: Connection, task_id: str, conversation_id: str) -> None:
        if conversation_id:
            self.add_conversation(connection, conversation_id)
        elif task_id not in self.task_ids:
            self.task_ids.update(StoredTasks(connection).tree_of(task_id))

    def add_conversation(self, connection: Connection, conversation_id: str) -> None:
        if conversation_id not in self.conversation_ids:
            self.conversation_ids.add(conversation_id)
            self.task_ids.update(StoredTasks(connection).ids_in(self._space, conversation_id))
