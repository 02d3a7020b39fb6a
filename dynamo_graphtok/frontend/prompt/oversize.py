"""Refuse a prompt that is far beyond the model's context, from the ids of its start alone."""

from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.spans import Section, Spans

from ..compat.overflow import ContextOverflow

# The start's bytes for each token of the context. Text has about four a token, and a run of one letter eight.
_BYTES_PER_TOKEN = 12
_SMALLEST_START = 512 << 10  # a shorter prompt is soon encoded, and then its error has the exact count
_MARGIN = 1.25  # what follows the start can change the last of its ids


async def check_start(spans: Spans, tokenizer: Tokenizer, limit: int | None) -> None:
    """Raise `ContextOverflow`, with an estimate of the whole prompt's tokens, if its start passes `limit`."""
    if not limit or spans.size < 2 * (size := max(_BYTES_PER_TOKEN * limit, _SMALLEST_START)):
        return
    source, parts, left = spans.source(), list[bytes](), size
    for section in spans.sections:
        end = section.boundary(source, left)
        parts += section.parts(source, 0, end)
        left -= end
    start = Spans(b"", [Section.of(spans.join(parts))], marked=spans.marked)
    if (tokens := (await tokenizer.encode_spans_async(start)).encoded.tokens) > _MARGIN * limit:
        raise ContextOverflow(limit, tokens * spans.size // size)
