"""Hold stock to one set of a model's workers, while the sets take different ids, as in a rolling update.

Stock draws a set at random for each request, and cannot be told which. But it refuses at once a request for
a worker that the drawn set lacks. So the request names a worker, and is sent until its set is drawn.
"""

from typing import Any, NamedTuple

import orjson
from blake3 import blake3

from dynamo_graphtok.chat.outcomes import Refusal

from ..compat.failures import KINDS
from ..compat.switches import route
from ..handover.relay import Upstream

_DRAWS = 20  # times the expected number of attempts, after which one request in 500 million has failed
_PREFIX_BYTES = 16 << 10


class WorkerPin(NamedTuple):
    worker: int
    attempts: int


async def pin_worker(
    dynamo: Upstream, endpoint: tuple[str, str, str], worker_request: dict[str, Any], ids: bytes
) -> WorkerPin:
    """Choose among an endpoint's workers, and always the same for a session or a prompt's beginning."""
    instances = orjson.loads((await dynamo.get(route("HEALTH", "/health")))[1]).get("instances") or []
    serving = [each for each in instances if (each["component"], each["endpoint"]) == endpoint[1:]]
    if not (workers := [each["instance_id"] for each in serving if each["namespace"] == endpoint[0]]):
        raise Refusal(503, KINDS[503].message)
    attempts = _DRAWS * max(len(serving) // len(workers) + 1, 2)
    routing, session = worker_request.get("routing") or {}, worker_request.get("image_cache_scope")
    if (named := routing.get("decode_worker_id") or routing.get("backend_instance_id")) is not None:
        if named not in workers:
            raise Refusal(
                503, "The model's workers are being replaced, and that one was not chosen. Try again."
            )
        return WorkerPin(named, attempts)
    key = session.encode() if session else ids[:_PREFIX_BYTES]
    return WorkerPin(max(workers, key=lambda worker: blake3(b"%d %b" % (worker, key)).digest()), attempts)
