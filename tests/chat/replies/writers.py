"""Write calls as each family of models does, sharing no code with the parsers, and read replies back."""

import functools
import json
from typing import NamedTuple

import tiktoken

from dynamo_graphtok.chat.replies import CALLS, CONTENT, REASONING, CallState, ReplyFormat
from dynamo_graphtok.chat.replies.output import joined_calls
from dynamo_graphtok.tokenizer.decoding import Decoder
from dynamo_graphtok.tokenizer.reference import TiktokenReference

M3 = "]<]minimax[>["
JSON_TYPES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def bare(value):
    return value if isinstance(value, str) else dumps(value)


def each(template, items, between=""):
    return between.join(template(*item) for item in items)


def envelopes(calls, key="arguments"):
    return [dumps({"name": name, key: arguments}) for name, arguments in calls]


def hermes(calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in envelopes(calls))


def listed(opening, closing=""):
    return lambda calls: f"{opening}[{', '.join(envelopes(calls))}]{closing}"


def qwen_xml(calls):
    def call(name, arguments):
        lines = each(
            lambda key, value: f"<parameter={key}>\n{bare(value)}\n</parameter>\n", arguments.items()
        )
        return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"

    return each(call, calls, "\n")


def glm(calls, newline=""):
    def pair(key, value):
        return f"<arg_key>{key}</arg_key>{newline}<arg_value>{bare(value)}</arg_value>{newline}"

    return each(
        lambda name, values: f"<tool_call>{name}{newline}{each(pair, values.items())}</tool_call>", calls
    )


def minimax_m2(calls):
    def call(name, arguments):
        lines = each(
            lambda key, value: f'<parameter name="{key}">{bare(value)}</parameter>\n', arguments.items()
        )
        return f'<invoke name="{name}">\n{lines}</invoke>\n'

    return f"<minimax:tool_call>\n{each(call, calls)}</minimax:tool_call>"


def minimax_m3(calls):
    def element(key, value):
        return f"{M3}<{key}>{body(value)}{M3}</{key}>"

    def body(value):
        if isinstance(value, list):
            return "".join(element("item", item) for item in value)
        return each(element, value.items()) if isinstance(value, dict) else bare(value)

    invokes = each(
        lambda name, arguments: f'{M3}<invoke name="{name}">{body(arguments)}{M3}</invoke>\n', calls
    )
    return f"{M3}<tool_call>\n{invokes}{M3}</tool_call>"


def dsml(section, space=""):
    tag = f"｜DSML｜{space}"

    def parameter(key, value):
        is_string = dumps(isinstance(value, str))
        return f'<{tag}parameter name="{key}" string="{is_string}">{bare(value)}</{tag}parameter>\n'

    def call(name, arguments):
        return f'<{tag}invoke name="{name}">\n{each(parameter, arguments.items())}</{tag}invoke>\n'

    return lambda calls: f"\n\n<{tag}{section}>\n{each(call, calls)}</{tag}{section}>"


def deepseek(body):
    def call(name, arguments):
        return f"<｜tool▁call▁begin｜>{body(name, dumps(arguments))}<｜tool▁call▁end｜>"

    return lambda calls: f"<｜tool▁calls▁begin｜>{each(call, calls)}<｜tool▁calls▁end｜>"


def kimi_k2(calls):
    written = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{dumps(values)}<|tool_call_end|>"
        for index, (name, values) in enumerate(calls)
    )
    return f"<|tool_calls_section_begin|>{written}<|tool_calls_section_end|>"


def kimi_k3(calls):
    def tag(name, attributes, body):
        return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"

    def argument(key, value):
        return tag("argument", f' key="{key}" type="{JSON_TYPES.get(type(value), "number")}"', bare(value))

    written = (
        tag("call", f' tool="{name}" index="{index}"', each(argument, arguments.items()))
        for index, (name, arguments) in enumerate(calls, 1)
    )
    return tag("tools", "", "".join(written))


