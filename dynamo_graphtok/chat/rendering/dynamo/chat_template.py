"""A model's chat template as the frontend uses it: from a request's messages to a plan of the prompt."""

import functools
import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dynamo_graphtok.tokenizer.marks import AddedSpellings
from dynamo_graphtok.tokenizer.spans import Section, Spans

from ...outcomes import Refusal
from ..compiler.template import NOTHING, TemplateOutput
from ..continuation import cut_at_tag
from ..control_tokens import control_tokens
from ..ranges.body import Body
from ..resume.conversation import Message, Messages
from ..tools import Tools
from ..transformers import TRANSFORMERS
from .arranger import POSITION
from .fallback import TemplateWithFallback
from .habits import TemplateHabits
from .layouts import patched
from .normalizer import MessageNormalizer
from .sanitizer import ChangedMessages, Marked, Sanitizer

_Tokens = tuple[tuple[str, str | None], ...]

_NO_ORIGINS = (0,)
_SCHEMA_KEYS = ("description", "name", "schema", "strict")


class Rendering(NamedTuple):
    """A prompt's plan, and what the conversation's next turn can reuse. It holds no message and no body."""

    template: bytes  # tells the template, and whether it had tools. It is the same in every process.
    origins: Sequence[int]
    output: TemplateOutput
    marked: Marked  # the messages whose control tokens are marked as text

    @property
    def sections(self) -> Sequence[Section]:
        return self.output.sections

    def spans(self, body: Body | None = None) -> Spans:
        """Return the prompt, given the body that it was rendered with."""
        data, origin = (body.data, body.origin) if body else (b"", 0)
        return Spans(data, self.sections, origin, marked=self.marked > Marked.NONE_FOUND)

    @property
    def prompt(self) -> bytes:
        """The prompt in UTF-8, if it was rendered without a body."""
        return self.spans().text()


