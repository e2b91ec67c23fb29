"""The context window of a self-hosted model, which is its server's choice and not the model's."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any

import httpx2

from hailwire.services.models.clients import base_url
from hailwire.services.models.tiers import Model
from hailwire.v1.model_pb2 import ChatRequest

ASK_SECONDS = 3
# The server may have been started again with another window.
KEEP_SECONDS = 300
OLLAMA_DEFAULT_TOKENS = 4096
# No window is this small, so a lower count is a server's way of not counting.
MIN_CUT_TOKENS = 1000


class ServerWindow:
    def __init__(self, model: Model, http: httpx2.AsyncClient) -> None:
        self._model = model
        self._http = http
        self._told: int | None = None
        self._seen: int | None = None
        self._expiry = 0.0
        self._asking = asyncio.Lock()

    async def tokens(self) -> int | None:
        async with self._asking:
            if time.monotonic() >= self._expiry:
                self._told, self._seen = await self._ask(), None
                self._expiry = time.monotonic() + KEEP_SECONDS
        is_ollama = self._model.provider_name == "ollama" and not self._model.is_relayed
        return self._told or self._seen or (OLLAMA_DEFAULT_TOKENS if is_ollama else None)

    async def warning(self, request: ChatRequest, counted: int) -> str:
        """Says so if the server counted fewer tokens than the request must have held."""
        is_ollama = self._model.provider_name == "ollama"
        if is_ollama and not (self._told or self._seen):
            self._expiry = 0  # It tells only the window of a model that it has loaded.
        if counted < MIN_CUT_TOKENS:
            return ""
        texts = [each.text for each in request.messages]
        texts += [f"{each.description} {each.input_schema_json}" for each in request.tools]
        if counted >= sum(map(len, texts)) / 3:
            return ""
        # A word is at least one token, and a cut prompt often fills its window exactly.
        nearest = 1 << (counted - 1).bit_length()
        is_full = 0 <= (self._told or nearest) - counted <= 1
        if not is_full and counted >= sum(len(each.split()) for each in texts):
            return ""
        await self.tokens()
        self._seen = nearest
        how = (
            "start Ollama with OLLAMA_CONTEXT_LENGTH=32768"
            if is_ollama
            else "start it with OLLAMA_CONTEXT_LENGTH=32768 (Ollama), --ctx-size 32768 (llama.cpp) "
            "or --max-model-len 32768 (vLLM)"
        )
        return (
            f"The server of {self._model.id} cut the prompt to fit its context window of "
            f"{self._told or nearest:,} tokens, so the model did not see all of it. "
            f"To raise the window, {how}, or a higher number."
        )

    async def _ask(self) -> int | None:
        root, name = base_url(self._model, "/v1"), self._model.id
        questions = [(f"{root}/api/ps", "models")]  # Ollama.
        if self._model.provider_name != "ollama":  # Then llama.cpp, and vLLM or a gateway.
            questions += [(f"{root}/props", ""), (f"{base_url(self._model)}/models", "data")]
        answers = await asyncio.gather(*(self._get(url) for url, _ in questions))
        for answer, (_, listed) in zip(answers, questions, strict=True):
            with suppress(LookupError, TypeError, AttributeError, ValueError):
                if not listed and (size := answer["default_generation_settings"]["n_ctx"]):
                    return max(256, int(size))
                for each in answer[listed]:
                    size = each.get("max_model_len") or each.get("context_length")
                    found = each.get("id") or each.get("name") or each.get("model")
                    if size and re.fullmatch(rf"{re.escape(name)}(:latest)?", found, re.I):
                        return max(256, int(size))
        return None

    async def _get(self, url: str) -> Any:
        with suppress(httpx2.HTTPError, ValueError, TimeoutError):
            async with asyncio.timeout(ASK_SECONDS):
                return (await self._http.get(url, follow_redirects=False)).json()
        return None
