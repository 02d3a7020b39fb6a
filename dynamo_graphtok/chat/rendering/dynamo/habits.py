"""Find out what a template accepts and what it silently leaves out, by rendering made-up conversations.

Stock Dynamo does the same when it loads a template, though it looks for fewer things.
"""

import contextlib
from typing import Any

from ...call_ids import CallId, kimi_id, mistral_id
from ...outcomes import HandOver, Refusal
from ..resume.conversation import IMAGE, Conversation, Message, Messages
from .fallback import TemplateWithFallback

ROLES = frozenset({"system", "developer", "user", "assistant", "tool"})

# Each family's switch for showing the reasoning of earlier questions too.
KEEP_REASONING = {
    "preserve_thinking": True,  # Qwen3.6, Gemma 4
    "keep_past_thinking": True,  # LFM2
    "clear_thinking": False,  # GLM
    "drop_thinking": False,  # DeepSeek
    "truncate_history_thinking": False,  # Nemotron
}

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_MARK, _OTHER_MARK = "first\tmark", "other\tmark"  # with a tab, so that a printed list does not hold them
_TOOL = {"name": "probe", "description": "", "parameters": {"type": "object", "properties": {}}}
_WRITTEN = '{"probe": "value"}'
# Dynamo writes its own image markers into the text for templates that have such a pair: Phi-3 and LLaVA 1.5.
_FLATTENED = (("<|end|>", "<|assistant|>"), ("USER:", "ASSISTANT:"))
_NO_CONTENT: tuple[Message, ...] = ({}, {"content": ""}, {"content": None})  # in order of preference


def _says(role: str, content: Any = "text") -> Message:
    return {"role": role, "content": content}


def _call(arguments: Any, name: str = "invoked", call_id: str = "callprobe") -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(content: Any = "r", call_id: str = "callprobe") -> Message:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


