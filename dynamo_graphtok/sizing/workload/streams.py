"""Turn the traffic flags into a stream of requests: prepared once, then opened by each Locust process."""

import argparse
import heapq
import math
import random
from collections.abc import Callable, Container, Iterator
from pathlib import Path

from dynamo_graphtok.errors import InputError

from ..options import MAX_CONVERSATIONS
from . import corpus, recordings
from .conversations import GeneratedConversations
from .distributions import COLD_SHARE, STEP_SECONDS, TRACELAB, spread
from .traffic import AgentRequest, RequestSource, Traffic

Prepared = corpus.Material | recordings.Recordings
Addressed = tuple[int, AgentRequest]  # with the number of the URL that gets it
_MIN_CONVERSATIONS = 16
_GAPS = spread(TRACELAB["step_seconds"], 2000).tolist()
_TRIES_TO_FIND_IDLE = 256


def typical_tokens(context: int | str) -> int:
    return context if isinstance(context, int) else TRACELAB["context_tokens"]["0.5"]


def live_conversations(traffic: Traffic, rate: float) -> int:
    """Return how many conversations are live: the given number, or as many as agents keep at `rate`."""
    implied = min(max(_MIN_CONVERSATIONS, round(rate * STEP_SECONDS)), MAX_CONVERSATIONS)
    return traffic.conversations or implied


def from_flags(flags: argparse.Namespace, context: int | str, api: str) -> Traffic:
    """Check the traffic flags and collect them. Raises `InputError` if they contradict each other."""
    if not flags.model:
        raise InputError("name the served model with --model")
    if flags.as_recorded and not flags.requests:
        raise InputError("--as-recorded needs --requests")
    if flags.transcripts and (flags.requests or flags.no_tools):
        raise InputError("--transcripts cannot be combined with --requests or --no-tools")
    if {"messages", "input", "stream"} & set(flags.extra_body or {}):
        raise InputError("--extra-body cannot set messages, input or stream")
    return Traffic(
        model=flags.model,
        tokenizer=flags.tokenizer or flags.model,
        context_tokens=context,
        conversations=flags.conversations,
        max_context_tokens=flags.max_context_tokens,
        cold_share=COLD_SHARE if flags.cold_share is None else flags.cold_share,
        output_tokens=flags.output_tokens,
        tools=not flags.no_tools,
        affinity=flags.affinity,
        requests=flags.requests,
        as_recorded=flags.as_recorded,
        corpus=flags.corpus,
        extra_body=flags.extra_body or {},
        seed=flags.seed,
        api=api,
        transcripts=flags.transcripts,
    )


def prepare(traffic: Traffic) -> Prepared:
    """Do the slow work that all generator processes share: read the text, count it and encode it."""
    if traffic.requests:
        return recordings.read(Path(traffic.requests), traffic)
    if isinstance(traffic.context_tokens, int):
        return corpus.build(traffic, traffic.context_tokens)
    return corpus.build(traffic, min(typical_tokens(traffic.context_tokens), traffic.max_context_tokens))


class RequestStream:
    """One process's share of the conversations. It picks the one that moves next, and the URL that gets it.

    After each step a conversation waits a gap drawn from TraceLab's, on a clock that only orders the steps.
    With the rate times the mean gap of them live, that clock keeps pace with real time.
    """

    def __init__(
        self,
        traffic: Traffic,
        prepared: Prepared,
        replicas: int,
        salt: int,
        shard: int = 0,
        shards: int = 1,
    ) -> None:
        """Another `salt` gives text that the server has not seen, even with the same seed."""
        self._traffic, self._replicas = traffic, replicas
        self._rng = rng = random.Random(f"{traffic.seed} {salt} {shard}")
        self._slots = range(shard, shard, shards)
        if isinstance(prepared, corpus.Material):
            self._source: RequestSource = GeneratedConversations(traffic, prepared, rng)
        else:
            self._source = recordings.RecordedConversations(traffic, prepared, self._slots, rng)
        self._clock, self._sent = 0.0, 0
        self._due: list[tuple[float, int]] = []  # a heap of each conversation's next step
        self._last_step: dict[int, float] = {}
        self._seen: set[int] = set()
        self.resize(traffic.conversations or _MIN_CONVERSATIONS)

    def resize(self, conversations: int) -> int:
        """Set how many are live in all processes together, and count those of this share not yet sent."""
        old, step = self._slots, self._slots.step
        self._slots = range(old.start, max(conversations, self._replicas, step), step)
        self._due = [entry for entry in self._due if entry[1] in self._slots]
        # At any moment, a conversation is more likely to be inside a long gap than a short one.
        added = self._slots[len(old) :]
        for slot, gap in zip(added, self._rng.choices(_GAPS, _GAPS, k=len(added)), strict=True):
            self._last_step[slot] = self._clock - gap * self._rng.random()
            self._due.append((self._last_step[slot] + gap, slot))
        heapq.heapify(self._due)
        return sum(slot not in self._seen for slot in self._slots)

    def openings(
        self, again: bool = False, affordable: Callable[[], float] = lambda: math.inf
    ) -> Iterator[Addressed]:
        """Yield each unsent conversation, or all of them `again`, in the order of their last steps.

        If more are left than are `affordable`, the longest idle are skipped: a cache would evict those first.
        """
        slots = [slot for slot in self._slots if again or slot not in self._seen]
        for done, slot in enumerate(sorted(slots, key=self._last_step.__getitem__)):
            if len(slots) - done <= affordable():
                yield self._addressed(self._source.current(slot))

    def next(
        self, cold_share: float | None = None, busy: Container[int] = (), mean_reply: bool = False
    ) -> Addressed:
        """Return the next step, passing over the `busy` conversations, which still wait for an answer."""
        for _ in range(_TRIES_TO_FIND_IDLE):
            self._clock, slot = self._due[0]
            heapq.heapreplace(self._due, (self._clock + self._rng.choice(_GAPS), slot))
            if slot not in busy:
                break
        self._last_step[slot] = self._clock
        share = self._traffic.cold_share if cold_share is None else cold_share
        return self._addressed(self._source.advance(slot, share, mean_reply))

    def _addressed(self, request: AgentRequest) -> Addressed:
        self._seen.add(request.conversation)
        self._sent += 1
        sticky = self._traffic.affinity == "sticky"
        return (request.conversation if sticky else self._sent) % self._replicas, request