def gemma(calls):
    def spell(value):
        if isinstance(value, dict):
            return "{" + each(lambda key, member: f"{key}:{spell(member)}", value.items(), ",") + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(spell, value)) + "]"
        return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)

    return each(lambda name, arguments: f"<|tool_call>call:{name}{spell(arguments)}<tool_call|>", calls)


def pythonic(calls):
    def call(name, arguments):
        return f"{name}({each(lambda key, value: f'{key}={value!r}', arguments.items(), ', ')})"

    return f"[{each(call, calls, ', ')}]"


def harmony(calls):
    header = "<|channel|>commentary to=functions.{} <|constrain|>json<|message|>"
    return each(
        lambda name, values: f"{header.format(name)}{dumps(values)}<|call|>", calls, "<|start|>assistant"
    )


def muse(calls):
    def call(name, arguments):
        lines = each(
            lambda key, value: f'<atem:parameter name="{key}">{bare(value)}</atem:parameter>\n',
            arguments.items(),
        )
        invoke = f'<atem:invoke name="{name}">\n{lines}</atem:invoke>\n'
        return f"{MUSE_NEXT} to={name}<|message|><atem:function_calls>\n{invoke}</atem:function_calls>"

    return each(call, calls)


def inkling(calls):
    def call(name, arguments):
        return f"{INKLING_NEXT}{name}<|content_invoke_tool_json|>{dumps({'name': name, 'args': arguments})}"

    return each(call, calls) + "<|end_message|>"


class Family(NamedTuple):
    """A pair of parsers, and how the models that use it write."""

    calls: str
    reasoning: str | None
    write_calls: object
    think: tuple[str, str] = ("<think>", "</think>")
    answer: tuple[str, str] = ("", "")
    arguments: dict = {}  # the template arguments that turn reasoning on  # noqa: RUF012
    lead: str = ""  # between a text and the calls

    def write(self, reasoning, content, calls):
        thought = reasoning.join(self.think) if self.reasoning else ""
        return (
            thought
            + content.join(self.answer)
            + (self.lead * bool(content) + self.write_calls(calls) if calls else "")
        )


