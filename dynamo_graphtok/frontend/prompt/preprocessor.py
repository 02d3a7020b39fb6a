"""One model's way from a request to its prompts' ids."""

from array import array
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Raw

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import Body, ChatTemplate
from dynamo_graphtok.chat.replies import ReplyFormat
from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.spans import SectionWriter, Spans

from ..apis.checks import callable_tools, check_settings, invalid
from ..apis.settings import Settings
from ..compat.card import Card
from ..compat.guidance import Constraints, constrained_arguments, guided_options, restricts_calls
from ..compat.overflow import longest_prompt
from ..compat.switches import Switches
from ..compat.thinking import template_arguments
from ..compat.worker_request import thinking_budget
from ..metrics.replica import Metrics
from ..reply.pacing import Pace
from .aside import patiently, slices
from .history import History, Match
from .multiples import check_bytes
from .oversize import check_start
from .records import StoredPlan, StoredTurn
from .turn import SHORTEST_KEPT, RenderOptions, TokenizedPrompt, Turn

_TAIL_TOKENS = 64


class ChatFormat(NamedTuple):
    """How a model's conversations are rendered, and how it writes its replies to them."""

    template: ChatTemplate
    replies: ReplyFormat


class ChatPrompt(NamedTuple):
    settings: Settings
    asked: Constraints
    prompt: TokenizedPrompt


@dataclass(frozen=True, eq=False)
class Preprocessor:
    card: Card
    tokenizer: Tokenizer
    chat: ChatFormat | str | None  # or the reason why stock serves its chats; None if it has no template
    plain_replies: ReplyFormat  # those of completions, in which nothing is markup
    router: Any  # Dynamo's RoutedEngine
    endpoint: tuple[str, str, str]  # its workers' namespace, component and endpoint
    pace: Pace
    metrics: Metrics
    switches: Switches

    @property
    def chat_format(self) -> ChatFormat:
        """Raises `HandOver` or `Refusal` for a model that has none here."""
        if self.chat is None:
            raise Refusal(
                404, "This model has no chat template, so it serves only completions.", param="model"
            )
        if isinstance(self.chat, str):
            raise HandOver(self.chat)
        return self.chat

    async def chat_prompt(self, turn: Turn, limit: int | None = None) -> ChatPrompt:
        """Check a conversation, render it and tokenize it. Raises `HandOver` if only stock can.

        A prompt that has far more tokens than `limit` is refused without being encoded in full.
        """
        template = self.chat_format.template
        settings, asked, options = await patiently(lambda: self._read(turn))
        if settings.nvext and settings.nvext.token_data:
            return ChatPrompt(settings, asked, self.given_prompt(settings.nvext.token_data))
        prompt = await turn.tokenize(template, self.tokenizer, options, limit, self.card.tokenizer_checksum)
        self.metrics.rendered(self.card.name, prompt.render_seconds, len(turn.messages), turn.messages.shared)
        return ChatPrompt(settings, asked, self._counted(prompt))

    def _read(self, turn: Turn) -> tuple[Settings, Constraints, RenderOptions]:
        card = self.card
        turn.read_messages(reads_media := card.is_multimodal or self.chat_format.template.takes_media)
        settings = turn.request.settings(turn.toolset, card, self.switches)
        check_settings(settings)
        tools = callable_tools(settings, turn.toolset.functions)
        has_all = tools is turn.toolset.functions
        asked = Constraints(
            tools,
            settings.tool_choice,
            settings.parallel_tool_calls,
            settings.response_format,
            turn.tag_memo if has_all else None,
            guided_options(settings),
            thinking_budget(settings) is not None,
        )
        arguments = template_arguments(settings.chat_template_args, card)
        settings.chat_template_args = constrained_arguments(arguments, asked, card)
        only_tools: frozenset[str] | None = None
        if settings.tool_choice == "none" and card.runtime["exclude_tools_when_tool_choice_none"]:
            only_tools = frozenset()
        elif not (
            has_all or restricts_calls(asked, card)
        ):  # otherwise the prompt stays the one that is cached
            only_tools = frozenset(tool["function"]["name"] for tool in tools)
        options = RenderOptions(
            settings.chat_template_args or {},
            only_tools,
            settings.add_generation_prompt is not False,
            settings.response_format,
            settings.tool_choice,
            bool(settings.continue_final_message),
            reads_media,
        )
        return settings, asked, options

    async def text_prompt(
        self, body: bytes, text: Raw, add_special_tokens: bool, history: History, key: bytes
    ) -> TokenizedPrompt:
        """Tokenize a JSON string where it lies in the body. The CPU reuses an earlier prompt's ids."""
        tokenizer, checksum, size = self.tokenizer, self.card.tokenizer_checksum, len(text) - 2
        section, match = SectionWriter(), Match()
        section.string(0, size)
        spans = Spans(body, [section.finish()], Body.offset(body, text) + 1)
        if size >= SHORTEST_KEPT and not tokenizer.engines.takes_gpu(size):
            match = history.find(key, spans.source())
        plan = StoredPlan.of(match.earlier, {})
        try:
            await check_start(spans, tokenizer, longest_prompt(self.card))
            earlier = history.memo(match, plan.sections, checksum, tokenizer.cuts)
            ids, encoded, memo = await tokenizer.encode_spans_async(
                spans, earlier=earlier, known=match.length
            )
        except InputError as error:
            raise Refusal(400, str(error), param="prompt") from None
        if memo:
            history.add(match, StoredTurn(plan.next(spans.sections, {}), size), memo, checksum)
        if add_special_tokens:
            before, after = (array("I", each).tobytes() for each in self.tokenizer.model.special_ids)
            ids = b"".join((before, ids, after))
        return self._counted(TokenizedPrompt(ids, encoded=encoded))

    def given_prompt(self, ids: list[int]) -> TokenizedPrompt:
        """Take the ids that a client has made itself."""
        self.check_ids(ids, "prompt")
        tail = self.tokenizer.decode(ids[-_TAIL_TOKENS:], skip_special_tokens=False)
        return TokenizedPrompt(array("I", ids).tobytes(), tail)

    async def text_of(self, ids: list[int]) -> str:
        """Decode a client's ids, special ones included."""

        def decode() -> str:
            stream, parts, size = self.tokenizer.model.decoder.stream(False), [], 0
            for some in slices(ids):
                parts.append(stream.feed(some))
                check_bytes(size := size + len(parts[-1]))
            return "".join([*parts, stream.finish()])

        return await patiently(decode)

    def check_ids(self, ids: list[int], field: str) -> None:
        if ids and max(ids) >= (size := max(self.card.vocabulary_size, self.tokenizer.vocab_size)):
            raise invalid(field, f"has the token id {max(ids)}, and this model has only {size} tokens")

    def _counted(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        assert prompt.encoded
        self.metrics.encoded(self.card.name, prompt.encoded)
        if not prompt.ids:
            raise Refusal(400, "The prompt is empty.")
        return prompt
