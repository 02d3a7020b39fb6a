"""Replies as models write them, well formed and not, for each natively parsed format."""

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "edit",
            "description": "Change a file",
            "parameters": {
                "type": "object",
                "properties": {
                    "path": {"type": "string"},
                    "line": {"type": "integer"},
                    "ratio": {"type": "number"},
                    "force": {"type": "boolean"},
                    "tags": {"type": "array"},
                    "options": {"type": "object"},
                    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
                    "note": {"type": ["string", "null"]},
                    "free": {},
                },
            },
        },
    },
    {"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}},
]

# Served name -> family, tool-call parser, reasoning parser.
MODELS = {
    "plain": ("smollm2", None, None),
    "hermes": ("qwen3", "hermes", "qwen3"),
    "qwen25": ("qwen3", "qwen25", None),
    "coder": ("qwen3", "qwen3_coder", None),
    "llama": ("llama3_1", "llama3_json", None),
    "v3": ("deepseek_v3", "deepseek_v3", "deepseek_r1"),
    "hybrid": ("smollm2", None, "deepseek_v3_1"),
    "v31": ("deepseek_v3", "deepseek_v3_1", "basic"),
    "kimi": ("smollm2", "kimi_k2", "kimi_k25"),
    "harmony": ("gptoss", "harmony", "gpt_oss"),
}

ARGUMENTS = '{"path": "caf\\u00e9/日本.py", "line": 3, "ratio": 1.50, "options": {"z": [1, null], "a": "}"}}'
EDIT = f'{{"name": "edit", "arguments": {ARGUMENTS}}}'
NOW = '{"name": "now", "arguments": {}}'


def hermes(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def coder(name, **parameters):
    lines = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in parameters.items())
    return f"<tool_call>\n<function={name}>\n{lines}</function>\n</tool_call>"


