"""The plug-in's settings. vLLM's command line has no room for them, so they are environment variables."""

import os
from argparse import ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from dynamo_graphtok.chat.tokenizer import HISTORY_BYTES
from dynamo_graphtok.frontend.compat.switches import is_true
from dynamo_graphtok.inputs import values
from dynamo_graphtok.tokenizer.options import Options

_PARSERS: dict[str, Callable[[str], Any]] = {
    "device": lambda text: "cpu" if text == "auto" else values.device(text),
    "gpu_min_bytes": values.size,
    "gpu_memory_bytes": values.size,
    "cache_bytes": values.size,
    "verify_share": values.share,
    "history_bytes": values.size,
    "allow_untested_vllm": is_true,
}


@dataclass(frozen=True)
class PluginOptions(Options):
    """The tokenizer's options, and those for rendering."""

    device: str = "cpu"  # the GPU's memory is the engine's, and a busy GPU is slower than a repair
    history_bytes: int = HISTORY_BYTES
    allow_untested_vllm: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        """Read GRAPHTOK_DEVICE and the like. A `ValueError` names the variable that has a bad value."""
        given = {}
        for name, parse in _PARSERS.items():
            if text := os.environ.get(variable := f"GRAPHTOK_{name.upper()}"):
                try:
                    given[name] = parse(text)
                except ArgumentTypeError as error:
                    raise ValueError(f"{variable}: {error}") from None
        return cls(**given)
