"""One model's way from a request's turn to Dynamo's router."""

from dataclasses import dataclass
from typing import Any

from multidict import CIMultiDictProxy

from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.chat.rendering import ChatTemplate
from dynamo_graphtok.chat.replies import ReplyFormat, ReplyReader, StopConditions
from dynamo_graphtok.tokenizer import Tokenizer

from ..apis.checks import check_settings
from ..apis.settings import Settings
from ..compat import sessions
from ..compat.card import Card
from ..compat.guidance import Constraints, add_guidance, constrained_arguments
from ..compat.headers import routing_hints
from ..compat.switches import Switches
from ..compat.thinking import template_arguments
from ..compat.worker_request import unserved, worker_request
from ..metrics.replica import Metrics
from ..reply.pacing import Pace
from .turn import RenderOptions, TokenizedPrompt, Turn


@dataclass(frozen=True, eq=False)
class Preprocessor:
    card: Card
    template: ChatTemplate
    tokenizer: Tokenizer
    reply_format: ReplyFormat | None  # None if only stock can read the replies
    router: Any  # Dynamo's RoutedEngine
    pace: Pace
    metrics: Metrics
    switches: Switches

    def settings(self, turn: Turn) -> Settings:
        """Read and check all that the prompt depends on. Raises `HandOver` if only stock can make it."""
        turn.read_messages()
        settings = turn.request.settings(turn.toolset, self.card, self.switches)
        check_settings(settings, turn.toolset.functions)
        arguments = template_arguments(settings.chat_template_args, self.card)
        settings.chat_template_args = constrained_arguments(
            arguments, _constraints(turn, settings), self.card
        )
        return settings

    async def tokenize(self, turn: Turn, settings: Settings) -> TokenizedPrompt:
        withheld = settings.tool_choice == "none" and self.card.runtime["exclude_tools_when_tool_choice_none"]
        options = RenderOptions(
            settings.chat_template_args or {},
            not withheld,
            settings.add_generation_prompt is not False,
            settings.response_format,
            settings.tool_choice,
            bool(settings.continue_final_message),
        )
        prompt = await turn.tokenize(self.template, self.tokenizer, options)
        self.metrics.rendered(self.card.name, prompt.render_seconds, len(turn.messages), turn.messages.shared)
        self.metrics.encoded(self.card.name, prompt.encoded)
        return prompt

    def request_and_reader(
        self, turn: Turn, settings: Settings, prompt: TokenizedPrompt, headers: CIMultiDictProxy[str]
    ) -> tuple[dict[str, Any], ReplyReader]:
        """Return the worker's request and its reply's reader. Raises `HandOver` if only stock can."""
        # Stock routes by an image's content, but its parsers change the arguments of calls.
        takes_images = (
            turn.toolset.functions and not self.card.decodes_media and not self.template.is_piecewise
        )
        if turn.messages.has_media and not takes_images:
            raise HandOver("media")
        if self.switches.records_requests:
            raise HandOver("request_trace")
        if self.reply_format is None:
            raise HandOver("parser")
        if reason := turn.request.unserved() or unserved(settings, self.card):
            raise HandOver(reason)
        tools, hints = turn.toolset.functions, routing_hints(headers)
        if self.switches.no_nvext:
            hints = {name: value for name, value in hints.items() if name == "cache_salt"}
        request = worker_request(
            settings,
            self.card,
            hints,
            has_tools=bool(tools),
            keeps_special_tokens=self.reply_format.keeps_special_tokens,
        )
        asked = _constraints(turn, settings)
        guided_json = add_guidance(request, asked, settings.chat_template_args, prompt.tail, self.card)
        if session := sessions.agent_context(headers):
            if self.switches.session_affinity:  # the router reads it from a context that Python cannot make
                raise HandOver("session_affinity")
            session["input_trigger"] = turn.request.input_trigger(turn.messages[-1])
            request |= {"agent_context": session, "image_cache_scope": session["session_id"]}
        if turn.messages.has_media:
            request["multi_modal_data"], extra = turn.image_fields(prompt)
            request["extra_args"] = extra | (request["extra_args"] or {})
        request["token_ids"] = prompt.ids
        given = request["stop_conditions"] | request["sampling_options"]
        reader = self.reply_format.start(
            tools=tools,
            tool_choice=settings.tool_choice,
            parallel_tool_calls=settings.parallel_tool_calls,
            template_arguments=settings.chat_template_args,
            prompt_tail=prompt.tail,
            stops=StopConditions(*map(given.get, StopConditions._fields)),
            skip_special_tokens=request["output_options"]["skip_special_tokens"],
            guided_json=guided_json,
        )
        return request, reader


def _constraints(turn: Turn, settings: Settings) -> Constraints:
    choices = settings.tool_choice, settings.parallel_tool_calls, settings.response_format
    return Constraints(turn.toolset.functions, *choices, turn.tag_memo)
