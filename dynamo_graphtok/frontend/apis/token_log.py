"""What a worker says of a reply besides its text: the ids, their logprobs, and the engine's own data."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import orjson
from msgspec import Raw, json

from dynamo_graphtok.tokenizer.decoding import Decoder

from .settings import Settings

_IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_VALUES_PER_SCORE, _IDS_PER_VALUE = 20, 100  # by the time that each takes to write
_REPORTED_WITHOUT_A_LOG = {"stop_reason"}


class ScoredToken(NamedTuple):
    token: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    candidates: list[tuple[int, float]]  # the tokens that the worker scored at this place, likeliest first


def _finite(logprob: float | None) -> float:
    return _IMPOSSIBLE if logprob is None or not logprob > _IMPOSSIBLE else logprob


def _ranked(candidates: Iterable[tuple[int, float | None]]) -> list[tuple[int, float]]:
    return sorted([(token, _finite(logprob)) for token, logprob in candidates], key=lambda pair: -pair[1])


class TokenLog:
    """Keeps them for one reply, whose request has asked for some. Each `take` returns only what is new.

    Attributes:
        prompt: The prompt's ids.
        engine_data: What the engine attached to the reply, such as the prompt's logprobs.
        routing: The fields of `nvext` that only stock's router knows, if it carried the request.
    """

    def __init__(self, settings: Settings, decoder: Decoder, prompt: bytes) -> None:
        self._decoder, self._names_by_id = decoder, settings.return_tokens_as_token_ids
        # With `logprob_token_ids`, the client has chosen the candidates itself.
        self._top = None if settings.logprob_token_ids else settings.top_logprobs or 0
        self.prompt = np.frombuffer(prompt, "<u4")
        self.has_logprobs = bool(settings.logprobs)
        self._scores_prompt = settings.prompt_logprobs is not None
        self.engine_data: dict[str, Any] = {}
        self.routing: dict[str, Any] = {}
        self._ids: list[int] = []
        self._scored: list[ScoredToken] = []
        self._ids_taken, self._scored_taken = Counter[str](), 0

    @staticmethod
    def is_needed(settings: Settings) -> bool:
        nvext = settings.nvext
        return bool(
            settings.logprobs
            or settings.return_token_ids
            or settings.prompt_logprobs is not None
            or (nvext and (nvext.annotations or {*settings.extra_fields} - _REPORTED_WITHOUT_A_LOG))
        )

    @property
    def is_complete(self) -> bool:
        """Whether the reply may be cancelled. Engines send the prompt's logprobs only at its end."""
        return not self._scores_prompt or "prompt_logprobs" in self.engine_data

    @property
    def unwritten(self) -> int:
        """About how many values the reply's end may have to list."""
        scores = (len(self._scored) + len(self.prompt) * self._scores_prompt) * _VALUES_PER_SCORE
        return scores + len(self.prompt) // _IDS_PER_VALUE

    def add(self, chunk: dict[str, Any]) -> None:
        """Take in a worker's chunk. One from stock names its `scored_ids`, since those can lag behind."""
        self._ids += chunk["token_ids"]
        if logprobs := chunk.get("log_probs"):
            ids, tops = chunk.get("scored_ids") or chunk["token_ids"], chunk.get("top_logprobs") or repeat(())
            self._scored += [
                ScoredToken(token, _finite(logprob), _ranked((c["token_id"], c["logprob"]) for c in top))
                for token, logprob, top in zip(ids, logprobs, tops, strict=False)
            ]
        self.engine_data |= chunk.get("engine_data") or {}
        self.routing |= chunk.get("routing") or {}

    def take_ids(self, count: int, field: str) -> list[int]:
        """Return those of the reply's first `count` ids that this field of the response has not had."""
        ids = self._ids[self._ids_taken[field] : count]
        self._ids_taken[field] += len(ids)
        return ids

    def take_scored(self, count: int) -> list[ScoredToken]:
        """As `take_ids`, for the tokens with their logprobs."""
        scored = self._scored[self._scored_taken : count]
        self._scored_taken += len(scored)
        return scored

    def scored_prompt(self) -> Iterator[ScoredToken]:
        """Yield the prompt's tokens, once the reply has ended."""
        places = self.engine_data.get("prompt_logprobs")
        if type(places) is Raw:  # from stock, and perhaps too long to parse at once
            places = map(json.decode, json.decode(places, type=list[Raw]))
        for token, place in zip(self.prompt.tolist(), places or repeat(None), strict=False):
            candidates = _ranked((int(key), entry["logprob"]) for key, entry in (place or {}).items())
            yield ScoredToken(token, dict(candidates).get(token), candidates)

    def prompt_text(self) -> str:
        return self._decoder.decode(self.prompt, skip_special_tokens=False)

    def piece(self, token: int) -> bytes:
        return self._decoder.piece(token)

    def name(self, token: int) -> str:
        return f"token_id:{token}" if self._names_by_id else self.piece(token).decode(errors="replace")

    def likeliest(self, scored: ScoredToken) -> list[tuple[int, float]]:
        """Return as many of a place's candidates as the client asked for."""
        return scored.candidates[: self._top]

    def entry(self, scored: ScoredToken, **more: int) -> orjson.Fragment:
        """Return a token's logprobs as chat completions and Responses list them.

        It is JSON at once: as objects, those of a long reply would keep the garbage collector busy.
        """
        top = [self._entry(*candidate) for candidate in self.likeliest(scored)]
        own = self._entry(scored.token, scored.logprob)
        return orjson.Fragment(orjson.dumps({**own, "top_logprobs": top, **more}))

    def _entry(self, token: int, logprob: float | None) -> dict[str, Any]:
        return {"token": self.name(token), "logprob": logprob, "bytes": [*self.piece(token)]}
