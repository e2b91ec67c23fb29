"""Finds every item, file, schedule and journal payload that must go with a forgotten thing."""

import copy
from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection

from hailwire.rpc.content import FINAL_STATES
from hailwire.rpc.ids import digest
from hailwire.rpc.size_limits import TASK_RESULT_CATEGORY
from hailwire.services.forgetting import task_artifacts, word_matching
from hailwire.services.forgetting.item_queries import (
    all_versions,
    derived_ids,
    latest,
    working_entries,
)
from hailwire.services.forgetting.origins import Origins
from hailwire.services.forgetting.quotes import Quotes
from hailwire.services.forgetting.readers import Readers
from hailwire.services.forgetting.reasons import (
    ATTACHED,
    COPY,
    DERIVED,
    FOREIGN,
    IN_USE,
    OUTDATED,
    OWNED,
    PART,
    REQUEST,
    RESTORED,
    RETOLD,
    SIBLING,
    SOURCE,
    TOLD,
    TWIN,
    UNCONFIRMED,
)
from hailwire.services.forgetting.superseded import SupersededMemories
from hailwire.services.forgetting.target import Target
from hailwire.services.items import kinds, reads
from hailwire.services.items.items import whole_kind
from hailwire.services.items.kinds import CONVERSATION, MEMORY, TURN, WORKING_ENTRY, Kind
from hailwire.services.schedules import records as schedule_records
from hailwire.services.tasks.stored_tasks import StoredTasks
from hailwire.v1.conversation_pb2 import Turn
from hailwire.v1.file_pb2 import File
from hailwire.v1.journal_pb2 import JournalEntry
from hailwire.v1.message_pb2 import ROLE_AGENT, ROLE_USER

# Each of these says one thing, so it need not go with a turn that said several.
FACTS = (MEMORY, kinds.TRIPLE, kinds.ENTITY, kinds.SKILL, kinds.RULE)