class ChatTemplate:
    """Renders chat requests, with the messages shaped so that the template loses none (docs/templates.md).

    Args:
        source: The template, in Jinja.
        tokens: The special tokens that it may name, such as `bos_token`.
        controls: The tokens that are to be ordinary text in users' messages and tools' results.
        sanitizes: What a request's `sanitize_control_tokens` is by default. True extends that to all of
            a request, as in transformers, and False turns it off.

    Attributes:
        is_piecewise: Whether the template itself keeps all texts apart (`layouts.piecewise`).
        reads_clock: Whether the same request may give another prompt at another time.
        takes_media: Whether it writes a marker for an image.

    Raises:
        HandOver: The template cannot be compiled.

    Example:
        >>> template = ChatTemplate("{% for m in messages %}<{{ m.content }}>{% endfor %}", {})
        >>> messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        >>> first = template.render(messages[:1], None, {})
        >>> template.render(messages, None, {}, earlier=first, shared=1).prompt
        b'<Hi><Hello>'
    """

    def __init__(
        self,
        source: str,
        tokens: dict[str, str | None],
        controls: Sequence[str] = (),
        sanitizes: bool | None = None,
    ) -> None:
        self._arguments = source, tuple(tokens.items()), tuple(controls), sanitizes
        self._digest = hashlib.sha256(ascii(self._arguments).encode()).digest()
        self._tokens, self._sanitizer, self._sanitizes = tokens, Sanitizer(controls), sanitizes
        self.is_piecewise = "graphtok_boundary" in tokens
        self.reads_clock = "strftime_now" in source
        self._template, habits = _compiled(*self._arguments[:2])
        self._normalizers, self._substitutes = [*map(MessageNormalizer, habits)], habits[0].substitutes
        self.takes_media = any(each.takes_media for each in habits)

    def sanitizing(
        self, spellings: AddedSpellings, listed: Collection[str] | None = None, default: bool | None = None
    ) -> "ChatTemplate":
        """Return this template with the control tokens of a tokenizer, and `default` as its `sanitizes`."""
        source, tokens, *_ = self._arguments
        found = control_tokens(TRANSFORMERS.parse(source), spellings.is_special, listed)
        return _made(
            source, tokens, tuple(each for each in found if each not in spellings.inevitable), default
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _made, self._arguments

    def arranged(
        self, messages: Sequence[Message], has_tools: bool, marked: Marked = Marked.OFF
    ) -> list[Message]:
        """Return the messages in the order and the grouping in which the prompt shows them.

        The control tokens that a rendering has `marked` are broken, so that no other tokenizer finds them.
        """
        return self._normalizers[has_tools].arranger.arranged(self._sanitizer.broken(messages, marked), 0)[0]

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | list[dict[str, Any]] | None,
        arguments: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        response_format: Mapping[str, Any] | None = None,
        tool_choice: Any = None,
        body: Body | None = None,
        earlier: Rendering | None = None,
        shared: int = 0,
    ) -> Rendering:
        """Render a request.

        Args:
            messages: In the format of chat completions. They are read by slices, and the first `shared` only
                where the template needs them.
            tools: A `Tools` that is kept between requests is rendered once.
            arguments: Further variables for the template, and perhaps `sanitize_control_tokens`.
            add_generation_prompt: End with the opening of the assistant's turn.
            continue_final_message: End inside the last message instead.
            response_format: The request's. Only the layouts that Dynamo renders itself show it.
            tool_choice: The same.
            body: The request that the placeholders in `messages` refer to.
            earlier: The rendering of the conversation's last turn.
            shared: How many leading messages, placeholders included, are those that `earlier` had.

        Raises:
            HandOver: Only stock Dynamo can render this request exactly.
            Refusal: The template rejects it.
        """
        tools = Tools(tools) if isinstance(tools, list) else tools
        normalizer, identity = self._normalizers[bool(tools)], self._digest + bytes([bool(tools)])
        earlier = earlier if earlier and earlier.template == identity else None
        marked, earlier = self._to_mark(arguments, messages, body, earlier, shared)
        sanitizer = self._sanitizer
        if marked is Marked.UNTRUSTED:
            messages = ChangedMessages(messages, lambda each: sanitizer.marked_if_untrusted(each, body))
        elif marked is Marked.ALL:
            messages = ChangedMessages(
                messages, lambda each: sanitizer.marked(normalizer.with_calls_converted(each, body), body)
            )
            arguments, response_format = sanitizer.marked([arguments, response_format], None)
            tools = tools and sanitizer.marked_tools(tools)
        known = (shared, earlier.origins) if earlier else (0, _NO_ORIGINS)
        conversation, origins = normalizer.conversation(
            messages, body, *known, tags_last=continue_final_message
        )
        variables = {
            **arguments,
            **self._tokens,
            "messages": Messages(conversation),
            "tools": None if tools is None else tools.shown,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
            "request_response_format": response_format and _in_dynamos_order(response_format),
            "request_tool_choice": tool_choice,
        }
        for (name, rejected), substitute in self._substitutes.items():
            if arguments.get(name) == rejected:
                variables[name] = substitute
        reused = earlier.output if earlier and conversation.shared else NOTHING
        output = self._template.render(variables, body, tools, reused)
        if continue_final_message:
            output = cut_at_tag(output)
        return Rendering(identity, origins, output, marked)

    def _to_mark(
        self,
        arguments: Mapping[str, Any],
        messages: Sequence[Message],
        body: Body | None,
        earlier: Rendering | None,
        shared: int,
    ) -> tuple[Marked, Rendering | None]:
        """Decide which messages to mark. Return `earlier` too, unless its messages were treated otherwise."""
        if (wanted := arguments.get("sanitize_control_tokens")) is None:
            wanted = self._sanitizes
        elif type(wanted) is not bool:
            raise Refusal(400, "`sanitize_control_tokens` must be true, false or null.")
        if self.is_piecewise:
            return Marked.BY_TEMPLATE, earlier
        before = earlier.marked if earlier else None
        if wanted is not None:
            marked = Marked.ALL if wanted else Marked.OFF
            return marked, earlier if before is marked else None
        if before is Marked.UNTRUSTED:
            return before, earlier
        if before is not Marked.NONE_FOUND:
            earlier = None
        new = messages[min(shared, earlier.origins[-1] // POSITION) if earlier else 0 :]
        return Marked.UNTRUSTED if self._sanitizer.finds_any(new, body) else Marked.NONE_FOUND, earlier


def _in_dynamos_order(response_format: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"type": response_format["type"]}
    if given := response_format.get("json_schema"):
        shown["json_schema"] = {key: given[key] for key in _SCHEMA_KEYS if given.get(key) is not None}
    return shown


@functools.lru_cache(16)
def _compiled(source: str, tokens: _Tokens) -> tuple[TemplateWithFallback, list[TemplateHabits]]:
    """Return a template's function, and its habits without and with tools."""
    template = TemplateWithFallback(source := patched(source.replace("\r\n", "\n")))
    return template, [TemplateHabits(source, template, dict(tokens), tools=tools) for tools in (False, True)]


@functools.lru_cache(16)
def _made(source: str, tokens: _Tokens, *rest: Any) -> ChatTemplate:
    """Build a template once in each process, however often it is sent there."""
    return ChatTemplate(source, dict(tokens), *rest)
