"""Other tokenizers, templates and renderers, on vLLM's render server, which runs here in process."""

import asyncio
import contextlib
import copy
import importlib.metadata
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from prometheus_client import REGISTRY

from dynamo_graphtok.local.models import Model
from tests.chat.rendering.cases import ANSWER, ASK, CONVERSATIONS, TOOLS, evolving, says
from tests.support.families import expected, folder
from tests.support.templates import trl_templates

from .servers import PLUGIN

TOKENIZE = "/tokenize"


@pytest.fixture(scope="module", autouse=True)
def scripted_platform(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).with_name("scripted"))
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        patch.setenv("SCRIPTED_MODEL", str(tmp_path_factory.mktemp("scripts")))
        patch.setenv("VLLM_NO_USAGE_STATS", "1")
        yield


@contextlib.contextmanager
def render_server(path, *flags):
    """A client of the app that `vllm launch render` builds."""
    from fastapi.testclient import TestClient
    from vllm import AsyncEngineArgs
    from vllm.config import VllmConfig
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.entrypoints.launchers.render.entry import build_app, init_render_app_state
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = ["--model", str(path), "--served-model-name", "model", "--renderer-num-workers", "1", *flags]
    arguments = make_arg_parser(FlexibleArgumentParser()).parse_args(flags)
    config = VllmConfig(model_config=AsyncEngineArgs.from_cli_args(arguments).create_model_config())
    app = build_app(arguments, ("render",))
    asyncio.run(init_render_app_state(config, app.state, arguments))
    with TestClient(app) as client:
        yield client


