"""A reasoning item's `encrypted_content`, in which a client returns reasoning that it did not ask to see.

It is only encoded. Any client may read the reasoning by asking for a summary, so a key would protect nothing,
and every pod would have to share it.
"""

import base64

from dynamo_graphtok.chat.outcomes import Refusal

_PREFIX = "graphtok1."


def packed(reasoning: str) -> str:
    return _PREFIX + base64.b64encode(reasoning.encode()).decode()


def unpacked(content: str | None) -> str | None:
    """Return the reasoning, or None for another vendor's, which only that vendor can decrypt."""
    if content is None or not content.startswith(_PREFIX):
        return None
    try:
        return base64.b64decode(content[len(_PREFIX) :], validate=True).decode()
    except ValueError:
        raise Refusal(400, "The 'encrypted_content' of a reasoning item has been changed or cut.") from None
