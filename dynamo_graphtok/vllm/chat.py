"""Render a request's messages as vLLM does, but parse and render only what the turn added.

vLLM's own functions still choose the template and its arguments, and parse the new messages.
"""

import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.renderers import hf

from dynamo_graphtok.chat.rendering.resume.conversation import Conversation, Message, Messages
from dynamo_graphtok.chat.tokenizer import ChatTokenizer
from dynamo_graphtok.errors import UnsupportedChat
from dynamo_graphtok.tokenizer import Tokenizer

from .metrics import Fallback

_INSTRUCTING = ("system", "developer")  # vLLM may merge these, and reads only the role of other messages
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal", "thinking", "tool_reference")


class NumberedMessages(list[Any]):
    """Messages that have been through `unroll`. Two with the same number, in any requests, are equal."""

    numbers: dict[int, tuple[int, Any]]  # by `id`, each with its message, which keeps that `id` its own


class RenderedChat(NamedTuple):
    conversation: Sequence[Message]  # as vLLM parses it; a message is parsed when it is read
    prompt: bytes
    known: int  # how many of the messages an earlier turn had


class _CallRecorder:
    """Stands for the tokenizer in `safe_apply_chat_template`, which then returns the call that it makes."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def apply_chat_template(self, **arguments: Any) -> dict[str, Any]:
        return arguments


class _Rendering(threading.local):
    content_format: str
    new_messages: int | None
    numbered: dict[int, Any]  # the messages that their numbers stand for


class ResumingRenderer(ChatTokenizer):
    """Renders for one of vLLM's `HfRenderer`s. It is safe to call from many threads."""

    def __init__(self, renderer: Any, tokenizer: Tokenizer, history_bytes: int) -> None:
        self._config, self._transformers = renderer.model_config, renderer.tokenizer
        self._recorder = _CallRecorder(renderer.tokenizer)
        self._current = _Rendering()
        super().__init__(tokenizer, {}, renderer.tokenizer.special_tokens_map, history_bytes)

    def render_request(self, messages: list[Any], params: Any, namespace: str) -> RenderedChat:
        """Render `messages`, which have been through `unroll`, with vLLM's `ChatParams`.

        Raises:
            Fallback: vLLM must render them.
        """
        arguments = params.get_apply_chat_template_kwargs()
        if arguments.get("tokenize", True):
            raise Fallback("prompt_embeds")
        try:
            return self._render_request(messages, params, arguments, namespace)
        except Fallback:
            raise
        except UnsupportedChat:
            raise Fallback("unsupported_chat") from None
        except Exception:
            raise Fallback("invalid") from None

    def _render_request(
        self, messages: list[Any], params: Any, arguments: dict[str, Any], namespace: str
    ) -> RenderedChat:
        current = self._current
        current.new_messages = None
        current.content_format = content_format = hf.resolve_chat_template_content_format(
            chat_template=params.chat_template,
            tools=arguments.get("tools"),
            given_format=params.chat_template_content_format,
            tokenizer=self._transformers,
            model_config=self._config,
        )

        def parsed(start: int, stop: int) -> list[Message]:
            return self._parse(messages[start:stop], content_format)

        partly_parsed = [
            self._parse([message], content_format)[0] if message["role"] in _INSTRUCTING else message
            for message in messages
        ]
        call = hf.safe_apply_chat_template(self._config, self._recorder, partly_parsed, **arguments)
        del call["tokenize"]
        # To find the earlier turn, `render` copies and compares all that it is given. A number is quicker.
        numbers = messages.numbers if isinstance(messages, NumberedMessages) else {}
        shown = [numbers[id(each)][0] if id(each) in numbers else each for each in call.pop("conversation")]
        current.numbered = dict(numbers.values())
        try:
            prompt = self.render(shown, namespace=content_format + namespace, **call)
        finally:
            del current.numbered
        conversation = Messages(Conversation(parsed, len(messages), [], 0))
        return RenderedChat(conversation, prompt, len(shown) - (current.new_messages or 0))

    def _parse(self, messages: Sequence[Any], content_format: str) -> list[Message]:
        if not all(map(_is_text, messages)):  # parsing would download the media
            raise Fallback("media")
        return hf.parse_chat_messages(messages, self._config, content_format=content_format)[0]

    def _shown(self, messages: Sequence[Any]) -> list[Message]:
        current = self._current
        if current.new_messages is None:  # later calls are for old messages that the template reads again
            current.new_messages = len(messages)
        if not messages:
            return []
        messages = [current.numbered[each] if type(each) is int else each for each in messages]
        unparsed = [message for message in messages if message["role"] not in _INSTRUCTING]
        parsed = iter(self._parse(unparsed, current.content_format))
        ready = [message if message["role"] in _INSTRUCTING else next(parsed) for message in messages]
        # Releases of transformers differ in the fields that they drop and alias, so ask the installed one.
        as_json = self._transformers.apply_chat_template(
            ready, chat_template="{{ messages | tojson }}", tokenize=False
        )
        return json.loads(as_json)


def unroll(messages: list[Any]) -> None:
    """Turn the one-shot iterators that pydantic leaves in messages into lists. Bad items raise its error."""
    for message in () if isinstance(messages, NumberedMessages) else messages:
        if isinstance(message, dict):
            for field in ("content", "tool_calls"):
                if (value := message.get(field)) and type(value) is not str and isinstance(value, Iterator):
                    message[field] = list(value)


def _is_text(message: Any) -> bool:
    content = message.get("content")
    return not isinstance(message.get("reasoning"), dict) and (
        not isinstance(content, list)
        or all(
            isinstance(part, str) or (part.get("type") in _TEXT_PARTS and part.get("uuid") is None)
            for part in content
        )
    )
