"""Chat messages to token ids, as transformers' `apply_chat_template` gives them."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from dynamo_graphtok.errors import InputError, TokenizerFileError, UnsupportedChat
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.marks import CLOSING, OPENING, AddedSpellings, has_marks
from dynamo_graphtok.tokenizer.spans import Spans
from dynamo_graphtok.tokenizer.text import Ids

from .files import read_chat_files
from .outcomes import HandOver, Refusal
from .recent import RecentTurns
from .rendering.compiler.template import NOTHING, Template
from .rendering.continuation import cut_at_tag
from .rendering.control_tokens import PRIVATE_MARKS, TokenMarker, control_tokens
from .rendering.resume.conversation import Conversation, Message, Messages
from .rendering.tools import Tools
from .rendering.transformers import TRANSFORMERS
from .template_data import continued_message, plain, shown_message, snapshots, tool_schema

HISTORY_BYTES = 512 << 20
_Mark = Callable[[Any], Any]  # marks the control tokens in a value, or leaves it as it is

# The options of transformers' method that are not reproduced, and the values with which they change nothing.
_IDLE_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["padding", "truncation", "return_dict"], (False, None)),
    "return_assistant_tokens_mask": (False, None),
    "max_length": (None,),
    "return_tensors": (None,),
    "tokenize": (True,),
    "tokenizer_kwargs": (None, {}),
}


@functools.lru_cache(32)
def _compiled(source: str) -> Template:
    return Template(source, TRANSFORMERS)


@functools.lru_cache(8)
def _marker(source: str, spellings: AddedSpellings, listed: tuple[str, ...] | None) -> TokenMarker:
    return TokenMarker(control_tokens(TRANSFORMERS.parse(source), spellings.is_special, listed))


def _unchanged(value: Any) -> Any:
    return value


class ChatTokenizer:
    """Applies a model's chat template and tokenizes the prompt. It is safe to call from many threads.

    It recognizes a conversation by its messages, and renders and tokenizes only what a turn added or changed.

    Args:
        tokenizer: Encodes the prompts.
        chat_template: The template's source, or several by name, such as "default" and "tool_use".
        special_tokens: The tokens that the template may name, such as `{"bos_token": "<s>"}`.
        history_bytes: The cap on what is kept of recent conversations. 0 turns it off.
        sanitize_control_tokens: The default for that argument of `apply_chat_template`.
        chat_control_tokens: The added tokens that it covers, beside the special ones. By default they are
            those that the template spells.

    Example:
        >>> chat = ChatTokenizer.from_pretrained("Qwen/Qwen3-8B")
        >>> messages = [{"role": "user", "content": "Hello"}]
        >>> ids = chat.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_template: str | Mapping[str, str],
        special_tokens: Mapping[str, Any] | None = None,
        history_bytes: int = HISTORY_BYTES,
        sanitize_control_tokens: bool = False,
        chat_control_tokens: Sequence[str] | None = None,
    ) -> None:
        if history_bytes < 0:
            raise ValueError(f"history_bytes must not be negative, and is {history_bytes}")
        self.tokenizer = tokenizer
        self._templates = (
            {"default": chat_template} if isinstance(chat_template, str) else dict(chat_template)
        )
        self._special_tokens = plain(special_tokens or {})
        self._turns = RecentTurns(history_bytes)
        listed = None if chat_control_tokens is None else tuple(chat_control_tokens)
        self._sanitizing = sanitize_control_tokens, listed
        self._tools: weakref.WeakValueDictionary[bytes, Tools] = weakref.WeakValueDictionary()

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        device: str = "auto",
        *,
        revision: str | None = None,
        token: str | bool | None = None,
        chat_template: str | None = None,
        history_bytes: int = HISTORY_BYTES,
        **settings: Any,
    ) -> ChatTokenizer:
        """Load a model's tokenizer, chat template and special tokens.

        Args:
            name_or_folder: A model on the Hugging Face hub, or a folder.
            chat_template: The source of a template to use in the place of the model's.
            history_bytes: As for the constructor. All other arguments are `Tokenizer.from_pretrained`'s.

        Raises:
            TokenizerFileError: The files are missing or broken, or the model has no chat template.
            DeviceError: A GPU was asked for and cannot be used.
        """
        files = read_chat_files(name_or_folder, revision, token)
        if not (chat_template or files.templates):
            raise TokenizerFileError(f"{name_or_folder} has no chat template: give one as `chat_template`")
        tokenizer = Tokenizer.from_pretrained(
            name_or_folder, device, revision=revision, token=token, **settings
        )
        templates, sanitizing = chat_template or files.templates, (files.sanitizes, files.control_tokens)
        return cls(tokenizer, templates, files.special_tokens, history_bytes, *sanitizing)

    def apply_chat_template(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        *,
        namespace: str = "",
        sanitize_control_tokens: bool | None = None,
        **template_arguments: Any,
    ) -> Ids:
        """Render a conversation and encode the prompt.

        Args:
            messages: Dicts, dataclasses or pydantic models. The caller may change them between calls.
            tools: JSON schemas, or Python functions if transformers is installed.
            add_generation_prompt: End with the opening of the assistant's turn.
            namespace: Conversations in different namespaces share nothing. Give each tenant its own.
            sanitize_control_tokens: Encode the control tokens in the messages, tools and template arguments
                as ordinary text. The default is that of the model's tokenizer_config.json.
            **template_arguments: Variables for the template, such as `enable_thinking` or `documents`.
                `chat_template` is the name or the source of another template. `continue_final_message` ends
                the prompt inside the last message: in its content, or in the field that it names.

        Returns:
            The ids, in a `uint32` array that the caller owns.

        Raises:
            InputError: The template rejects the conversation, or the messages are not valid.
            UnsupportedChat: The template or an option cannot be reproduced exactly, or the template fails
                with an error other than its own `raise_exception`. It is a kind of `InputError`.
        """
        sanitizes = self._sanitizing[0] if sanitize_control_tokens is None else sanitize_control_tokens
        prompt = self._prompt(
            messages, tools, add_generation_prompt, namespace, template_arguments, sanitizes
        )
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False, namespace=namespace)
        if not sanitizes:
            return encode(prompt)
        spellings = self.tokenizer.model.spellings
        for private, mark in zip(PRIVATE_MARKS, (OPENING, CLOSING), strict=True):
            prompt = prompt.replace(private.encode(), mark)
        for token in spellings.inevitable if OPENING in prompt else ():
            if OPENING + token.encode() + CLOSING in prompt:
                raise InputError(f"cannot sanitize {token!r}: the tokenizer gives it for ordinary text too")
        return spellings.encode(encode, prompt)

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        *,
        namespace: str = "",
        **template_arguments: Any,
    ) -> bytes:
        """Return the prompt that `apply_chat_template` encodes, in UTF-8. The arguments are the same.

        A text cannot show which tokens are sanitized, so `sanitize_control_tokens` is refused here.
        """
        if template_arguments.pop("sanitize_control_tokens", None):
            raise UnsupportedChat("sanitize_control_tokens=True gives ids only: use `apply_chat_template`")
        return self._prompt(messages, tools, add_generation_prompt, namespace, template_arguments, False)

    def _prompt(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None,
        add_generation_prompt: bool,
        namespace: str,
        template_arguments: dict[str, Any],
        sanitizes: bool,
    ) -> bytes:
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list with at least one message")
        for option in _IDLE_OPTIONS.keys() & template_arguments.keys():
            if (value := template_arguments.pop(option)) not in _IDLE_OPTIONS[option]:
                raise UnsupportedChat(f"{option}={value!r} is not supported")
        continued = template_arguments.pop("continue_final_message", False)
        if continued and add_generation_prompt:
            raise InputError("continue_final_message and add_generation_prompt exclude each other")
        field = (continued if isinstance(continued, str) else "content") if continued else ""
        source = self._source(template_arguments.pop("chat_template", None), tools is not None)
        try:
            marked = self._marker(source).marked if sanitizes else _unchanged
            variables = {
                "documents": None,
                **self._special_tokens,
                **marked(plain(template_arguments)),
                "add_generation_prompt": add_generation_prompt,
            }
            scope = namespace, _compiled(source).number, bool(sanitizes)
            return self._render(
                source, messages, self._parsed(tools, scope, marked), variables, scope, marked, field
            )
        except Refusal as refusal:
            raise InputError(refusal.message) from None
        except HandOver as reason:
            raise UnsupportedChat(
                f"{reason}: {reason.__cause__}" if reason.__cause__ else str(reason)
            ) from None

    def _marker(self, source: str) -> TokenMarker:
        return _marker(source, self.tokenizer.model.spellings, self._sanitizing[1])

    def _source(self, chosen: str | None, has_tools: bool) -> str:
        if chosen is not None:
            return self._templates.get(chosen, chosen)
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InputError(f"choose a template with `chat_template`, from {sorted(self._templates)}")
        return self._templates[name]

    def _parsed(self, tools: Sequence[Any] | None, scope: Hashable, marked: _Mark) -> Tools | None:
        if tools is None:
            return None
        schemas = [tool_schema(tool) for tool in tools]
        (key,) = snapshots([(scope, schemas, [isinstance(tool, dict) for tool in tools])])
        if (parsed := self._tools.get(key)) is None:
            shown = [  # like transformers, this trusts the caller's own functions
                marked(schema) if isinstance(tool, dict) else schema
                for tool, schema in zip(tools, plain(schemas), strict=True)
            ]
            parsed = self._tools[key] = Tools(shown, verbatim=True)
        return parsed

    def _shown(self, messages: Sequence[Any]) -> list[Message]:
        """Convert messages for the template. It is called only for those that are new, or read again."""
        return [shown_message(message) for message in messages]

    def _render(
        self,
        source: str,
        messages: Sequence[Any],
        tools: Tools | None,
        variables: dict[str, Any],
        scope: Hashable,
        marked: _Mark,
        continued: str,
    ) -> bytes:
        """Render with the help of the earlier turns that had the same `scope`."""

        def load(start: int, stop: int) -> list[Message]:
            return marked(self._shown(messages[start:stop]))

        key = snapshots([scope, *messages])
        key[-1] += continued.encode()  # a tagged message is another one
        earlier, shared = self._turns.find(key)
        shared = min(shared, len(messages) - bool(continued))
        rest, needed = load(shared, len(messages)), ""
        if continued:
            rest[-1], needed = continued_message(rest[-1], continued, source)
        variables["messages"] = Messages(Conversation(load, shared, rest, shared))
        variables["tools"] = None if tools is None else tools.shown
        output = _compiled(source).render(variables, None, tools, earlier.output if earlier else NOTHING)
        self._turns.add(key, output, tools, earlier, shared)
        if continued:
            if needed.strip().encode(errors="ignore") not in Spans(b"", output.sections).text():
                raise InputError("continue_final_message is set, but the chat template changes that message")
            output = cut_at_tag(output)
        if has_marks(prompt := Spans(b"", output.sections).text()):  # the frontend's marks are surrogates
            raise InputError("The prompt has a lone surrogate, which is not valid text.")
        return prompt

    def close(self) -> None:
        """Forget all conversations, and close the tokenizer."""
        self._turns.clear()
        self.tokenizer.close()

    def __enter__(self) -> ChatTokenizer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.tokenizer, self._templates, self._special_tokens, self._turns.capacity
        return type(self), (*arguments, *self._sanitizing)
