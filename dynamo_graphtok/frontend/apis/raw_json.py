"""What the adapters need to look at JSON that they leave undecoded."""

import re

from msgspec import Raw, json

NULL = Raw(b"null")
QUOTE = ord('"')

_HAS_OPTIONAL_ESCAPE = re.compile(rb"\\[u/]").search

raw_fields = json.Decoder(dict[str, Raw]).decode


def spaced_json(given: Raw) -> str:
    """Return JSON as models write it: on one line, with spaces, and with only the escapes that it needs."""
    text = json.encode(json.decode(given)) if _HAS_OPTIONAL_ESCAPE(given) else given
    return json.format(text, indent=0).decode()
