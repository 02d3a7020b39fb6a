"""The traffic flags that `graphtok` and plain `locust` share, and the values that only sizing has."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import Any, NamedTuple

from dynamo_graphtok.inputs.values import (
    count,
    count_between,
    header,
    json_object,
    non_negative,
    positive,
    share,
    whole,
)

RATE_PER_GPU = 9.25  # BurstGPT's busiest hour, in requests a second
MIN_CONTEXT, MAX_CONTEXT = 256, 8_000_000
MAX_CONVERSATIONS = 2_000_000
TRACELAB = "tracelab"
FITTED = "fitted"  # the size of a KV cache that grows to hold the live conversations
API_NAMES = ("chat", "messages", "responses")
API_HELP = "chat, messages, responses, mix, or equal parts such as chat+messages"
FRONTENDS = ("graphtok-gpu", "stock-fastokens", "graphtok-cpu", "stock")
RIVAL = "stock-fastokens"  # what GraphTok is compared with


tokens = count_between(MIN_CONTEXT, MAX_CONTEXT)
conversations = count_between(1, MAX_CONVERSATIONS)


def context(text: str) -> int | str:
    """Parse a context length: a number of tokens, or `tracelab` for TraceLab's mix of lengths."""
    return TRACELAB if text.lower() == TRACELAB else tokens(text)


class WorkerMode(NamedTuple):
    """How scripted workers stream: their own tokens a chunk, and whether a request can ask for more."""

    interval: int
    obeys: bool


VLLM_WORKERS = WorkerMode(1, obeys=True)


def worker_mode(text: str) -> WorkerMode:
    """Parse `vllm`, for workers that act as vLLM does by default, or a fixed number of tokens a chunk."""
    try:
        return VLLM_WORKERS if text.lower() == "vllm" else WorkerMode(count(text), obeys=False)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is neither vllm nor a number of tokens") from None


def api(text: str) -> str:
    """Parse an API's name, several joined by `+` or commas, or `mix` for all three."""
    names = API_NAMES if text.lower() == "mix" else text.lower().replace(",", "+").split("+")
    if not set(names) <= set(API_NAMES):
        raise ArgumentTypeError(f"{text!r} is not {API_HELP}")
    return "+".join(names)


def add_traffic(add: Callable[..., Any]) -> None:
    """Add the flags for what is sent. Each command adds the context length and the API in its own way.

    Values stay plain, with no Path, because Locust's master sends them to its workers.
    """
    add("--model", help="the model's name on the server")
    add("--tokenizer", help="a Hugging Face name or a folder, to size the prompts (default: the model)")
    add("--max-context-tokens", type=tokens, default=1_000_000, help="cap on TraceLab's contexts (1M)")
    add("--requests", metavar="FILE", help="replay the chat requests of a JSON or JSON Lines file")
    add("--as-recorded", action="store_true", help="send --requests whole and in order, not turn by turn")
    add("--transcripts", metavar="FILE", help="build the conversations from the turns of these chat requests")
    add("--corpus", metavar="PATH", help="a file or folder of text (default: Python's library)")
    add("--conversations", type=conversations, metavar="N", help="how many are live (the rate times 28.3)")
    add("--cold-share", type=share, help="share of steps that open or compact a conversation (0.0162)")
    add("--output-tokens", type=count, metavar="N", help="max_tokens (214, or TraceLab's distribution)")
    add("--no-tools", action="store_true", help="for templates that refuse the tool role")
    add("--extra-body", type=json_object, metavar="JSON", help='more fields, such as {"ignore_eos": true}')
    add("--header", type=header, action="append", default=[], help="'Name: value'; never stored")
    add(
        "--affinity",
        choices=("sticky", "none"),
        default="sticky",
        help="sticky keeps a conversation on one URL; none sends each request to the next "
        "(sticky, but none for a capacity test of local Dynamo)",
    )
    add("--timeout", type=positive, default=30.0, metavar="S", help="the longest wait for a token (30)")
    add("--seed", type=whole, default=0, help="fixes the text and the arrivals (0)")


def add_arrivals(add: Callable[..., Any]) -> None:
    """Add the flags for when requests are sent."""
    add(
        "--arrivals",
        default="bursts",
        metavar="KIND",
        help="bursts, poisson, or a BurstGPT or Mooncake file (bursts)",
    )
    add("--trace-start", type=non_negative, metavar="S", help="seconds into the trace (its busiest stretch)")
