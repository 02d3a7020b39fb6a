"""The pod's KV index: a process that runs Dynamo's indexer service for each set of workers.

A frontend with `--serve-indexer` would do the same, but it loads every tokenizer, and Dynamo 1.6.1 then
cannot load a model that has separate decode workers. This one also starts again in about a second.
"""

import asyncio
import functools
import itertools
import json
import logging
import os
import signal
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

from dynamo.frontend import main as dynamo_main
from dynamo.llm import KvRouter, KvRouterConfig

from ..discovery.entries import ENTRIES_PATH
from .member import join_pod

logger = logging.getLogger(__name__)

_SETTINGS = ("use_kv_events", "router_ttl_secs", "router_event_threads", "router_approximate_cache_policy")
_LONGEST_PAUSE_SECONDS = 30


class IndexedWorkers(NamedTuple):
    endpoint: str
    model: str
    block_size: int


def _cards(after: int) -> tuple[int, list[Any]]:
    """Wait until the hub's entries differ from those of a version. Return their version, and the cards."""
    config = json.loads(Path(os.environ["KUBECONFIG"]).read_bytes())
    url = f"{config['clusters'][0]['cluster']['server']}{ENTRIES_PATH}?kind=model_cards&after={after}"
    request = urllib.request.Request(
        url, None, {"authorization": f"Bearer {config['users'][0]['user']['token']}"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def _needs_index(card: dict[str, Any], config: Any) -> bool:
    """Tell whether a router may look for the cache of this card's worker."""
    if not (card.get("display_name") and card.get("kv_cache_block_size")):
        return False
    if card.get("worker_type") == "decode":
        return bool(config.conditional_disagg_enabled or config.router_policy_config)
    return card.get("model_input") == "Tokens"


async def _serve(runtime: Any, workers: IndexedWorkers, settings: KvRouterConfig) -> None:
    """Serve one index until cancelled. It belongs to a router, to which no request is ever given."""
    for attempt in itertools.count():
        try:
            endpoint = runtime.endpoint(workers.endpoint)
            _router = await asyncio.to_thread(KvRouter, endpoint, workers.block_size, settings)
        except Exception as error:
            logger.warning("Cannot index the cache of %s yet: %s", workers.endpoint, error)
            await asyncio.sleep(min(attempt + 1, _LONGEST_PAUSE_SECONDS))
        else:
            await asyncio.Event().wait()


async def _follow_cards(runtime: Any, _arguments: Any) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # there is nothing to save
        signal.signal(number, signal.SIG_DFL)
    config = dynamo_main.parse_args()[0]
    settings = KvRouterConfig(serve_indexer=True, **{name: getattr(config, name) for name in _SETTINGS})
    serve, version = functools.partial(_serve, runtime, settings=settings), 0
    served: dict[IndexedWorkers, asyncio.Task[None]] = {}
    while True:
        version, entries = await asyncio.to_thread(_cards, version)
        wanted = {
            IndexedWorkers(
                "{namespace}.{component}.{endpoint}".format(**entry),
                card["display_name"],
                card["kv_cache_block_size"],
            )
            for entry in entries
            if _needs_index(card := entry["card_json"], config)
        }
        for workers in served.keys() - wanted:
            served.pop(workers).cancel()
        served |= {workers: asyncio.create_task(serve(workers)) for workers in wanted - served.keys()}


if __name__ == "__main__":
    join_pod()
    vars(dynamo_main).update(make_engine=_follow_cards)  # which is called once the runtime has been set up
    dynamo_main.main()
