"""Read a bracketed value as JSON, Python or Gemma writes it, and respell it as JSON of the same value."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import msgspec

from .markers import Marker, Markers, Pattern
from .scanner import Scanner, Step

Write = Callable[[str], None]

_CONTROL = re.compile(r"[\x00-\x1f]")
_TRAILING_COMMA = re.compile(r"\A,(?=\s*[\]})])")
_PYTHON_KEYWORD = re.compile(r"\A(,?)\s*(\w+)\s*=\s*")
_PYTHON_WORD = re.compile(r"\b(?:True|False|None)\b(?!\s*=)")
_PARENTHESES = str.maketrans("()", "[]")
_GEMMA_KEY = re.compile(r"\A([{,])\s*+([^{}\[\],:]++):")
_GEMMA_BARE_VALUE = re.compile(r'(\A[\[,:]|(?<=":))([^"{}\[\],]++)(?=[\]}]|\Z)')
_SCALAR = re.compile(r"|true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_JSON_ERRORS = (ValueError, RecursionError)  # msgspec's errors and Unicode's are ValueErrors
_PYTHON_ERRORS = (*_JSON_ERRORS, TypeError, SyntaxError, MemoryError, OverflowError)
_JSON_WORDS = {"true": True, "false": False, "null": None}
_PYTHON_WORDS = {repr(value): word for word, value in _JSON_WORDS.items()}


class Malformed(Exception):
    """What began like a call is not one."""


class Quoting(NamedTuple):
    """One way to quote a string. The two functions respell its plain text, and its escapes, for JSON."""

    markers: Markers  # its `end`, and any `escape`
    text: Callable[[str], str]
    escape: Callable[[str], str] = str


class Bracketed(NamedTuple):
    json: str  # which may yet be invalid
    source: str


class Syntax:
    """How one notation is read, and respelled as JSON while it arrives.

    Args:
        quotes: Each way to open a string. The longest comes first.
        foreign: The characters that prove, outside a string, that the text is no such value.
        between: Respells what lies outside the strings, from one comma or opening bracket to the next.
    """

    def __init__(self, quotes: dict[str, Quoting], foreign: str, between: Callable[[str], str] = str) -> None:
        self._quotes, self._between = quotes, between
        self._outside = Markers(
            quote=[*quotes],
            open=Pattern(r"[\[{(]"),
            comma=",",
            close=Pattern(r"[\]})]"),
            foreign=Pattern(foreign),
        )

    def read(self, scanner: Scanner, write: Write | None = None, depth: int = 0) -> Step[Bracketed]:
        """Read from the opening bracket at the cursor to its match, or else out of `depth` open brackets.

        `write` gets the JSON in pieces, all but its last bracket.
        """
        spelled: list[str] = []
        source: list[str] = []
        plain: list[str] = []

        def put(respell: Callable[[str], str], text: str) -> None:
            source.append(text)
            spelled.append(piece := respell(text))
            if write and piece:
                write(piece)

        while True:
            kind = yield from scanner.until(self._outside, plain.append)
            marker = scanner.marker
            depth += (kind == "open") - (kind == "close")
            if kind == "close" and depth > 0:
                plain.append(marker)
            elif kind == "close":
                put(lambda text: self._respelled(text)[:-1], "".join(plain) + marker)
                return Bracketed("".join(spelled) + marker, "".join(source))
            elif kind in ("foreign", ""):
                scanner.unread(marker)
                put(self._respelled, "".join(plain))
                raise Malformed
            else:
                put(self._respelled, "".join(plain))
                plain.clear()
                if kind != "quote":
                    plain.append(marker)
                    continue
                quoting = self._quotes[marker]
                put(_quote, marker)
                body = functools.partial(put, quoting.text)
                while (kind := (yield from scanner.until(quoting.markers, body))) == "escape":
                    put(quoting.escape, scanner.marker)
                if kind:
                    put(_quote, scanner.marker)

    def _respelled(self, text: str) -> str:
        return self._between(_TRAILING_COMMA.sub("", text))


def _quote(_: str) -> str:
    return '"'


def escaped(text: str) -> str:
    """Return a piece of a string as it stands between JSON's quotes."""
    return to_json(text)[1:-1]


