"""Chat messages to token ids, as transformers' `apply_chat_template` gives them."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from dynamo_graphtok.errors import InputError, TokenizerFileError, UnsupportedChat
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.spans import Spans
from dynamo_graphtok.tokenizer.text import Ids

from .files import read_chat_files
from .outcomes import HandOver, Refusal
from .recent import RecentTurns
from .rendering.compiler.template import NOTHING, Template
from .rendering.resume.conversation import Conversation, Message, Messages
from .rendering.tools import Tools
from .rendering.transformers import TRANSFORMERS
from .template_data import plain, shown_message, snapshots, tool_schema

HISTORY_BYTES = 512 << 20

# The options of transformers' method that are not reproduced, and the values with which they change nothing.
_IDLE_OPTIONS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["continue_final_message", "padding", "truncation", "return_dict"], (False, None)),
    **dict.fromkeys(["return_assistant_tokens_mask", "sanitize_control_tokens"], (False, None)),
    "max_length": (None,),
    "return_tensors": (None,),
    "tokenize": (True,),
    "tokenizer_kwargs": (None, {}),
}


@functools.lru_cache(32)
def _compiled(source: str) -> Template:
    return Template(source, TRANSFORMERS)


class ChatTokenizer:
    """Applies a model's chat template and tokenizes the prompt. It is safe to call from many threads.

    It recognizes a conversation by its messages, and renders and tokenizes only what a turn added or changed.

    Args:
        tokenizer: Encodes the prompts.
        chat_template: The template's source, or several by name, such as "default" and "tool_use".
        special_tokens: The tokens that the template may name, such as `{"bos_token": "<s>"}`.
        history_bytes: The cap on what is kept of recent conversations. 0 turns it off.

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
    ) -> None:
        if history_bytes < 0:
            raise ValueError(f"history_bytes must not be negative, and is {history_bytes}")
        self.tokenizer = tokenizer
        self._templates = (
            {"default": chat_template} if isinstance(chat_template, str) else dict(chat_template)
        )
        self._special_tokens = plain(special_tokens or {})
        self._turns = RecentTurns(history_bytes)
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
            UnsupportedChat: The model has transformers encode control tokens in messages as plain text.
            DeviceError: A GPU was asked for and cannot be used.
        """
        files = read_chat_files(name_or_folder, revision, token)
        if not (chat_template or files.templates):
            raise TokenizerFileError(f"{name_or_folder} has no chat template: give one as `chat_template`")
        if files.sanitizes:
            raise UnsupportedChat(f"{name_or_folder} sets `sanitize_control_tokens`, which is not supported")
        tokenizer = Tokenizer.from_pretrained(
            name_or_folder, device, revision=revision, token=token, **settings
        )
        return cls(tokenizer, chat_template or files.templates, files.special_tokens, history_bytes)

    def apply_chat_template(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        *,
        namespace: str = "",
        **template_arguments: Any,
    ) -> Ids:
        """Render a conversation and encode the prompt.

        Args:
            messages: Dicts, dataclasses or pydantic models. The caller may change them between calls.
            tools: JSON schemas, or Python functions if transformers is installed.
            add_generation_prompt: End with the opening of the assistant's turn.
            namespace: Conversations in different namespaces share nothing. Give each tenant its own.
            **template_arguments: Variables for the template, such as `enable_thinking` or `documents`.
                `chat_template` is the name or the source of another template.

        Returns:
            The ids, in a `uint32` array that the caller owns.

        Raises:
            InputError: The template rejects the conversation, or the messages are not valid.
            UnsupportedChat: The template or an option cannot be reproduced exactly, or the template fails
                with an error other than its own `raise_exception`. It is a kind of `InputError`.
        """
        prompt = self.render(
            messages, tools, add_generation_prompt, namespace=namespace, **template_arguments
        )
        return self.tokenizer.encode(prompt, False, namespace=namespace)

    def render(
        self,
        messages: Sequence[Any],
        tools: Sequence[Any] | None = None,
        add_generation_prompt: bool = False,
        *,
        namespace: str = "",
        **template_arguments: Any,
    ) -> bytes:
        """Return the prompt that `apply_chat_template` encodes, in UTF-8. The arguments are the same."""
        if not isinstance(messages, list | tuple) or not messages:
            raise InputError("messages must be a list with at least one message")
        for option in _IDLE_OPTIONS.keys() & template_arguments.keys():
            if (value := template_arguments.pop(option)) not in _IDLE_OPTIONS[option]:
                raise UnsupportedChat(f"{option}={value!r} is not supported")
        source = self._source(template_arguments.pop("chat_template", None), tools is not None)
        variables = {
            "documents": None,
            **self._special_tokens,
            **plain(template_arguments),
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._render(
                _compiled(source), messages, self._parsed(tools, namespace), variables, namespace
            )
        except Refusal as refusal:
            raise InputError(refusal.message) from None
        except HandOver as reason:
            raise UnsupportedChat(
                f"{reason}: {reason.__cause__}" if reason.__cause__ else str(reason)
            ) from None

    def _source(self, chosen: str | None, has_tools: bool) -> str:
        if chosen is not None:
            return self._templates.get(chosen, chosen)
        name = "tool_use" if has_tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise InputError(f"choose a template with `chat_template`, from {sorted(self._templates)}")
        return self._templates[name]

    def _parsed(self, tools: Sequence[Any] | None, namespace: str) -> Tools | None:
        if tools is None:
            return None
        schemas = [tool_schema(tool) for tool in tools]
        (key,) = snapshots([(namespace, schemas)])
        if (parsed := self._tools.get(key)) is None:
            parsed = self._tools[key] = Tools(plain(schemas), verbatim=True)
        return parsed

    def _shown(self, messages: Sequence[Any]) -> list[Message]:
        """Convert messages for the template. It is called only for those that are new, or read again."""
        return [shown_message(message) for message in messages]

    def _render(
        self,
        template: Template,
        messages: Sequence[Any],
        tools: Tools | None,
        variables: dict[str, Any],
        namespace: str,
    ) -> bytes:
        def load(start: int, stop: int) -> list[Message]:
            return self._shown(messages[start:stop])

        key = snapshots([(namespace, template.number), *messages])
        earlier, shared = self._turns.find(key)
        variables["messages"] = Messages(Conversation(load, shared, load(shared, len(messages)), shared))
        variables["tools"] = None if tools is None else tools.shown
        output = template.render(variables, None, tools, earlier.output if earlier else NOTHING)
        self._turns.add(key, output, tools, earlier, shared)
        return Spans(b"", output.sections).text()

    def close(self) -> None:
        """Forget all conversations, and close the tokenizer."""
        self._turns.clear()
        self.tokenizer.close()

    def __enter__(self) -> ChatTokenizer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.tokenizer, self._templates, self._special_tokens, self._turns.capacity)
