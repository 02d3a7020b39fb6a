"""The public Tokenizer: picks an engine, and owns the cache."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

MAX_TEXT_BYTES = 256 << 20


@dataclass(frozen=True)
class Encoded:
    """How one text was encoded. It holds no text."""

    engine: str  # "gpu", "cpu", "reference" or "repair"
    reason: str  # why not the GPU; "" when the GPU did it
    bucket: int  # the capacity in bytes of the graph that ran; 0 when none did
    bytes: int
    tokens: int
    seconds: float


class Tokenizer:
    def __init__(self, reference: tokenizers.Tokenizer) -> None:
        self._reference = reference
        self.observers: list[Callable[[Encoded], None]] = []

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str = "auto",
        *,
        gpu_min_bytes: int | None = None,
        gpu_memory_bytes: int = 512 << 20,
        cache_bytes: int = 1 << 30,
    ) -> Tokenizer:
        path = Path(name_or_folder) / "tokenizer.json"
        if not path.parent.is_dir():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(str(name_or_folder), "tokenizer.json"))
        return cls(tokenizers.Tokenizer.from_file(str(path)))

    def encode(
        self, text: str | bytes, add_special_tokens: bool = True, *, namespace: str = ""
    ) -> NDArray[np.uint32]:
        start = time.perf_counter()
        data = text.encode() if isinstance(text, str) else text
        encoding = self._reference.encode(data.decode(), add_special_tokens=add_special_tokens)
        ids = np.array(encoding.ids, np.uint32)
        for observer in self.observers:
            observer(Encoded("reference", "no_gpu", 0, len(data), len(ids), time.perf_counter() - start))
        return ids

    async def encode_async(
        self, text: str | bytes, add_special_tokens: bool = True, *, namespace: str = ""
    ) -> NDArray[np.uint32]:
        import asyncio

        return await asyncio.to_thread(self.encode, text, add_special_tokens, namespace=namespace)
