"""`Tokenizer.encode_spans`: the choice of engine, and next turns from a memo on the CPU."""

import asyncio
import json
import random
import threading

import pytest

from dynamo_graphtok import DeviceError, InputError
from dynamo_graphtok.errors import Declined
from dynamo_graphtok.tokenizer.cache.overlap import common_start
from dynamo_graphtok.tokenizer.hard_strings import hard_strings
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.spans import Section, SectionWriter, Spans
from tests.support.families import folder, hard_conversations
from tests.support.spans import spans_of
from tests.support.tokenizers import ScriptedGpu, gpt2, model_of, on_cpu, prose, toy_file

TOOLS = Section.of(prose(99, 600).encode())


class Chat:
    """Encodes one request after another as a frontend would, and checks each against the reference."""

    def __init__(self, tokenizer, encode=None, in_body=True):
        self.tokenizer, self.in_body = tokenizer, in_body
        self.encode = encode or (lambda tokenizer, *rest, **named: tokenizer.encode_spans(*rest, **named))
        self.memo, self.strings, self.rng = None, [], random.Random(0)

    def send(self, messages, preamble="<system>", markup=("<user>\n", "</user>\n"), **options):
        strings = [json.dumps(text, ensure_ascii=len(text) % 2).encode() for text in messages]
        origin, writer, offset, known = self.rng.randrange(50), SectionWriter(), 0, 0
        for index, string in enumerate(strings):
            writer.literal(markup[0].encode())
            if self.in_body:
                writer.string(offset + 1, offset + len(string) - 1)
            else:
                writer.literal(messages[index].encode())
            writer.literal(markup[1].encode())
            offset += len(string)
            known = offset if strings[: index + 1] == self.strings[: index + 1] else known
        sections = [Section.of(preamble.encode()), TOOLS, writer.finish(), Section.of(b"<assistant>")]
        spans = Spans(bytes(origin) + b"".join(strings), sections, origin, **options)
        ids, encoded, self.memo = self.encode(self.tokenizer, spans, earlier=self.memo, known=known)
        self.strings = strings

        text = (
            preamble
            + TOOLS.literals.decode()
            + "".join(text.join(markup) for text in messages)
            + "<assistant>"
        )
        expected = self.tokenizer.reference.encode(text.replace("\0", "") if spans.drop_nul else text)
        assert ids == expected.tobytes() and encoded.tokens == len(expected)
        return encoded.engine, encoded.reason


@pytest.fixture(params=["sync", "async"])
def encode(request):
    if request.param == "sync":
        return lambda tokenizer, *rest, **named: tokenizer.encode_spans(*rest, **named)
    return lambda tokenizer, *rest, **named: asyncio.run(tokenizer.encode_spans_async(*rest, **named))


@pytest.fixture
def model():
    model = model_of(toy_file())
    assert model.cpu.name == "cpu"  # waits for it
    return model


@pytest.fixture
def encoded(model, monkeypatch):
    """The size of each text that the CPU engine gets, and the thread."""
    calls, encode = [], model.cpu.encode
    monkeypatch.setattr(
        model.cpu,
        "encode",
        lambda data: calls.append((len(data), threading.current_thread())) or encode(data),
    )
    return calls


@pytest.mark.parametrize("family", ["qwen3", "llama2"])
def test_any_edit_gives_the_ids_of_a_full_encode(family):
    tokenizer = on_cpu(TokenizerModel.load(folder(family)), cache_bytes=0)
    rng, texts = random.Random(1), list(hard_strings(1, 600, tokenizer.model.added_tokens))
    for in_body in (True, False):
        chat, messages, settings = Chat(tokenizer, in_body=in_body), [], {}
        for _ in range(60):
            edit, new = rng.random(), "".join(rng.choices(texts, k=rng.choice([0, 1, 12])))
            if edit < 0.6 or not messages:
                messages.append(new)
            elif edit < 0.7:
                index = rng.randrange(len(messages))
                messages[index] = messages[index][::-1]  # the same plan for another text
            elif edit < 0.8:
                messages[-1] += new
            elif edit < 0.85:
                del messages[rng.randrange(len(messages)) :]
            else:
                choices = {
                    "preamble": new,
                    "drop_nul": edit < 0.9,
                    "markup": rng.choices(["", "a", "\n"], k=2),
                }
                settings |= [rng.choice(list(choices.items()))]
            chat.send(messages, **settings)
    for steps in hard_conversations().values():
        chat = Chat(tokenizer, in_body=False)
        for step in steps:
            if len(step) < 10_000:
                chat.send([step], markup=("", ""))
    assert tokenizer.stats().cache_hits > 100


