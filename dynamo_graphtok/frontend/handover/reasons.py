"""Every reason for which a request involves stock Dynamo, and the way that it then takes.

A reason is the value of the `x-graphtok-handover` header, and the label of `graphtok_handovers_total`.
"""

import enum
from typing import NamedTuple

from ..apis.settings import Settings
from ..compat.switches import Switches


class Way(enum.Enum):
    ROUTED = "Routed by stock"  # stock only carries the ids: the prompt and the reply are made here
    NOT_OURS = "Not ours"  # stock gets the client's request, and the client gets stock's reply


class Reason(NamedTuple):
    way: Way
    needs_messages: bool = False  # whether stock reads the conversation, though it is given the ids


# Where several reasons for routing by stock apply, the first of them is named.
REASONS = {
    "media": Reason(Way.ROUTED, needs_messages=True),
    "nvext": Reason(Way.ROUTED, needs_messages=True),
    "request_trace": Reason(Way.ROUTED),
    "nvext_extra_fields": Reason(Way.ROUTED),
    "prompt_logprobs": Reason(Way.ROUTED),
    "session_affinity": Reason(Way.ROUTED),
    "structural_tag": Reason(Way.ROUTED),
    "worker": Reason(Way.NOT_OURS),
    "tokenizer": Reason(Way.NOT_OURS),
    "template": Reason(Way.NOT_OURS),
    "parser": Reason(Way.NOT_OURS),
    "route": Reason(Way.NOT_OURS),
}
_ROUTERS_FIELDS = {"worker_id", "timing"}  # the routed engine tells neither
# The bindings make objects of a chunk's values in one call, during which no other request moves.
_MOST_PROMPT_LOGPROBS = 50_000


def routing_reason(
    settings: Settings, switches: Switches, longest_prompt: int, *, has_media: bool, has_session: bool
) -> str | None:
    """Return why only stock can route a request, if Dynamo's Python bindings cannot."""
    if has_media or settings.mm_processor_kwargs is not None or settings.media_io_kwargs is not None:
        return "media"
    nvext = settings.nvext
    if nvext and (nvext.is_query or (nvext.agent_hints and nvext.agent_hints.speculative_prefill)):
        return "nvext"
    if switches.records_requests:
        return "request_trace"
    if nvext and not _ROUTERS_FIELDS.isdisjoint(settings.extra_fields):
        return "nvext_extra_fields"
    if longest_prompt * settings.scores_per_token > _MOST_PROMPT_LOGPROBS:
        return "prompt_logprobs"
    return "session_affinity" if has_session and switches.session_affinity else None