def deepseek(*bodies, between=""):
    calls = between.join(f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>" for body in bodies)
    return f"<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>"


def v3(name, arguments):
    return f"function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```"


def v31(name, arguments):
    return f"{name}<｜tool▁sep｜>{arguments}"


ANALYSIS = "<|channel|>analysis<|message|>Think é.<|end|><|start|>assistant"
HARMONY_EDIT = f"<|channel|>commentary to=functions.edit <|constrain|>json<|message|>{ARGUMENTS}<|call|>"
PROSE = "  If a < b, use {x: 1} or <tool> and <think-tank>.\n\n日本語 🙂🧑‍🚀 <"

_HERMES = {
    "prose": PROSE,
    "call": hermes(EDIT),
    "text then call": "I will edit.\n\n" + hermes(EDIT),
    "two calls": hermes(EDIT, NOW),
    "text after": hermes(NOW) + "\nDone.",
    "text between": "A " + hermes(NOW) + " and " + hermes(EDIT) + "\n",
    "unknown tool": hermes('{"name": "other", "arguments": {"a": 1}}'),
    "parameters key": hermes('{"name": "edit", "parameters": {"line": 1}}'),
    "no arguments": hermes('{"name": "now"}'),
    "string arguments": hermes('{"name": "edit", "arguments": "{\\"line\\": 1}"}'),
    "list": hermes(f"[{EDIT}, {NOW}]"),
    "end marker in a string": hermes('{"name": "edit", "arguments": {"path": "a</tool_call>b"}}'),
    "raw newline in a string": hermes('{"name": "edit", "arguments": {"path": "a\nb"}}'),
    "huge number": hermes('{"name": "edit", "arguments": {"line": 123456789012345678901234567890}}'),
    "not json": "See " + hermes("edit(line=3)") + " there",
    "no end marker": "<tool_call>\n" + EDIT,
    "cut in the arguments": 'Go <tool_call>\n{"name": "edit", "arguments": {"path": "a',
    "cut after the marker": "Go <tool_call>",
    "stray end marker": "a </tool_call> b",
    "bare json": NOW,
    "json with a name": '{"name": "Ada", "age": 36}',
}

REPLIES = {
    "plain": {"prose": PROSE, "markup": "<think>a</think>" + hermes(NOW), "special": "a<|im_start|>b"},
    "hermes": {
        **_HERMES,
        "think": "<think>\nHm, é.\n</think>\n\nYes.",
        "think then call": "<think>\nHm.\n</think>\n\n" + hermes(EDIT),
        "empty think": "<think>\n\n</think>\n\nYes.",
        "think twice": "a <think>b</think> c <think>d</think> e",
        "cut in think": "<think>\nHm </thi",
        "call in think": "<think>Maybe " + hermes(NOW) + "</think>No.",
        "only think end": "Hm.</think>Yes.",
        "nested think": "<think>a<think>b</think>c</think>d",
    },
    "qwen25": _HERMES,
    "coder": {
        "prose": PROSE,
        "call": coder(
            "edit", path="a.py", line=3, ratio=1.5, force="true", tags='["a", 1]', options='{"b": 1}'
        ),
        "text then calls": "I will edit.\n\n" + coder("edit", path="é") + "\n" + coder("now"),
        "text after": coder("now") + "\nDone.",
        "code": coder("edit", path='    if a < b && c:\n        print("&lt;x&gt;")\n'),
        "strings stay": coder("edit", path="123", note="456", free="789", extra="true"),
        "quoted": coder("edit", path='"a"'),
        "nulls": coder("edit", path="null", line="null", limit="null", note="null", free="null"),
        "union": coder("edit", limit=5),
        "python values": coder("edit", force="True", tags="['a', None]", options="{'b': True}", ratio="2.0"),
        "wrong types": coder("edit", line="three", ratio="x", force="maybe", tags="a, b", options="{"),
        "numbers": coder("edit", line=" -7 ", ratio="1e3"),
        "unknown tool": coder("other", a=1, b='{"c": 2}'),
        "no wrapper": "Go <function=edit>\n<parameter=line>\n3\n</parameter>\n</function>",
        "no opening": coder("now").removeprefix("<tool_call>\n") + "\nDone.",
        "no parameter end": coder("edit", path="a", line=3).replace("</parameter>\n", ""),
        "no end marker": coder("edit", line=3).removesuffix("</tool_call>"),
        "cut in a value": "Go " + coder("edit", line=3, path="a.py").partition(".py")[0],
        "not a function": "See <tool_call>x</tool_call> there",
    },
    "llama": {
        "prose": PROSE,
        "call": EDIT.replace("arguments", "parameters"),
        "tagged": "<|python_tag|>" + EDIT,
        "two calls": f"{EDIT}; {NOW}",
        "tagged code": "<|python_tag|>print(1)",
        "two tagged": f"<|python_tag|>{EDIT};{NOW}",
        "list": f"[{EDIT}, {NOW}]",
        "text then call": "I will edit. " + EDIT,
        "text after": NOW + " Done.",
        "typed": '{"type": "function", "name": "edit", "parameters": {"line": 1}}',
        "other json": 'Here: {"name": "Ada", "age": 36} is it.',
        "code": "int f() { return g(a[0]); }\nThat is all.",
        "unknown tool": '{"name": "other", "parameters": {"a": 1}}',
        "cut in the arguments": '{"name": "edit", "parameters": {"path": "a',
    },
    "v3": {
        "think": "Hm, é.\n</think>\n\nYes.",
        "think opened again": "<think>\nHm.\n</think>Yes.",
        "never ends": PROSE,
        "call": "Hm.</think>" + deepseek(v3("edit", ARGUMENTS)),
        "text then calls": "Hm.</think>Go.\n"
        + deepseek(v3("edit", ARGUMENTS), v3("now", "{}"), between="\n"),
        "text after": "</think>" + deepseek(v3("now", "{}")) + "\nDone.",
        "fence in a string": "</think>" + deepseek(v3("edit", '{"path": "```json\\n1\\n```"}')),
        "not json": "</think>See " + deepseek(v3("edit", "{line: 3}")),
        "no end marker": "</think>" + deepseek(v3("now", "{}")).removesuffix("<｜tool▁calls▁end｜>"),
        "cut in the arguments": "</think>Go " + deepseek(v3("edit", ARGUMENTS)).partition("line")[0],
    },
    "v31": {
        "prose": PROSE,
        "think": "<think>Hm.</think>Yes.",
        "call": deepseek(v31("edit", ARGUMENTS)),
        "text then calls": "Go. " + deepseek(v31("edit", ARGUMENTS), v31("now", "{}")),
        "no wrapper": "<｜tool▁call▁begin｜>" + v31("now", "{}") + "<｜tool▁call▁end｜>",
        "not json": "See " + deepseek(v31("edit", "{line: 3}")),
        "cut in the second": deepseek(v31("now", "{}"), v31("edit", ARGUMENTS)).partition("line")[0],
    },
    "harmony": {
        "final": "<|channel|>final<|message|>" + PROSE + "<|return|>",
        "analysis then final": ANALYSIS + "<|channel|>final<|message|>Yes.<|return|>",
        "analysis twice": ANALYSIS * 2 + "<|channel|>final<|message|>Yes.",
        "call": ANALYSIS + HARMONY_EDIT,
        "call alone": HARMONY_EDIT,
        "recipient first": ANALYSIS + " to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
        "call in analysis": "<|channel|>analysis to=functions.now <|constrain|>json<|message|>{}<|call|>",
        "preamble": "<|channel|>commentary<|message|>I will edit.<|end|><|start|>assistant" + HARMONY_EDIT,
        "two calls": HARMONY_EDIT + "<|start|>assistant" + HARMONY_EDIT.replace("edit", "now"),
        "built-in tool": ANALYSIS + '<|channel|>analysis to=browser.search code<|message|>{"q": 1}<|call|>',
        "not json": "<|channel|>commentary to=functions.edit<|message|>line=3<|call|>",
        "no call token": ANALYSIS + HARMONY_EDIT.removesuffix("<|call|>"),
        "cut in the arguments": ANALYSIS + HARMONY_EDIT.partition("line")[0],
        "cut in analysis": "<|channel|>analysis<|message|>Think",
        "no header": "Just text.",
    },
}

# The test copy of gpt-oss has no template. Replies depend only on how the prompt ends.
HARMONY_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "<|start|>assistant"
)

