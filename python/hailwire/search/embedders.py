"""Turns texts into vectors of length 1, with a local ONNX model or through an HTTP endpoint."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from hailwire.rpc.errors import InvalidArgument, Unavailable
from hailwire.settings import Settings, SetupError, is_local_url

MAX_CHARACTERS = 2000
MAX_TOKENS = 256
BATCH_TEXTS = 32
TIMEOUT_SECONDS = 10
MODEL_FILES = ("onnx/model.onnx", "model.onnx")

Vectors = NDArray[np.float32]


class Model(Protocol):
    async def run(self, texts: list[str]) -> Any: ...


class Embedder:
    def __init__(self, name: str, model: Model) -> None:
        self.name = name
        self._model = model

    async def embed(self, texts: Sequence[str]) -> Vectors:
        """Raises Unavailable, or InvalidArgument if an endpoint refuses one of the texts."""
        cut = [text[:MAX_CHARACTERS].strip() or "-" for text in texts]
        # Texts of a length share a batch, so padding is small.
        order = np.argsort([*map(len, cut)])
        batches = [
            await self._model.run([cut[each] for each in order[start : start + BATCH_TEXTS]])
            for start in range(0, len(cut), BATCH_TEXTS)
        ]
        vectors: Vectors = np.concatenate(batches, dtype=np.float32)[order.argsort()]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        return vectors


class LocalModel:
    def __init__(self, name: str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        try:
            import onnxruntime
            from tokenizers import Padding, Tokenizer, Truncation
        except ImportError as error:
            raise SetupError(
                "a local embedding_model needs Hailwire's `embeddings` extra"
            ) from error
        folder = _folder_of(name)
        path = next((folder / each for each in MODEL_FILES if (folder / each).is_file()), None)
        if not (path and (folder / "tokenizer.json").is_file()):
            raise SetupError(f"embedding_model: {name} needs model.onnx and tokenizer.json")
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
        tokenizer.truncation, tokenizer.padding = Truncation(MAX_TOKENS), Padding()
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._thread = ThreadPoolExecutor(1, "hailwire-embedder")

    async def run(self, texts: list[str]) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._pool, texts)

    def _pool(self, texts: list[str]) -> Any:
        encoded = self._tokenizer.encode_batch(texts)
        ids, mask = (
            np.array([e.ids for e in encoded]),
            np.array([e.attention_mask for e in encoded]),
        )
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        tokens = self._session.run(
            None, {i.name: known[i.name] for i in self._session.get_inputs()}
        )
        return tokens[0] if tokens[0].ndim == 2 else (tokens[0] * mask[:, :, None]).sum(axis=1)


class RemoteModel:
    def __init__(self, name: str, client: Any) -> None:
        self._name = name
        self._client = client

    async def run(self, texts: list[str]) -> Any:
        import httpx

        try:
            reply = await self._client.post(
                "embeddings", json={"model": self._name, "input": texts}
            )
            if reply.is_error:
                kind = InvalidArgument if reply.status_code in (400, 413, 422) else Unavailable
                raise kind(f"the embedding endpoint answered {reply.status_code}")
            data = sorted(reply.json()["data"], key=lambda each: each.get("index", 0))
            vectors = np.array([each["embedding"] for each in data], np.float32)
        except httpx.HTTPError as error:
            raise Unavailable(f"the embedding endpoint failed: {type(error).__name__}") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            vectors = np.empty(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise Unavailable("the embedding endpoint did not give one vector for each text")
        return vectors


@asynccontextmanager
async def open_embedder(settings: Settings) -> AsyncIterator[Embedder | None]:
    name, key = settings.embedding_model, settings.embedding_api_key
    if not name:
        if settings.embedding_endpoint:
            raise SetupError("embedding_endpoint needs embedding_model, the name of its model")
        yield None
    elif settings.embedding_endpoint:
        import httpx

        async with httpx.AsyncClient(
            base_url=settings.embedding_endpoint,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT_SECONDS,
            trust_env=not is_local_url(settings.embedding_endpoint),
        ) as client:
            yield Embedder(name, RemoteModel(name, client))
    else:
        yield Embedder(name, await asyncio.to_thread(LocalModel, name))


def _folder_of(name: str) -> Path:
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    import huggingface_hub

    try:
        wanted = [*MODEL_FILES, "tokenizer.json"]
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # It has a dozen unrelated types.
        cause = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"embedding_model: {name} is no folder, and no download: {cause}"
        ) from None
