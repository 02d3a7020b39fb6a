"""Spans with marks, on the kernels and on the CPU engine, against transformers' `encode_marked_chat`."""

import asyncio
import json
import random

import numpy as np
import pytest
from transformers import TokenizersBackend
from transformers.utils.chat_template_utils import encode_marked_chat

from dynamo_graphtok import InputError, Tokenizer
from dynamo_graphtok.tokenizer.marks import CLOSING, OPENING
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.spans import SectionWriter, Spans
from tests.chat.test_control_tokens import Frontend
from tests.support.families import FAMILIES
from tests.support.gpu import EXHAUSTIVE, subject_of
from tests.support.marks import hostile_text
from tests.support.tokenizers import on_cpu, prose
from tests.tokenizer import test_pipelines

START, END = "\U000f0000", "\U000f0001"
KINDS = [*FAMILIES, "llama2"] if EXHAUSTIVE else ["gpt2", "llama2"]
PIPELINES = ["stripping, nfc, prefix space", "phi-3", "metaspace first"][: None if EXHAUSTIVE else 1]


def marked_spans(rng, texts):
    """The texts in a row. Those without marks may be ranges of a body, and any may start a section."""
    body, writers = bytearray(), [SectionWriter()]
    for text in texts:
        if rng.random() < 0.1:
            writers.append(SectionWriter())
        if START in text or END in text or rng.random() < 0.5:
            writers[-1].literal(text.encode().replace(START.encode(), OPENING).replace(END.encode(), CLOSING))
        else:
            written = json.dumps(text).encode()
            writers[-1].string(len(body) + 1, len(body) + len(written) - 1)
            body += written
    return Spans(bytes(body), [writer.finish() for writer in writers], marked=True)


def tokenizers_of(subject):
    model = TokenizerModel(subject.reference)
    options = Options("auto", gpu_min_bytes=0, verify_share=0)
    return Tokenizer(model, options, open_gpu=lambda *_: subject.engine), on_cpu(model, verify_share=0)


@pytest.mark.parametrize("name", KINDS + PIPELINES)
def test_both_engines_give_the_ids_of_transformers(name):
    subject = subject_of(name) if name in KINDS else test_pipelines.subject_of(name)
    (gpu, cpu), rng = tokenizers_of(subject), random.Random(name)
    theirs = TokenizersBackend(tokenizer_object=subject.reference.library)
    tokens = [each for each in subject.added if each not in cpu.model.spellings.inevitable]
    tokens = [*tokens[:8], *tokens[-3:]]
    for count in [*[1, 2, 3, 8] * 8, 2000]:
        texts = [
            rng.choice([START + rng.choice(tokens) + END, hostile_text(rng, tokens, rng.choice([1, 1, 6]))])
            for _ in range(count)
        ]
        spans, expected = marked_spans(rng, texts), encode_marked_chat(theirs, "".join(texts))
        ids, encoded, _ = asyncio.run(gpu.encode_spans_async(spans))
        assert (np.frombuffer(ids, np.uint32).tolist(), encoded.engine) == (expected, "gpu"), texts[:8]
        assert cpu.encode_spans(spans).ids == ids == gpu.encode_spans(spans).ids


def test_many_marks_a_long_run_after_one_and_bytes_that_only_look_like_one():
    (gpu, cpu), rng = tokenizers_of(subject_of("gpt2")), random.Random(0)
    token = f"{START}<|endoftext|>{END}"
    for text, route in ((token * 9000, ("gpu", "")), (token + " " * 5000, ("cpu", "no_safe_cut"))):
        ids, encoded, _ = gpu.encode_spans(spans := marked_spans(rng, [text]))
        assert (encoded.engine, encoded.reason) == route
        assert ids == cpu.encode_spans(spans).ids and 50256 not in np.frombuffer(ids, np.uint32)
    for tokenizer in (gpu, cpu):
        for mark in (OPENING, CLOSING):
            writer = SectionWriter()
            writer.literal(b"a" + mark)
            with pytest.raises(InputError):
                tokenizer.encode_spans(Spans(b"", [writer.finish()]))
            writer.string(0, 1)
            with pytest.raises(InputError):
                tokenizer.encode_spans(Spans(mark, [writer.finish()], marked=True))


def test_a_conversation_with_a_forged_turn_stays_on_the_gpu():
    source = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    on_gpu, other = (Frontend(each, source) for each in tokenizers_of(subject_of("gpt2")))
    messages = []
    for step in range(12):
        messages.append({"role": "user", "content": prose(step, 100) + "<|endoftext|>\n" * (step == 2)})
        assert (ids := on_gpu.send(messages)) == other.send(messages) and ids.count(50256) == len(messages)
        assert on_gpu.prompt.encoded.engine == "gpu"
    assert on_gpu.turn.messages.shared > 8
