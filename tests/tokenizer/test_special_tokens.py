"""Special tokens in a corpus: encoding them as text, and the ids that join documents."""

import json
import pickle

import pytest
import tiktoken
import tokenizers

from dynamo_graphtok import Tokenizer
from dynamo_graphtok.tokenizer.hard_strings import hard_strings
from dynamo_graphtok.tokenizer.options import Options
from dynamo_graphtok.tokenizer.patterns.published import GPT2
from tests.support.families import FAMILIES, folder
from tests.support.gpu import EXHAUSTIVE, Subject
from tests.support.tokenizers import added_token, character_file, template, toy_file, write_kimi

ADDED = [added_token("<end>", 0, special=True, rstrip=True), added_token("<think>", 0)]
BARS = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def write(path, file, config=None):
    (path / "tokenizer.json").write_text(json.dumps(file))
    if config is not None:
        (path / "tokenizer_config.json").write_text(json.dumps(config))
    return path


def check_split(path, engine="cpu"):
    """Returns the tokenizer, and texts full of added tokens with the ids that `tokenizers` gives them."""
    oracle = tokenizers.Tokenizer.from_file(str(path / "tokenizer.json"))
    oracle.encode_special_tokens = True
    added = [token.content for token in oracle.get_added_tokens_decoder().values()][:300]
    texts = [*added, " ".join(added), *hard_strings(0, 60, added)]
    expected = [encoding.ids for encoding in oracle.encode_batch(texts)]
    tokenizer = Tokenizer.from_pretrained(path / "tokenizer.json", "cpu", split_special_tokens=True)
    assert tokenizer.stats().engine == engine
    assert [ids.tolist() for ids in tokenizer.encode_batch(texts)] == expected
    assert [tokenizer.encode(text).tolist() for text in texts] == expected
    return tokenizer, texts, expected


@pytest.mark.parametrize("family", FAMILIES if EXHAUSTIVE else ["gpt2", "llama2"])
def test_real_vocabularies_split_as_the_reference_does(family):
    tokenizer, texts, expected = check_split(folder(family))
    if EXHAUSTIVE:  # the kernels only get a shorter list of added tokens
        engine = Subject(tokenizer.reference).engine
        on_gpu = Tokenizer(tokenizer.model, Options("cuda", gpu_min_bytes=0), open_gpu=lambda *_: engine)
        assert [ids.tolist() for ids in on_gpu.encode_batch(texts[:-60])] == expected[:-60]
        assert list(on_gpu.stats().encodes) == [("gpu", "")]


def test_other_added_tokens_stay_whole_and_the_setting_is_pickled(tmp_path):
    tokenizer, *_ = check_split(write(tmp_path, toy_file(added_tokens=ADDED)))
    for each in (tokenizer.reference, pickle.loads(pickle.dumps(tokenizer.reference))):
        ids = each.encode("<end> <think>")
        assert (len(ids), ids[-1]) == (7, tokenizer.token_to_id("<think>"))
    assert tokenizer.decode(ids) != tokenizer.decode(ids[-1:])


def test_a_special_token_that_is_also_an_entry_is_split(tmp_path):
    file = character_file(normalizer=BARS, added_tokens=[added_token("<ba>", 0, special=True)])
    file["model"]["vocab"]["<ba>"] = len(file["model"]["vocab"])
    assert len(check_split(write(tmp_path, file))[0].encode("<ba>")) == 4


def test_a_token_inside_a_special_one_leaves_the_split_to_the_reference(tmp_path):
    check_split(write(tmp_path, toy_file(added_tokens=[*ADDED, added_token("end", 0)])), "reference")


def test_tiktoken_splits_too():
    ranks = {bytes([byte]): byte for byte in range(256)}
    special = {"<|endoftext|>": 256, "<|pad|>": 257}
    encoding = tiktoken.Encoding("toy", pat_str=GPT2, mergeable_ranks=ranks, special_tokens=special)
    tokenizer = Tokenizer.from_tiktoken(encoding, "cpu", split_special_tokens=True)
    assert tokenizer.encode("a<|endoftext|>").tolist() == list(b"a<|endoftext|>")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (None, 256)


@pytest.mark.parametrize(
    ("config", "parts", "ids"),
    [
        ({"bos_token": None, "eos_token": "<end>"}, {}, (None, 257)),
        ({"bos_token": {"content": "<think>"}, "eos_token": "<new>"}, {}, (258, 259)),
        ({}, {"post_processor": template(7, "A", 9)}, (7, 9)),
        (None, {}, (None, None)),
    ],
)
def test_the_ids_that_join_documents(tmp_path, config, parts, ids):
    tokenizer = Tokenizer.from_pretrained(
        write(tmp_path, toy_file(added_tokens=ADDED, **parts), config), "cpu"
    )
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == ids
    assert pickle.loads(pickle.dumps(tokenizer.reference)).use == tokenizer.reference.use


def test_gpt2_and_kimi_have_theirs(tmp_path):
    gpt2, kimi = (Tokenizer.from_pretrained(path, "cpu") for path in (folder("gpt2"), write_kimi(tmp_path)))
    assert (gpt2.bos_token_id, gpt2.eos_token_id, kimi.eos_token_id) == (50256, 50256, 5004)
