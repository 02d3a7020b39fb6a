"""Find the model that a LoRA adapter extends.

Dynamo lists an adapter, but calls no factory for it: it passes the adapter's requests to its base model's
hook. So only a stand-in request tells which model that is, or that the name is a text worker's instead.
"""

import dataclasses
import time
import weakref
from collections.abc import Iterable
from typing import Any

from ..prompt.preprocessor import Preprocessor

_FRESH_SECONDS = 1


def with_adapter(base: Preprocessor, name: str) -> Preprocessor:
    return dataclasses.replace(base, card=dataclasses.replace(base.card, name=name, lora_name=name))


class AdapterBases:
    """Remembers what stand-in requests have shown about names that have no workers of their own."""

    def __init__(self) -> None:
        self._bases: dict[str, tuple[float, weakref.ref[Any]]] = {}
        self._text_models: set[str] = set()

    def may_have(self, name: str, models: Iterable[Preprocessor]) -> bool:
        """Tell whether to send a stand-in for `name`. A text worker would get it as a real request."""
        return name not in self._text_models and any(
            model.card.runtime.get("max_gpu_lora_count") for model in models
        )

    def recent(self, name: str) -> Any:
        """Return the set of workers that Dynamo has just chosen for this adapter, or None."""
        until, workers = self._bases.get(name, (0, None))
        return workers() if workers and time.monotonic() < until else None

    def note(self, name: str, workers: Any) -> None:
        """Remember an adapter's set of workers, or with None that `name` is no adapter."""
        if workers is None:
            self._text_models.add(name)
        else:
            now = time.monotonic()
            self._bases = {key: value for key, value in self._bases.items() if value[0] > now}
            self._bases[name] = now + _FRESH_SECONDS, weakref.ref(workers)

    def forget(self, name: str) -> None:
        self._text_models.discard(name)
