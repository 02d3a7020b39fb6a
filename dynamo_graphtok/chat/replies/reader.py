"""Read a model's reply: token ids in; reasoning, content and tool calls out. Nothing here waits."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from dynamo_graphtok.tokenizer.decoding import Decoder

from . import formats
from .attempt import OfferedTools
from .channels import CHANNEL_FORMATS, ChannelParser
from .json_calls import GuidedFormat
from .output import CALLS, CONTENT, Call, CallState, Output, Run, joined_calls
from .parser import Expected, Grammar, ReplyParser
from .reasoning import REASONING_FORMATS, ReasoningFormat
from .scanner import Scanner, Step
from .stops import StopConditions, StoppingDecoder

_NO_CALLS = formats.ToolFormat()
_NO_STOPS = StopConditions()
_grammar = functools.cache(Grammar)


class ReplyFormat:
    """How one model writes its replies. Build it once, and call `start` for each reply.

    Args:
        decoder: The model's decoder.
        tool_call_parser: Dynamo's name for the format of its tool calls, as on the worker's card.
        reasoning_parser: Dynamo's name for the format of its reasoning. See `supports`.

    Attributes:
        keeps_special_tokens: Whether `skip_special_tokens` is false by default, as it is on Dynamo.

    Example:
        >>> reader = ReplyFormat(decoder, "hermes", "qwen3").start()
        >>> reader.feed(tokenizer.encode("<think>Easy.</think>Yes.").tolist())
        >>> reader.finish()
        >>> reader.take()
        [('reasoning_content', 'Easy.'), ('content', 'Yes.')]
    """

    def __init__(
        self, decoder: Decoder, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        self._calls = formats.TOOL_FORMATS[tool_call_parser] if tool_call_parser else _NO_CALLS
        self._reasoning = REASONING_FORMATS[reasoning_parser] if reasoning_parser else None
        self._channels = CHANNEL_FORMATS.get(tool_call_parser) or CHANNEL_FORMATS.get(reasoning_parser)
        reasoning = self._reasoning or ReasoningFormat()
        self._framing = self._calls.framing or reasoning.framing
        tokens = reasoning.tokens + self._calls.tokens * bool(self._framing)
        if self._channels:
            tokens = self._channels.tokens
        self._decoders = decoder.showing(tokens), decoder.showing(tokens + self._calls.tokens)
        self.keeps_special_tokens = (
            tool_call_parser in formats.TOOLS_WITH_SPECIAL_TOKENS
            or reasoning_parser in formats.REASONING_WITH_SPECIAL_TOKENS
        )

    @staticmethod
    def supports(tool_call_parser: str | None, reasoning_parser: str | None) -> bool:
        """Tell whether replies in these formats, given by Dynamo's names, can be read here."""
        known_reasoning = not reasoning_parser or reasoning_parser in REASONING_FORMATS
        return known_reasoning and (not tool_call_parser or tool_call_parser in formats.TOOL_FORMATS)

    def start(
        self,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        template_arguments: Mapping[str, Any] | None = None,
        prompt_tail: str = "",
        stops: StopConditions | None = None,
        skip_special_tokens: bool | None = None,
        guided_json: bool = False,
        continued: str | None = None,
    ) -> "ReplyReader":
        """Begin to read one reply.

        Args:
            tools: The request's tools, as chat completions give them. They are read only when a call comes.
            tool_choice: As in chat completions. With "none", or with no tools, calls stay text.
            parallel_tool_calls: If false, only the first call is kept.
            template_arguments: What the template was given. Some models reason only when these say so.
                With `force_nonempty_content`, a reply of nothing but reasoning comes as content.
            prompt_tail: The last few dozen characters of the prompt, which may have opened the reasoning.
            stops: Where the reply ends.
            skip_special_tokens: The default is `not keeps_special_tokens`. Markup is never skipped.
            guided_json: Whether the worker must write plain JSON: the calls of a forced `tool_choice`,
                or else the content.
            continued: The text of the last message, if the reply continues it.
        """
        if skip_special_tokens is None:
            skip_special_tokens = not self.keeps_special_tokens
        may_call = bool(tools) and tool_choice != "none"
        is_forced = guided_json and may_call and tool_choice not in (None, "auto")
        named = tool_choice["function"]["name"] if isinstance(tool_choice, Mapping) and is_forced else None
        expected = Expected(
            OfferedTools(tools or ()),
            GuidedFormat(named) if is_forced else None,
            guided_json and not is_forced,
        )
        scanner, output, arguments = Scanner(), Output(), template_arguments or {}
        calls, reasoning = self._calls if may_call else _NO_CALLS, self._reasoning
        if self._channels:
            parser = ChannelParser(scanner, output, expected, self._channels)
            steps = parser.parse_messages(None if calls is _NO_CALLS else calls)
        else:
            in_reasoning = bool(reasoning and reasoning.is_open_after(prompt_tail, arguments, continued))
            steps = ReplyParser(scanner, output, expected).parse(
                _grammar(calls, reasoning, self._framing), in_reasoning, continues=continued is not None
            )
        output.is_settled = not (reasoning or self._channels)
        stream = self._decoders[may_call].stream(skip_special_tokens, after_text=True)
        return ReplyReader(
            StoppingDecoder(stream, stops or _NO_STOPS),
            scanner,
            steps,
            output,
            reasons=bool(reasoning and reasoning.is_enabled(arguments)),
            one_call=parallel_tool_calls is False,
            needs_content=not output.is_settled and arguments.get("force_nonempty_content") is True,
        )


