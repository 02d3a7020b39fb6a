"""Fuzz the request splitter, outside CI: `python -m tests.frontend.prompt.fuzz -max_total_time=300 [CORPUS]`.

Needs `pip install atheris`. An input picks an API and splices pieces of JSON into a body whose last turn is
known. The prompt must equal that of a plain parse and a full render, or else the request must not be served.
Atheris leaks the results of numpy's comparisons, so run it for five minutes at a time, with a CORPUS folder.
"""

import asyncio
import contextlib
import json
import random
import sys

import atheris

with atheris.instrument_imports(include=["dynamo_graphtok.frontend"]):
    from dynamo_graphtok.frontend.prompt import excerpt
    from dynamo_graphtok.frontend.prompt import turn as turns
    from dynamo_graphtok.frontend.prompt.history import History
    from dynamo_graphtok.frontend.prompt.turn import RenderOptions, Turn, plain_prompt

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.frontend.apis.base import UNREADABLE
from dynamo_graphtok.frontend.compat.switches import Switches
from tests.chat.rendering.cases import evolving, template_of
from tests.frontend.prompt.test_turn import APIS, LAYOUTS, compiled

excerpt._SEARCH_FROM_BYTES, turns.SHORTEST_KEPT = 200, 0
TEMPLATE = compiled(template_of("qwen3"))
PIECES = [
    *(bytes([byte]) for byte in b'{}[],:"\\ \n0\xff'),
    *(
        b'},{"role":',
        b'"messages":[',
        b'"input":[',
        b'],"metadata":[',
        b'"cache_salt":"s",',
        b"\\ud800",
        b"null",
    ),
    *(b'{"role":"user","content":"x"},', b',"other":[{},{"role":"user","content":"y"}]', b'"model":"n",'),
]
CONVERSATIONS = [list(evolving(seed, 12))[-1] for seed in range(4)]
BODIES = [
    (api, json.dumps({"model": "m", **write(messages, random.Random(0))}, **layout).encode())
    for api, write in APIS
    for messages, layout in zip(CONVERSATIONS, LAYOUTS * 2, strict=False)
]
LOOP = asyncio.new_event_loop()
NOT_SERVED = (HandOver, Refusal, *UNREADABLE)


class TextForIds:
    """Stands for the tokenizer, which has tests of its own."""

    trusts_spans, cuts = True, None

    async def encode_spans_async(self, spans, **_):
        return spans.text(), None, None


def served(api, body, history):
    try:
        turn = Turn(api, body, (), history, Switches())
        turn.read_messages()
        return LOOP.run_until_complete(turn.tokenize(TEMPLATE, TextForIds(), RenderOptions({}))).ids
    except NOT_SERVED:
        return None


def check(data):
    if not data:
        return
    (api, body), history = BODIES[data[0] % len(BODIES)], History(1 << 20, 0)
    if data[0] & 128:
        served(api, body, history)
    for high, low, piece, cut in zip(*[iter(data[1:25])] * 4, strict=False):
        place = (high << 8 | low) % len(body)
        if cut & 128:  # at the next edge of a value
            place = max(body.find(b'"}:,'[cut >> 5 & 3], place), 0) + (cut >> 4 & 1)
        body = body[:place] + PIECES[piece % len(PIECES)] + body[place + (cut & 3) :]
    if (prompt := served(api, body, history)) is not None:
        # Invalid UTF-8 in a string that the template leaves out does not reach the prompt.
        with contextlib.suppress(UnicodeDecodeError):
            assert prompt == plain_prompt(api, Switches(), TEMPLATE, RenderOptions({}), body), body
        assert served(api, body, history) == prompt, body


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
