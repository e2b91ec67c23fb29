"""The peers' embedding model: MiniLM on onnxruntime, with its default threads."""

from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MODEL = "Xenova/all-MiniLM-L6-v2"
DIMENSIONS = 384


class MiniLM:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
        tokenizer.padding = None  # Its file pads every text to 128 tokens, which only costs time.
        self._tokenizer = tokenizer.compile()
        self._session = onnxruntime.InferenceSession(
            hf_hub_download(MODEL, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
        )

    def embed(self, text: str, *_: object) -> Any:
        ids = np.array([self._tokenizer.encode(text).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = self._session.run(None, inputs)[0][0].mean(axis=0)
        return (vector / np.linalg.norm(vector)).tolist()
