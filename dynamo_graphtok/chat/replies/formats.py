"""The formats of replies, as data, under the names that Dynamo gives its parsers."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .calls import CallFormat
from .json_calls import NAME, BareEnvelopeFormat, EnvelopeFormat, NamedFormat, PythonFormat
from .literals import GEMMA
from .markers import SPACE, Field, Marker, Markers, Pattern
from .xml_calls import TAG_NAME, TagFormat, TreeFormat


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """The ways in which one family of models writes tool calls."""

    variants: tuple[CallFormat, ...] = ()
    tokens: tuple[str, ...] = ()  # markup that may be special tokens, which the parser must see
    framing: tuple[str, ...] = ()  # markup around the answer, which is dropped


@dataclass(frozen=True, eq=False)
class ReasoningFormat:
    """How one family of models sets its reasoning apart, at the start of a reply."""

    opening: str = "<think>"
    closing: str = "</think>"
    label: str = ""  # follows the opening tag, and is no part of the reasoning
    starts_open: bool = False  # whether a reply begins as reasoning, with no tag
    default: bool | None = None  # whether it reasons unless the request says; None if the request has no say
    switch: str = "thinking"  # the template argument that says so
    tokens: tuple[str, ...] = ()
    framing: tuple[str, ...] = ()
    prefix: str = ""  # if set, reasoning stays in the content, which this opens

    def is_enabled(self, template_arguments: Mapping[str, Any]) -> bool:
        """Tell whether a reply is parsed for reasoning, given what the template was given."""
        if self.default is None:
            return True
        switch = template_arguments.get(self.switch)
        return self.default if switch is None else switch not in (False, "none")

    def is_open_after(self, prompt: str) -> bool:
        """Tell whether a reply to a prompt that ends like this begins as reasoning."""
        end = prompt.rstrip()
        if end.endswith((self.opening, self.opening + self.label.rstrip())):
            return True
        return self.starts_open and not end.endswith(self.closing)

    @functools.cached_property
    def first_tags(self) -> dict[bool, Markers]:
        """The tags that a reply may begin with, by whether it begins as reasoning."""
        openings = [self.opening + self.label, self.opening]
        return {
            False: Markers(opening=[(SPACE, each) for each in openings], closing=self.closing),
            True: Markers(opening=[*openings], closing=self.closing),  # a model may repeat its prompt's tag
        }


_KEY = Field(r'[^<>\n"]{1,256}+')
_BARE = BareEnvelopeFormat()
_HERMES = EnvelopeFormat("<tool_call>", "</tool_call>", must_close=True)
_NEMOTRON = EnvelopeFormat("<TOOLCALL>", "</TOOLCALL>", must_close=True)
_LLAMA = EnvelopeFormat("<|python_tag|>")
_QWEN_XML = TagFormat(
    section=("<tool_call>", "</tool_call>"),
    call=("<function=", TAG_NAME, ">"),
    call_end="</function>",
    parameter=("<parameter=", TAG_NAME, ">"),
    parameter_end="</parameter>",
    own_lines=True,
    untyped={"null"},
)
_GLM = TagFormat(
    call=("<tool_call>", SPACE, NAME),
    call_end="</tool_call>",
    parameter=("<arg_key>", _KEY, "</arg_key>", SPACE, "<arg_value>"),
    parameter_end="</arg_value>",
    untyped={"array", "object"},
)
_MINIMAX_M2 = TagFormat(
    section=("<minimax:tool_call>", "</minimax:tool_call>"),
    call=("<invoke name=", TAG_NAME, ">"),
    call_end="</invoke>",
    parameter=("<parameter name=", TAG_NAME, ">"),
    parameter_end="</parameter>",
    untyped={"null"},
)
_M3 = "]<]minimax[>["
_MINIMAX_M3 = TreeFormat(
    section=(f"{_M3}<tool_call>", f"{_M3}</tool_call>"),
    call=(f'{_M3}<invoke name="', _KEY, '">'),
    call_name="invoke",
    prefix=_M3,
)
_KIMI_K2 = NamedFormat(
    section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    call=("<|tool_call_begin|>", SPACE, NAME, SPACE, "<|tool_call_argument_begin|>"),
    end="<|tool_call_end|>",
    id_prefix="functions.",
)
_KIMI_K2_TOKENS = tuple(
    f"<|tool_{name}|>"
    for name in ("calls_section_begin", "calls_section_end", "call_begin", "call_argument_begin", "call_end")
)
_KIMI_K3 = TagFormat(
    section=("<|open|>tools<|sep|>", "<|close|>tools<|sep|>"),
    call=('<|open|>call tool="', _KEY, '"', Pattern("[^<]{0,64}+"), "<|sep|>"),
    call_end="<|close|>call<|sep|>",
    parameter=('<|open|>argument key="', _KEY, '" type="', _KEY, '"<|sep|>'),
    parameter_end="<|close|>argument<|sep|>",
    string_type="string",
    json_tags=('<|open|>json type="object"<|sep|>', "<|close|>json<|sep|>"),
)
_KIMI_K3_TOKENS = ("<|open|>", "<|close|>", "<|sep|>")
_KIMI_K3_FRAMING = (
    "<|open|>response<|sep|>",
    "<|close|>response<|sep|>",
    "<|close|>message<|sep|>",
    "<|end_of_msg|>",
)
_GEMMA = NamedFormat(
    section=("<|tool_call>", "<tool_call|>"), call=("call:", NAME), needs_section=True, syntax=GEMMA
)
_MISTRAL = (
    EnvelopeFormat("[TOOL_CALLS]", "[/TOOL_CALLS]"),
    NamedFormat(call=("[TOOL_CALLS]", NAME, "[CALL_ID]", Pattern(r"\w{1,64}+"), "[ARGS]")),
    NamedFormat(call=("[TOOL_CALLS]", NAME, "[ARGS]")),
    NamedFormat(call=("[TOOL_CALLS]", NAME)),
    _BARE,
)


def _deepseek(*head: str, end: Marker = "<｜tool▁call▁end｜>") -> ToolFormat:
    section = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return ToolFormat((NamedFormat(section=section, call=("<｜tool▁call▁begin｜>", SPACE, *head), end=end),))


def _dsml(section: str, space: str = "") -> ToolFormat:
    tag = f"｜DSML｜{space}"
    form = TagFormat(
        section=(f"<{tag}{section}>", f"</{tag}{section}>"),
        lead="\n\n",
        call=(f'<{tag}invoke name="', _KEY, '">'),
        call_end=f"</{tag}invoke>",
        parameter=(f'<{tag}parameter name="', _KEY, '"', Field("[^<>]{0,64}+"), ">"),
        parameter_end=f"</{tag}parameter>",
        string_type=' string="true"',
    )
    return ToolFormat((form,), tokens=("｜DSML｜",))


HARMONY_TOKENS = tuple(
    f"<|{name}|>" for name in ("start", "channel", "constrain", "message", "end", "call", "return")
)

_TOOL_FORMATS = {
    "hermes qwen25": ToolFormat((_HERMES, _BARE)),
    "qwen3_coder qwen3 nemotron_nano": ToolFormat((_QWEN_XML, _HERMES)),
    "llama3_json": ToolFormat((_LLAMA, _BARE)),
    "pythonic": ToolFormat((PythonFormat(),)),
    "phi4": ToolFormat((EnvelopeFormat("functools"), _BARE)),
    "mistral": ToolFormat(_MISTRAL, tokens=("[TOOL_CALLS]", "[/TOOL_CALLS]", "[CALL_ID]", "[ARGS]")),
    "nemotron_deci": ToolFormat((_NEMOTRON, _BARE)),
    "default": ToolFormat((_NEMOTRON, _LLAMA, _BARE)),
    "jamba": ToolFormat((EnvelopeFormat("<tool_calls>", "</tool_calls>", must_close=True), _BARE)),
    "deepseek_v3": _deepseek(
        Pattern(r"\w{0,32}+"),
        "<｜tool▁sep｜>",
        SPACE,
        NAME,
        SPACE,
        "```json",
        end=("```", SPACE, "<｜tool▁call▁end｜>"),
    ),
    "deepseek_v3_1": _deepseek(NAME, SPACE, "<｜tool▁sep｜>"),
    "deepseek_v3_2": _dsml("function_calls"),
    "deepseek_v4 deepseek-v4 deepseekv4": _dsml("tool_calls"),
    "deepseek_v41": _dsml("calls", " "),
    "glm47 glm45": ToolFormat((_GLM,)),
    "kimi_k2 kimi_k25": ToolFormat((_KIMI_K2,), _KIMI_K2_TOKENS),
    "kimi_k3 kimi-k3": ToolFormat((_KIMI_K3,), _KIMI_K3_TOKENS, _KIMI_K3_FRAMING),
    "minimax_m2": ToolFormat((_MINIMAX_M2,)),
    "minimax_m3 minimax-m3 minimax_m3_nom minimax-m3-nom": ToolFormat((_MINIMAX_M3,), (_M3,)),
    "gemma4 gemma-4": ToolFormat((_GEMMA,), ("<|tool_call>", "<tool_call|>", '<|"|>')),
    "harmony": ToolFormat(tokens=HARMONY_TOKENS),
}
_THINK = ("<think>", "</think>")
_REASONING_FORMATS = {
    "basic qwen3 qwen3_coder glm45 glm47 kimi_k2 nemotron_deci": ReasoningFormat(tokens=_THINK),
    "deepseek_v4 deepseek-v4 deepseekv4 deepseek_v41": ReasoningFormat(default=True, tokens=_THINK),
    "deepseek_r1 deepseek_v3_2 kimi_k25 minimax_m2 nemotron_nano nemotron3 nemotron_v3": ReasoningFormat(
        starts_open=True, default=True, tokens=_THINK
    ),
    "deepseek_v3 deepseek_v3_1": ReasoningFormat(starts_open=True, default=False),
    "step3": ReasoningFormat(starts_open=True),
    "kimi": ReasoningFormat("◁think▷", "◁/think▷"),
    "kimi_k3 kimi-k3": ReasoningFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        default=True,
        tokens=_KIMI_K3_TOKENS,
        framing=_KIMI_K3_FRAMING,
    ),
    "minimax_append_think": ReasoningFormat(prefix="<think>"),
    "minimax_m3 minimax-m3": ReasoningFormat(
        "<mm:think>", "</mm:think>", default=True, tokens=("<mm:think>", "</mm:think>")
    ),
    "mistral": ReasoningFormat(
        "[THINK]",
        "[/THINK]",
        starts_open=True,
        default=False,
        switch="reasoning_effort",
        tokens=("[THINK]", "[/THINK]"),
    ),
    "gemma4 gemma-4": ReasoningFormat(
        "<|channel>", "<channel|>", label="thought\n", default=False, tokens=("<|channel>", "<channel|>")
    ),
    "gpt_oss": ReasoningFormat(tokens=HARMONY_TOKENS),  # read by harmony.py
}
TOOL_FORMATS = {name: form for names, form in _TOOL_FORMATS.items() for name in names.split()}
REASONING_FORMATS = {name: form for names, form in _REASONING_FORMATS.items() for name in names.split()}

# With these, Dynamo's default for `skip_special_tokens` is false.
_SHOWN = {"deepseek_v41", "gemma4", "gemma-4", "kimi_k3", "kimi-k3", "minimax_m3", "minimax-m3"}
TOOLS_WITH_SPECIAL_TOKENS = {*_SHOWN, "harmony", "kimi_k2", "minimax_m3_nom", "minimax-m3-nom"}
REASONING_WITH_SPECIAL_TOKENS = {*_SHOWN, "gpt_oss", "kimi_k25", "mistral"}
