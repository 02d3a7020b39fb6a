"""Hash a prompt's blocks for vLLM's prefix cache, starting from the hashes of the conversation's last turn.

The engine would hash every block of every turn. Here its own code hashes only the blocks that are new.
"""

from typing import Any

import msgspec
import numpy as np
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.engine import PrefixHashConfig
from vllm.v1.request import Request

from dynamo_graphtok.tokenizer.cache.store import Entry, Store
from dynamo_graphtok.tokenizer.text import ID_BYTES

_MIN_TOKENS = 1024  # the engine hashes a shorter prompt as fast as it is looked up here
_SUPERSEDED = 0.9  # a prompt is forgotten when a newer one starts with more than this share of it


async def engine_hash_config(client: Any) -> PrefixHashConfig | None:
    """Ask the engines how they hash. None if they do not, or if they differ, as with random seeds."""
    responses = await client.call_utility_all_async("_make_ready_response")
    first, *others = (response["prefix_hash_config"] for response in responses)
    return PrefixHashConfig(**first) if first and all(other == first for other in others) else None


class BlockHasher:
    """Keeps the ids and the hashes of recent prompts, in at most `capacity` bytes."""

    def __init__(self, config: PrefixHashConfig, capacity: int) -> None:
        self._config = config
        self._hash_bytes = len(config.none_hash)
        self._store = Store(capacity)  # an entry's text is a prompt's ids, and its ids are the hashes
        kv_cache_utils.NONE_HASH = config.none_hash  # the first block's parent; only engines set it
        self._hash_rest = kv_cache_utils.get_request_block_hasher(
            config.hash_block_size, get_hash_fn_by_name(config.hash_algo), config.num_lookahead_tokens
        )

    def add_hashes(self, request: Any) -> Any:
        """Return the `EngineCoreRequest` with its `block_hashes`, if it is a long text that we encoded."""
        ids = request.prompt_token_ids
        is_text = isinstance(ids, np.ndarray) and not request.mm_features and request.prompt_embeds is None
        if not is_text or request.resumable or len(ids) < max(_MIN_TOKENS, 2 * self._config.hash_block_size):
            return request
        lora = request.lora_request
        # Besides the ids, this is all that the hashes of a text depend on.
        namespace = ascii((request.cache_salt, lora and (lora.lora_name, lora.lora_path)))
        text = ids.tobytes()
        match = max(self._store.matches(namespace, text), key=lambda each: each.shared, default=None)
        kept = np.empty(0, np.uint32)
        if match:
            tokens = max(match.shared // ID_BYTES - self._config.num_lookahead_tokens, 0)
            size = tokens // self._config.hash_block_size * self._hash_bytes
            kept = np.concatenate(match.entry.ids(0, size // ID_BYTES))
        hashes = kept.view(f"V{self._hash_bytes}").tolist()
        known = len(hashes)
        hashes = Request.from_engine_core_request(request, self._hash_rest, hashes).block_hashes
        added = np.frombuffer(b"".join(hashes[known:]), np.uint32)
        is_superseded = match is not None and match.shared > _SUPERSEDED * len(match.entry.text)
        self._store.add(Entry(namespace, text, [kept, added]), match, is_superseded)
        return msgspec.structs.replace(request, block_hashes=hashes)
