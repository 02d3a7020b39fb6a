"""Find out what a template accepts and what it silently leaves out, by rendering made-up conversations.

Stock Dynamo does the same when it loads a template, though it looks for fewer things.
"""

import contextlib
from typing import Any

from ...outcomes import Refusal
from ..compiler.template import Template
from ..resume.conversation import IMAGE, Conversation, Message, Messages

ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})

_MARK, _OTHER_MARK = "first\tmark", "other\tmark"  # with a tab, so that a printed list does not hold them
_TOOL = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
_WRITTEN = '{"probe": "value"}'
# Dynamo writes its own image markers into the text for templates that have such a pair: Phi-3 and LLaVA 1.5.
_FLATTENED = (("<|end|>", "<|assistant|>"), ("USER:", "ASSISTANT:"))
_NO_CONTENT: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})  # in order of preference


def _says(role: str, content: Any = "text") -> Message:
    return {"role": role, "content": content}


def _tool_step(arguments: Any, **assistant: Any) -> list[Message]:
    call = {"id": "callprobe", "type": "function", "function": {"name": "invoked", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "callprobe", "content": "r"}
    return [_says("user"), {"role": "assistant", **assistant, "tool_calls": [call]}, result]


class TemplateHabits:
    """How messages must be shaped for one template, with or without tools."""

    def __init__(self, source: str, template: Template, tokens: dict[str, Any], *, tools: bool) -> None:
        self._template = template
        self._variables: dict[str, Any] = {}
        as_parts, as_text = (
            self._shows("template_test", [_says("user", content)], prompt=False)
            for content in ([{"type": "text", "text": "template_test"}], "template_test")
        )
        self.text_parts = as_parts and not as_text  # it shows text only as a list of parts
        self._variables = {**tokens, "tools": [{"type": "function", "function": _TOOL}] if tools else None}
        text = {"type": "text", "text": _MARK}
        plain, mixed = (self._prompt([_says("user", parts)]) or "" for parts in ([text], [text, IMAGE]))
        is_flattened = any(first in source and second in source for first, second in _FLATTENED)
        self.takes_media = _MARK in mixed and mixed != plain and (self.text_parts or not is_flattened)
        self._probe_roles()
        self._probe_calls(source)
        arguments = "{}" if self.raw_arguments else {}

        def shows_reasoning(reasoning: Any) -> bool:
            prompt = self._prompt(_tool_step(arguments, content="", reasoning_content=reasoning)) or ""
            return _MARK in prompt or _OTHER_MARK in prompt

        self.inlines_reasoning = "reasoning_content" not in source
        self.joins_reasoning = (
            not self.inlines_reasoning
            and shows_reasoning(_MARK)
            and not shows_reasoning([_MARK, _OTHER_MARK])
        )
        self.needs_content = self._prompt([_says("user"), {"role": "assistant"}]) is None
        self.needs_text = {  # the roles whose content may be empty text, but not an empty list
            role
            for role in ROLES
            if self._prompt([_says("user"), _says(role, [])]) is None
            and self._prompt([_says("user"), _says(role, "")])
        }

    def _probe_roles(self) -> None:
        def refuses(*roles: str) -> bool:
            return self._prompt([_says(role) for role in roles], prompt=False) is None

        def marked(role: str) -> Message:
            return _says(role, [{"type": "text", "text": "marked"}] if self.text_parts else "marked")

        def shown(role: str) -> list[bool]:
            """Whether a message of this role is shown first, after a system message, and later."""
            before = ((), ("system",), ("user", "assistant"))
            return [
                self._shows("marked", [*map(_says, roles), marked(role), _says("user")]) for roles in before
            ]

        works, system = not refuses("system", "user"), shown("system")
        outlasts_another = self._shows("marked", [marked("system"), _says("system"), _says("user")])
        self.demotes_system = works and (
            refuses("system", "user", "system")
            or refuses("system", "user", "assistant", "system", "user")
            or (system[0] and not (all(system) and outlasts_another))
        )
        self.joins_users = works and refuses("system", "user", "user")
        self.renames_developer = system[0] and not all(shown("developer"))

    def _probe_calls(self, source: str) -> None:
        def contents_with_calls(arguments: Any) -> list[Message]:
            return [each for each in _NO_CONTENT if self._shows("invoked", _tool_step(arguments, **each))]

        parsed, raw = contents_with_calls({"probe": "value"}), contents_with_calls(_WRITTEN)
        self.raw_arguments = bool(raw and not parsed) or (
            "arguments is string" in source and self._shows(_WRITTEN, _tool_step(_WRITTEN, content=""))
        )
        arguments = "{}" if self.raw_arguments else {}
        accepted = [
            each for each in _NO_CONTENT if self._prompt(_tool_step(arguments, **each)[:2]) is not None
        ]
        # The ways to say that a message with calls has no text, under which the calls are shown.
        self.no_content = (raw if self.raw_arguments else parsed) or accepted or list(_NO_CONTENT)
        self.text_hides_calls = bool(raw or parsed) and not self._shows(
            "invoked",
            _tool_step(arguments, content=[{"type": "text", "text": "a"}] if self.text_parts else "a"),
        )

    def _shows(self, mark: str, messages: list[Message], prompt: bool = True) -> bool:
        return mark in (self._prompt(messages, prompt) or "")

    def _prompt(self, messages: list[Message], prompt: bool = True) -> str | None:
        """Return the prompt, or None if the template rejects the messages."""
        conversation = Conversation(lambda start, stop: [], 0, messages, 0)
        variables = {**self._variables, "messages": Messages(conversation), "add_generation_prompt": prompt}
        with contextlib.suppress(Refusal):
            return b"".join(section.literals for section in self._template.render(variables).sections).decode(
                errors="ignore"
            )
        return None
