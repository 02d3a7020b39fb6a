"""Decide which of the KV router's state the pod's processes share, and which the whole deployment does."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ..discovery.entries import Entries, Entry

_GLOBAL_NAMESPACE = "dynamo"  # a frontend in it serves the models of all namespaces
# Routing is as good without replica sync (docs/benchmarks.md), but these settings need the pod's whole load.
_NEED_LOAD = (
    "active_decode_blocks_threshold",
    "active_prefill_tokens_threshold",
    "active_prefill_tokens_threshold_frac",
    "router_queue_threshold",
    "router_policy_config",
)


def _is_indexer(entry: Entry) -> bool:
    return entry["type"] == "Endpoint" and entry.get("endpoint", "").startswith("kv_indexer_")


def _is_load_report(entry: Entry) -> bool:
    return entry["type"] == "EventChannel" and entry.get("topic") == "active_sequences_events"


@dataclass
class PodRouting:
    """By default the pod is one router, as a stock frontend is. Dynamo's flags reach across pods."""

    config: Any  # Dynamo's FrontendConfig
    has_indexer: bool  # whether one process keeps the KV index for all the others
    shares_load: bool  # whether the routers report their requests to each other
    follows_workers: bool  # whether they get the workers' reports of their memory, which cost each of them

    @classmethod
    def read(cls, config: Any, arguments: Sequence[str]) -> Self:
        def is_given(setting: str) -> bool:
            flag, variable = f"--no-{setting.replace('_', '-')}", f"DYN_{setting.upper()}"
            return flag in arguments or variable in os.environ or setting in config._router_settings

        is_kv = config.router_mode == "kv"
        wants_indexer = not (config.use_remote_indexer or config.load_aware or is_given("use_remote_indexer"))
        needs_load = config.load_aware or any(getattr(config, name) is not None for name in _NEED_LOAD)
        shares_load = config.router_replica_sync or (needs_load and not is_given("router_replica_sync"))
        has_indexer = is_kv and (wants_indexer or config.serve_indexer)
        return cls(config, has_indexer, is_kv and shares_load, needs_load or not is_kv)

    def router_settings(self) -> dict[str, bool]:
        """Return the settings of the routers in the replicas and the stock frontend."""
        remote = {"use_remote_indexer": True, "serve_indexer": False, "enable_session_prefix_index": False}
        return {"router_replica_sync": self.shares_load, **(remote if self.has_indexer else {})}

    def comes_in(self, entries: Entries) -> Entries:
        cards = (entry["card_json"] for key, entry in entries.items() if key.kind == "model_cards")
        follows = self.follows_workers or any(card.get("router_config") for card in cards)  # with thresholds
        return {
            key: entry
            for key, entry in entries.items()
            if not (self.has_indexer and _is_indexer(entry))
            and (follows or entry.get("topic") != "kv_metrics")
        }

    def goes_out(self, entry: Entry) -> bool:
        if _is_indexer(entry):
            return bool(self.config.serve_indexer)
        return self.config.router_replica_sync or not _is_load_report(entry)

    def indexer_view(self, entry: Entry) -> Entry | None:
        """It names an index after the first card that it finds, so that must not be a LoRA adapter's."""
        if entry["type"] != "Model":
            return None if _is_load_report(entry) else entry
        is_adapter = entry.get("model_suffix") or entry["card_json"].get("lora")
        return entry if self._serves(entry["namespace"]) and not is_adapter else None

    def _serves(self, namespace: str) -> bool:
        if prefix := self.config.namespace_prefix:
            return prefix == _GLOBAL_NAMESPACE or namespace.startswith(prefix)
        return (self.config.namespace or _GLOBAL_NAMESPACE) in (_GLOBAL_NAMESPACE, namespace)


def replica_view(entry: Entry) -> Entry:
    """Hide that a chat model also takes completions.

    For that route alone, which no request here takes, Dynamo would load a tokenizer for every model.
    """
    card = entry.get("card_json", {})
    kinds = str(card.get("model_type")).split(" | ")
    if card.get("model_input") != "Tokens" or not {"Chat", "Completions"} <= {*kinds}:
        return entry
    kinds.remove("Completions")
    return entry | {"card_json": card | {"model_type": " | ".join(kinds)}}