@pytest.mark.parametrize("in_body", [True, False])
def test_a_next_turn_encodes_little_more_than_what_changed(model, encoded, in_body):
    chat, messages = Chat(on_cpu(model), in_body=in_body), [prose(seed, 300) for seed in range(30)]

    def work(**settings):
        encoded.clear()
        assert chat.send(messages, **settings) == ("repair", "cached")
        return sum(size for size, _ in encoded)

    assert chat.send(messages) == ("cpu", "device_cpu")
    for turn in range(25):
        messages.append(prose(turn, 20))
        assert work() < 600
    messages[-1] = "another reply"
    assert work() < 600
    assert work(preamble="It is 12:01.") < 1500
    messages[20] = "an early edit"
    assert work() < 45_000
    assert sum(200 + len(mark.rest) for marks in chat.memo.bookmarks for mark in marks) < 6000
    assert chat.tokenizer.stats().cache_entries == 0


def test_only_long_work_leaves_the_event_loop(model, encoded):
    chat = Chat(on_cpu(model), lambda tokenizer, *a, **k: asyncio.run(tokenizer.encode_spans_async(*a, **k)))
    on_loop = []
    for messages in ([prose(0, 5000)], [prose(0, 5000), "ab"], [prose(0, 5000), "ab", prose(1, 5000)]):
        encoded.clear()
        chat.send(messages)
        on_loop.append({thread is threading.current_thread() for _, thread in encoded})
    assert on_loop == [{False}, {True}, {False}]


@pytest.mark.parametrize(
    ("error", "reason"), [(Declined("rare"), "rare"), (DeviceError("hung"), "gpu_failed")]
)
def test_the_cpu_takes_over_from_the_gpu_and_then_repairs(model, encode, error, reason):
    gpu = ScriptedGpu(model)
    chat, messages = Chat(gpu.tokenizer(model), encode), [prose(0)]
    assert (chat.send(messages), chat.memo) == (("gpu", ""), None)
    gpu.errors.append(error)
    assert chat.send([*messages, "a"]) == ("cpu", reason)
    assert chat.send([*messages, "a", "b"]) == ("repair", "cached")


def test_a_memo_from_another_tokenizer_is_not_used(model, encode):
    chat = Chat(on_cpu(model), encode)
    chat.send([prose(0)])
    chat.tokenizer = on_cpu(gpt2())
    assert chat.send([prose(0)]) == ("cpu", "device_cpu")


def test_an_uncovered_tokenizer_takes_spans(encode):
    chat = Chat(on_cpu(model_of(toy_file(normalizer={"type": "Lowercase"}))), encode)
    assert (chat.send([prose(0).upper()]), chat.memo) == (("reference", "uncovered"), None)


@pytest.mark.parametrize("size", [0, 20_000])
def test_bad_input_is_an_input_error_on_either_engine(model, encode, size):
    good = b"ab " * size
    for tokenizer in (on_cpu(model), ScriptedGpu(model).tokenizer(model, gpu_min_bytes=0)):
        with pytest.raises(InputError, match="not valid JSON"):
            encode(tokenizer, spans_of([good + rb"\ud800" + good]))
        with pytest.raises(InputError, match=f"invalid UTF-8 at byte {len(good)}"):
            encode(tokenizer, Spans(b"", [Section.of(good + b"\xff" + good)]))
        with pytest.raises(InputError, match="over the limit"):
            encode(tokenizer, Spans(b"", [Section.of(bytes(1 << 20))] * 257))
        assert tokenizer.stats().gpu_failures == 0


def test_one_long_string_that_grows_or_is_edited_keeps_the_ids_before_the_change(model):
    tokenizer, rng, memo, last = on_cpu(model), random.Random(3), None, b""
    pieces = ["word ", " ", "\n", "é", "😀", '"', "\\", "12", "ab"]
    text = "".join(rng.choices(pieces, k=30_000))
    for step in range(40):
        text = text[: len(text) - rng.choice([0, 1, 3, 300])] + "".join(rng.choices(pieces, k=200))
        body, writer = json.dumps(text).encode()[1:-1], SectionWriter()
        writer.string(0, len(body))
        known = common_start(body, last)
        ids, encoded, memo = tokenizer.encode_spans(Spans(body, [writer.finish()]), earlier=memo, known=known)
        assert (ids, encoded.engine == "repair") == (tokenizer.reference.encode(text).tobytes(), step > 0)
        last = body