@contextlib.contextmanager
def both(family, *flags, settings=None, config=None):
    """Yield `same(path, body)`, which returns the common answer and our fallbacks, and our server's state."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model")
        Model("model", folder(family), 8192, config={"vocab_size": 300_000, **(config or {})}).write_folder(
            path
        )
        file = path / "tokenizer_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | (settings or {})))
        with render_server(path, *flags) as stock, render_server(path, *flags, *PLUGIN) as ours:

            def same(route, **body):
                before = fallbacks()
                got, wanted = (each.post(route, json=body) for each in (ours, stock))
                assert (got.status_code, wanted.status_code) == (200, 200), (got.text, wanted.text)
                assert unnamed(got.json()) == unnamed(wanted.json())
                return got.json(), {
                    kind for kind, count in fallbacks().items() if count > before.get(kind, 0)
                }

            yield same, ours.app.state


def unnamed(answer):
    return [unnamed(each) for each in answer] if isinstance(answer, list) else {**answer, "request_id": None}


def fallbacks():
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    counted = (sample for sample in samples if sample.name == "graphtok_vllm_fallbacks_total")
    return {f"{sample.labels['step']} {sample.labels['reason']}": sample.value for sample in counted}


def test_the_ids_are_those_of_the_tokenizer_that_transformers_built():
    with both("smollm2") as (same, _):
        answer, left = same(TOKENIZE, prompt="x =  1")
        assert answer["tokens"] != expected("smollm2", "x =  1")
        assert not left
        answer, left = same("/v1/completions/render", prompt="Hello there", return_token_offsets=True)
        assert (answer[0]["token_offsets"], left) == ([[0, 5], [5, 11]], {"encode offsets"})


def test_a_start_token_is_added_as_vllm_adds_it():
    with both("llama3_1") as (same, _):
        lengths = [same(TOKENIZE, prompt="Hi", add_special_tokens=add)[0]["count"] for add in (True, False)]
        assert lengths == [2, 1]
        assert not same(TOKENIZE, messages=CONVERSATIONS["tool call"], tools=TOOLS)[1]


def test_a_special_renderer_keeps_its_chat():
    with both("deepseek_v3", "--tokenizer-mode", "deepseek_v32") as (same, _):
        assert same(TOKENIZE, messages=[ASK, ANSWER, ASK])[1] == {"render special_renderer"}
        assert not same(TOKENIZE, prompt="Hello there")[1]


def test_harmony_keeps_its_chat():
    with both("gptoss", config={"model_type": "gpt_oss"}) as (same, _):
        assert same("/v1/chat/completions/render", messages=[ASK])[1] == {"render harmony"}
        assert not same(TOKENIZE, prompt="Hello there")[1]


def test_a_tokenizer_that_splits_special_tokens_is_left_to_vllm():
    with both("smollm2", settings={"split_special_tokens": True}) as (same, _):
        assert same(TOKENIZE, messages=[ASK])[1] == {"render tokenizer", "encode tokenizer"}


def test_prompt_embeds_leave_the_chat_to_vllm():
    with both("smollm2", "--enable-prompt-embeds") as (same, _):
        assert same(TOKENIZE, messages=[ASK])[1] == {"render prompt_embeds"}


def test_a_template_from_the_command_line_is_the_servers_own(tmp_path):
    (template := tmp_path / "mine.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}")
    with both("smollm2", "--chat-template", str(template)) as (same, _):
        answer, left = same(TOKENIZE, messages=[says("user", "a")])
        assert (answer["tokens"], left) == (expected("smollm2", "<a>"), set())


def test_only_new_messages_are_validated_and_each_request_owns_its_own(monkeypatch):
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

    from dynamo_graphtok.vllm.chat import unroll
    from dynamo_graphtok.vllm.validation import ChatValidator

    validate, counts = ChatCompletionRequest.model_validate, []

    def counting(fields, **options):
        counts.append(len(fields["messages"]))
        return validate(fields, **options)

    def check(validator, messages, **fields):
        body = json.dumps({"messages": messages, "tools": TOOLS, "stop": ["a"], "request_id": "r", **fields})
        got, wanted = validator.parse(body.encode()), validate(json.loads(body))
        unroll(wanted.messages)
        assert repr(got) == repr(wanted) and got.model_fields_set == wanted.model_fields_set
        for message in got.messages:
            for call in message.get("tool_calls", ()):
                call["function"].clear()
        return counts[-1]

    monkeypatch.setattr(ChatCompletionRequest, "model_validate", counting)
    roomy, tight, seen = ChatValidator(1 << 26), ChatValidator(5000), []
    for messages in evolving(seed=3, steps=40):
        assert check(roomy, messages) == sum(message not in seen for message in messages)
        seen += messages
        check(tight, messages)
    assert check(tight, messages) > 0 == check(roomy, messages)
    assert check(roomy, messages, cache_salt="a") == len(messages)


@pytest.mark.skipif("0.31" in importlib.metadata.version("vllm"), reason="its engine takes no hashes")
@pytest.mark.parametrize(
    ("algorithm", "block", "lookahead"), [("sha256", 16, 0), ("sha256_cbor", 528, 1), ("sha256", 2, 3)]
)
def test_block_hashes_equal_the_engines_and_only_new_blocks_are_hashed(
    monkeypatch, algorithm, block, lookahead
):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.utils.hashing import get_hash_fn_by_name
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import EngineCoreRequest, PrefixHashConfig
    from vllm.v1.request import Request

    from dynamo_graphtok.vllm.block_hashes import BlockHasher

    hasher = BlockHasher(PrefixHashConfig(algorithm, block, b"n" * 32, lookahead), 1 << 24)
    in_engine = kv_cache_utils.get_request_block_hasher(block, get_hash_fn_by_name(algorithm), lookahead)
    hash_block, calls = kv_cache_utils.hash_block_tokens, []
    monkeypatch.setattr(
        kv_cache_utils, "hash_block_tokens", lambda *each: calls.append(1) or hash_block(*each)
    )

    def blocks_hashed(ids, salt, lora):
        request = EngineCoreRequest("r", ids, None, SamplingParams(), None, 0, lora, salt, None)
        wanted = Request.from_engine_core_request(request, in_engine).block_hashes
        calls.clear()
        assert hasher.add_hashes(request).block_hashes == wanted
        return len(calls)

    rng = np.random.default_rng(0)
    start = rng.integers(0, 150_000, 4 * 528, np.int32)
    adapters = [None, LoRARequest("a", 1, "/a"), LoRARequest("a", 1, "/b")]
    for tenant in itertools.product([None, "a", "None"], adapters):
        ids = start
        assert blocks_hashed(ids, *tenant) == (len(ids) - lookahead) // block
        for _ in range(12):
            kept = max(len(ids) - rng.choice([0, 1, 2, 3, block, block + 1]), 3 * 528)
            ids = np.concatenate([ids[:kept], rng.integers(0, 150_000, rng.choice([0, 1, 600]), np.int32)])
            assert blocks_hashed(ids, *tenant) <= (len(ids) - kept) // block + 1


def test_published_templates_give_vllms_prompts_or_fall_back():
    from vllm.renderers.params import ChatParams

    from dynamo_graphtok.vllm.chat import ResumingRenderer
    from dynamo_graphtok.vllm.metrics import Fallback

    conversations = [*CONVERSATIONS.values(), *evolving(seed=2, steps=8)]
    equal = left = 0
    with both("smollm2") as (_, state):
        renderer = state.online_renderer.renderer
        ours = ResumingRenderer(renderer, None, 1 << 26)
        for name, template in trl_templates().items():
            arguments = {"tokenize": False, "add_generation_prompt": True, "tools": TOOLS[:1]}
            params = ChatParams(chat_template=template, chat_template_kwargs=arguments)
            for messages in conversations:
                try:
                    parsed, prompt = renderer.render_messages(copy.deepcopy(messages), params)
                except Exception:
                    with pytest.raises(Fallback):
                        ours.render_request(copy.deepcopy(messages), params, "")
                    continue
                try:
                    chat = ours.render_request(copy.deepcopy(messages), params, "")
                except Fallback:
                    left += 1
                    continue
                assert (chat.prompt.decode(), list(chat.conversation)) == (prompt["prompt"], parsed), name
                equal += 1
    assert equal > 20 * left and equal > 1000
