"""Repairs chat completion streams that stray from OpenAI's shape, before the library reads them."""

import asyncio
import itertools
import json
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import openai
from openai.types.chat import ChatCompletionChunk
from pydantic_core import from_json

# The library spends far more on a chunk than reading it takes, so text is handed over in batches.
BATCH_SECONDS = 0.05
MAX_WAITING_CHUNKS = 1024

_TEXTS = ("content", "reasoning", "reasoning_content")
_REQUIRED = {"id": "", "created": 0, "model": ""}


@dataclass
class _Call:
    number: int
    id: str | None
    index: int | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)

    def is_followed_by(self, name: str, call_id: str | None) -> bool:
        """Whether a piece with a name starts another call. Its id alone does not tell."""
        if name != self.name:
            return bool(self.name)
        try:
            return (not call_id or call_id != self.id) and isinstance(
                from_json("".join(self.arguments)), dict
            )
        except ValueError:
            return False


class _Stream:
    def __init__(self, source: openai.AsyncStream[Any]) -> None:
        self._source = source
        self._calls: list[_Call] = []
        self._waiting: asyncio.Queue[Any] = asyncio.Queue(MAX_WAITING_CHUNKS)
        self._reader = asyncio.create_task(self._read())
        self.response = source.response

    async def __aenter__(self) -> "_Stream":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._reader.cancel()
        await self._source.close()

    async def __aiter__(self) -> AsyncIterator[ChatCompletionChunk]:
        while True:
            batch = [await self._waiting.get()]
            batch += [self._waiting.get_nowait() for _ in range(self._waiting.qsize())]
            for chunk in _joined(batch):
                if isinstance(chunk, StopAsyncIteration):
                    return
                if isinstance(chunk, Exception):
                    raise chunk
                # Validating is many times faster than the SDK's own way of making its types.
                yield ChatCompletionChunk.model_validate(self._repaired(chunk))
            if len(batch) < MAX_WAITING_CHUNKS:
                await asyncio.wait([self._reader], timeout=BATCH_SECONDS)

    async def _read(self) -> None:
        try:
            while True:
                await self._waiting.put(await anext(self._source))
        except Exception as end:
            await self._waiting.put(end)

    def _repaired(self, chunk: dict[str, Any]) -> dict[str, Any]:
        chunk |= {name: chunk.get(name) or empty for name, empty in _REQUIRED.items()}
        chunk |= {"object": "chat.completion.chunk", "service_tier": None}
        chunk["created"], chunk["usage"] = int(chunk["created"]), _usage(chunk.get("usage"))
        chunk["choices"] = (chunk.get("choices") or [])[:1]
        for choice in chunk["choices"]:
            delta = choice["delta"] = choice.get("delta") or {}
            reason = choice.get("finish_reason") or None
            if reason == "error":
                body = choice.get("error") or {"message": "the reply was cut off"}
                raise openai.APIError(str(body), self.response.request, body=body)
            if reason not in (None, "length", "tool_calls", "content_filter"):
                reason = "stop"
            choice |= {"index": 0, "finish_reason": reason, "logprobs": None}
            text = delta.get("content") or delta.get("refusal")
            if isinstance(text, list):
                text = "".join(part.get("text") or "" for part in text)
            delta |= {"role": "assistant", "content": text and _encodable(text), "refusal": None}
            if pieces := delta.get("tool_calls"):
                delta["tool_calls"] = [*map(self._piece, pieces)]
        return chunk

    def _piece(self, piece: dict[str, Any]) -> dict[str, Any]:
        """Gives each call an index of its own, and its id and name only once."""
        call_id, index, function = piece.get("id"), piece.get("index"), piece.get("function") or {}
        name, arguments = function.get("name"), function.get("arguments") or ""
        if isinstance(function.get("arguments"), dict):
            arguments = json.dumps(function["arguments"])
        alike = [each for each in self._calls if index in (None, each.index)]
        alike = [each for each in alike if call_id and each.id == call_id] or alike
        alike = alike or ([] if name or call_id else self._calls)
        if is_new := not alike or (name and alike[-1].is_followed_by(name, call_id)):
            self._calls.append(_Call(len(self._calls), call_id, index))
        call = self._calls[-1] if is_new else alike[-1]
        function = {"name": None if call.name else name, "arguments": _encodable(arguments)}
        call.name = call.name or name or ""
        call.arguments.append(function["arguments"])
        known = {"index": call.number, "id": call_id if is_new else None, "type": "function"}
        return piece | known | {"function": function}


class LenientClient(openai.AsyncOpenAI):
    async def post(self, path: str, **options: Any) -> Any:
        if path != "/chat/completions":
            return await super().post(path, **options)
        options |= {"cast_to": object, "stream_cls": openai.AsyncStream[object]}
        return _Stream(await super().post(path, **options))


def _joined(chunks: list[Any]) -> Iterator[Any]:
    for name, run in itertools.groupby(chunks, _only_text):
        alike = [*run]
        if name:
            text = "".join(each["choices"][0]["delta"][name] for each in alike)
            alike[-1]["choices"][0]["delta"][name] = _encodable(text)
        yield from alike[-1:] if name else alike


def _only_text(chunk: Any) -> str | None:
    """The name of the one text that a chunk adds to, if it says nothing else."""
    try:
        [choice] = chunk["choices"]
        [name] = [name for name, value in choice["delta"].items() if value and name != "role"]
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    is_text = name in _TEXTS and isinstance(choice["delta"][name], str)
    return name if is_text and not (choice.get("finish_reason") or chunk.get("usage")) else None


def _usage(usage: dict[str, Any] | None) -> dict[str, Any] | None:
    if not usage:
        return None
    prompt, completion = usage.get("prompt_tokens") or 0, usage.get("completion_tokens") or 0
    # Some servers count reasoning only in the total.
    if (missing := (usage.get("total_tokens") or 0) - prompt - completion) > 0:
        completion += missing
        usage["completion_tokens_details"] = {"reasoning_tokens": missing}
    counts = {"prompt_tokens": prompt, "completion_tokens": completion}
    # The library does not know every provider's place for this, but passes on any count here.
    counts["cached_tokens"] = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return usage | counts | {"total_tokens": prompt + completion}


def _encodable(text: str) -> str:
    """Protobuf refuses a lone surrogate."""
    return text.encode(errors="replace").decode()
