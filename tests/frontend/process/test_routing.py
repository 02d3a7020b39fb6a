"""A pod has one KV index, so each turn of a conversation goes to the worker that has its cache."""

import contextlib
import json
import os
import random

import psutil
import pytest

from dynamo_graphtok.local import Cluster, Model
from tests.chat.rendering.cases import says
from tests.support.families import folder
from tests.support.pair import BY_STOCK, CHAT, QUIET, ask

INDEXER = "dynamo_graphtok.frontend.process.indexer"
KV = ["--router-mode", "kv"]
OURS = [*KV, "--graphtok-verify-share", "0"]
NO_EVENTS = "--no-router-kv-events"
FOUR_WORKERS = ["--num-workers", "4", "--speedup-ratio", "100"]
RNG = random.Random(0)


def turn(port, messages, **fields):
    """Add a turn to the conversation, and return the share of its prompt that the worker had cached."""
    words = " ".join(str(RNG.randrange(1000)) for _ in range(10 if messages else 500))
    messages += [says("assistant", "Yes.")] * bool(messages) + [says("user", words)]
    answer = ask(port, CHAT, {"model": "m", "messages": messages, "max_tokens": 2, **fields})
    assert answer.status == 200, answer.text
    usage = json.loads(answer.text)["usage"]
    return ((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0) / usage["prompt_tokens"]


def assert_none_astray(ports, conversations=None):
    """Send each next turn another way: through each replica, and through the stock frontend."""
    if conversations is None:
        conversations = [[] for _ in range(6)]
        assert not any(turn(ports[0], each) for each in conversations)
    for port, fields in [*((port, {}) for port in reversed(ports)), (ports[0], BY_STOCK)]:
        assert min(turn(port, each, **fields) for each in conversations) > 0.8
    return conversations


def indexers(cluster):
    return list((cluster.folder / "discovery/v1/instances").glob("*indexer%5Fquery*"))


@contextlib.contextmanager
def pods(cluster, *flags):
    started = [cluster.frontend(replicas=2 - n, flags=[*OURS, *each]) for n, each in enumerate(flags)]
    cluster.wait_until(lambda: all(each.serves(["m"]) for each in started), 300)
    yield started
    for each in started:
        assert each.process.stop() == 0
        assert "Traceback" not in each.process.log()


@pytest.fixture(scope="module")
def cluster():
    with Cluster(QUIET) as cluster:
        cluster.mocker(Model("m", folder("smollm2")), flags=FOUR_WORKERS)
        cluster.wait_until(lambda: len([*cluster.folder.glob("discovery/v1/mdc/[!.]*")]) == 4, 300)
        for number, damaged in enumerate(["[]", "{", '{"type": "Model"}']):
            path = cluster.folder / f"discovery/v1/mdc/damaged{number}"
            path.write_text(damaged)
            os.utime(path, (2**32, 2**32))  # so that it does not expire
        yield cluster


def test_without_events_each_pod_remembers_all_of_its_decisions(cluster):
    with pods(cluster, [NO_EVENTS], [NO_EVENTS]) as (first, second):
        assert_none_astray(first.ports)
        assert not indexers(cluster)
        first.children(INDEXER)[0].kill()
        assert_none_astray(second.ports)
        assert_none_astray(first.ports)
        (hung,) = second.children(INDEXER)
        hung.suspend()
        assert_none_astray(second.ports)
        assert not psutil.pid_exists(hung.pid)


def test_with_events_the_index_is_rebuilt_and_a_served_one_reaches_other_pods(cluster):
    with pods(cluster, ["--serve-indexer"], ["--use-remote-indexer"]) as (serving, using):
        cluster.wait_until(lambda: indexers(cluster), 300)
        assert (len(indexers(cluster)), using.children(INDEXER)) == (1, [])
        conversations = assert_none_astray([*serving.ports, *using.ports])
        for fields in ({}, BY_STOCK):
            serving.children(INDEXER)[0].kill()
            assert turn(serving.ports[0], conversations[0], **fields) > 0.8
            assert_none_astray(serving.ports, conversations)
    assert not indexers(cluster)