_HERMES_KEPT = {
    "end marker in a string": ("", "", [("edit", '{"path": "a</tool_call>b"}')]),
    "string arguments": ("", "", [("edit", '{"line": 1}')]),
    "raw newline in a string": ("", "", [("edit", '{"path": "a\\nb"}')]),
    **{
        case: ("", _HERMES[case], []) for case in ("not json", "cut in the arguments", "cut after the marker")
    },
}
_ONLY_TEXT = [("coder", "cut in a value"), ("coder", "not a function"), ("llama", "cut in the arguments")]
_ONLY_TEXT += [("v3", "not json"), ("v3", "cut in the arguments"), ("v31", "not json")]

# Where stock Dynamo loses or garbles what the model wrote: the reasoning, content and calls given here.
BETTER_THAN_STOCK = {
    ("hermes", "cut in think"): ("\nHm </thi", "", []),
    ("hermes", "think twice"): ("", REPLIES["hermes"]["think twice"], []),
    ("hermes", "only think end"): ("", "Hm.</think>Yes.", []),
    ("hermes", "nested think"): ("a<think>b", "c</think>d", []),
    **{(model, case): right for model in ("hermes", "qwen25") for case, right in _HERMES_KEPT.items()},
    ("qwen25", "no end marker"): ("", "", [("edit", ARGUMENTS)]),
    ("coder", "code"): ("", "", [("edit", r'{"path":"    if a < b && c:\n        print(\"&lt;x&gt;\")\n"}')]),
    ("coder", "nulls"): (
        "",
        "",
        [("edit", '{"path":"null","line":null,"limit":null,"note":null,"free":null}')],
    ),
    ("coder", "wrong types"): (
        "",
        "",
        [("edit", '{"line":"three","ratio":"x","force":"maybe","tags":"a, b","options":"{"}')],
    ),
    ("coder", "no parameter end"): ("", "", [("edit", '{"path":"a","line":3}')]),
    **{(model, case): ("", REPLIES[model][case].removeprefix("</think>"), []) for model, case in _ONLY_TEXT},
    ("v31", "cut in the second"): (
        "",
        REPLIES["v31"]["cut in the second"].partition("end｜>")[2],
        [("now", "{}")],
    ),
    **{
        ("harmony", case): ("Think é.", REPLIES["harmony"][case].removeprefix(ANALYSIS), [])
        for case in ("built-in tool", "cut in the arguments")
    },
    ("hermes", "json with a name"): ("", '{"name": "Ada", "age": 36}', []),
    ("qwen25", "json with a name"): ("", '{"name": "Ada", "age": 36}', []),
    ("llama", "two calls"): ("", "", [("edit", ARGUMENTS), ("now", "{}")]),
    ("llama", "two tagged"): ("", "", [("edit", ARGUMENTS), ("now", "{}")]),
    ("llama", "text then call"): ("", "I will edit. ", [("edit", ARGUMENTS)]),
    ("llama", "tagged code"): ("", "print(1)", []),
    ("v3", "fence in a string"): ("", "", [("edit", '{"path": "```json\\n1\\n```"}')]),
    ("v3", "think"): ("Hm, é.", "Yes.", []),
    ("v3", "think opened again"): ("Hm.", "Yes.", []),
    ("v31", "think"): ("Hm.", "Yes.", []),
    ("harmony", "final"): ("", PROSE, []),
    ("harmony", "recipient first"): ("Think é.", "", [("now", "{}")]),
    ("harmony", "no call token"): ("Think é.", "", [("edit", ARGUMENTS)]),
    ("harmony", "no header"): ("", "Just text.", []),
}
