"""Errors on OpenAI's routes. Clients read the `error` object, and Dynamo's own fields stand beside it."""

import contextlib
from typing import Any

import orjson

from dynamo_graphtok.chat.outcomes import Refusal

from ..compat.failures import KINDS, known_status
from ..compat.overflow import ContextOverflow


def error_object(refusal: Refusal) -> dict[str, Any]:
    kind = KINDS[refusal.status]
    message = refusal.message or kind.message
    return {"message": message, "type": kind.error_type, "param": refusal.param, "code": refusal.code}


def error_body(refusal: Refusal) -> dict[str, Any]:
    """Return the JSON of an error response."""
    error, status = error_object(refusal), refusal.status
    body = {"error": error, "message": error["message"], "type": KINDS[status].phrase, "code": status}
    return body | {"details": refusal.details} if refusal.details else body


def with_error_object(status: int, page: bytes) -> bytes:
    """Add the `error` object to the body of one of Dynamo's own errors. Any other page is left alone."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        body = orjson.loads(page)
        refusal = Refusal(known_status(status), body["message"])
        with contextlib.suppress(TypeError, KeyError):
            if (details := body["details"])["type"] == "context_length":
                refusal = ContextOverflow(details["limit"], details["actual"])
        return orjson.dumps({"error": error_object(refusal)} | body)
    return page
