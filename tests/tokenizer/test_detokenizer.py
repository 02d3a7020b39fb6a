import doctest

from numpy import array, uint32

from dynamo_graphtok import Tokenizer
from dynamo_graphtok.tokenizer import detokenizer
from tests.support.tokenizers import gpt2, on_cpu


def test_the_examples_in_the_docstrings_run():
    names = {"tokenizer": on_cpu(gpt2()), "array": array, "uint32": uint32}
    assert doctest.testmod(detokenizer, extraglobs=names) == (0, 6)
    for method in (Tokenizer.encode, Tokenizer.encode_batch):
        (example,) = doctest.DocTestFinder().find(method, globs=names)
        assert doctest.DocTestRunner().run(example) == (0, 1)


def test_special_tokens_and_unknown_ids():
    tokenizer = on_cpu(gpt2())
    ids = tokenizer.encode("a<|endoftext|>b")
    assert (tokenizer.decode(ids), tokenizer.decode(ids, skip_special_tokens=False)) == (
        "ab",
        "a<|endoftext|>b",
    )
    assert (tokenizer.vocab_size, tokenizer.id_to_token(ids[1])) == (50257, "<|endoftext|>")
    assert (tokenizer.id_to_token(50257), tokenizer.token_to_id(" world")) == (None, None)