class ReplyReader:
    """Decode and parse one reply as its ids arrive. The result does not depend on how they are chunked.

    Attributes:
        call_count: The calls that `take` has returned, or has begun to.
        has_broken_call: Whether one of them is `BROKEN`.
    """

    def __init__(
        self,
        decoder: StoppingDecoder,
        scanner: Scanner,
        steps: Step[None],
        output: Output,
        *,
        reasons: bool,
        one_call: bool,
        needs_content: bool,
    ) -> None:
        self._decoder = decoder
        self._scanner = scanner
        self._steps = steps
        self._output = output
        self._one_call = one_call
        self._reasons = reasons
        self._needs_content = needs_content
        self._calls_seen = self.call_count = 0
        self.has_broken_call = False

    @property
    def stopped(self) -> bool:
        """Whether a stop string or stop id has ended the reply. Feed it no more, and call `finish`."""
        return self._decoder.stopped

    @property
    def stop_reason(self) -> str | int | None:
        """The stop string or stop id that ended the reply, if it is one that the request asked for."""
        return self._decoder.stop_reason

    @property
    def token_count(self) -> int:
        """The tokens read so far, up to and including the one that stopped the reply."""
        return self._decoder.token_count

    @property
    def reasoning_tokens(self) -> int | None:
        """The tokens of reasoning so far, or None if none was expected and none came."""
        return self._output.reasoning_tokens or (0 if self._reasons else None)

    @property
    def cut_short(self) -> bool:
        """Whether the reply ended inside a tool call. Known after `finish`. A short one comes as text."""
        return self._output.cut_short

    @property
    def has_output(self) -> bool:
        """Whether `take` has anything to return."""
        return bool(self._output.runs)

    def feed(self, ids: Sequence[int], text: str = "") -> None:
        """Read the next ids, and then any `text` that the engine sent in place of ids."""
        decoder = self._decoder
        if decoder.stopped:
            return
        released = decoder.feed(ids)
        if released is not None and (self._output.is_settled or len(ids) < 2 or self._counts_alike(released)):
            self._parse(released, len(ids))
        elif len(ids) == 1:
            self._parse(decoder.step(ids[0]), 1)
        else:
            # Usage needs the very token at which the reply stops, or at which reasoning begins or ends.
            if released is not None:
                decoder.undo()
            middle = decoder.first_stop_id(ids) or (len(ids) // 2 if decoder.token_count else 1)
            self.feed(ids[:middle])
            self.feed(ids[middle:])
        if text and not decoder.stopped:
            self._parse(text, 0)

    def finish(self, at_limit: bool = False) -> None:
        """Release what was held back, now that the reply has ended. Call it once, before the last `take`.

        Args:
            at_limit: Whether the model was interrupted, as by `max_tokens`. Then the end of the reply is not
                taken for the end of a call that lacks its closing tags, or of reasoning that holds a call.
        """
        self._parse(self._decoder.finish(), 0)
        self._scanner.ended, self._scanner.at_limit = True, at_limit and not self.stopped
        next(self._steps, None)

    def take(self) -> list[Run]:
        """Return the runs made since the last call, in order. None is empty, and neighbours differ in kind.

        A run is `(REASONING, text)`, `(CONTENT, text)` or `(CALLS, [Call(name, arguments), ...])`. A long
        call may be spread over several runs, but one `take` has at most one piece of it.
        """
        if self._needs_content and not self._has_content():
            return []
        pending, self._output.runs = self._output.runs, []
        runs: list[Run] = []
        for kind, items in pending:
            if kind != CALLS:
                runs.append((kind, "".join(items)))
            elif calls := self._kept(joined_calls(items)):
                runs.append((kind, calls))
        return runs

    def _kept(self, calls: list[Call]) -> list[Call]:
        kept = []
        for call in calls:
            self._calls_seen += call.is_first
            if self._calls_seen == 1 or not self._one_call:
                kept.append(call)
                self.call_count = self._calls_seen
                self.has_broken_call |= call.state is CallState.BROKEN
        return kept

    def _has_content(self) -> bool:
        """Tell whether an answer has come. If the reply has ended with none, make one of the reasoning."""
        runs = self._output.runs
        if any(kind == CALLS or (kind == CONTENT and "".join(items).strip()) for kind, items in runs):
            self._needs_content = False
        elif self._scanner.ended and runs:
            runs[:] = [(CONTENT, [text for _, texts in runs for text in texts])]
            self._output.reasoning_tokens = 0
            self._needs_content = False
        return not self._needs_content

    def _counts_alike(self, text: str) -> bool:
        """Tell whether reasoning can neither begin nor end in this text."""
        if waits_for := self._output.waits_for:
            return waits_for not in text
        return self._scanner.is_uneventful(text)

    def _parse(self, text: str, tokens: int) -> None:
        if text:
            self._scanner.push(text)
            next(self._steps)
        if (output := self._output).is_reasoning:
            output.reasoning_tokens += tokens
            output.is_reasoning = not output.is_settled  # the closing tag is the last token to count