def _escape_controls(text: str) -> str:
    """Models leave raw newlines and tabs in strings, which mean what their escapes would."""
    return _CONTROL.sub(lambda control: escaped(control[0]), text)


@functools.lru_cache(256)
def _python_escape(escape: str) -> str:
    with contextlib.suppress(Malformed):
        return json.dumps(ast.literal_eval(parse_python(f'"{escape}"')))[1:-1]
    return escape


def _python_quotings() -> dict[str, Quoting]:
    codes = {"x": 2, "u": 4, "U": 8}
    escapes: list[Marker] = [("\\", code, *[Pattern("[0-9a-fA-F]")] * size) for code, size in codes.items()]
    escapes += [("\\", Pattern("[0-7]{1,3}+")), ("\\", Pattern(r"[\s\S]"))]
    return {
        prefix + quote: Quoting(Markers(end=quote, escape=escapes), escaped, respell)
        for quote in ('"""', "'" * 3, '"', "'")
        for prefix, respell in (("", _python_escape), ("r", escaped))
    }


def _python_between(text: str) -> str:
    text = _PYTHON_WORD.sub(lambda word: _PYTHON_WORDS[word[0]], text)
    return _PYTHON_KEYWORD.sub(r'\1"\2":', text).translate(_PARENTHESES)


def _gemma_between(text: str) -> str:
    """Quote the key, and a string that the model has left without its quotes."""

    def value(found: re.Match[str]) -> str:
        word = _PYTHON_WORDS.get(word := found[2].strip(), word)
        return found[1] + (word if _SCALAR.fullmatch(word) else to_json(word))

    text = _GEMMA_KEY.sub(lambda key: f"{key[1]}{to_json(key[2].rstrip())}:", text)
    return _GEMMA_BARE_VALUE.sub(value, text)


# JSON has no escape for an apostrophe, but models write one.
_JSON_STRING = Quoting(
    Markers(end='"', escape=["\\\\", '\\"', "\\'"]),
    _escape_controls,
    lambda escape: escape.replace("\\'", "'"),
)
JSON = Syntax({'"': _JSON_STRING}, r"[^\s\w,:.+-]")
PYTHON = Syntax(_python_quotings(), r"[^\s\w,:.=+-]", _python_between)
GEMMA = Syntax({'<|"|>': Quoting(Markers(end='<|"|>'), escaped), '"': _JSON_STRING}, "<", _gemma_between)


def exact_number(text: str) -> float | msgspec.Raw:
    """Return a JSON number as a float if that keeps its value, and otherwise as it is spelled."""
    number = float(text)
    with contextlib.suppress(InvalidOperation):  # an exponent too large even for Decimal
        if Decimal(text) == Decimal(repr(number)):
            return number
    return msgspec.Raw(text)


_DECODER = msgspec.json.Decoder(float_hook=exact_number)


def from_json(text: str) -> Any:
    """Parse JSON, keeping every number's value. Raises `Malformed`."""
    try:
        return _DECODER.decode(text)
    except _JSON_ERRORS:
        raise Malformed from None


def to_json(value: Any) -> str:
    """Write a value as JSON with no spaces. Raises `Malformed`."""
    try:
        return msgspec.json.encode(value).decode()
    except _JSON_ERRORS:
        raise Malformed from None


def parse_python(text: str) -> ast.expr:
    """Parse one Python expression, and run nothing. Raises `Malformed`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown escape, as in a regex, stands for itself
            return ast.parse(text, mode="eval").body
    except _PYTHON_ERRORS:
        raise Malformed from None


def from_python(node: ast.expr) -> Any:
    """Evaluate a Python literal that JSON can hold. JSON's words may stand in it. Raises `Malformed`."""
    try:
        return from_json(json.dumps(ast.literal_eval(_JsonWords().visit(node))))
    except _PYTHON_ERRORS:
        raise Malformed from None


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
