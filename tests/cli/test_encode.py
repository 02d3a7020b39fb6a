import json
import subprocess
import sys

import numpy as np
import tokenizers

from dynamo_graphtok.cli import encode
from tests.support.families import expected, folder
from tests.support.tokenizers import prose, template, toy_file

RAW = "\ufeffIt's\r\nnaïve \x00 "


def test_encode_takes_standard_input_as_it_is():
    command = [sys.executable, "-m", "dynamo_graphtok", "encode", "--model", folder("gpt2"), "-"]
    printed = subprocess.run(command, input=RAW.encode(), capture_output=True, check=True)
    assert (list(map(int, printed.stdout.split())), printed.stderr) == (expected("gpt2", RAW), b"")


def test_encode_prints_one_line_however_long(run, toy, tmp_path):
    (tmp_path / "text").write_text("ab" * 70_000)
    assert run("encode", "--model", toy, tmp_path / "text") == (0, " ".join(["256"] * 70_000) + "\n", "")


def test_encode_counts_and_saves_a_text_that_it_takes_in_parts(run, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "PART_BYTES", 1000)
    (tmp_path / "tokenizer.json").write_text(json.dumps(toy_file(post_processor=template(7, "A", 8))))
    (tmp_path / "text").write_text(prose(0))
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(prose(0)).ids
    command = ["encode", "--model", tmp_path, tmp_path / "text"]
    assert run(*command, "--count", "--no-special-tokens") == (0, f"{len(ids) - 2}\n", "")
    assert run(*command, "--out", tmp_path / "ids.npy") == (0, "", "")
    saved = np.load(tmp_path / "ids.npy")
    assert (saved.dtype, saved.tolist()) == (np.uint32, ids)

    assert "name a .npy or .parquet file" in run(*command, "--out", tmp_path / "text")[2]
    (tmp_path / "text").write_bytes(b"ab " * 1000 + b"\xff")
    assert "invalid UTF-8 at byte 3000" in run(*command, "--count")[2]


def test_encode_shows_progress_on_a_terminal(run, toy, tmp_path, monkeypatch):
    monkeypatch.setattr(encode, "PART_BYTES", 1000)
    monkeypatch.setattr(encode, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    (tmp_path / "text").write_text("ab " * 1000)
    assert "/3.00k" in run("encode", "--model", toy, tmp_path / "text", "--count")[2]
