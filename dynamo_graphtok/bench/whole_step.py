"""Time the frontend's whole step, from the bytes of a chat request to its ids: cold, and on a next turn."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from dynamo_graphtok.chat.files import read_chat_files
from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.chat.rendering import ChatTemplate
from dynamo_graphtok.frontend.apis.base import UNREADABLE
from dynamo_graphtok.frontend.apis.chat import CHAT
from dynamo_graphtok.frontend.compat.switches import Switches
from dynamo_graphtok.frontend.prompt.history import History
from dynamo_graphtok.frontend.prompt.turn import RenderOptions, Turn, plain_prompt
from dynamo_graphtok.inputs.requests import ChatBody
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.text import first_difference

from .timing import Result

STEPS = ("cold request", "next turn")
_ROOMY = 8 << 30
_TOOL = {
    "name": "read",
    "description": "Read a file.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}


class TwoTurns(NamedTuple):
    """The bodies of two requests of one conversation."""

    cold: bytes
    next: bytes


def synthetic_request(results: list[bytes]) -> ChatBody:
    """Make an agent's request, which has read each of `results` with a tool call."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Review these files."}]
    for index, text in enumerate(results):
        call = {"name": "read", "arguments": f'{{"path": "src/file_{index}.py"}}'}
        calls = [{"id": f"call_{index}", "type": "function", "function": call}]
        messages.append({"role": "assistant", "content": "I will read the next file.", "tool_calls": calls})
        messages.append({"role": "tool", "tool_call_id": f"call_{index}", "content": text.decode()})
    return {"messages": messages, "tools": [{"type": "function", "function": _TOOL}]}


def two_turns(request: ChatBody, number: int) -> TwoTurns:
    """Make a request, and the one before its last reply, the turns of a conversation that is new."""
    first, *rest = request["messages"]
    content, mark = first.get("content") or "", f"Conversation {number}. "
    content = mark + content if isinstance(content, str) else [{"type": "text", "text": mark}, *content]
    messages = [first | {"content": content}, *rest]
    replies = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    earlier = messages[: replies[-1]] if replies else messages
    return TwoTurns(
        *(orjson.dumps({"model": "bench"} | request | {"messages": m}) for m in (earlier, messages))
    )


def load_template(model: str) -> ChatTemplate:
    """Raises `ValueError` if the model has no chat template that the frontend renders."""
    files = read_chat_files(model, None, None)
    if not (source := files.templates.get("default")):
        raise ValueError("it has no chat template")
    try:
        return ChatTemplate(source, dict(files.special_tokens))
    except HandOver as reason:
        raise ValueError(f"the frontend hands its template over: {reason}") from None


def measure_steps(
    model: str, size: str, engine: str, tokenizer: Tokenizer, template: ChatTemplate, turns: list[TwoTurns]
) -> list[Result]:
    """Time every conversation's first request, and then every next turn. The first of each is the check."""
    history, switches, options = History(_ROOMY, _ROOMY), Switches(), RenderOptions({})
    template = template.sanitizing(tokenizer.model.spellings)

    async def timed(step: str, bodies: Iterator[bytes]) -> Result:
        result = Result(model, step, size, engine, 0, 0)
        times, sizes, routes = [], [], Counter[tuple[str, str]]()
        for index, sent in enumerate(bodies):
            body = bytes(memoryview(sent))  # as just read from a socket
            cpu_start, start = time.process_time(), time.perf_counter()
            try:
                turn = Turn(CHAT, body, (), history, switches)
                turn.read_messages()
                prompt = await turn.tokenize(template, tokenizer, options)
            except (HandOver, Refusal, *UNREADABLE) as error:
                result.problem = f"not served by this frontend: {error}"
                return result
            seconds = time.perf_counter() - start
            if index:
                times.append((seconds, time.process_time() - cpu_start))
                assert prompt.encoded
                sizes.append((len(body), prompt.tokens))
                routes[prompt.encoded.engine, prompt.encoded.reason] += 1
                continue
            expected = tokenizer.model.spellings.encode(
                lambda text: tokenizer.reference.encode(text.decode()),
                plain_prompt(CHAT, switches, template, options, body),
            )
            if (place := first_difference(np.frombuffer(prompt.ids, np.uint32), expected)) is not None:
                result.problem = f"wrong ids from token {place}"
                return result
        result.bytes, result.tokens = np.mean(sizes, axis=0).round().astype(int).tolist()
        result.summarize(times, routes)
        return result

    async def both() -> list[Result]:
        return [await timed(step, (turn[index] for turn in turns)) for index, step in enumerate(STEPS)]

    return asyncio.run(both())
