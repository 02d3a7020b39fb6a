"""`graphtok encode` on Parquet, JSON Lines and several files."""

import bz2
import gzip
import json
import lzma
import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from tqdm import tqdm

from dynamo_graphtok.inputs import documents
from tests.support.tokenizers import added_token, prose, template, toy_file, wait_until

FILE = toy_file(post_processor=template(7, "A"), added_tokens=[added_token("<end>", 0, special=True)])
TEXTS = ["a\u2028b\r\n\x00", "", None, "<end>", *(prose(seed, seed) for seed in range(60))]
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()


def ids_of(texts):
    oracle = tokenizers.Tokenizer.from_str(json.dumps(FILE))
    return [None if text is None else oracle.encode(text).ids for text in texts]


def printed(texts):
    return "".join(" ".join(map(str, ids or [])) + "\n" for ids in ids_of(texts))


def write_parquet(path, texts, row_groups):
    table = pa.table({"meta": [{"a": 1, "b": 2}] * len(texts), "text": texts})
    with pq.ParquetWriter(path, table.schema) as writer:
        for start, end in zip([0, *row_groups], [*row_groups, len(texts)], strict=True):
            writer.write_table(table[start:end])


@pytest.fixture
def encode(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(documents, "SECTION_BYTES", 500)
    (tmp_path / "tokenizer.json").write_text(json.dumps(FILE))
    (tmp_path / "a.jsonl").write_bytes(LINES)
    write_parquet("b.parquet", TEXTS, [2, 5, 6, 50, 51, 52, 53, 54, 55, 63])
    return lambda *arguments: run("encode", "--model", "tokenizer.json", "--device", "cpu", *arguments)


def test_every_output_has_each_document_in_order(encode, tmp_path):
    pq.write_table(pa.table({"text": pa.array([], pa.string())}), "none.parquet")
    (tmp_path / "none.jsonl").touch()
    inputs = ["a.jsonl", "none.jsonl", "b.parquet", "none.parquet", "--field", "text"]
    expected = ids_of(TEXTS * 2)
    assert encode(*inputs) == (0, printed(TEXTS * 2), "")
    assert encode(*inputs, "--out", "o.parquet") == (0, "", "")
    assert pq.read_table("o.parquet")["input_ids"].to_pylist() == expected
    assert encode(*inputs, "--out", "o.npy", "--count") == (0, f"{sum(len(e or []) for e in expected)}\n", "")
    ids, offsets = np.load("o.npy", mmap_mode="r"), np.load("o.offsets.npy")
    assert (ids.dtype, offsets[0], offsets[-1]) == (np.uint32, 0, len(ids))
    assert [each.tolist() for each in np.split(ids, offsets[1:-1])] == [each or [] for each in expected]


def test_each_text_file_is_a_document(encode, tmp_path):
    texts = ['{"a": 1}\n', "<end>", "{\nx}\n{y}"]
    for index, text in enumerate(texts):
        (tmp_path / str(index)).write_text(text)
    assert encode(0, 1, 2) == (0, printed(texts), "")
    assert encode(0, 1, 2, "--out", "o.parquet")[0] == 0
    assert pq.read_table("o.parquet")["input_ids"].to_pylist() == ids_of(texts)
    assert encode(1, "--split-special-tokens", "--count")[1] == "6\n"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").rstrip(),
        LINES.replace(b'"id": 1', b'"id": NaN'),
        *(compress(LINES[:99]) + compress(LINES[99:]) for compress in (gzip.compress, bz2.compress)),
        lzma.compress(LINES),
        pa.compress(LINES, "zstd", asbytes=True),
    ],
    ids=["windows", "nan", "gzip", "bzip2", "xz", "zstd"],
)
def test_json_lines_as_they_are_saved(encode, tmp_path, content):
    (tmp_path / "saved").write_bytes(content)
    assert encode("saved", "--field", "text") == (0, printed(TEXTS), "")


