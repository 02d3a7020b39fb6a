"""What a model wrote comes back to it, on every template, format and API, through the official SDKs.

The oracle is the template under transformers, given the conversation as the model had it. The worker writes
each reply as that template shows it, if it does, since that is how the model was trained to write.

A run has one template for each format. GRAPHTOK_TEST_TEMPLATES=0:110 chooses others, as in `sample`,
and GRAPHTOK_TEST_SEED other conversations.
"""

import itertools
import os
import random
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from dynamo_graphtok.chat.rendering import ChatTemplate, builtin_template
from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import TEMPLATES, says
from tests.chat.rendering.sample import CURRENT, SAMPLE, chosen
from tests.chat.rendering.stock import TOKENS, write_tokenizer
from tests.chat.replies.writers import FAMILIES
from tests.frontend.apis.sdk_agents import AGENTS
from tests.support.pair import QUIET
from tests.support.templates import trl_templates

# A published template's family, by its name. One that has none here gets only texts.
WRITES = {
    r"qwen3_(coder|[568])": "qwen3.5",
    r"qwen3|qwen2_5(?!_vl)": "qwen3",
    r"nemotron": "nemotron 3",
    r"glm4moe": "glm 4.5",
    r"glm|laguna": "glm 5",
    r"deepseekv3(_v[23])?$|deepseek_r1": "deepseek r1",
    r"deepseekv3": "deepseek v3.1",
    r"deepseekv4": "deepseek v4.1",
    r"mistral_(large|medium)": "magistral",
    r"mistral_(nemo|7b)": "devstral",
    r"gemma4_(?!v[26])|gemma4$|diffusion": "gemma 4",
    r"llama3_[12]$": "llama 3",
    r"gptoss": "gpt-oss",
    r"muse": "muse",
    r"inkling": "inkling",
}
LAYOUTS = {f"deepseek_v{version.replace('.', '')}": f"deepseek v{version}" for version in ("3.2", "4", "4.1")}
# The formats whose own templates are not at hand borrow another.
BORROWED = {"kimi k2.5": "kimi_like", "kimi k3": "kimi_k3"}
BORROWED |= dict.fromkeys(["kimi k2", "minimax m2", "minimax m3", "nemotron deci", "granite"], "qwen3")
BORROWED |= dict.fromkeys(["llama 4", "phi-4", "jamba"], "qwen2_5")
ENTRIES = [*CURRENT, "qwen3_6", "glm4moe", "deepseekv3_v5", "mistral_nemo", "muse_spark", "inkling"]
ENTRIES += ["deepseekv4_1_flash", *LAYOUTS, *BORROWED]
if "GRAPHTOK_TEST_TEMPLATES" in os.environ:
    ENTRIES = [
        name for name, _ in (chosen(trl_templates(), each) for each in SAMPLE) if "training" not in name
    ]

