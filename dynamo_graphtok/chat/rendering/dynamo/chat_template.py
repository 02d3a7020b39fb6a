"""A model's chat template as the frontend uses it: from a request's messages to a plan of the prompt."""

import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dynamo_graphtok.tokenizer.spans import Section, Spans

from ..compiler.template import NOTHING, Template, TemplateOutput
from ..ranges.body import Body
from ..resume.conversation import Message, Messages
from ..tools import Tools
from .habits import TemplateHabits
from .layouts import patched
from .normalizer import MessageNormalizer

_NO_ORIGINS = (0,)
_SCHEMA_KEYS = ("description", "name", "schema", "strict")


class Rendering:
    """A prompt's plan, and what the conversation's next turn can reuse. It holds no message and no body.

    Attributes:
        nbytes: The memory that it holds. Rendered tools are counted by their `Tools`.
    """

    __slots__ = ("nbytes", "normalizer", "origins", "output")

    def __init__(
        self, normalizer: MessageNormalizer, origins: Sequence[int], output: TemplateOutput, nbytes: int
    ) -> None:
        self.normalizer, self.origins, self.output = normalizer, origins, output
        self.nbytes = nbytes + sys.getsizeof(self) + sys.getsizeof(output) + sys.getsizeof(origins)

    @property
    def sections(self) -> Sequence[Section]:
        return self.output.sections

    def with_literals(self, change: Callable[[bytes], bytes]) -> "Rendering":
        """Return a copy in which `change` has replaced the literal text that lies between ranges of the body.

        Sections with no range stay as they are, since other renderings may share them.
        """
        sections = [s._replace(literals=change(s.literals)) if s.table else s for s in self.sections]
        changed = copy.copy(self)
        changed.output = self.output._replace(sections=sections)
        changed.nbytes += sum(s.nbytes for s in sections) - sum(s.nbytes for s in self.sections)
        return changed

    def spans(self, body: Body | None = None) -> Spans:
        """Return the prompt, given the body that it was rendered with."""
        return Spans(body.data, self.sections, body.origin) if body else Spans(b"", self.sections)

    @property
    def prompt(self) -> bytes:
        """The prompt in UTF-8, if it was rendered without a body."""
        return self.spans().text()


class ChatTemplate:
    """Renders chat requests as stock Dynamo does, except where that loses content (docs/templates.md).

    Args:
        source: The template, in Jinja.
        tokens: The special tokens that it may name, such as `bos_token`.

    Attributes:
        boundary: A special token whose id must be removed from the prompt's, if any (`layouts.piecewise`).
        reads_clock: Whether the same request may give another prompt at another time.

    Raises:
        HandOver: The template cannot be reproduced exactly.

    Example:
        >>> template = ChatTemplate("{% for m in messages %}<{{ m.content }}>{% endfor %}", {})
        >>> messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        >>> first = template.render(messages[:1], None, {})
        >>> template.render(messages, None, {}, earlier=first, shared=1).prompt
        b'<Hi><Hello>'
    """

    def __init__(self, source: str, tokens: dict[str, str | None]) -> None:
        self._source, self._tokens = source, tokens
        self.boundary = tokens.get("graphtok_boundary")
        self.reads_clock = "strftime_now" in source
        self._template = Template(source := patched(source.replace("\r\n", "\n")))
        self._normalizers = [
            MessageNormalizer(TemplateHabits(source, self._template, tokens, tools=tools))
            for tools in (False, True)
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._source, *self._tokens.items())

    def render(
        self,
        messages: Sequence[Message],
        tools: Tools | list[dict[str, Any]] | None,
        arguments: Mapping[str, Any],
        *,
        add_generation_prompt: bool = True,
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
            arguments: Further variables for the template.
            add_generation_prompt: End with the opening of the assistant's turn.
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
        normalizer = self._normalizers[bool(tools)]
        if earlier is None or earlier.normalizer is not normalizer:
            conversation, origins = normalizer.conversation(messages, body, 0, _NO_ORIGINS)
        else:
            conversation, origins = normalizer.conversation(messages, body, shared, earlier.origins)
        variables = {
            **arguments,
            **self._tokens,
            "messages": Messages(conversation),
            "tools": None if tools is None else tools.shown,
            "add_generation_prompt": add_generation_prompt,
            "request_response_format": response_format and _in_dynamos_order(response_format),
            "request_tool_choice": tool_choice,
        }
        reused = earlier.output if earlier and conversation.shared else NOTHING
        output = self._template.render(variables, body, tools, reused)
        return Rendering(normalizer, origins, output, output.nbytes(tools))


def _in_dynamos_order(response_format: Mapping[str, Any]) -> dict[str, Any]:
    shown = {"type": response_format["type"]}
    if given := response_format.get("json_schema"):
        shown["json_schema"] = {key: given[key] for key in _SCHEMA_KEYS if given.get(key) is not None}
    return shown


@functools.lru_cache(16)
def _unpickled(source: str, *tokens: tuple[str, str | None]) -> ChatTemplate:
    """Compile a template once in each process that is sent it."""
    return ChatTemplate(source, dict(tokens))
