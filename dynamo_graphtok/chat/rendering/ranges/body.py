"""Let a template work on a request's long strings without building them.

`Body.text` stands in for a long JSON string with a placeholder: a short `str` that says where the string
lies in the request's body. Placeholders are concatenated and joined like any text, and in the prompt's plan
they become ranges of the body. Whatever looks inside a text calls `resolved` first, or one of the functions
in `trimming`, which cut a range without losing it.

A placeholder is a number between two lone surrogates. Valid JSON cannot spell one, so no client can forge it.
"""

from __future__ import annotations

import codecs
import ctypes
import re
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import msgspec

from dynamo_graphtok.tokenizer.marks import CLOSING, OPENING
from dynamo_graphtok.tokenizer.spans import VERBATIM, Section

from ...outcomes import Refusal

MARK = "\ud800"
# The number is `start << START_SHIFT | end`, from the origin, where `start` may have the flag `VERBATIM`.
# A negative number names a `SharedText`.
START_SHIFT = 32
END_MASK = (1 << START_SHIFT) - 1
ESCAPED_RANGES = range(VERBATIM << START_SHIFT)  # the numbers whose range is the inside of a JSON string
SHORTEST_RANGE = 96  # a shorter string costs less as a literal
LONGEST_ESCAPE = 6  # the bytes of `\u0041`

# It finds every placeholder for a range, and at worst also digits between two other placeholders.
RANGE = re.compile(f"{MARK}[0-9]+{MARK}")

# The marks around a control token that is to be text (`control_tokens`), as two more lone surrogates.
TOKEN_MARKS = OPENING.decode(errors="surrogateescape"), CLOSING.decode(errors="surrogateescape")

_decode_text = msgspec.json.Decoder(str).decode

# These have no declared arguments, which would double the time of a call.
_get_buffer, _release_buffer = ctypes.pythonapi["PyObject_GetBuffer"], ctypes.pythonapi["PyBuffer_Release"]
_release_buffer.restype = None
_PyBuffer, _PyObject = ctypes.c_size_t * 16, ctypes.py_object  # more room than a `Py_buffer` needs


class _Locator:
    """A `Raw` does not say where it lies, but the buffer protocol does. For one thread at a time."""

    __slots__ = ("_buffer", "_pointer")

    def __init__(self) -> None:
        self._buffer = _PyBuffer()
        self._pointer = ctypes.byref(self._buffer)

    def address(self, data: bytes | bytearray | memoryview | msgspec.Raw) -> int:
        _get_buffer(_PyObject(data), self._pointer, 0)
        address = self._buffer[0]  # a `Py_buffer` begins with it
        _release_buffer(self._pointer)
        return address


class SharedText(NamedTuple):
    """Literal text that many prompts hold, such as rendered tools."""

    text: str
    section: Section


class Body:
    """One request's JSON, which the placeholders in its messages refer to.

    Args:
        data: The buffer that msgspec decoded.
        origin: The offset from which ranges count, so that those of one turn serve the next.

    Example:
        >>> data = b'["' + b"a" * 100 + b'"]'
        >>> body = Body(data)
        >>> text = body.text(msgspec.json.decode(data, type=list[msgspec.Raw])[0])
        >>> body.resolve(f"<{text}>") == "<" + "a" * 100 + ">"
        True
    """

    __slots__ = ("_address", "_locator", "_room", "_texts", "data", "origin", "shared", "view")

    def __init__(self, data: bytes | bytearray | memoryview, origin: int = 0) -> None:
        self.data, self.origin = data, origin
        self.view = memoryview(data)[origin:]
        self.shared: Mapping[int, SharedText] = {}
        self._locator = _Locator()
        self._address = self._locator.address(data) + origin
        self._room = min(len(self.view), VERBATIM)
        self._texts: dict[str, str] = {}

    @staticmethod
    def offset(data: bytes | bytearray | memoryview, raw: msgspec.Raw) -> int:
        """Return where `raw`, which was decoded from `data`, starts in it."""
        locator = _Locator()
        return locator.address(raw) - locator.address(data)

    def text(self, raw: msgspec.Raw) -> str:
        """Return a JSON string's text, or a placeholder for it. Raises `msgspec.ValidationError`."""
        if (size := len(raw) - 2) >= SHORTEST_RANGE and type(raw) is msgspec.Raw:
            start = self._locator.address(raw) - self._address + 1
            if 0 < start < self._room - size and self.view[start - 1] == 0x22:
                return f"\ud800{start << START_SHIFT | start + size}\ud800"
        return _decode_text(raw)

    def resolve(self, value: Any) -> Any:
        """Return `value` with the real text for each placeholder, in lists and dicts too."""
        if type(value) is str:
            if MARK not in value:
                return value
            if (text := self._texts.get(value)) is None:
                parts = value.split(MARK)
                for index in range(1, len(parts), 2):
                    number = int(parts[index])
                    if number < 0:
                        parts[index] = self.shared[number].text
                    else:
                        parts[index] = self._decoded(number >> START_SHIFT, number & END_MASK)
                text = self._texts[value] = parts[1] if parts[::2] == ["", ""] else "".join(parts)
            return text
        if type(value) is dict:
            return {key: self.resolve(inner) for key, inner in value.items()}
        return list(map(self.resolve, value)) if isinstance(value, list) else value

    def _decoded(self, start: int, end: int) -> str:
        try:
            if start >= VERBATIM:
                return str(self.view[start - VERBATIM : end], "utf-8")
            return _decode_text(b"".join((b'"', self.view[start:end], b'"')))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Refusal(400, f"A string of the request is not valid JSON: {error}") from None

    def range(self, start: int, end: int) -> str:
        """Return a placeholder for a range, or its text if it is short."""
        if end - start % VERBATIM < SHORTEST_RANGE:
            return self._decoded(start, end)
        return f"{MARK}{start << START_SHIFT | end}{MARK}"


CURRENT: ContextVar[Body | None] = ContextVar("body", default=None)  # that of the rendering under way


def _spell_marks(error: Any) -> tuple[bytes, int]:
    surrogates = error.object[error.start : error.end]
    if surrogates.strip("".join(TOKEN_MARKS)):
        raise error
    return surrogates.encode(errors="surrogateescape"), error.end


codecs.register_error("graphtok_marks", _spell_marks)


def literal(text: str) -> bytes:
    """Encode text for a plan: as UTF-8 with the tokenizer's marks. Other surrogates raise `UnicodeError`."""
    return text.encode("utf-8", "graphtok_marks")


def bounds(number: int) -> tuple[int, int]:
    """Return the start and the end of the range that a placeholder's number stands for."""
    return number >> START_SHIFT, number & END_MASK


def resolved(value: Any) -> Any:
    """`Body.resolve` for the rendering under way."""
    body = CURRENT.get()
    return body.resolve(value) if body else value