PROPERTIES = {"text": {"type": "string", "description": "a"}, "line": {"type": "integer", "description": "b"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
FUNCTIONS = [{"name": name, "description": "Does it.", "parameters": SCHEMA} for name in ("note", "peek")]
WORDS = ["a", "b c", "é", "日本", "🙂", "&amp;", '"', "\\", "\n", "\n\n  x", "{", "<", "12", "long " * 30]
MARKS = re.compile(r"(?:thought|said|value|found|asked)\d+x")


def subject(entry):
    """A model for an entry, its family, and a function from messages to the right prompt or None."""
    if entry in LAYOUTS or entry in BORROWED:
        family, name = LAYOUTS.get(entry, entry), BORROWED.get(entry, entry)
        source = builtin_template(name, name) or TEMPLATES.get(name) or trl_templates()[name]
    else:
        name, source = chosen(trl_templates(), entry)
        family = next((family for names, family in WRITES.items() if re.match(names, name)), None)
    layout = builtin_template(name, name) and ChatTemplate(
        source, TOKENS
    )  # transformers has no template then

    def oracle(messages, tools, arguments, prompt=True):
        try:
            if layout:
                return layout.render(messages, tools, arguments, add_generation_prompt=prompt).prompt.decode()
            options = {"chat_template": source, "add_generation_prompt": prompt, **TOKENS, **arguments}
            return render_jinja_template([messages], tools, **options)[0][0]
        except Exception:
            return None

    return SimpleNamespace(
        name=name,
        source=source,
        family=FAMILIES.get(family),
        oracle=oracle,
        is_own=entry not in BORROWED or "kimi" in name,
    )


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = write_tokenizer(tmp_path_factory.mktemp("bytes"))
    subjects, models = {entry: subject(entry) for entry in ENTRIES}, []
    for number, (entry, each) in enumerate(subjects.items()):
        each.model = f"m{number}"
        parsers = (each.family.calls, each.family.reasoning) if each.family else (None, None)
        source, config = ("unused", {"model_type": entry}) if entry in LAYOUTS else (each.source, {})
        models.append(Model(each.model, folder, 100_000, *parsers, source, config))
    with Cluster(QUIET) as cluster:
        worker = cluster.scripted_worker(*models, record=True)
        (port,) = cluster.frontend(flags=["--enable-anthropic-api", "--graphtok-verify-share", "0"]).ports
        cluster.wait_ready()
        url, options = f"http://127.0.0.1:{port}", {"api_key": "none", "max_retries": 0}
        with (
            openai.OpenAI(base_url=f"{url}/v1", **options) as one,
            anthropic.Anthropic(base_url=url, **options) as other,
        ):
            tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            yield SimpleNamespace(
                subjects=subjects, worker=worker, tokenizer=tokenizer, openai=one, anthropic=other
            )


class Session:
    """One conversation, as the agent has it and, in `truth`, as the model had it."""

    def __init__(self, rig, subject, api, rng):
        self.rig, self.subject, self.family, self.rng = rig, subject, subject.family, rng
        functions = FUNCTIONS if self.family else []
        self.tools = [{"type": "function", "function": each} for each in functions] or None
        effort = "high" if self.family and self.family.reasoning == "mistral" else None
        self.agent = AGENTS[api](rig, subject.model, functions, rng, effort)
        self.arguments = {"enable_thinking": True, "thinking": True} | (
            {"reasoning_effort": effort} if effort else {}
        )
        if api == "messages":
            self.arguments["truncate_history_thinking"] = False
        self.truth, self.numbers, self.call_count = [], itertools.count(), 0
        self.last = None  # the last prompt, the oracle's, and the reply to it

    def text(self, kind):
        return f"{kind}{next(self.numbers)}x {''.join(self.rng.choices(WORDS, k=self.rng.randrange(4)))}."

    def oracle(self, *more, prompt=True):
        return self.subject.oracle([*self.truth, *more], self.tools, self.arguments, prompt)

    def some_reply(self, calls):
        # Mistral's older models write their ids only in a reply that has no text.
        speaks = not calls or (self.rng.random() < 0.5 and self.family is not FAMILIES["devstral"])
        message = says("assistant", self.text("said") if speaks else "")
        if not speaks and self.subject.name == "inkling":  # which would show an empty text
            del message["content"]
        if self.family and self.family.reasoning:
            message["reasoning_content"] = self.text("thought")
        for _ in range(calls):
            name, arguments = self.rng.choice(FUNCTIONS)["name"], {"line": 7, "text": self.text("value")}
            is_kimi, self.call_count = self.family.calls == "kimi_k2", self.call_count + 1
            id = f"functions.{name}:{self.call_count + 4}" if is_kimi else f"Call{self.call_count:05}"
            call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append(call)
        return message

    def written(self, message, before):
        """The reply's text: what the template adds to the prompt for it, less the end of the turn."""
        closed, plain = (self.oracle(each, prompt=False) or "" for each in (message, says("assistant", "\a")))
        reply = closed.removeprefix(before).removesuffix(plain.rpartition("\a")[2])
        is_whole = sorted(MARKS.findall(reply)) == sorted(MARKS.findall(repr(message)))
        if self.subject.is_own and closed.startswith(before) and is_whole:
            # A space that some templates write before an answer is theirs, and so is the start of a result.
            return (reply if self.family else reply.removeprefix(" ")).removesuffix("<|tool_response>")
        if not self.family:
            return message["content"]
        calls = [tuple(call["function"].values()) for call in message.get("tool_calls", ())]
        reply = self.family.write(message.get("reasoning_content"), message.get("content", ""), calls)
        return reply.removeprefix("<think>") if before.rstrip().endswith("<think>") else reply

    def say(self):
        self.agent.say(text := self.text("asked"))
        self.truth.append(says("user", text))

    def step(self, calls):
        message, right = self.some_reply(calls), self.oracle()
        reply = self.written(message, right or self.last[0])
        self.rig.worker.forget()
        ids = self.rig.tokenizer.encode(reply).ids
        self.rig.worker.play(Script(ids, tokens_per_chunk=self.rng.choice([16, 4000])))
        got = self.agent.ask(stream=self.rng.random() < 0.5)
        made = message.get("tool_calls", ())
        assert [call[1:] for call in got] == [tuple(call["function"].values()) for call in made], reply
        (request,) = self.rig.worker.requests()
        self.check(prompt := self.rig.tokenizer.decode(request["token_ids"], False), right)
        self.last = prompt, right, reply
        results = [(call[0], self.text("found")) for call in got]
        self.truth.append(message)
        self.truth += [
            says("tool", text, tool_call_id=c["id"]) for c, (_, text) in zip(made, results, strict=True)
        ]
        if results:
            self.agent.answer(self.rng.sample(results, len(results)))

    def check(self, prompt, right):
        everything, shown = MARKS.findall(repr(self.truth)), MARKS.findall(prompt)
        needed = [mark for mark in everything if mark in (right or "") or mark.startswith(("value", "found"))]
        assert set(needed) <= set(shown), prompt
        assert len(shown) == len(set(shown)), prompt
        # Each result must stand in its call's place, or else name the call.
        ids = [message["tool_call_id"] for message in self.truth if message["role"] == "tool"]
        assert all(id in prompt for id in ids if id in (right or "")), prompt
        if not any(id in prompt for id in ids):
            assert [m for m in shown if "found" in m] == [m for m in everything if "found" in m]
            if self.subject.is_own and right and set(everything) <= set(MARKS.findall(right)):
                assert prompt == right
        if self.last and right and self.last[1]:
            last_prompt, last_right, reply = self.last
            for more in ("", reply):
                if right.startswith(last_right + more) and shown_alike(last_prompt, last_right):
                    assert prompt[: len(last_prompt + more)] == last_prompt + more


def shown_alike(prompt, right):
    return set(MARKS.findall(prompt)) == set(MARKS.findall(right))


@pytest.mark.parametrize("api", AGENTS)
@pytest.mark.parametrize("entry", ENTRIES)
def test_what_the_model_wrote_comes_back(rig, entry, api):
    rng = random.Random(f"{entry} {api} {os.environ.get('GRAPHTOK_TEST_SEED', '')}")
    session = Session(rig, rig.subjects[entry], api, rng)
    session.say()
    if session.oracle() is None:
        assert session.subject.name.startswith(("idefics", "llava", "smolvlm"))  # which read only parts
        return
    for calls in rng.sample([1, rng.choice([2, 3])], 2) if session.family else ():
        session.step(calls)
        if rng.random() < 0.25:
            session.say()
    session.step(0)
    session.say()
    session.step(0)