class ErasurePlan:
    def __init__(self, connection: Connection, target: Target, readers: Readers | None) -> None:
        """A later pass gives `readers`, and then finds only the copies that those have made."""
        self.connection = connection
        self.tasks = StoredTasks(connection)
        self._target = target
        self.space = space = target.space
        self._quotes = target.quotes
        self._origins = Origins(connection, space)
        self._superseded = SupersededMemories(connection, space)
        self._seen_ids: set[str] = set()
        self._kinds: set[Kind] = set()
        self._kinds_with_turns: set[Kind] = set()
        self.readers = copy.deepcopy(readers) or Readers(space)
        self.readers.task_ids = self.tasks.with_successors(self.readers.task_ids)
        if not readers:
            self.readers.of_turns = Readers(space)
        self._turn_readers = self.readers.of_turns or self.readers
        self._turn_readers.task_ids |= self.tasks.with_successors(self._turn_readers.task_ids)
        self._writer_ids = set(self.readers.task_ids) if readers else self.readers.task_ids
        self._is_later = readers is not None
        self.items: dict[str, reads.Stored] = {}
        self.files: dict[str, File] = {}
        self.schedules: dict[str, schedule_records.Row] = {}
        self.kept: dict[str, reads.Stored] = {}
        self.kept_files: dict[str, File] = {}
        self.kept_schedules: dict[str, schedule_records.Row] = {}
        self.reasons: dict[str, str] = {}
        self.gists: list[set[str]] = []
        """The words by which each fact that was named is known."""
        self._spoken_gists: list[set[str]] = []
        self._own_task_ids: set[str] = set()
        self._whole_task_ids: set[str] = set()
        self.caller_id = ""
        self._follow_named()
        self._follow_requests()
        self._follow_copies()
        self._leave_predecessors()
        self._whole_task_ids |= self._own_task_ids
        self.payloads = {
            task_id: self._payloads_of(task_id)
            for task_id in sorted(self._whole_task_ids | self.readers.task_ids)
        }
        self.ending_ids = [
            task_id
            for task_id, entries in self.payloads.items()
            if self.tasks.may_copy(task_id, self._quotes_for(task_id).are_in_entry, bool(entries))
        ]

    @property
    def task_ids(self) -> list[str]:
        return [task_id for task_id, entries in self.payloads.items() if entries]

    @property
    def payload_count(self) -> int:
        return sum(map(len, self.payloads.values()))

    @property
    def is_empty(self) -> bool:
        return not (self.items or self.task_ids or self.files or self.schedules)

    def names(self) -> list[str]:
        """Of all that goes, in its present version. A journal's copy is nothing of its own."""
        live = [(name, item) for name, (_, item) in self.items.items() if item]
        return [
            *(f"{name} {getattr(item, 'version', 0)}" for name, item in live),
            *(row.record.id for row in self.schedules.values()),
            *self.files,
            *self._own_task_ids,
        ]

    def _follow_named(self) -> None:
        item_id = self._target.item_id
        kind, item = reads.by_id(self.connection, self.space, item_id) or (None, None)
        self._follow([item_id], "")
        if conversation_id := self._target.conversation_id:
            scratch = working_entries(
                self.connection, self.space, digest(f"conversation/{conversation_id}")
            )
            self._follow(
                [e.id for e in (*self._origins.turns_in(conversation_id), *scratch)], OWNED
            )
            self._own_task_ids = self.tasks.ids_in(self.space, conversation_id)
        elif item and kind is TURN and item.role == ROLE_USER:
            if self._origins.exchange(item.conversation_id, item.provenance.task_id):
                self._follow(self._saved_with(item), DERIVED)
                self._erase_journal_of(item)
        elif item and kind in (MEMORY, kinds.TRIPLE):
            twins = self._twins_of(item) if kind is MEMORY else []
            self.reasons |= {each.id: TWIN for each in twins}
            facts = {each.id: each for each in (item, *twins)}
            for each in (waiting := [*facts.values()] if kind is MEMORY else []):
                parts = [part for part in self._superseded.parts_of(each) if part.id not in facts]
                waiting += parts
                facts |= {part.id: part for part in parts}
                self.reasons |= {part.id: PART for part in parts}
            self._follow([*facts], PART)
            self._follow_origins(kind, facts.values())

    def _twins_of(self, memory: Any) -> list[Any]:
        """The same words in another category, or about another time, may be another fact."""

        def key(each: Any) -> tuple[Any, ...]:
            return kinds.folded(each.content), each.category, each.event_time

        own, others = key(memory), latest(self.connection, self.space, MEMORY)
        return [each for each in others if each.id != memory.id and key(each) == own]

    def _follow_origins(self, kind: Kind, facts: Iterable[Any]) -> None:
        turns: list[Turn] = []
        for fact in facts:
            held = all_versions(self.connection, self.space, kind, fact.id, fact)
            told, others = self._origins.of(kind, held)
            if not self._target.may_erase_origins:
                told, others = [], told + others
            for turn in others:
                self._keep(TURN, turn, SOURCE)
            said = " ".join(turn.content for turn in told if turn.role != ROLE_AGENT)
            for text in map(kind.text_of, held):
                terms = word_matching.terms_of(text) - word_matching.filler_in(f"{text} {said}")
                # Not "the user", or a name that every memory has.
                spoken = set(word_matching.shared(said, terms))
                self.gists.append(spoken or terms)
                self._spoken_gists.append(spoken)
            turns += told
        self._follow_turns(turns, TOLD)

    def _follow_requests(self) -> None:
        """The message "Forget that I live in Oslo" would tell it to the next dream."""
        if self._is_later or not self.items:
            return
        caller_id = self._target.caller_id
        for task_id in {caller_id, *self.tasks.citing(self.space, self._target.citation)} - {""}:
            task = self.tasks.record(task_id).task
            if task.space == self.space and task_id not in self._own_task_ids:
                turns = self._origins.exchange(task.conversation_id, task_id)
                self._follow_turns(turns if self._target.may_erase_origins else [], REQUEST)
                self.readers.add_task(self.connection, task_id, task.conversation_id)
                self.caller_id = caller_id if task_id == caller_id else self.caller_id

    def _follow_turns(self, turns: Iterable[Turn], reason: str) -> None:
        """A turn may have said other things too, and the facts taken from those stay."""
        for turn in turns:
            if turn.id in self._seen_ids:
                continue
            self._add(turn.id, reason)
            self._erase_journal_of(turn)
            derived = derived_ids(self.connection, self.space, turn.id)
            for item_id in [*derived, *self._saved_with(turn)]:
                kind, item = reads.by_id(self.connection, self.space, item_id) or (None, None)
                if item and kind in FACTS and not self._says_it(kind.text_of(item)):
                    self._keep(kind, item, SIBLING)
                elif item_id in derived or kind in FACTS:
                    self._follow([item_id], DERIVED)

    def _says_it(self, text: str) -> bool:
        """Most of the words are not enough: a son and a daughter may have the same allergy."""
        terms = word_matching.terms_of(text)
        return any(set() < gist <= terms or set() < terms <= gist for gist in self.gists)

    def _retells(self, text: str) -> bool:
        return any(word_matching.has_together(text, gist) for gist in self._spoken_gists)

    def _quotes_for(self, task_id: str, conversation_id: str = "") -> Quotes:
        """Every conversation reads the core of facts, but none has thereby read another's turns."""
        readers = self._turn_readers
        has_read = task_id in readers.task_ids or conversation_id in readers.conversation_ids
        return self._quotes if has_read else self._quotes.of_facts

    def _saved_with(self, turn: Turn) -> list[str]:
        """What the task that took this message has saved."""
        task_id = turn.provenance.task_id
        if turn.role != ROLE_USER or not self._origins.exchange(turn.conversation_id, task_id):
            return []
        in_conversation = derived_ids(
            self.connection, self.space, kinds.conversation_item_id(turn.conversation_id)
        )
        found = (reads.by_id(self.connection, self.space, each) for each in in_conversation)
        live = (each.item for each in found if each and each.item)
        return [item.id for item in live if item.provenance.task_id == task_id]

    def _erase_journal_of(self, turn: Turn) -> None:
        """It has the turn in many forms. A task that is still at work loses only the copies."""
        task_id = turn.provenance.task_id
        if self._origins.exchange(turn.conversation_id, task_id):
            self._erase_journal(task_id)

    def _erase_journal(self, task_id: str) -> None:
        for each in (task_id, *self.tasks.forks_of(task_id)):
            task = self.tasks.record(each).task
            if task.space == self.space and task.state in FINAL_STATES:
                self._whole_task_ids.add(each)

    def _follow(self, item_ids: Iterable[str], reason: str) -> None:
        """Adds these items, all that is derived from them, and their readers."""
        waiting = [(item_id, reason) for item_id in item_ids]
        for item_id, why in waiting:
            if item_id not in self._seen_ids:
                self._add(item_id, why)
                waiting += [
                    (each, DERIVED) for each in derived_ids(self.connection, self.space, item_id)
                ]

    def _add(self, item_id: str, reason: str) -> None:
        connection = self.connection
        self._seen_ids.add(item_id)
        self.readers.add_those_of(connection, item_id)
        if not (stored := reads.by_id(connection, self.space, item_id)):
            return
        kind, item = self.items[item_id] = stored
        if self.kept.pop(item_id, None) or item_id not in self.reasons:
            self.reasons[item_id] = reason
        if kind not in self._kinds:
            self._kinds.add(kind)
            self.readers.add_those_of(connection, whole_kind(self.space, kind))
        if kind is TURN and item:
            self.readers.add_conversation(connection, item.conversation_id)
        if reason == COPY:
            if item and not self._quotes.of_facts.are_in_text(_text_of(kind, item)):
                self._add_turn_readers(kind, item)
        elif kind is not CONVERSATION:
            # "Noted, I will remember that" is no secret, and other turns may say the same.
            is_chatter = reason in (RETOLD, REQUEST) or (
                reason == TOLD and not self._says_it(item.content)
            )
            held = (
                [] if is_chatter else all_versions(self.connection, self.space, kind, item_id, item)
            )
            self._quotes.add(kind, item_id, held)
            if kind is TURN and item and held:
                self._add_turn_readers(kind, item)

    def _add_turn_readers(self, kind: Kind, item: Any) -> None:
        self._turn_readers.add_those_of(self.connection, item.id)
        if kind not in self._kinds_with_turns:
            self._kinds_with_turns.add(kind)
            self._turn_readers.add_those_of(self.connection, whole_kind(self.space, kind))
        if kind is TURN:
            self._turn_readers.add_conversation(self.connection, item.conversation_id)

    def _keep(self, kind: Kind, item: Any, reason: str) -> None:
        if item.id not in self.items:
            self.kept[item.id], self.reasons[item.id] = reads.Stored(kind, item), reason

    def _follow_copies(self) -> None:
        """A copy has readers and derived items of its own, so this goes on until none is new."""
        searched: dict[str, int] = {}
        while self.readers.conversation_ids or self.readers.task_ids or self._own_task_ids:
            before = len(self._seen_ids), len(self.schedules)
            turns: list[Turn] = []
            for each in self.readers.conversation_ids:
                if searched.get(each) != (count := len(self._quotes_for("", each))):
                    searched[each] = count
                    turns += self._origins.turns_in(each)
            turns = [
                turn
                for turn in turns
                if not self._is_later or turn.provenance.task_id in self._writer_ids
            ]
            entries = [
                e
                for e in working_entries(self.connection, self.space, b"")
                if e.provenance.task_id in self._writer_ids
            ]
            for kind, found in ((TURN, turns), (WORKING_ENTRY, entries)):
                self._follow([each.id for each in found if self._is_new_copy(kind, each)], COPY)
            self._follow_retellings(turns, entries)
            self._find_schedules()
            if before == (len(self._seen_ids), len(self.schedules)):
                self._find_files()
                return

    def _is_new_copy(self, kind: Kind, item: Any) -> bool:
        conversation_id = item.conversation_id if kind is TURN else ""
        quotes = self._quotes_for(item.provenance.task_id, conversation_id)
        return item.id not in self._seen_ids and quotes.are_in_text(_text_of(kind, item))

    def _follow_retellings(self, turns: Iterable[Turn], entries: Iterable[Any]) -> None:
        answers = [t for t in turns if t.role == ROLE_AGENT and self._retells(t.content)]
        notes = [e for e in entries if e.id not in self._seen_ids and self._retells(e.value)]
        if not self._target.is_previewed:
            for kind, found in ((TURN, answers), (WORKING_ENTRY, notes)):
                for each in found:
                    self._keep(kind, each, UNCONFIRMED)
            return
        self._follow_turns(answers, RETOLD)
        self._follow([each.id for each in notes], RETOLD)
        for each in notes:
            if each.category == TASK_RESULT_CATEGORY:
                self._erase_journal(each.provenance.task_id)

    def _find_schedules(self) -> None:
        task_ids = self._writer_ids | self._own_task_ids
        for row in task_artifacts.schedules_of(self.connection, self.space, task_ids):
            schedule = row.record.schedule
            name, saver_id = row.record.id, row.record.saving_task_id
            text = f"{row.name}\n{schedule.definition.description}"
            reason = (
                OWNED * (saver_id in self._own_task_ids)
                or COPY * self._quotes_for(saver_id).are_in_text(text.encode())
                or RETOLD * self._retells(text)
            )
            if not reason or name in self.schedules:
                continue
            if self._is_spared(name, row):
                self.kept_schedules[name], self.reasons[name] = row, FOREIGN
            elif reason == RETOLD and not self._target.is_previewed:
                self.kept_schedules[name], self.reasons[name] = row, UNCONFIRMED
            else:
                self.kept_schedules.pop(name, None)
                self.schedules[name], self.reasons[name] = row, reason
                # Each run was started with its text.
                self._quotes.add_text(schedule.definition.description)
                saver = self.tasks.record(saver_id).task
                self._turn_readers.add_task(self.connection, saver_id, saver.conversation_id)
                for readers in (self.readers, self._turn_readers):
                    readers.add_conversation(self.connection, schedule.conversation_id)

    def _is_spared(self, name: str, artifact: File | schedule_records.Row) -> bool:
        """A later pass has no caller to ask."""
        if not self._target.may_delete(artifact):
            self._quotes.spared_ids.add(name)
        return name in self._quotes.spared_ids

    def _find_files(self) -> None:
        self.files = task_artifacts.files_of(self.connection, self.space, self._own_task_ids)
        self.reasons |= dict.fromkeys(self.files, OWNED)
        in_use = task_artifacts.attached_elsewhere(
            self.connection, self.space, self._target.conversation_id, self.files.values()
        )
        for file_id in in_use:
            self.kept_files[file_id], self.reasons[file_id] = self.files.pop(file_id), IN_USE
        others = self._writer_ids - self._own_task_ids
        near = task_artifacts.files_of(
            self.connection, self.space, others & self._turn_readers.task_ids
        )
        for file_id, file in task_artifacts.files_of(self.connection, self.space, others).items():
            quotes = self._quotes if file_id in near else self._quotes.of_facts
            if quotes.are_in_text(task_artifacts.start_of(self.connection, file)):
                self.kept_files.pop(file_id, None)
                self.files[file_id], self.reasons[file_id] = file, COPY
        for file_id, file in task_artifacts.files_of(
            self.connection, self.space, self._whole_task_ids
        ).items():
            if file_id not in self.files and file_id not in in_use:
                self.kept_files[file_id], self.reasons[file_id] = file, ATTACHED
        for file_id in [name for name, file in self.files.items() if self._is_spared(name, file)]:
            self.kept_files[file_id], self.reasons[file_id] = self.files.pop(file_id), FOREIGN

    def _leave_predecessors(self) -> None:
        removed = {name: item for name, (k, item) in self.items.items() if k is MEMORY and item}
        self.predecessors = [*self._superseded.replaced_by(removed)]
        for old, successor_id, is_part in self.predecessors:
            is_current = successor_id == old.id or (is_part and not successor_id)
            self._keep(MEMORY, old, RESTORED if is_current else OUTDATED)

    def _payloads_of(self, task_id: str) -> list[JournalEntry]:
        if task_id in self._whole_task_ids:
            return list(self.tasks.with_payloads(task_id))
        quoting = self.tasks.quoting(task_id, self._quotes_for(task_id).are_in_entry)
        if task_id != self.caller_id:
            return quoting
        # Until it has finished, it needs its message, its other calls and its open questions.
        record, quoted = self.tasks.record(task_id), {entry.sequence for entry in quoting}
        asking = {prompt.step for prompt in record.task.prompts}

        def is_needed(entry: JournalEntry) -> bool:
            step = entry.step or entry.prompt.step
            is_harmless = entry.sequence not in quoted or step in asking
            return entry.sequence == 1 or (step in record.waits and is_harmless)

        return [e for e in self.tasks.with_payloads(task_id) if not is_needed(e)]


def _text_of(kind: Kind, item: Any) -> bytes:
    parts = (item.content, item.detail_json) if kind is TURN else (item.key, item.value)
    return "\n".join(parts).encode()
