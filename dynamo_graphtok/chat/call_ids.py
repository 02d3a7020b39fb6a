"""The ids of tool calls, for models that write their own and must see them again.

Kimi writes `functions.NAME:INDEX`, and its template names the tool nowhere else. Mistral's models write nine
letters and digits, and their templates reject any other id. A client may have ids of another form: from
another model, or from Messages, whose ids must be unique and cannot hold a dot or a colon.
"""

import base64
import hashlib
import re
from collections.abc import Callable

CallId = Callable[[str, str | None, int], str]  # `kimi_id` or `mistral_id`

_CARRIED = re.compile(r"toolu_[0-9a-f]{32}_((?:[0-9a-f]{2})+)").fullmatch
_NINE_CHARACTERS = re.compile(r"[A-Za-z0-9]{9}").fullmatch


def carrying(written: str | None) -> str:
    """Return the suffix with which a `tool_use` id carries the id that the model wrote, if it wrote one."""
    return f"_{written.encode().hex()}" if written else ""


def _as_written(given: str) -> str:
    return bytes.fromhex(found[1]).decode(errors="replace") if (found := _CARRIED(given)) else given


def kimi_id(given: str, name: str | None, index: int) -> str:
    """Return a call's id for Kimi. `index` counts the earlier calls, and `name` is None if unknown."""
    head, _, number = (written := _as_written(given)).rpartition(":")
    is_kimis = head.removeprefix("functions.") == name and number.isdigit()
    return written if is_kimis or name is None else f"functions.{name}:{index}"


def mistral_id(given: str, name: str | None, index: int) -> str:
    """Return a call's id for Mistral's models. It depends only on `given`."""
    if _NINE_CHARACTERS(written := _as_written(given)):
        return written
    return base64.b32encode(hashlib.sha256(given.encode()).digest())[:9].decode()
