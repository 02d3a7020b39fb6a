"""A real model behind the frontend, which lm-evaluation-harness must score as its own backend does."""

import json
from pathlib import Path

import lm_eval
import pytest
from lm_eval.tasks import TaskManager

from dynamo_graphtok.local import Cluster
from tests.support.pair import ask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKER = Path(__file__).parents[2] / "examples/torch_worker.py"
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Zürich", "a fish"], "label": 0},
    {"text": "Two plus two is", "choices": ["seven 🙂", "four", "blue"], "label": 1},
    {"text": "def add(a, b):\n    return", "choices": ["a + b", "a - b", "None\n"], "label": 2},
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "perplexity": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "answer": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 6, "do_sample": False},
    },
}


def responses(folder, backend, **arguments):
    """Return each task's responses to each question, and the tasks' scores."""
    data = folder / "questions.jsonl"
    data.write_text("".join(f"{json.dumps(question)}\n" for question in QUESTIONS))
    shared = {"dataset_path": "json", "test_split": "test", "doc_to_text": "text"}
    shared["dataset_kwargs"] = {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")}
    tasks = [{"task": name, **shared, **task} for name, task in TASKS.items()]
    manager = TaskManager(include_defaults=False)
    run = lm_eval.simple_evaluate(
        backend, arguments, tasks, task_manager=manager, device="cpu", bootstrap_iters=0
    )
    scores = {
        (task, name): value
        for task, row in run["results"].items()
        for name, value in row.items()
        if isinstance(value, float)
    }
    return {task: [sample["filtered_resps"] for sample in run["samples"][task]] for task in TASKS}, scores


@pytest.fixture(scope="module")
def frontend():
    with Cluster({"DYN_LOG": "warn"}) as cluster:
        cluster.start("torch-worker", [str(WORKER), "--model", MODEL], serves=[MODEL])
        frontend = cluster.frontend(flags=["--graphtok-verify-share=0"])
        cluster.wait_ready()
        yield frontend


def test_logit_bias_decides_what_the_model_writes(frontend):
    body = {
        "model": MODEL,
        "prompt": "One, two,",
        "max_tokens": 2,
        "temperature": 0,
        "return_token_ids": True,
    }
    answer = ask(frontend.ports[0], "/v1/completions", body | {"logit_bias": {"4000": 100}})
    assert json.loads(answer.text)["choices"][0]["token_ids"] == [4000, 4000]


def test_the_scores_equal_those_of_the_transformers_backend(frontend, tmp_path):
    address = f"{frontend.url}/v1/completions"
    ours, scores = responses(tmp_path, "local-completions", model=MODEL, base_url=address, batch_size=4)
    theirs, expected = responses(tmp_path, "hf", pretrained=MODEL, dtype="float32")
    assert len(expected) >= 5 and scores == pytest.approx(expected, rel=1e-4)
    assert ours["answer"] == theirs["answer"] and any(text for (text,) in ours["answer"])
    for got, wanted in zip(ours["choice"], theirs["choice"], strict=True):
        assert [is_greedy for _, is_greedy in got] == [is_greedy for _, is_greedy in wanted]
        assert [score for score, _ in got] == pytest.approx([score for score, _ in wanted], rel=1e-4)
