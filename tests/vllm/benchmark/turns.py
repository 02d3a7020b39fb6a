"""Send the same turns to each frontend, one request at a time and in shuffled order, and time them."""

import contextlib
import itertools
import json
import random
import select
import time
from typing import NamedTuple

from dynamo_graphtok.local.comparison import CHAT, ask, begin
from dynamo_graphtok.local.models import Script

DECODING = 32  # sequences in the background
_BRANCH_TURNS = 8  # then a conversation goes back to its start, which keeps its length steady
_SETTLE_SECONDS = 0.03  # a server frees a request after it has answered
_LOAD_SEED, _SCRIPTED_STEP_SECONDS = 1, 0.01
# Qwen3's template rewrites the turns since the last query when another comes. This keeps the start unchanged.
_QUERY = b',{"role":"user","content":"Go on."}'
_marks = (b"%06d" % number for number in itertools.count())


class Sample(NamedTuple):
    first_token_ms: float
    cpu_ms: float
    tokens: int
    new_tokens: int  # those that the engine had not cached


def measure(contender, body):
    """Time a streamed request for one token. A chunk with only the role can come before the engine runs."""
    cpu, start = contender.cpu_seconds(), time.perf_counter()
    with contextlib.closing(begin(contender.port, CHAT, body)) as connection:
        response = connection.getresponse()
        assert response.status == 200, response.read()
        timed = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    chunks = [(at, json.loads(line.removeprefix(b"data: "))) for at, line in timed]
    assert all("choices" in chunk for _, chunk in chunks), chunks[-1]
    end = next(at for at, chunk in chunks if any(each.get("finish_reason") for each in chunk["choices"]))
    time.sleep(_SETTLE_SECONDS)
    usage = chunks[-1][1]["usage"]
    tokens, cached = usage["prompt_tokens"], (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Sample(
        1000 * (end - start), 1000 * (contender.cpu_seconds() - cpu), tokens, tokens - (cached or 0)
    )


class Conversations:
    """Agent conversations of about `tokens`. Marks in messages make equal turns new to the engine."""

    def __init__(self, material, tokens):
        self._envelope, self._rng = material.envelopes["chat"], random.Random(0)
        totals, turns = material.tokens_before, material.turns["chat"]
        self._turns = itertools.cycle(turns)
        sizes = itertools.cycle(after - before for before, after in itertools.pairwise(totals))
        room = tokens - material.opening_tokens - totals[-1] / len(turns) * (_BRANCH_TURNS / 2 + 1)
        self._start, self._mark = [], next(_marks)
        while (room := room - next(sizes)) > 0:
            self._start.append(next(self._turns))

    def warm_up(self, contenders):
        for contender in contenders.values():
            measure(contender, self._body(self._mark))

    def new(self, contenders, count, load):
        """Measure `count` conversations for each, of which the engine has at most the system prompt."""
        rounds = []
        for _ in range(count):
            with load():
                rounds.append(
                    self._round(contenders, {name: self._body(next(_marks)) for name in contenders})
                )
        return rounds

    def cached(self, contenders, count, load):
        """Measure `count` next turns for each. All share the start, and add turns under their marks."""
        rounds = []
        while len(rounds) < count:
            marks, added, branch = {name: next(_marks) for name in contenders}, [], []
            with load():  # anew each time, or its sequences would grow until they filled the engine's cache
                for _ in range(min(_BRANCH_TURNS, count - len(rounds)) + 1):
                    added.append(next(self._turns))
                    bodies = {name: self._body(self._mark, added, marks[name]) for name in contenders}
                    branch.append(self._round(contenders, bodies))
            rounds += branch[1:]  # the first is a rewind
        return rounds

    def _round(self, contenders, bodies):
        order = self._rng.sample(list(contenders), len(contenders))
        return {name: measure(contenders[name], bodies[name]) for name in order}

    def _body(self, mark, added=(), added_mark=b""):
        turns = [*map(mark.join, self._start), _QUERY, *map(added_mark.join, added)]
        return b"".join(self._envelope.fill(mark, 1, b"".join(turns)))


@contextlib.contextmanager
def decoding(stack, model):
    """Keep sequences with prompts of 2,000 tokens decoding. Closing their connections aborts them."""
    if stack.scripted:
        stack.scripted.play(Script(chunk_delay=_SCRIPTED_STEP_SECONDS), seed=_LOAD_SEED)

    def body(number, tokens):
        messages = [{"role": "user", "content": f"{number}" + " word" * 2000}]
        seed = {"seed": _LOAD_SEED} if stack.scripted else {}  # on a GPU, a seed would slow the sampler
        return {"model": model, "messages": messages, "max_tokens": tokens, "ignore_eos": True, **seed}

    with contextlib.ExitStack() as cleanup:
        connections = [begin(stack.load_port, CHAT, body(number, 100_000)) for number in range(DECODING)]
        for connection in connections:
            cleanup.callback(connection.close)
        assert ask(stack.load_port, CHAT, body(DECODING, 20)).status == 200  # it waits for their prefills
        yield
        answered, _, _ = select.select([connection.sock for connection in connections], [], [], 0)
        assert not answered, "the background sequences ended early"
    time.sleep(0.5)
