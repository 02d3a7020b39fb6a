"""Refuse a request whose choices, prompts or settings would multiply it beyond bounds.

Dynamo's bindings convert a worker's request value by value, in one call. No other request moves meanwhile,
and a value then takes about a hundred bytes.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from dynamo_graphtok.chat.outcomes import Refusal

from ..apis.settings import Settings
from ..handover.stock_request import StockRequest
from .aside import MOST_OBJECTS, MOST_VALUES
from .turn import TokenizedPrompt

MOST_BYTES = 128 << 20
_BYTES_PER_ID = 8  # in JSON
_encode = msgspec.json.Encoder().encode


def check_multiples(
    settings: Settings,
    prompts: Sequence[TokenizedPrompt],
    request: dict[str, Any],
    through_stock: StockRequest | None,
    echoed_bytes: int = 0,
) -> None:
    """Raise `Refusal` if the requests to workers, or what the reply repeats of the prompts, are too large."""
    choices, tokens = settings.n or 1, [prompt.tokens for prompt in prompts]
    sent, written = len(prompts) * (choices if through_stock else 1), _encode(request)
    if (values := written.count(b",")) > MOST_OBJECTS or values * sent > MOST_VALUES:
        raise Refusal(
            413,
            f"The request's settings and grammar hold over {MOST_OBJECTS:,} values, "
            f"or over {MOST_VALUES:,} for all of its prompts and choices.",
        )
    if through_stock and sent > 1:
        written = _encode(through_stock.fields)
    if choices * sent > 1:
        check_bytes(sent * len(written) + choices * (_BYTES_PER_ID * sum(tokens) + echoed_bytes))
    if choices * sum(tokens) * settings.scores_per_token > MOST_VALUES:
        raise Refusal(413, f"The request asks for over {MOST_VALUES:,} logprobs of its prompts' tokens.")


def check_bytes(size: int) -> None:
    if size > MOST_BYTES:
        raise Refusal(
            413,
            f"The request's prompts, as text and as ids and once for each choice, "
            f"take over {MOST_BYTES >> 20} MiB.",
        )
