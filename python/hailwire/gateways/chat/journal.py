"""Reads one task's journal as a chat's events."""

import json
from collections.abc import Iterable, Iterator

from hailwire.gateways.chat import events
from hailwire.gateways.chat.events import Event
from hailwire.gateways.chat.markdown import fenced
from hailwire.rpc.content import QUESTIONS, state_name, text_of
from hailwire.rpc.schemas.json_text import string_in
from hailwire.v1 import journal_pb2 as kinds
from hailwire.v1.journal_pb2 import JournalEntry, Prompt
from hailwire.v1.message_pb2 import Part
from hailwire.views.prompts import copy_prompt_content

SPOKEN = (kinds.ENTRY_KIND_OUTPUT, kinds.ENTRY_KIND_PROMPTED, kinds.ENTRY_KIND_FINISHED)


class JournalEvents:
    def __init__(
        self, task_id: str, is_successor: bool = False, usage: events.Usage | None = None
    ) -> None:
        self.task_id = task_id
        self.usage = usage or events.Usage()
        self.prompts: dict[str, events.Prompted] = {}
        """Those that are open as of the last entry."""
        self._is_successor = is_successor
        self._sources: dict[str, tuple[str, str]] = {}
        """The artifact and the step of each block that stands."""
        self._texts: dict[str, list[str]] = {}
        self._open_block = ""
        self._calls: dict[str, events.ToolCall] = {}

    def of(self, entry: JournalEntry) -> Iterator[Event]:
        payload, entry_id = entry.payload, f"{self.task_id}-{entry.sequence}"
        if entry.is_erased and entry.kind in SPOKEN:
            yield events.Erased()
        match entry.kind:
            case kinds.ENTRY_KIND_OUTPUT:
                yield from self._output(entry, entry_id)
            case kinds.ENTRY_KIND_CREATED if not self._is_successor:  # Or the agent wrote it.
                yield events.UserMessage(entry_id, payload.message, is_answer=False)
            case kinds.ENTRY_KIND_RETRACTED:
                yield from self._retract(
                    b for b, at in self._sources.items() if at[1] == entry.step
                )
            case kinds.ENTRY_KIND_CALL:
                yield self._call(entry.step, entry_id, entry.target, payload.json)
            case kinds.ENTRY_KIND_DELEGATE:
                arguments = json.dumps({"text": text_of(payload.message.parts)}, ensure_ascii=False)
                yield self._call(entry.step, entry_id, entry.target, arguments)
            case kinds.ENTRY_KIND_REWRITTEN if call := self._calls.get(entry.step):
                yield self._call(entry.step, call.id, call.name, payload.json)
            case kinds.ENTRY_KIND_OUTCOME if entry.step in self._calls and not entry.tries_again:
                self._open_block = ""
                error = payload.error.message if payload.HasField("error") else None
                text = text_of(payload.message.parts) or payload.json
                yield events.ToolResult(self._calls.pop(entry.step).id, text, error)
            case kinds.ENTRY_KIND_PROMPTED:
                yield self._prompted(entry)
            case kinds.ENTRY_KIND_PROMPT_CLOSED:
                self.prompts.pop(entry.prompt.id, None)
                if entry.prompt.kind in QUESTIONS and payload.message.parts:
                    self._open_block = ""
                    yield events.UserMessage(entry_id, payload.message, is_answer=True)
            case kinds.ENTRY_KIND_USAGE:
                self.usage.token_count += entry.token_count
                self.usage.input_token_count += entry.input_token_count
            case kinds.ENTRY_KIND_FINISHED if not entry.is_restart:
                yield from self._finished(entry, entry_id)

    def _output(self, entry: JournalEntry, entry_id: str) -> Iterator[Event]:
        artifact = entry.payload.artifact
        if entry.replaces:
            yield from self._retract(b for b, at in self._sources.items() if at[0] == artifact.id)
        yield from self._parts(artifact.parts, entry_id, (artifact.id, entry.step))

    def _parts(
        self, parts: Iterable[Part], entry_id: str, source: tuple[str, str]
    ) -> Iterator[Event]:
        for number, part in enumerate(parts):
            block_id = f"{entry_id}-{number}"
            if part.WhichOneof("content") in ("file_id", "url", "raw"):
                self._sources[block_id], self._open_block = source, ""
                yield events.Attachment(block_id, part)
            elif text := part.text or _as_code(part.data_json):
                if self._sources.get(self._open_block) != source:
                    self._sources[block_id], self._open_block = source, block_id
                self._texts.setdefault(self._open_block, []).append(text)
                yield events.Text(self._open_block, text)

    def _retract(self, block_ids: Iterable[str]) -> Iterator[Event]:
        if dropped := tuple(block_ids):
            for each in dropped:
                del self._sources[each]
                self._texts.pop(each, None)
            yield events.Retraction(dropped)

    def _call(self, step: str, call_id: str, name: str, arguments_json: str) -> Event:
        self._open_block = ""
        call = self._calls[step] = events.ToolCall(call_id, name, arguments_json or "{}")
        return call

    def _prompted(self, entry: JournalEntry) -> Event:
        self._open_block = ""
        prompt = Prompt()
        prompt.CopyFrom(entry.prompt)
        copy_prompt_content(prompt, entry.payload)
        call = self._calls.get(prompt.step) if prompt.task_id == self.task_id else None
        if call and not prompt.arguments_json:
            prompt.arguments_json = call.arguments_json
        self.prompts[prompt.id] = events.Prompted(prompt, call.id if call else "")
        return self.prompts[prompt.id]

    def _finished(self, entry: JournalEntry, entry_id: str) -> Iterator[Event]:
        self.prompts.clear()
        payload, error = entry.payload, ""
        if entry.state == kinds.TASK_STATE_COMPLETED:
            given = [*payload.message.parts, *_result(payload.json)]
            # An assistant's result says again what it has streamed.
            streamed = "".join(piece for each in self._texts.values() for piece in each)
            if "".join(streamed.split()).endswith("".join(text_of(given).split())):
                given = [each for each in given if not each.HasField("text")]
            self._open_block = ""
            yield from self._parts(given, entry_id, ("", ""))
        else:
            cause = payload.error.message or text_of(payload.message.parts)
            error = cause or f"the turn ended as {state_name(entry.state)}"
        yield events.End(entry.state, error, self.usage)


def _result(result_json: str) -> list[Part]:
    if (said := string_in(result_json)) is not None:
        return [Part(text=said)]
    return [] if result_json in ("", "null") else [Part(data_json=result_json)]


def _as_code(data_json: str) -> str:
    return data_json and f"\n\n{fenced(data_json, 'json')}\n\n"
