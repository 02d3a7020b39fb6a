import json

import pytest

from dynamo_graphtok import Tokenizer
from dynamo_graphtok.bench import contenders
from dynamo_graphtok.bench.corpora import NAMES, Corpora
from tests.support.emulator import open_engine
from tests.support.tokenizers import BYTE_LEVEL, prose, toy_file


def test_no_corpus_gives_a_text_twice():
    corpora = Corpora(["天天".encode()], [])
    texts = [corpora.take(name, 2000).decode() for name in NAMES for _ in range(3)]
    assert len(set(texts)) == len(texts)
    assert all(1990 < len(text.encode()) < 2020 for text in texts)


def test_bench_times_every_engine_and_writes_json_and_a_plot(run, toy, tmp_path, monkeypatch):
    monkeypatch.setitem(Tokenizer.__init__.__kwdefaults__, "open_gpu", open_engine)
    out, plot = tmp_path / "out.json", tmp_path / "out.png"
    sizes = ["--tokens", "100", "6k", "--samples", 3, "--seconds", 100, "--conversations", 5]
    engine_names = ["graphtok*", "tokenizers", "tiktoken", "fastokens"]
    arguments = [
        "--corpus",
        "json",
        "append",
        *sizes,
        "--engines",
        *engine_names,
        "--json",
        out,
        "--plot",
        plot,
    ]
    status, printed, _ = run("bench", "--model", toy, *arguments)
    assert status == 0
    assert "json: synthetic" in printed
    assert plot.read_bytes().startswith(b"\x89PNG")
    document = json.loads(out.read_text())
    (loaded,), rows = document["models"], document["results"]
    assert loaded["ready_seconds"] > 0
    assert f"{loaded['gpu_memory_bytes'] >> 20} MiB of GPU memory" in printed
    assert {row["engine"] for row in rows} >= set(contenders.OURS) | set(engine_names[1:])
    assert all(row["samples"] >= 3 and 0 < row["p50_ms"] <= row["p99_ms"] for row in rows)
    long = {row["engine"]: row for row in rows if (row["corpus"], row["size"]) == ("append", "6k tokens")}
    assert long["graphtok-repair"]["ran_on"] == {"repair (cached)": 3}
    assert long["graphtok-gpu"]["ran_on"] == {"gpu": 3}
    assert 5400 < long["graphtok-gpu"]["tokens"] < 8400


def test_bench_times_batches_decoding_short_texts_and_idling(run, tmp_path):
    (toy := tmp_path / "tokenizer.json").write_text(json.dumps(toy_file(decoder=BYTE_LEVEL)))
    arguments = ["--corpus", "batch", "documents", "decode", "short", "idle"]
    arguments += ["--tokens", "2200", "--samples", 2]
    arguments += ["--engines", "graphtok-cpu", "fastokens", "tokenizers*", "--tokenizers-1", tmp_path]
    status, printed, _ = run(
        "bench", "--model", toy, "--device", "cpu", *arguments, "--json", tmp_path / "out"
    )
    rows = json.loads((tmp_path / "out").read_text())["results"]
    assert (status, len(rows), [row["problem"] for row in rows if row["problem"]]) == (0, 14, [])
    assert all(row["samples"] >= 2 and 1000 < row["tokens"] < 4000 for row in rows)
    assert rows[0]["ran_on"] == {"cpu (device_cpu)": 8}
    assert "no figures for tokenizers-1: it is not in" in printed


def test_bench_times_the_step_from_a_body_to_ids(run, tmp_path, monkeypatch):
    monkeypatch.setattr("dynamo_graphtok.frontend.prompt.turn.SHORTEST_KEPT", 0)
    monkeypatch.setitem(Tokenizer.__init__.__kwdefaults__, "open_gpu", open_engine)
    (model := tmp_path / "model").mkdir()
    (model / "tokenizer.json").write_text(json.dumps(toy_file()))
    arguments = ["--model", model, "--corpus", "request", "--tokens", "8k", "--samples", 2]
    arguments += ["--engines", "graphtok-?pu", "--json", tmp_path / "out"]
    assert "no figures for request: it has no chat template" in run("bench", *arguments)[1]

    (model / "chat_template.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    messages = [{"role": role, "content": prose(0, 600)} for role in ("user", "assistant", "user") * 2]
    (tmp_path / "requests").write_text(json.dumps([{"messages": messages[:1]}, {"messages": messages}]))
    assert run("bench", *arguments, "--requests", tmp_path / "requests")[0] == 0
    rows = json.loads((tmp_path / "out").read_text())["results"]
    assert [(row["size"], row["corpus"], row["ran_on"]) for row in rows] == [
        (size, step, {route: 2})
        for size in ("8k tokens", "6 messages")
        for step, on_cpu in (("cold request", "cpu (device_cpu)"), ("next turn", "repair (cached)"))
        for route in ("gpu", on_cpu)
    ]


@pytest.mark.parametrize(
    ("visible", "device", "named"),
    [
        (None, "auto", "0"),
        (None, "cuda:1", "1"),
        ("2,5", "auto", "2"),
        ("2,5", "cuda:1", "5"),
        ("", "cpu", None),
    ],
)
def test_bench_names_the_gpu_that_it_was_given(
    run, toy, tmp_path, monkeypatch, nvidia_smi, visible, device, named
):
    monkeypatch.setitem(Tokenizer.__init__.__kwdefaults__, "open_gpu", open_engine)
    nvidia_smi("[N/A], [N/A], [N/A]")
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    case = ["--corpus", "json", "--tokens", 100, "--samples", 2, "--engines", "graphtok-cpu"]
    assert run("bench", "--model", toy, "--device", device, *case, "--json", tmp_path / "out.json")[0] == 0
    assert json.loads((tmp_path / "out.json").read_text())["machine"]["gpu"] == named


@pytest.mark.usefixtures("wrong_after_zebra")
def test_bench_gives_no_time_for_wrong_ids(run, toy, tmp_path):
    (tmp_path / "text").write_text(prose(0).replace("the", "zebra"))
    arguments = [
        "--device",
        "cpu",
        "--files",
        tmp_path / "text",
        "--tokens",
        500,
        "--engines",
        "graphtok-cpu",
    ]
    status, printed, _ = run("bench", "--model", toy, *arguments)
    assert status == 1
    assert "graphtok-cpu          wrong ids from token" in printed