def test_records_need_a_field_or_raw(encode, tmp_path):
    (tmp_path / "lines.txt").write_bytes(LINES)
    (tmp_path / "table").write_bytes((tmp_path / "b.parquet").read_bytes())
    for name in ("a.jsonl", "b.parquet", "lines.txt", "table", "tokenizer.json"):
        status, out, error = encode(name)
        assert (status, out, "--field" in error) == (2, "", True)
    assert encode("a.jsonl", "--raw") == (0, printed([LINES.decode()]), "")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"body": "a"}', "no field 'text': it has body"),
        (b'{"text": 5}', "the field 'text' holds 5, not text"),
        (b'[{"text": "a"}]', "expected a JSON object on each line"),
        (b"[", "expected a JSON object on each line (this starts an array"),
        (b"{}\r{}", "expected a JSON object on each line (these lines end in CR"),
        (b'{"text": "a', "expected a JSON object on each line"),
        (b'{"text": "a\\ud800"}', "lone surrogate at character 1"),
        (b'{"text": "\xe9"}', "invalid UTF-8 at byte 10"),
    ],
)
def test_a_bad_line_is_named_and_the_earlier_output_stays(encode, tmp_path, line, message):
    (tmp_path / "bad").write_bytes(LINES + b"\n" + line + b"\n" + LINES)
    (tmp_path / "o.npy").write_text("earlier")
    status, _, error = encode("a.jsonl", "bad", "--field", "text", "--out", "o.npy")
    assert (status, f"bad, line {len(TEXTS) + 2}: {message}" in error) == (2, True)
    assert [path.read_text() for path in tmp_path.glob("o.*")] == ["earlier"]


def test_bad_files_are_named(encode, tmp_path):
    texts = pa.array([*TEXTS, b"a\xff"], pa.binary()).view(pa.string())
    write_parquet("bad.parquet", texts, [10])
    (tmp_path / "cut.parquet").write_bytes((tmp_path / "b.parquet").read_bytes()[:-20])
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LINES)[:-20])
    (tmp_path / "wide").write_text(LINES.decode(), "utf-16")
    for arguments, message in {
        "bad.parquet --field text": f"bad.parquet, row {len(texts)}: invalid UTF-8 at byte 1",
        "b.parquet --field body": "no column 'body': it has meta, text",
        "b.parquet --field meta": "holds struct",
        "cut.parquet --field text": "cannot read cut.parquet as Parquet",
        "cut.gz --field text": "cannot read cut.gz after line",
        "wide --field text": "UTF-16",
        "o.parquet --field text": "No such file",
    }.items():
        status, _, error = encode(*arguments.split(), "--out", "o.parquet")
        assert (status, message in error, list(tmp_path.glob("o.*"))) == (2, True, []), error
    assert "also an input" in encode("b.parquet", "--field", "text", "--out", "b.parquet")[2]


@pytest.mark.parametrize(("out", "stop"), [("o.npy", signal.SIGKILL), ("o.parquet", signal.SIGTERM)])
def test_an_interrupted_run_leaves_no_output(encode, tmp_path, out, stop):
    (tmp_path / "long.jsonl").write_text(json.dumps({"text": prose(0, 200_000)}))
    command = [
        sys.executable,
        "-m",
        "dynamo_graphtok",
        "encode",
        "--model",
        "tokenizer.json",
        "long.jsonl",
        "-",
    ]
    with subprocess.Popen([*command, "--field", "text", "--out", out], stdin=subprocess.PIPE) as process:
        wait_until(lambda: any(path.stat().st_size > 1000 for path in tmp_path.glob("o.*")))
        process.send_signal(stop)
        process.wait()
    left = list(tmp_path.glob("o.*"))
    assert len(left) == (2 if stop == signal.SIGKILL else 0)
    for path in left:
        assert path.suffix == ".partial"
        with pytest.raises((ValueError, EOFError)):
            np.load(path)


def test_progress_covers_every_file(encode, tmp_path, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    seen = []
    monkeypatch.setattr(tqdm, "close", lambda bar: seen.append((bar.n, bar.total)))
    encode("a.jsonl", "b.parquet", "--field", "text", "--count")
    total = len(LINES) + (tmp_path / "b.parquet").stat().st_size
    assert seen[0] == (total, total)
