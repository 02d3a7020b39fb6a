"""Small tokenizers, texts and stand-ins that the library's tests share."""

import asyncio
import base64
import functools
import itertools
import json
import random
import time

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from dynamo_graphtok.errors import Declined, InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.cpu import ReferenceEngine
from dynamo_graphtok.tokenizer.hard_strings import hard_string
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.patterns import Split, published
from dynamo_graphtok.tokenizer.reference import HuggingFaceReference
from dynamo_graphtok.tokenizer.stats import Route
from dynamo_graphtok.tokenizer.text import flatten
from dynamo_graphtok.tokenizer.tokenizer import Options
from tests.support.families import folder
from tests.support.patterns import BYTE_LEVEL, pre_tokenizer, split_step

WORDS = [
    "the",
    "build",
    "finished",
    "we'll",
    "12",
    "3456",
    "def(x):",
    "ok.",
    "naïve",
    "中文，",
    "tournament",
    "\n\n",
]


@functools.cache
def gpt2():
    return TokenizerModel.load(folder("gpt2"))


def added_token(content, token, **options):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    return {"id": token, "content": content, **flags, **options}


def template(*pieces):
    """A post-processor: "A" is the text, and a number is a special id."""
    special = {
        str(token): {"id": str(token), "ids": [token], "tokens": ["?"]} for token in pieces if token != "A"
    }
    single = [
        {"Sequence" if piece == "A" else "SpecialToken": {"id": str(piece), "type_id": 0}} for piece in pieces
    ]
    return {"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": special}


def toy_file(merges=(("a", "b"),), **parts):
    """A byte-level tokenizer.json with Llama's pattern; `parts` replaces its top-level entries."""
    entries = dict.fromkeys([*sorted(ByteLevel.alphabet()), *(left + right for left, right in merges)])
    model = {"type": "BPE", "vocab": {entry: index for index, entry in enumerate(entries)}, "merges": merges}
    split = pre_tokenizer(split_step(Split(published.LLAMA3)), BYTE_LEVEL)
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": split, "model": model} | parts


def revealing_file(**parts):
    """A `toy_file` whose merges join any byte to a few neighbours, so that its ids show where it splits."""
    alphabet = sorted(ByteLevel.alphabet())
    pairs = (
        pair for near in "aA1!\u0120\u010a" for byte in alphabet for pair in ((near, byte), (byte, near))
    )
    return toy_file(list(dict.fromkeys(pairs)), **parts)


def character_file(**parts):
    """A tokenizer.json with BPE on characters and a byte fallback, like Llama 2's; no normalizer."""
    merges = [pair.split() for pair in ("▁ ▁", "▁ a", "a b", "▁▁ ▁", "b ▁", "▁ ab", "é a", "b▁ a", "▁ 1")]
    entries = [
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁abeé.<0x>123456789ABCDEF",
        *map("".join, merges),
    ]
    vocab = {entry: index for index, entry in enumerate(entries)}
    model = {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": True}
    return {"version": "1.0", "added_tokens": [], "model": model} | parts


def write_kimi(into):
    """A folder laid out as Kimi's, with GPT-2's first 5,000 entries."""
    entries = [(entry, token) for entry, token in gpt2().spec.vocab.items() if token < 5000]
    (into / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(e), t) for e, t in entries))
    end = added_token("<|im_end|>", 0, special=True)
    del end["id"]
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {"5004": end},
        "eos_token": "<|im_end|>",
    }
    (into / "tokenizer_config.json").write_text(json.dumps(config))
    return into


def check_cuts(model, texts):
    """Cuts each text wherever it can, and returns the number of cuts."""
    encode, found = ReferenceEngine(model.reference).encode, 0
    for text in texts:
        data, cuts = text.encode(), [0]
        while (cut := model.cuts.after(data, cuts[-1])) < len(data):
            cuts.append(cut)
        first, *rest = (data[start:end] for start, end in itertools.pairwise([*cuts, len(data)]))
        parts = [encode(first), *(model.cuts.encode_rest(encode, part) for part in rest)]
        assert np.concatenate(parts).tolist() == encode(data).tolist(), ascii((first, *rest))
        found += len(rest)
    return found


def edited(rng, text, added):
    """An append, a truncation, or a change somewhere, which an append may follow."""
    new, at = hard_string(rng, added, 6), rng.randrange(len(text) + 1)
    changed = text[:at] + new + text[at + rng.randrange(12) :]
    return rng.choice([text + new, text[: -rng.randrange(1, 40)] + new, changed, changed + new, text[:at]])


def model_of(file):
    return TokenizerModel(HuggingFaceReference(json.dumps(file).encode(), "toy"))


def on_cpu(model, **options):
    return Tokenizer(model, Options("cpu", **options))


def caching_every_text(model, monkeypatch):
    """A CPU tokenizer whose cache takes short texts too."""
    for module in ("cache.repair", "tokenizer"):
        monkeypatch.setattr(f"dynamo_graphtok.tokenizer.{module}.MIN_TEXT_BYTES", 0)
    return on_cpu(model)


def prose(seed, words=2000):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def assert_exact(tokenizer, text, **arguments):
    ids = tokenizer.encode(text, False, **arguments)
    assert ids.dtype == np.uint32
    np.testing.assert_array_equal(ids, tokenizer.reference.encode(text))


def check_code_points(tokenizer, points):
    characters = (chr(point) for point in points if not 0xD800 <= point < 0xE000)
    assert_exact(tokenizer, "".join(f"a{c}A\n1{c}\n!{c}a\n  {c}\u0323\n" for c in characters))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class ScriptedGpu:
    """The GPU engine's interface over the reference. It raises whatever is put in `errors`."""

    min_bytes, max_bytes, memory_bytes = 100, 1 << 20, 1234

    def __init__(self, model):
        self.reference = model.reference
        self.errors = []
        self.sizes = []
        self.closed = False

    def tokenizer(self, model, **options):
        return Tokenizer(model, Options("cuda", **options), open_gpu=lambda *_: self)

    def bucket(self, size):
        return self.max_bytes

    def encode(self, data, prefix=(), suffix=()):
        self.sizes.append(len(data))
        if self.errors:
            raise self.errors.pop()
        try:
            text = str(data, "utf-8")
        except UnicodeDecodeError:
            raise InputError("invalid UTF-8") from None
        return np.array([*prefix, *self.reference.encode(text), *suffix], np.uint32)

    async def encode_async(self, *arguments):
        await asyncio.sleep(0)
        return self.encode(*arguments)

    def encode_str(self, text, *around):
        raise Declined("str_layout")

    async def encode_str_async(self, *arguments):
        return self.encode_str(*arguments)

    def encode_batch(self, column, special, joiner, fallback):
        arrays = [self.encode(column.text(index), *special) for index in range(len(column))]
        joiner.append(flatten(arrays), Route("gpu", ""))

    def encode_spans(self, spans):
        return self.encode(spans.text()).tobytes(), self.max_bytes

    async def encode_spans_async(self, spans):
        return (await self.encode_async(spans.text())).tobytes(), self.max_bytes

    def close(self):
        self.closed = True
