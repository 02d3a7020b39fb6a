"""The prompt layouts in which Dynamo departs from a model's own files, written as templates.

Dynamo renders some models in Rust, whatever template they have, and patches the templates of others as it
loads them. As templates, those layouts resume and point into the request like any other. Beside the usual
variables they read `request_response_format` and `request_tool_choice`.
"""

import re
from importlib import resources

_DEEPSEEK = {
    "deepseek_v32": "deepseek_v32",
    "deepseek_v3_2": "deepseek_v32",
    "deepseek_v4": "deepseek_v4",
    "deepseek_v41": "deepseek_v4",
}

# MiniMax M2 always opens a thought. Dynamo closes it again if the request turns thinking off.
_MINIMAX_ENDING = re.compile(
    re.escape("{%- if add_generation_prompt -%}\n{{- ']~b]ai' ~ '\\n' ~ '<think>' ~ '\\n' }}\n")
    + r"(?=\{%- endif -%\}\s*\Z)"
)
_MINIMAX_CLOSING = (
    "{%- if not (thinking if thinking is boolean else enable_thinking if enable_thinking is boolean"
    " else thinking_mode != 'chat') -%}{{ '</think>\\n' }}{%- endif -%}"
)

# gpt-oss's template rejects a past reply that holds a channel's header, though its model may write one there.
_HARMONY_CHECK = re.compile(
    r'"<\|channel\|>analysis<\|message\|>" in (message\.\w+) or "<\|channel\|>final<\|message\|>" in \1'
)

# An early template of Gemma 4 reads `reasoning`. Dynamo has it write a segment of that before each call.
_GEMMA_REASONING = (
    "{%- if message.get('reasoning') and loop.index0 > ns_turn.last_user_idx"
    " and message.get('tool_calls') -%}\n"
    "        {{- '<|channel>thought\\n' + message['reasoning'] + '\\n<channel|>'}}\n    {%- endif -%}"
)
_GEMMA_CALL = (
    "{%- for tool_call in message['tool_calls'] -%}\n"
    + " " * 20
    + "{%- set function = tool_call['function'] -%}"
)
_GEMMA_CALLS_END = "{{- '}<tool_call|>' -}}\n" + " " * 16 + "{%- endfor -%}"
_GEMMA_THOUGHTS = (
    "{%- for thought in SEGMENTS if thought -%}"
    "{{ '<|channel>thought\\n' + thought + '\\n<channel|>' }}{%- endfor -%}"
)


def builtin_template(model_type: str, name: str) -> str | None:
    """Return the template for a model that Dynamo renders itself, or None for any other model.

    Args:
        model_type: From the model's config.json.
        name: The name under which it is served.
    """
    model_type = model_type.lower()
    if model_type == "kimi_k3":
        return _read(model_type)
    layout = _DEEPSEEK.get(model_type)
    if layout is None or (layout == "deepseek_v32" and "exp" in name.lower()):
        return None
    version = "{% set v41 = " + str(model_type == "deepseek_v41") + " %}"
    return version + _read("deepseek") + _read(layout)


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.jinja").read_text(encoding="utf-8")


def patched(source: str) -> str:
    """Return a template as the frontend uses it. Most stay as they are."""
    source = _HARMONY_CHECK.sub("false", source)
    if "<minimax:tool_call>" in source:
        return _MINIMAX_ENDING.sub(lambda found: found[0] + _MINIMAX_CLOSING, source)
    anchors = (_GEMMA_REASONING, _GEMMA_CALL, _GEMMA_CALLS_END, "<|tool_call>call:")
    if "reasoning_content" in source or not all(anchor in source for anchor in anchors):
        return source

    def thoughts(segments: str) -> str:
        return _GEMMA_THOUGHTS.replace("SEGMENTS", segments)

    return (
        source.replace(
            _GEMMA_REASONING,
            "{%- set segments = message.reasoning_content or [] -%}"
            "{%- set segments = [segments] if segments is string else segments -%}"
            + thoughts("([] if message.tool_calls else segments)"),
        )
        .replace(_GEMMA_CALL, _GEMMA_CALL + thoughts("[segments[loop.index0]]"))
        .replace(_GEMMA_CALLS_END, _GEMMA_CALLS_END + thoughts("[segments[message.tool_calls|length]]"))
    )
