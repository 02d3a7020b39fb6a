"""The request with which stock Dynamo only routes a prompt that was made here.

It is a streamed chat or completions request that has the prompt's ids, and asks for the worker's ids back.
Stock renders the messages all the same, so it gets stand-ins unless the reason needs the real ones.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import orjson

from ..apis.base import UNREADABLE, Message
from ..apis.conversion import past_call
from ..apis.raw_json import raw_fields
from ..apis.settings import Sampling, Settings
from ..compat.switches import route

# The fields of `Sampling` that stock lacks, or that are set below.
_NOT_PASSED = {"n", "stream_options", "return_token_ids", "bad_words", "logit_bias", "cache_salt", "nvext"}
_PASSED = [name for name in Sampling.__struct_fields__ if name not in _NOT_PASSED]
_PASSED_ON_CHAT = [
    *_PASSED,
    *("chat_template_args", "add_generation_prompt", "response_format", "thinking_token_budget"),
    *("mm_processor_kwargs", "media_io_kwargs"),
]
_READ_BACK = ("completion_token_ids", "detailed_finish_reason", "stop_reason")

_QUESTION = {"role": "user", "content": "."}
_CALL_ID = "standin00"  # Mistral's templates take only nine letters and digits
# By what prompted the turn, which stock tells the worker, and which decides how some templates end.
STAND_IN_MESSAGES: dict[str, list[Message]] = {
    "user_message": [_QUESTION],
    "tool_result": [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [past_call(_CALL_ID, "call", "{}")]},
        {"role": "tool", "content": ".", "tool_call_id": _CALL_ID},
    ],
    "other": [_QUESTION, {"role": "assistant", "content": "."}],
}


class StockRequest(NamedTuple):
    reason: str
    fields: dict[str, Any]  # all but the ids

    @property
    def path(self) -> str:
        is_chat = "messages" in self.fields
        return route("CHAT", "/v1/chat/completions") if is_chat else route("CMP", "/v1/completions")


def chat_fields(settings: Settings, worker_request: dict[str, Any]) -> dict[str, Any]:
    """Return the fields from which stock builds `worker_request`, but for the messages, tools and ids."""
    count = worker_request["output_options"].get("logprobs")
    logprobs = {} if count is None else {"logprobs": True, "top_logprobs": count}
    return _fields(settings, worker_request, _PASSED_ON_CHAT) | logprobs


def completion_fields(settings: Settings, worker_request: dict[str, Any]) -> dict[str, Any]:
    """As `chat_fields`, for completions."""
    logprobs = worker_request["output_options"].get("logprobs")
    return _fields(settings, worker_request, _PASSED) | {"prompt": ".", "logprobs": logprobs}


def _fields(settings: Settings, worker_request: dict[str, Any], passed: list[str]) -> dict[str, Any]:
    fields = {name: getattr(settings, name) for name in passed}
    nvext = msgspec.to_builtins(settings.nvext) or {}
    wanted = [
        *settings.extra_fields,
        *_READ_BACK,
        *["prompt_logprobs"] * (settings.prompt_logprobs is not None),
    ]
    nvext["extra_fields"] = [name for name in dict.fromkeys(wanted) if name != "prompt_token_ids"]
    nvext["cache_salt"] = (worker_request.get("routing") or {}).get("cache_salt")
    output = worker_request["output_options"]
    fields |= {
        "nvext": nvext,
        "n": settings.n and 1,
        "stream": True,
        "stream_options": {"include_usage": True},
        "max_tokens": worker_request["stop_conditions"]["max_tokens"],
        "skip_special_tokens": output["skip_special_tokens"],
    }
    if settings.logprobs:
        fields["return_tokens_as_token_ids"] = True
    if isinstance(settings.stop, list) and isinstance(settings.stop[0], int):
        fields |= {"stop": None, "stop_token_ids": worker_request["stop_conditions"].get("stop_token_ids")}
    return {name: value for name, value in fields.items() if value is not None}


def tool_fields(settings: Settings, tools: Sequence[Any]) -> dict[str, Any]:
    """Return the fields from which stock builds the grammar of calls.

    Given tools, it holds a call's ids back until the call ends. So they are sent only where it needs them.
    """
    fields = {"tool_choice": settings.tool_choice, "parallel_tool_calls": settings.parallel_tool_calls}
    return {"tools": tools} | {name: value for name, value in fields.items() if value is not None}


def as_stock_takes(message: Message) -> Message:
    """Return a message without what stock refuses: no content, and arguments that are not a JSON object."""
    if message["role"] != "assistant":
        return message
    taken = message | {"content": message.get("content") or ""}
    if calls := message.get("tool_calls"):
        taken["tool_calls"] = [call | {"function": _with_object(call["function"])} for call in calls]
    return taken


def _with_object(function: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function["arguments"], str):
        return function | {"arguments": msgspec.json.encode(function["arguments"]).decode()}
    with contextlib.suppress(*UNREADABLE):
        raw_fields(function["arguments"].strip() or "{}")
        return function
    return function | {"arguments": orjson.dumps({"input": function["arguments"]}).decode()}