THINKING = {"thinking": True}
NEXT = "<|end|><|start|>assistant"
MUSE_NEXT, INKLING_NEXT = "<|eom|><|start|>assistant", "<|end_message|><|message_model|>"
PADDED = "", "\n</think>\n\n"
FAMILIES = {
    "qwen3": Family("hermes", "qwen3", hermes, lead="\n"),
    "qwen3.5": Family("qwen3_coder", "qwen3", qwen_xml),
    "nemotron 3": Family("nemotron_nano", "nemotron_v3", qwen_xml, PADDED),
    "nemotron deci": Family("nemotron_deci", "nemotron_deci", listed("<TOOLCALL>", "</TOOLCALL>")),
    "glm 4.5": Family("glm47", "glm45", functools.partial(glm, newline="\n")),
    "glm 5": Family("glm47", "glm45", glm),
    "kimi k2.5": Family("kimi_k2", "kimi_k25", kimi_k2, ("", "</think>")),
    "kimi k2": Family("kimi_k2", "kimi", kimi_k2, ("◁think▷", "◁/think▷")),
    "kimi k3": Family(
        "kimi_k3",
        "kimi_k3",
        kimi_k3,
        ("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
    ),
    "minimax m2": Family("minimax_m2", "minimax_m2", minimax_m2, PADDED, lead="\n"),
    "minimax m3": Family("minimax_m3", "minimax_m3", minimax_m3, ("<mm:think>", "</mm:think>")),
    "deepseek r1": Family(
        "deepseek_v3",
        "deepseek_r1",
        deepseek("function<｜tool▁sep｜>{}\n```json\n{}\n```".format),
        PADDED,
    ),
    "deepseek v3.1": Family(
        "deepseek_v3_1",
        "deepseek_v3_1",
        deepseek("{}<｜tool▁sep｜>{}".format),
        ("", "</think>"),
        arguments=THINKING,
    ),
    "deepseek v3.2": Family("deepseek_v3_2", "deepseek_v3_2", dsml("function_calls"), ("", "</think>")),
    "deepseek v4": Family("deepseek_v4", "deepseek_v4", dsml("tool_calls")),
    "deepseek v4.1": Family("deepseek_v41", "deepseek_v41", dsml("calls", " ")),
    "magistral": Family(
        "mistral",
        "mistral",
        listed("[TOOL_CALLS]"),
        ("[THINK]", "[/THINK]"),
        arguments={"reasoning_effort": "high"},
    ),
    "devstral": Family(
        "mistral",
        None,
        lambda calls: each(lambda name, values: f"[TOOL_CALLS]{name}[ARGS]{dumps(values)}", calls),
    ),
    "gemma 4": Family("gemma4", "gemma4", gemma, ("<|channel>thought\n", "\n<channel|>"), arguments=THINKING),
    "llama 3": Family("llama3_json", None, lambda calls: "; ".join(envelopes(calls, "parameters"))),
    "llama 4": Family("pythonic", None, pythonic),
    "phi-4": Family("phi4", None, listed("functools")),
    "jamba": Family("jamba", None, listed("<tool_calls>", "</tool_calls>")),
    "gpt-oss": Family(
        "harmony",
        "gpt_oss",
        lambda calls: NEXT + harmony(calls),
        ("<|channel|>analysis<|message|>", NEXT),
        ("<|channel|>final<|message|>", ""),
    ),
    "muse": Family("muse", "muse", muse, (" to=self<|message|>", MUSE_NEXT), (" to=user<|message|>", "")),
    "inkling": Family(
        "inkling", "inkling", inkling, ("<|content_thinking|>", INKLING_NEXT), ("<|content_text|>", "")
    ),
    "granite": Family(
        "hermes", "granite", hermes, ("Here is my thought process:", "Here's my response:"), lead="\n"
    ),
}
CHANNELS = ("gpt-oss", "muse", "inkling")


class Read(NamedTuple):
    reasoning: str
    content: str
    calls: list  # of (name, arguments), with the arguments parsed
    cut_short: bool = False
    broken: tuple = ()  # the name and the unfinished arguments of each long call that broke


@functools.cache
def byte_format(calls, reasoning):
    """A format whose ids are bytes, so that a reply can be cut anywhere, even inside a character."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    return ReplyFormat(Decoder(TiktokenReference(encoding)), calls, reasoning)


def fold(reader, pieces, at_limit=False, parse=json.loads):
    """Feed the pieces of ids, and gather all that the reader gives."""
    runs = []
    for piece in pieces:
        reader.feed(piece)
        runs += reader.take()
    reader.finish(at_limit)
    runs += reader.take()
    assert all(items for _, items in runs)
    reasoning, content = ("".join(text for kind, text in runs if kind == one) for one in (REASONING, CONTENT))
    calls = joined_calls([call for kind, calls in runs if kind == CALLS for call in calls])
    whole = [(call.name, parse(call.arguments)) for call in calls if call.state is CallState.WHOLE]
    broken = tuple((call.name, call.arguments) for call in calls if call.state is CallState.BROKEN)
    assert len(whole) + len(broken) == len(calls) == reader.call_count
    assert reader.has_broken_call == bool(broken)
    return Read(reasoning, content, whole, reader.cut_short, broken)


def read(family, text, *, step=None, at_limit=False, parse=json.loads, **request):
    """Read `text` whole, or `step` bytes at a time."""
    data = list(text.encode())
    reader = byte_format(family.calls, family.reasoning).start(
        **{"template_arguments": family.arguments, **request}
    )
    pieces = [data[at : at + step] for at in range(0, len(data), step)] if step else [data]
    return fold(reader, pieces, at_limit, parse)
