"""Model a worker's prefix cache, in order to publish the KV events that a real engine would."""

from collections import OrderedDict
from typing import Any

import numpy as np

BLOCK_TOKENS = 64  # as Dynamo's mocker has it
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=BLOCK_TOKENS // 2) * 2 + 1


def block_hashes(ids: np.ndarray) -> np.ndarray:
    """Hash each whole block of uint32 `ids` together with all the blocks before it."""
    blocks = len(ids) // BLOCK_TOKENS
    own = ids[: blocks * BLOCK_TOKENS].view(np.int64).reshape(blocks, len(_WEIGHTS)) @ _WEIGHTS
    return np.cumsum((own ^ (own >> 29)) * (2 * np.arange(blocks) + 1))


class PrefixCache:
    """Holds up to `tokens`. The least recently used blocks are evicted first, and a prompt's from its end.

    The blocks that one prompt added are kept as one array, so billions of tokens take little memory or time.
    """

    def __init__(self, publisher: Any, tokens: int) -> None:
        self._publisher, self.tokens = publisher, tokens
        self._runs: OrderedDict[int, np.ndarray] = OrderedDict()  # of hashes, by the first
        self._blocks = 0

    def admit(self, prompt: bytes | list[int]) -> int:
        """Store a prompt's blocks, and publish those added and evicted. Returns the tokens it found."""
        ids = np.frombuffer(prompt, np.uint32) if isinstance(prompt, bytes) else np.array(prompt, np.uint32)
        hashes, known, used = block_hashes(ids), 0, []
        while known < len(hashes) and (run := self._runs.get(first := int(hashes[known]))) is not None:
            used.append(first)
            # A hash covers all the blocks before it, so the equal ones come first.
            known += int(np.count_nonzero(run[: len(hashes) - known] == hashes[known : known + len(run)]))
        if len(added := hashes[known:].copy()):
            self._runs[int(added[0])] = added
            self._blocks += len(added)
            # A list would hold an object for each id at once, in memory that is mapped anew each time.
            tokens = ids[known * BLOCK_TOKENS : len(hashes) * BLOCK_TOKENS].data
            parent = int(hashes[known - 1]) if known else None
            self._publisher.publish_stored(tokens, [BLOCK_TOKENS] * len(added), added.tolist(), parent)
        for first in reversed(used):
            self._runs.move_to_end(first)
        self._evict()
        return known * BLOCK_TOKENS

    def _evict(self) -> None:
        evicted: list[int] = []
        while (excess := self._blocks - self.tokens // BLOCK_TOKENS) > 0:
            first, run = next(iter(self._runs.items()))
            if excess < len(run):
                self._runs[first] = run[:-excess]
            else:
                del self._runs[first]
            evicted += run[::-1][:excess].tolist()
            self._blocks -= min(excess, len(run))
        if evicted:
            self._publisher.publish_removed(evicted)
