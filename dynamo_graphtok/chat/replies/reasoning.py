"""The formats of reasoning, as data, under the names that Dynamo gives its parsers."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .formats import KIMI_K3_FRAMING, KIMI_K3_TOKENS
from .markers import SPACE, Marker, Markers


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    """How one family of models sets its reasoning apart, at the start of a reply.

    The tags are markup whatever the request says of thinking, since templates and models may ignore that.
    """

    opening: str = "<think>"
    closing: str = "</think>"
    other_spelling: tuple[str, str] | None = None  # of those two
    label: str = ""  # follows the opening tag, and is no part of the reasoning
    is_padded: bool = False  # whether the template would write again the newlines around the closing tag
    recurs: bool = False  # whether the opening tag and its label also begin reasoning in mid-answer
    starts_open: bool = False  # whether a reply begins as reasoning, with no tag, if thinking is on
    default: bool | None = None  # whether it reasons unless the request says; None if the request has no say
    switch: str = "thinking"  # the template argument that says so
    tokens: tuple[str, ...] = ()
    framing: tuple[str, ...] = ()
    prefix: str = ""  # if set, reasoning stays in the content, which this opens

    def is_enabled(self, template_arguments: Mapping[str, Any]) -> bool:
        """Tell whether the model is meant to reason, given what the template was given."""
        if self.default is None:
            return True
        switch = template_arguments.get(self.switch)
        return self.default if switch is None else switch not in (False, "none")

    def is_open_after(
        self, prompt: str, template_arguments: Mapping[str, Any], continued: str | None
    ) -> bool:
        """Tell whether a reply begins as reasoning, given its prompt's end and any text that it continues."""
        if continued is not None and (continued or not prompt.rstrip().endswith(self.opening)):
            return continued.lstrip().startswith(self.opening) and self.closing not in continued
        end = prompt.rstrip()
        if end.endswith((self.opening, self.opening + self.label.rstrip())):
            return True
        return self.starts_open and not end.endswith(self.closing) and self.is_enabled(template_arguments)

    @functools.cached_property
    def closings(self) -> list[Marker]:
        padded: list[Marker] = ["\n" + self.closing] * self.is_padded
        return [*padded, self.closing, *(self.other_spelling or ())[1:]]

    @functools.cached_property
    def first_tags(self) -> dict[bool, Markers]:
        """The tags that a reply may begin with, by whether it begins as reasoning."""
        openings = [self.opening + self.label, self.opening, *(self.other_spelling or ())[:1]]
        return {
            False: Markers(opening=[(SPACE, each) for each in openings], closing=self.closing),
            True: Markers(opening=[*openings], closing=self.closing),  # a model may repeat its prompt's tag
        }


_THINK = ("<think>", "</think>")
_FORMATS = {
    "basic qwen3 qwen3_coder glm45 glm47 kimi_k2 nemotron_deci": ReasoningFormat(tokens=_THINK),
    "deepseek_v4 deepseek-v4 deepseekv4 deepseek_v41": ReasoningFormat(default=True, tokens=_THINK),
    "deepseek_v3_2 kimi_k25": ReasoningFormat(starts_open=True, default=True, tokens=_THINK),
    "deepseek_r1 minimax_m2 nemotron_nano nemotron3 nemotron_v3": ReasoningFormat(
        label="\n", is_padded=True, starts_open=True, default=True, tokens=_THINK
    ),
    "deepseek_v3 deepseek_v3_1": ReasoningFormat(starts_open=True, default=False),
    "step3": ReasoningFormat(starts_open=True),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "kimi_k3 kimi-k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        default=True,
        tokens=KIMI_K3_TOKENS,
        framing=KIMI_K3_FRAMING,
    ),
    "minimax_append_think": ReasoningFormat(prefix="<think>"),
    "minimax_m3 minimax-m3": ReasoningFormat(
        "<mm:think>", "</mm:think>", default=True, tokens=("<mm:think>", "</mm:think>")
    ),
    "mistral": ReasoningFormat(
        "[THINK]", "[/THINK]", default=False, switch="reasoning_effort", tokens=("[THINK]", "[/THINK]")
    ),
    "gemma4 gemma-4": ReasoningFormat(
        "<|channel>",
        "<channel|>",
        label="thought\n",
        is_padded=True,
        recurs=True,
        default=False,
        tokens=("<|channel>", "<channel|>"),
    ),
    "granite": ReasoningFormat(
        "Here is my thought process:",
        "Here is my response:",
        ("Here's my thought process:", "Here's my response:"),
    ),
    "gpt_oss inkling muse muse_glimmer": ReasoningFormat(),  # read by channels.py
}
REASONING_FORMATS = {name: form for names, form in _FORMATS.items() for name in names.split()}
