"""Completions as the client gets them: a stream of chunks, or one whole reply."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dynamo_graphtok.chat.replies import Run

from ...compat.switches import Switches
from ..base import Reply
from ..choices import ChoicesWriter
from ..settings import Settings
from ..token_log import ScoredToken, TokenLog

_Characters = codecs.getincrementaldecoder("utf-8")


@dataclass(slots=True)
class _Progress:
    """How far one choice has been written."""

    unsent: list[str]
    has_begun: bool = False
    offset: int = 0  # of the next token, in characters
    characters: codecs.IncrementalDecoder = field(default_factory=lambda: _Characters("replace"))


class CompletionWriter(ChoicesWriter):
    """The `ReplyWriter` of completions.

    Args:
        echoes: The text of each prompt, which then leads its choices, or nothing.
        only_echoes: Whether to leave out the one token that the worker had to make for `max_tokens: 0`.
        lists_prompt_logprobs: Whether a choice has vLLM's `prompt_logprobs`.
    """

    id_prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        settings: Settings,
        replies: Sequence[Reply],
        switches: Switches,
        echoes: Sequence[str],
        *,
        only_echoes: bool,
        lists_prompt_logprobs: bool,
    ) -> None:
        super().__init__(settings, replies, switches)
        self._scores_echo = bool(echoes and settings.logprobs)
        self._only_echoes, self._lists_prompt_logprobs = only_echoes, lists_prompt_logprobs
        self._progress = [
            _Progress([echoes[index // self._per_prompt]] if echoes else []) for index in range(len(replies))
        ]

    def write(self, runs: list[Run], choice: int = 0) -> bytes:
        if self._scores_echo or self._only_echoes:  # the prompt's logprobs lead, but workers send them last
            self._progress[choice].unsent += self._texts(runs)
            return b""
        return self._chunk(choice, self._choice(runs, choice, None))

    def keep_alive(self) -> bytes:
        return self._chunk(0, {"index": 0, "text": "", "logprobs": None, "finish_reason": None})

    def _last_events(self, runs: list[Run], choice: int) -> bytes:
        return self._chunk(choice, self._whole_choice(runs, choice))

    def _whole_choice(self, runs: list[Run], choice: int) -> dict[str, Any]:
        reply = self._replies[choice]
        fields = self._choice(runs, choice, "length" if self._only_echoes else reply.finish_reason)
        if self._lists_prompt_logprobs and reply.log:
            fields["prompt_logprobs"] = reply.log.engine_data.get("prompt_logprobs")
        return fields

    def _texts(self, runs: list[Run]) -> list[str]:
        return [] if self._only_echoes else [text for _, text in runs]

    def _choice(self, runs: list[Run], index: int, finish_reason: str | None) -> dict[str, Any]:
        reply, progress = self._replies[index], self._progress[index]
        text, progress.unsent = "".join(progress.unsent + self._texts(runs)), []
        choice = {"index": index, "text": text, "logprobs": None, "finish_reason": finish_reason}
        if log := reply.log:
            count = 0 if self._only_echoes else reply.reader.token_count
            if log.has_logprobs:
                echoed = log.scored_prompt() if self._scores_echo else ()
                choice["logprobs"] = _logprobs(log, [*echoed, *log.take_scored(count)], progress)
            if self._returns_ids:
                choice["token_ids"] = log.take_ids(count, "token_ids")
                if not progress.has_begun:
                    choice["prompt_token_ids"] = log.prompt
        progress.has_begun = True
        return choice

    def _usage(self) -> dict[str, Any]:
        usage = super()._usage()
        nothing = {"completion_tokens": 0, "total_tokens": usage["prompt_tokens"]}
        return usage | nothing if self._only_echoes else usage


def _logprobs(log: TokenLog, scored: list[ScoredToken], progress: _Progress) -> dict[str, list[Any]]:
    offsets = []
    for each in scored:
        offsets.append(progress.offset)
        progress.offset += len(progress.characters.decode(log.piece(each.token)))
    return {
        "tokens": [log.name(each.token) for each in scored],
        "token_logprobs": [each.logprob for each in scored],
        "top_logprobs": [None if each.logprob is None else _by_name(log, each) for each in scored],
        "text_offset": offsets,
    }


def _by_name(log: TokenLog, scored: ScoredToken) -> dict[str, float | None]:
    """The token itself is always listed. Where parts of characters share a name, the likeliest has it."""
    named: dict[str, float | None] = {}
    for token, logprob in (*log.likeliest(scored), (scored.token, scored.logprob)):
        named.setdefault(log.name(token), logprob)
    return named
