"""The formats of tool calls, as data, under the names that Dynamo gives its parsers.

To add a format:

1. Describe it here, or in `reasoning.py` or `channels.py`. Most formats are only markers for a shared reader:
   `EnvelopeFormat` (JSON that holds the name), `NamedFormat` (a name, then JSON) or `TagFormat` (a tag for
   each parameter).
2. If Dynamo builds a structural tag for it, add that to `frontend/compat/structural_tags.py`.
3. Add a writer to `FAMILIES` in `tests/chat/replies/writers.py`. The tests then compare the format with
   stock, and read back seeded replies that are cut anywhere.
4. Install the `fuzz` extra, and run `python -m tests.chat.replies.fuzz -max_total_time=600`.
"""

from dataclasses import dataclass

from .calls import CallFormat
from .json_calls import NAME, BareEnvelopeFormat, EnvelopeFormat, Envelopes, NamedFormat, PythonFormat
from .literals import GEMMA
from .markers import SPACE, Field, Marker, Pattern
from .tree_calls import TreeFormat
from .xml_calls import TAG_NAME, TagFormat


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """The ways in which one family of models writes tool calls."""

    variants: tuple[CallFormat, ...] = ()
    tokens: tuple[str, ...] = ()  # markup that may be special tokens, which the parser must see
    framing: tuple[str, ...] = ()  # markup around the answer, which is dropped


_KEY = Field(r'[^<>\n"]{1,256}+')
_BARE = BareEnvelopeFormat()
_HERMES = EnvelopeFormat("<tool_call>", "</tool_call>", must_close=True, lead="\n")
_NEMOTRON = EnvelopeFormat("<TOOLCALL>", "</TOOLCALL>", must_close=True)
_LLAMA = EnvelopeFormat("<|python_tag|>")
_QWEN_XML = TagFormat(
    section=("<tool_call>", "</tool_call>"),
    call=("<function=", TAG_NAME, ">"),
    call_end="</function>",
    parameter=("<parameter=", TAG_NAME, ">"),
    parameter_end="</parameter>",
    near_misses=(("<parameter name=", TAG_NAME, ">"),),
    own_lines=True,
    untyped={"null"},
)
_GLM = TagFormat(
    call=("<tool_call>", SPACE, NAME),
    call_end="</tool_call>",
    parameter=("<arg_key>", _KEY, "</arg_key>", SPACE, "<arg_value>"),
    parameter_end="</arg_value>",
    near_misses=(
        ("<arg_key>", _KEY, "</arg_key>", Pattern(r"\n?+"), Pattern("(?!<)")),
        ("<arg_key>", _KEY, SPACE, "<arg_value>"),
    ),
    untyped={"array", "object"},
)
_MINIMAX_M2 = TagFormat(
    section=("<minimax:tool_call>", "</minimax:tool_call>"),
    lead="\n",
    call=("<invoke name=", TAG_NAME, ">"),
    call_end="</invoke>",
    parameter=("<parameter name=", TAG_NAME, ">"),
    near_misses=(("<parameter=", TAG_NAME, ">"),),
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
KIMI_K3_TOKENS = ("<|open|>", "<|close|>", "<|sep|>")
KIMI_K3_FRAMING = (
    "<|open|>response<|sep|>",
    "<|close|>response<|sep|>",
    "<|close|>message<|sep|>",
    "<|end_of_msg|>",
)
_GEMMA = NamedFormat(
    section=("<|tool_call>", "<tool_call|>"), call=("call:", NAME), needs_section=True, syntax=GEMMA
)
_MUSE = TagFormat(
    section=("<atem:function_calls>", "</atem:function_calls>"),
    call=('<atem:invoke name="', _KEY, '">'),
    call_end="</atem:invoke>",
    parameter=('<atem:parameter name="', _KEY, '">'),
    parameter_end="</atem:parameter>",
    untyped={"array", "boolean", "null", "number", "object"},
)
_INKLING = EnvelopeFormat("", envelopes=Envelopes(("args",)))
_MISTRAL = (
    EnvelopeFormat("[TOOL_CALLS]", "[/TOOL_CALLS]"),
    NamedFormat(call=("[TOOL_CALLS]", NAME, "[CALL_ID]", Field(r"\w{1,64}+"), "[ARGS]")),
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
    "kimi_k3 kimi-k3": ToolFormat((_KIMI_K3,), KIMI_K3_TOKENS, KIMI_K3_FRAMING),
    "minimax_m2": ToolFormat((_MINIMAX_M2,)),
    "minimax_m3 minimax-m3 minimax_m3_nom minimax-m3-nom": ToolFormat((_MINIMAX_M3,), (_M3,)),
    "gemma4 gemma-4": ToolFormat((_GEMMA,), ("<|tool_call>", "<tool_call|>", '<|"|>')),
    # These are read only inside a message to a tool. See channels.py.
    "harmony": ToolFormat(),
    "muse muse_glimmer": ToolFormat((_MUSE,)),
    "inkling": ToolFormat((_INKLING,)),
}
TOOL_FORMATS = {name: form for names, form in _TOOL_FORMATS.items() for name in names.split()}

# With these, Dynamo's default for `skip_special_tokens` is false.
_SHOWN = {"deepseek_v41", "gemma4", "gemma-4", "kimi_k3", "kimi-k3", "minimax_m3", "minimax-m3"}
_SHOWN |= {"inkling", "muse", "muse_glimmer"}
TOOLS_WITH_SPECIAL_TOKENS = {*_SHOWN, "harmony", "kimi_k2", "minimax_m3_nom", "minimax-m3-nom"}
REASONING_WITH_SPECIAL_TOKENS = {*_SHOWN, "gpt_oss", "kimi_k25", "mistral"}
