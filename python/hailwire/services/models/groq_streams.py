"""Keeps Groq's reason for refusing a model's tool call, which pydantic-ai would drop."""

from collections.abc import AsyncIterator
from typing import Any, TypeVar

import groq
from groq.types.chat import ChatCompletionChunk

Chunk = TypeVar("Chunk")


class _Stream(groq.AsyncStream[Chunk]):
    async def __aiter__(self) -> AsyncIterator[Chunk]:
        try:
            async for chunk in super().__aiter__():
                yield chunk
        except groq.APIError as error:
            if isinstance(error.body, dict):
                # With this, the library ends the stream silently, as if it had been cut.
                error.body.pop("failed_generation", None)
            raise


class GroqClient(groq.AsyncGroq):
    async def post(self, path: str, **options: Any) -> Any:
        options["stream_cls"] = _Stream[ChatCompletionChunk]
        return await super().post(path, **options)
