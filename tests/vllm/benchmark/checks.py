"""Check what a real `dynamo.vllm` worker does with this frontend's requests. The text itself is random."""

import json

from dynamo_graphtok.frontend.compat.worker_request import ask_for_interval
from dynamo_graphtok.local.comparison import CHAT, ask
from dynamo_graphtok.local.models import Script
from dynamo_graphtok.sizing.workload.corpus import load_tokenizer

from ..direct import ask_worker

_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call><|im_end|>'
_CALL_SEED = 2


def check_worker(cluster, stack, model):
    port = next(iter(stack.contenders.values())).port

    def chat(**fields):
        messages = [{"role": "user", "content": "How is the weather?"}]
        body = {"model": model.name, "messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        answer = ask(port, CHAT, body | fields)
        assert (answer.status, answer.handover) == (200, None), (answer.handover, answer.text)
        return json.loads(answer.text)["choices"][0]

    request = {"model": model.name, "token_ids": [5] * 40, "sampling_options": {}, "extra_args": None}
    request["stop_conditions"] = {"max_tokens": 25, "ignore_eos": True}
    ask_for_interval(request, 8)
    sizes = [len(chunk["token_ids"]) for chunk in ask_worker(cluster, "local.backend.generate", request)]
    assert sizes == [1, 8, 8, 8], sizes
    print("vLLM obeys the stream interval: its chunks had", sizes, "tokens")

    tokens = chat(max_tokens=5, ignore_eos=True, logprobs=True, top_logprobs=3)["logprobs"]["content"]
    assert len(tokens) == 5, tokens
    assert all(each["logprob"] <= 0 and len(each["top_logprobs"]) == 3 for each in tokens), tokens
    print("Logprobs came for every token")

    if stack.scripted:
        stack.scripted.play(Script(load_tokenizer(str(model.tokenizer)).encode(_CALL)), seed=_CALL_SEED)
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    function = {"name": "weather", "parameters": schema | {"additionalProperties": False}, "strict": True}
    choice = chat(
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        parallel_tool_calls=False,
        max_tokens=4000,  # random weights may write much white space
        seed=_CALL_SEED,
    )
    calls = [each["function"] for each in choice["message"].get("tool_calls") or ()]
    assert [(each["name"], json.loads(each["arguments"])) for each in calls] == [
        ("weather", {"city": "Oslo"})
    ], choice
    print("A forced call followed its schema")
