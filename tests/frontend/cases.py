"""Requests on which the two frontends are compared."""

from tests.chat.rendering.cases import (
    ANSWER,
    ARGUMENTS,
    ASK,
    SCHEMA,
    STRICT,
    TOOLS,
    parts,
    says,
    tool,
)

BUDGET = {"combined_limit": 100, "reject_prompt_overflow": True, "reject_total_overflow": True}

SERVED_FIELDS = [
    {"temperature": 0.7, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "seed": -3, "n": 1},
    {"frequency_penalty": 0.1, "presence_penalty": -0.2, "repetition_penalty": 1.1, "temperature": 0},
    {"top_k": 0, "max_tokens": 5, "max_completion_tokens": 7, "min_tokens": 2},
    {"stop": "x", "include_stop_str_in_output": True, "skip_special_tokens": False},
    {"stop": ["a", "b"], "stop_token_ids": [5, 6], "ignore_eos": False},
    {"stop": [1, 2]},
    {"stop": ["a"], "stop_token_ids": [5], "ignore_eos": True},
    {"user": "u", "store": False, "metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k"},
    {"logprobs": False, "logit_bias": {}, "response_format": {"type": "text"}, "modalities": ["text"]},
    {"stop": None, "tools": None, "cache_salt": None, "seed": None, "nvext": None},
    {"add_generation_prompt": False},
    {"tools": TOOLS},
    {"tools": TOOLS, "tool_choice": "none"},
    {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": TOOLS[0]["function"]["name"]}}},
    {"tools": TOOLS, "response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "array"}}}},
    {"tools": TOOLS, "tool_choice": "auto", "parallel_tool_calls": False},
    {
        "tools": [
            tool("exact", parameters=STRICT, strict=True),
            tool("b", parameters={**STRICT, "title": "b"}),
        ]
    },
    {"tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
    {"reasoning_effort": "high"},
    {"thinking": {"type": "disabled"}},
    {"chat_template_kwargs": {"enable_thinking": True, "mood": {"b": 1, "a": [None]}}},
    {"chat_template_args": {"thinking_mode": "disabled"}},
    {"chat_template_kwargs": {"messages": [], "tools": TOOLS, "eos_token": "x"}},
    {"chat_template_kwargs": {}},
    {"cache_salt": "top"},
    {"cache_salt": "top", "nvext": {"cache_salt": "inner"}},
    {"nvext": {}},
    {"nvext": {"agent_hints": {"priority": -3, "osl": 5, "strict_priority": 2, "latency_sensitivity": 1.5}}},
    {"nvext": {"agent_hints": {"latency_sensitivity": 1.5}, "request_timestamp_ms": 5, "dp_rank": 0}},
    {"nvext": {"extra_fields": ["stop_reason"]}},
    {"thinking": {"type": "adaptive"}},
    {"thinking": False, "reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": True}},
    {
        "reasoning_effort": "high",
        "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"},
    },
    {"chat_template_kwargs": {"reasoning_effort": "low"}},
]
# The bounds of 64-bit integers, as they are and as JavaScript writes them.
WIDE = {"type": "object", "properties": {"a": {"enum": [-(1 << 63), (1 << 64) - 1]}}}
WIDE["properties"]["b"] = {"minimum": -9223372036854776000, "maximum": 18446744073709552000}
# These options work alike on chat and on completions.
SAMPLING_FIELDS = [
    {"n": 2, "temperature": 1},
    {"prompt_logprobs": 1, "logprob_token_ids": [1], "return_tokens_as_token_ids": True},
    {"guided_regex": "a+", "guided_decoding_backend": "x", "guided_whitespace_pattern": " "},
    {"guided_json": WIDE},
    {"guided_choice": ["a"], "guided_decoding_backend": None},
    {"guided_grammar": "a"},
    {"allowed_token_ids": [1], "bad_words_token_ids": [[1]], "detokenize": False},
    {"temperature": 0.5, "top_p": 0.5, "top_k": 4, "nvext": {"greed_sampling": True}},
    {
        "nvext": {
            "routing_constraints": {"preferred_taints": {"a": 1}},
            "metadata_upload": {"url": " s3://a "},
        }
    },
    {"nvext": {"annotations": ["formatted_prompt"]}},
    {"nvext": {"token_data": [1, 2, 3]}},
]
CHAT_OPTIONS = [
    *SAMPLING_FIELDS,
    {"logprobs": True},
    {"logprobs": True, "top_logprobs": 0},
    {"top_logprobs": 2},
    {"thinking_token_budget": 4},
    {"nvext": {"max_thinking_tokens": 4, "router": {"ttft_target": 1}, "use_raw_prompt": True}},
    {"guided_regex": "a", "tools": TOOLS},
    {"guided_json": {"a": 1}, "response_format": {"type": "json_object"}},
    {"guided_whitespace_pattern": " ", "response_format": {"type": "json_object"}},
    {"prediction": {"type": "content", "content": "a"}},
]
INVALID = [
    {"temperature": 2.1},
    {"top_p": 0},
    {"top_k": -2},
    {"repetition_penalty": 0},
    {"max_tokens": 0},
    {"max_tokens": 1.5},
    {"seed": 1 << 63},
    {"stop": []},
    {"stop": [""]},
    {"stop": ["a", 1]},
    {"stop": ["a"] * 33},
    {"n": 2, "temperature": 0},
    {"n": 2, "nvext": {"extra_fields": ["completion_token_ids"]}},
    {"logprobs": True, "top_logprobs": 21},
    {"guided_regex": "a", "guided_choice": ["a"]},
    {"guided_regex": "a", "response_format": {"type": "json_object"}},
    {"guided_regex": "a", "tools": TOOLS, "tool_choice": "required"},
    {"unknown": 1},
    {"nvext": {"unknown": 1}},
    {"reasoning_effort": "some"},
    {"stream_options": {"include_usage": True}},
    {"chat_template_kwargs": {"chat_template": "a"}},
    {"chat_template_kwargs": {}, "chat_template_args": {}},
    {"tools": []},
    {"tools": [tool("a.b")]},
    {"tools": [tool("f", parameters=[])]},
    {"tools": [tool("f", parameters={"type": "object"}, strict=True)]},
    {"tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": tool("other")},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": 5}}},
    {"messages": []},
    {"messages": [says("user", None)]},
    {"messages": [says("user", 5)]},
    {"messages": [says("tool", "no id")]},
    {"messages": [says("robot", "a")]},
]
HEADERS = [
    {"x-tenant-id": "t", "x-dynamo-request-priority": "3", "x-dynamo-meta-team": "a"},
    {"x-dynamo-session-id": "s", "x-dynamo-parent-session-id": "p", "x-dynamo-session-final": "true"},
    {"x-claude-code-session-id": "s", "x-claude-code-parent-agent-id": "p", "X-Claude-Code-Other": "o"},
    {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a"},
    {"x-claude-code-session-id": "s", "x-claude-code-agent-id": "a", "x-claude-code-parent-agent-id": "p"},
    {"thread-id": "t", "session-id": "s", "x-codex-parent-thread-id": "p", "x-openai-subagent": "review"},
    {"x-session-id": "s", "x-parent-session-id": "s", "session-id": "other"},
    {"x-dynamo-request-priority": "-2", "x-dynamo-request-strict-priority": "1", "x-dp-rank": "0"},
    {"x-dynamo-request-priority": "high", "x-worker-instance-id": "-1", "x-tenant-id": ""},
    {"x-dynamo-session-id": "é", "x-session-id": "s", "x-parent-session-id": "é", "x-codex-a": "é"},
    {"x-session-id": "s", "x-dynamo-session-final": "maybe", "x-codex-a": "a" * 17_000, "x-codex-b": "b"},
    {"x-session-id": "s", "x-dynamo-session-final": "yes", "x-dynamo-meta-dynamo.a": "b"},
]

RESPONSES = [
    {"input": "Fix it.", "instructions": "Be brief."},
    {
        "input": [
            says("developer", "Rules."),
            says("user", [{"type": "input_text", "text": "a"}, {"type": "input_text", "text": "b"}]),
            {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
            says("assistant", "Looking."),
            {"type": "function_call", "call_id": "c", "name": "edit", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
        ],
        "tools": [{"type": "function", "name": "edit", "parameters": SCHEMA, "strict": False}],
        "reasoning": {"effort": "low"},
        "max_output_tokens": 20,
        "temperature": 0.5,
    },
]
ANTHROPIC = [
    {
        "system": parts("Be", "brief."),
        "messages": [ASK, ANSWER, ASK],
        "max_tokens": 9,
        "stop_sequences": ["x"],
    },
    {
        "messages": [
            ASK,
            says(
                "assistant",
                [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    *parts("Looking."),
                    {"type": "tool_use", "id": "c", "name": "edit", "input": {}},
                ],
            ),
            says("user", [{"type": "tool_result", "tool_use_id": "c", "content": "ok"}, *parts("Go on.")]),
        ],
        "tools": [{"name": "edit", "input_schema": SCHEMA}],
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 2048,
        "top_k": 4,
    },
]