class TemplateHabits:
    """How messages must be shaped for one template, with or without tools."""

    def __init__(
        self, source: str, template: TemplateWithFallback, tokens: dict[str, Any], *, tools: bool
    ) -> None:
        self._template = template
        self._variables: dict[str, Any] = {}
        self._rejections: tuple[type[Exception], ...] = (Refusal,)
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
        self._probe_ids(source)
        self._probe_calls(source)
        self.needs_content = self._prompt([_says("user"), {"role": "assistant"}]) is None
        self.needs_text = {  # the roles whose content may be empty text, but not an empty list
            role
            for role in ROLES
            if self._prompt([_says("user"), _says(role, [])]) is None
            and self._prompt([_says("user"), _says(role, "")])
        }
        # A template that cannot be reproduced on one of the rarer conversations below still serves others.
        self._rejections = (Refusal, HandOver)
        self._variables |= {"enable_thinking": True, "thinking": True}
        silent, speaking = (self._prompt([_says("user"), _says("assistant", text)]) for text in ("", " "))
        self.needs_words = silent is None and speaking is not None  # it rejects an empty answer
        self._probe_steps(source)
        self._probe_reasoning(source)
        self._probe_switches(source)

    def _text(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self.text_parts else text

    def _tool_step(self, arguments: Any, **assistant: Any) -> list[Message]:
        call_id = self.call_id("callprobe", "invoked", 0) if self.call_id else "callprobe"
        calling = {"role": "assistant", **assistant, "tool_calls": [_call(arguments, call_id=call_id)]}
        return [_says("user"), calling, _result(call_id=call_id)]

    def _probe_ids(self, source: str) -> None:
        def prompt(call_id: str) -> str:
            calling = _says("assistant", "") | {"tool_calls": [_call({}, call_id=call_id)]}
            with contextlib.suppress(HandOver):
                return self._prompt([_says("user"), calling, _result(call_id=call_id)]) or ""
            return ""

        usual = prompt("callprobe")
        self._shows_ids = "callprobe" in usual
        self.call_id: CallId | None = None  # gives the id that the model needs
        if self._shows_ids and "invoked" not in usual:
            self.call_id = kimi_id
        elif self._shows_ids and ("[CALL_ID]" in source or not prompt("call_of_another_model")):
            self.call_id = mistral_id

    def _probe_steps(self, source: str) -> None:
        """Find how it shows several calls, their results, and the texts around them."""
        arguments, text, no_text = "{}" if self.raw_arguments else {}, self._text, self.no_content[0]
        ask, calling, result = self._tool_step(arguments, **no_text)
        shows_calls = self._shows("invoked", [ask, calling, result])
        broken = self._tool_step('{"unfinished', **no_text)
        self.shows_any_arguments = not shows_calls or self._shows("unfinished", broken)

        both = calling | {"tool_calls": [*calling["tool_calls"], _call(arguments, "repeated", "callother")]}
        one, two = result | {"content": text("one")}, _result(text("two"), "callother")
        in_order, swapped = self._prompt([ask, both, one, two]) or "", self._prompt([ask, both, two, one])
        self.takes_one_call = shows_calls and "repeated" not in in_order and "callother" not in in_order
        self.needs_order = shows_calls and not self._shows_ids and in_order != swapped
        self.ignores_ids = "tool_call_id" not in source

        late = result | {"content": text("belated")}
        step, interrupted = [ask, calling, late], [ask, calling, ask, late]
        self.needs_results_first = self._shows("belated", step) and not self._shows("belated", interrupted)
        answered = self._prompt([*step, _says("assistant", text("")), ask])
        # Whether a user may speak after a tool's result only once the assistant has.
        self.needs_answer = shows_calls and bool(answered) and self._prompt([*step, ask]) is None

        said, answer = _says("assistant", text("spoken")), _says("assistant", text("done"))
        together = self._prompt([ask, calling | said, result]) or ""
        apart = self._prompt([ask, said, calling, result, answer, ask]) or ""
        shown = ["spoken" in prompt and "invoked" in prompt for prompt in (together, apart)]
        self.parts_text_from_calls = shown == [False, True]

    def _probe_reasoning(self, source: str) -> None:
        def step(*after: Message, **assistant: Any) -> str:
            messages = self._tool_step("{}" if self.raw_arguments else {}, **{"content": "", **assistant})
            return self._prompt([*messages, *after]) or ""

        others = {"thinking": _MARK, "reasoning": _MARK, "content": [{"type": "thinking", "thinking": _MARK}]}
        # Where a message has its reasoning. With None it goes between tags, at the start of the text.
        self.reasoning_field: str | None = "reasoning_content"
        thought: dict[str, Any] = {"reasoning_content": _MARK}
        if "reasoning_content" not in source:
            self.reasoning_field = next(
                (f for f, value in others.items() if _MARK in step(**{f: value})), None
            )
            thought = {self.reasoning_field: others[self.reasoning_field]} if self.reasoning_field else {}
        shows, in_segments = _MARK in step(**thought), step(reasoning_content=[_MARK, _OTHER_MARK])
        self.joins_reasoning = shows and _MARK not in in_segments and _OTHER_MARK not in in_segments
        self.text_excludes_reasoning = shows and not (self.text_parts or step(**{"content": "a", **thought}))
        self._variables |= KEEP_REASONING
        after_question = step(_says("user"), **thought)
        self.question_drops_reasoning = shows and bool(after_question) and _MARK not in after_question

    def _probe_switches(self, source: str) -> None:
        def takes(name: str, value: str, thinks: bool) -> bool:
            self._variables = variables | {name: value, "enable_thinking": thinks, "thinking": thinks}
            return name in source and self._prompt([_says("user")]) is not None

        variables = self._variables
        taken = [rank for rank, effort in enumerate(_EFFORTS) if takes("reasoning_effort", effort, rank > 0)]
        levels = [*filter(None, reversed(taken))]  # no effort becomes "none", and a tie goes to the higher
        # What it gets for each value of an argument that it rejects: the nearest effort, or DeepSeek's word.
        self.substitutes = {
            ("reasoning_effort", effort): _EFFORTS[min(levels, key=lambda level: abs(level - rank))]
            for rank, effort in enumerate(_EFFORTS)
            if levels and rank not in taken
        }
        for mode, word in (("enabled", "thinking"), ("adaptive", "thinking"), ("disabled", "chat")):
            if [takes("thinking_mode", each, word != "chat") for each in (mode, word)] == [False, True]:
                self.substitutes["thinking_mode", mode] = word

    def _probe_roles(self) -> None:
        def refuses(*roles: str) -> bool:
            return self._prompt([_says(role) for role in roles], prompt=False) is None

        def marked(role: str) -> Message:
            return _says(role, self._text("marked"))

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
            return [
                each for each in _NO_CONTENT if self._shows("invoked", self._tool_step(arguments, **each))
            ]

        parsed, raw = contents_with_calls({"probe": "value"}), contents_with_calls(_WRITTEN)
        self.raw_arguments = bool(raw and not parsed) or (
            "arguments is string" in source and self._shows(_WRITTEN, self._tool_step(_WRITTEN, content=""))
        )
        arguments = "{}" if self.raw_arguments else {}
        accepted = [
            each for each in _NO_CONTENT if self._prompt(self._tool_step(arguments, **each)[:2]) is not None
        ]
        # The ways to say that a message with calls has no text, under which the calls are shown.
        self.no_content = (raw if self.raw_arguments else parsed) or accepted or list(_NO_CONTENT)
        self.text_hides_calls = bool(raw or parsed) and not self._shows(
            "invoked",
            self._tool_step(arguments, content=self._text("a")),
        )

    def _shows(self, mark: str, messages: list[Message], prompt: bool = True) -> bool:
        return mark in (self._prompt(messages, prompt) or "")

    def _prompt(self, messages: list[Message], prompt: bool = True) -> str | None:
        """Return the prompt, or None if the template rejects the messages."""
        conversation = Conversation(lambda start, stop: [], 0, messages, 0)
        variables = {**self._variables, "messages": Messages(conversation), "add_generation_prompt": prompt}
        with contextlib.suppress(*self._rejections):
            return b"".join(section.literals for section in self._template.render(variables).sections).decode(
                errors="ignore"
            )
        return None
