"""The frontend asks every worker for `extra_args.sampling_options.stream_interval`. The mocker ignores it."""

import json

from dynamo_graphtok.frontend.compat.worker_request import ask_for_interval
from dynamo_graphtok.local.cluster import Cluster
from dynamo_graphtok.local.models import Model
from tests.support.families import folder
from tests.support.pair import CHAT, QUIET, ask

from .direct import ask_worker

TOKENS = 24


def test_the_mocker_ignores_it_alone_and_in_prefill_and_decode():
    whole, split = (Model(name, folder("smollm2"), 8192) for name in ("whole", "split"))
    with Cluster(QUIET) as cluster:
        cluster.mocker(whole)
        for mode in ("prefill", "decode"):
            cluster.mocker(split, mode=mode)
        frontend = cluster.frontend(flags=["--graphtok-merge-ms", "5000"])
        cluster.wait_ready()
        request = {"model": "whole", "token_ids": [5] * 40, "stop_conditions": {"max_tokens": TOKENS}}
        request |= {"sampling_options": {}, "output_options": {}, "eos_token_ids": [], "extra_args": None}
        ask_for_interval(request, 8)
        sizes = [len(chunk["token_ids"]) for chunk in ask_worker(cluster, "local.backend0.generate", request)]
        assert [size for size in sizes if size] == [1] * TOKENS

        body = {"model": "split", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": TOKENS}
        for _ in range(3):  # the first reply sets the pace, and the others ask for chunks
            answer = ask(frontend.ports[0], CHAT, body | {"ignore_eos": True})
            assert (answer.status, answer.handover) == (200, None), answer.text
            assert json.loads(answer.text)["usage"]["completion_tokens"] == TOKENS
