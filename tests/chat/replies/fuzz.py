"""Fuzz the reply parsers, outside CI: `python -m tests.chat.replies.fuzz -max_total_time=600 [CORPUS]`.

Needs `pip install atheris`. An input picks a family and a request, and then splices text with pieces of that
family's markup. No input may raise, depend on its cuts, lose a word, or give a whole call that is not JSON.
Some pieces are long, so that calls stream.
"""

import json
import re
import sys

import atheris

with atheris.instrument_imports(include=["dynamo_graphtok.chat.replies"]):
    from dynamo_graphtok.chat.replies import StopConditions
    from dynamo_graphtok.chat.replies.output import LONG_ARGUMENTS

from tests.chat.replies.cases import TOOLS
from tests.chat.replies.writers import FAMILIES, byte_format, fold

WORD = "Ƕ"  # a letter that no markup or escape has
ARGUMENTS = {"path": WORD, "line": 3, "tags": [WORD], "options": {"a": None}}
NAMED = {"type": "function", "function": {"name": "edit"}}
REQUESTS = [{}, {}, {}, {"tool_choice": "none"}, {"stops": StopConditions(["ab", "\n\n<"])}]
REQUESTS += [{"continued": "So"}, {"template_arguments": {"force_nonempty_content": True}}]
REQUESTS += [{"guided_json": True, "tool_choice": choice} for choice in ("auto", "required", NAMED)]


def pieces(family):
    """A whole reply, its parts, and each of its tags and words."""
    call = family.write_calls([("edit", ARGUMENTS)])
    reply = family.write(WORD, WORD, [("edit", ARGUMENTS), ("now", {})])
    parts = re.findall(r"<[^<>]*>|\[/?[A-Z_]+\]|\w+|.", reply, re.DOTALL)
    long = "x" * LONG_ARGUMENTS
    wholes = {reply, call, call.replace(WORD, WORD + long, 1), *call.split(WORD), *family.think}
    return sorted({*wholes, *parts, "`", "\\", "'", long, f'["{long}"]'})


SUBJECTS = [(family, pieces(family)) for family in FAMILIES.values()]


def check(data):
    if len(data) < 3:
        return
    family, markup = SUBJECTS[data[0] % len(SUBJECTS)]
    request = {"tools": TOOLS, "template_arguments": family.arguments, **REQUESTS[data[1] % len(REQUESTS)]}
    text = "".join(chr(byte) if byte < 128 else markup[byte % len(markup)] for byte in data[3:])
    ids, results = list(text.encode()), []
    for step in (len(ids) + 1, data[2] % 16 + 1):
        reader = byte_format(family.calls, family.reasoning).start(**request)
        reply = fold(reader, [ids[at : at + step] for at in range(0, len(ids), step)], data[2] > 127, str)
        results.append((reply, reader.reasoning_tokens, reader.token_count, reader.stop_reason))
    assert results[0] == results[1], (text, results)
    if family.think[1].startswith(("<|end", "<|eom")):  # headers are markup, whatever they hold
        return
    calls = [(name, json.loads(arguments, object_pairs_hook=list)) for name, arguments in reply.calls]
    kept = reply.reasoning + reply.content + repr(calls) + repr(reply.broken)
    assert reader.stopped or kept.count(WORD) >= text.count(WORD), (text, reply)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
