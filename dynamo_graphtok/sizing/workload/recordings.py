"""Replay the conversations of a request file, turn by turn or as they were recorded."""

import itertools
import math
import random
from pathlib import Path
from typing import NamedTuple

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.inputs.requests import ChatBody, read_placed_requests

from .apis import APIS, REPLY_LIMIT, SESSION, Envelope, Json
from .distributions import MEDIAN_OUTPUT_TOKENS
from .traffic import COLD_START, NEXT_TURN, AgentRequest, Traffic, new_session, pick_evenly


class Recording(NamedTuple):
    envelope: Envelope  # with the messages before the assistant's first
    turns: bytes
    stops: list[int]  # where in `turns` each of the conversation's requests ends
    reply_tokens: int


Recordings = dict[str, list[Recording]]  # by API


def read(path: Path, traffic: Traffic) -> Recordings:
    """Read a request file, and encode each of its conversations in each of the traffic's APIs."""
    recordings: Recordings = {api: [] for api in traffic.apis}
    for (place, body), api in itertools.product(read_placed_requests(path), recordings):
        try:
            recordings[api].append(_encode(body, api, traffic))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{place}: the request cannot be converted to {api}: {error!r}") from None
    return recordings


def _encode(body: ChatBody, api: str, traffic: Traffic) -> Recording:
    messages, roles = list(body["messages"]), [message["role"] for message in body["messages"]]
    task = roles.index("user") if "user" in roles else 0
    starts = [index for index, role in enumerate(roles) if role == "assistant" and index > task]
    if not traffic.as_recorded:
        messages[task] = _with_session(messages[task])
        if starts and starts[-1] == len(messages) - 1:  # the recorded reply to the last request
            del messages[starts.pop()]
    edges = [*starts, len(messages)]
    turns = [APIS[api].encode_turn(messages[start:end]) for start, end in itertools.pairwise(edges)]
    stops = [0, *itertools.accumulate(map(len, turns))]

    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    if api == "chat":  # keep the recorded fields and their order
        fields = {**body, "model": traffic.model, "messages": messages[: edges[0]], limit: REPLY_LIMIT}
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
    else:
        fields = APIS[api].body(traffic.model, messages[: edges[0]], body.get("tools") or [])
    return Recording(
        Envelope.around(api, fields | traffic.extra_body),
        b"".join(turns),
        stops[-1:] if traffic.as_recorded else stops,
        traffic.output_tokens or body.get(limit) or MEDIAN_OUTPUT_TOKENS,
    )


def _with_session(message: Json) -> Json:
    """Start a message with the session's id, which makes the whole prompt new to a prefix cache."""
    content = message.get("content")
    if isinstance(content, list):
        return {**message, "content": [{"type": "text", "text": SESSION}, *content]}
    return {**message, "content": f"{SESSION} {content or ''}"}


class RecordedConversations:
    """Each live conversation walks a recording's turns as a session of its own, then takes the next one."""

    def __init__(self, traffic: Traffic, recordings: Recordings, order: range, rng: random.Random) -> None:
        self._recordings, self._apis, self._rng = recordings, traffic.apis, rng
        self._order = itertools.count(order.start, order.step)
        self._steps = [len(recording.stops) for recording in recordings[self._apis[0]]]
        self._steps_so_far = list(itertools.accumulate(self._steps))
        self._live: dict[int, tuple[int, int, bytes]] = {}  # the recording, its step and the session

    def current(self, slot: int) -> AgentRequest:
        if slot not in self._live:
            self._join_midway(slot)
        return self._request(slot, COLD_START)

    def advance(self, slot: int, cold_share: float, mean_reply: bool = False) -> AgentRequest:
        """Recordings have their own replies and cold steps, so only a `cold_share` of 1 changes them."""
        if cold_share == 1 or slot not in self._live:
            self._join_midway(slot)
        if cold_share == 1:
            return self._request(slot, COLD_START)
        number, step, session = self._live[slot]
        if step + 1 < self._steps[number]:
            self._live[slot] = (number, step + 1, session)
            return self._request(slot, NEXT_TURN)
        self._live[slot] = (next(self._order) % len(self._steps), 0, new_session(self._rng))
        return self._request(slot, COLD_START)

    def _join_midway(self, slot: int) -> None:
        """Pick any step of any recording, since each is live for as long as it has turns."""
        (number,) = self._rng.choices(range(len(self._steps)), cum_weights=self._steps_so_far)
        self._live[slot] = (number, self._rng.randrange(self._steps[number]), new_session(self._rng))

    def _request(self, slot: int, kind: str) -> AgentRequest:
        (number, step, session), api = self._live[slot], pick_evenly(self._apis, slot, math.sqrt(3))
        recording = self._recordings[api][number]
        turns = memoryview(recording.turns)[: recording.stops[step]]
        pieces = recording.envelope.fill(session, recording.reply_tokens, turns)
        return AgentRequest(slot, kind, api, session, pieces)
