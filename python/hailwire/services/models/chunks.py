"""Puts a reply together from chat completion chunks, in all the shapes that providers send."""

import json
from dataclasses import dataclass, field
from typing import Any

from hailwire.rpc.errors import ResourceExhausted
from hailwire.rpc.ids import new_id
from hailwire.v1.model_pb2 import ChatMessage, ChatReply, Usage

MAX_CHARACTERS = 900_000
THINKING, THOUGHT = "<think>", "</think>"


@dataclass
class _Call:
    id: str
    index: int | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Assembly:
    def __init__(self) -> None:
        self.finish_reason = ""
        self._usage = Usage()
        self._calls: list[_Call] = []
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._held = ""
        self._is_thinking = False
        self._room = MAX_CHARACTERS

    def add(self, chunk: Any) -> str:
        """Gives any new text to show."""
        if usage := chunk.get("usage"):
            self._usage = Usage(
                input_tokens=usage.get("prompt_tokens"),
                output_tokens=usage.get("completion_tokens"),
                cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
            )
        choice = (chunk.get("choices") or [{}])[0]
        delta = choice.get("delta") or {}
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        self._reasoning.append(
            self._counted(delta.get("reasoning_content") or delta.get("reasoning"))
        )
        for piece in delta.get("tool_calls") or ():
            self._add_to_call(piece)
        return self._shown(self._counted(delta.get("content") or delta.get("refusal")))

    def flush(self) -> str:
        """Text that was held back in case it began a thought."""
        rest, self._held = "" if self._is_thinking else self._held, ""
        self._text.append(rest)
        return rest

    def reply(self) -> ChatReply:
        text, reasoning = "".join(self._text), "".join(self._reasoning)
        message, ids = ChatMessage(role="assistant", text=text, reasoning=reasoning), {""}
        for call in self._calls:
            ids.add(call_id := f"call_{new_id()}" if call.id in ids else call.id)
            arguments = "".join(call.arguments).strip() or "{}"
            message.tool_calls.add(id=call_id, name=call.name, arguments_json=arguments)
        is_cut_short = self.finish_reason == "length"
        return ChatReply(message=message, usage=self._usage, is_cut_short=is_cut_short)

    def _add_to_call(self, piece: Any) -> None:
        call_id, index, function = piece.get("id"), piece.get("index"), piece.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments")
        alike = (
            each
            for each in reversed(self._calls)
            if (not call_id or each.id == call_id) and (index is None or each.index == index)
        )
        call = next(alike, None) or (
            self._calls[-1] if self._calls and not (call_id or name) else None
        )
        # With no id to tell calls apart, a second name is a second call.
        if call is None or (name and call.name and not call_id and _is_whole(call)):
            self._calls.append(call := _Call(self._counted(call_id), index))
        call.name = self._counted(name) or call.name
        is_parsed = isinstance(arguments, dict)
        call.arguments.append(self._counted(json.dumps(arguments) if is_parsed else arguments))

    def _shown(self, text: str) -> str:
        """Some models think aloud, between tags at the start."""
        if not self._text:
            self._held += text
            if not self._is_thinking and THINKING.startswith(self._held.lstrip()[: len(THINKING)]):
                self._is_thinking = self._held.lstrip().startswith(THINKING)
                if not self._is_thinking:
                    return ""
            if self._is_thinking:
                _, end, after = self._held.partition(THOUGHT)
                self._held, self._is_thinking = (
                    ("", False) if end else (self._held[-len(THOUGHT) :], True)
                )
                return self._shown(after) if end else ""
            text, self._held = self._held.lstrip(), ""
        self._text.append(text)
        return text

    def _counted(self, text: Any) -> str:
        self._room -= len(text := text or "")
        if self._room < 0:
            raise ResourceExhausted(f"the model's reply passed {MAX_CHARACTERS:,} characters")
        return str(text.encode(errors="replace").decode())  # Protobuf refuses a lone surrogate.


def _is_whole(call: _Call) -> bool:
    try:
        json.loads("".join(call.arguments))
    except ValueError:
        return False
    return True
