"""The status and wording that a client gets for a failure of Dynamo's router or of a worker."""

import contextlib
import logging
import re
from typing import NamedTuple

import aiohttp
import orjson

from dynamo_graphtok.chat.outcomes import Refusal

from .overflow import ContextOverflow, overflow_in

logger = logging.getLogger(__name__)

OVERLOADED = 529


class FailureKind(NamedTuple):
    name: str  # Dynamo's class of error
    message: str
    phrase: str  # the `type` at the top of Dynamo's error responses
    error_type: str  # the `type` in OpenAI's error object
    metric_label: str


KINDS = {
    400: FailureKind(
        "InvalidRequest", "Invalid request", "Bad Request", "invalid_request_error", "validation"
    ),
    401: FailureKind(
        "Unauthenticated", "Authentication required", "Unauthorized", "authentication_error", "validation"
    ),
    403: FailureKind("PermissionDenied", "Permission denied", "Forbidden", "permission_error", "validation"),
    404: FailureKind("NotFound", "Resource not found", "Not Found", "not_found_error", "not_found"),
    408: FailureKind("RequestTimeout", "Request timed out", "Request Timeout", "timeout_error", "cancelled"),
    409: FailureKind("Conflict", "Request conflict", "Conflict", "invalid_request_error", "validation"),
    413: FailureKind(
        "PayloadTooLarge",
        "Request payload too large",
        "Payload Too Large",
        "invalid_request_error",
        "validation",
    ),
    415: FailureKind(
        "UnsupportedMedia",
        "Unsupported media type",
        "Unsupported Media Type",
        "invalid_request_error",
        "validation",
    ),
    429: FailureKind(
        "RateLimited", "Rate limit exceeded", "Too Many Requests", "rate_limit_error", "overload"
    ),
    499: FailureKind(
        "Cancelled", "Request cancelled", "Client Closed Request", "request_cancelled", "cancelled"
    ),
    500: FailureKind(
        "Internal", "Internal server error", "Internal Server Error", "internal_server_error", "internal"
    ),
    501: FailureKind(
        "NotImplemented",
        "Operation not implemented",
        "Not Implemented",
        "not_implemented_error",
        "not_implemented",
    ),
    502: FailureKind("BackendProtocol", "Bad gateway", "Bad Gateway", "internal_server_error", "internal"),
    503: FailureKind(
        "Unavailable",
        "Service temporarily unavailable",
        "Service Unavailable",
        "service_unavailable",
        "unavailable",
    ),
    504: FailureKind(
        "DeadlineExceeded",
        "Request deadline exceeded",
        "Gateway Timeout",
        "timeout_error",
        "response_timeout",
    ),
    OVERLOADED: FailureKind(
        "CapacityExhausted", "Service temporarily overloaded", "Overloaded", "service_unavailable", "overload"
    ),
}
_STATUS_BY_NAME = {kind.name: status for status, kind in KINDS.items()} | {
    "WorkerUnavailable": 503,
    "RouterQueueLimitExceeded": OVERLOADED,
}
# The bindings flatten most failures to "Class: detail", and put these words before a prefill worker's.
_PREFILL = re.compile(r"(?:Prefill [\w ]+: )*")
_NO_WORKER = "no endpoints available to route work"
_PRIVATE = re.compile(r"\{|[A-Z]\w*: ")  # the JSON of an HttpError, or another exception's name


class WorkerFailure(Exception):
    """The router or a worker failed. `args[0]` is what the routed engine raised, or a chunk's error."""


def known_status(status: int) -> int:
    """Return the status that Dynamo answers with when a worker gives this one."""
    return status if status in KINDS else 400 if 400 <= status < 500 else 500


def status_of(error: Exception | str) -> int:
    """Return the status for what the routed engine raised, or for a chunk's error."""
    words = str(error)
    name, _, detail = _PREFILL.sub("", words, count=1).partition(": ")
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return known_status(orjson.loads(detail)["code"])  # the worker chose a status itself
    by_name = _STATUS_BY_NAME.get(type(error).__name__) or _STATUS_BY_NAME.get(name)
    return by_name or (503 if _NO_WORKER in words else 500)


def refusal_for(error: Exception | str, prompt_tokens: int, asked: int | None, limit: int | None) -> Refusal:
    """Translate what the routed engine raised, for a request that asked for this many tokens.

    Dynamo gives no cause when a prompt is too long even for one of its messages, so the model's `limit` does.
    """
    refusal = _worded(error, prompt_tokens, asked)
    if limit and prompt_tokens > limit and refusal.message == KINDS[400].message:
        return ContextOverflow(limit, prompt_tokens)
    return refusal


def _worded(error: Exception | str, prompt_tokens: int, asked: int | None) -> Refusal:
    """A worker makes its words public by raising `InvalidArgument`. Others may name its hosts and files."""
    if isinstance(error, aiohttp.ClientError):  # the stock frontend, which was routing it, has ended
        return Refusal(503, KINDS[503].message)
    if isinstance(error, Refusal):  # the stock frontend has worded it
        return overflow_in(error.message, prompt_tokens, asked) or error
    words = str(error)
    if overflow := overflow_in(words, prompt_tokens, asked):
        return overflow
    if type(error).__name__ == "InvalidArgument":
        return Refusal(400, words)
    status, cause = status_of(error), _PREFILL.sub("", words, count=1)
    detail = cause.partition(": ")[2]
    if status == 400 and cause != words and not _PRIVATE.match(detail):  # a prefill worker's InvalidArgument
        return Refusal(400, detail)
    if status == 500:
        logger.error("A request failed in Dynamo's router or in a worker: %s", error)
    return Refusal(status, KINDS[status].message)
