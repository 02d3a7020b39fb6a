"""Put a request's images, audio and video back into its messages, which hold only a marker for each."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from dynamo_graphtok.chat.outcomes import Refusal

from .base import Message

_MENTIONS_MEDIA = re.compile(rb'(?:image|audio|_url)"|\\u00[5-7]').search  # an escape may spell either


def fill_media(elements: Sequence[memoryview], messages: list[Message]) -> None:
    """Replace the markers in `messages` with the parts of chat completions.

    Args:
        elements: The JSON of the request's list, in any of the three APIs.
        messages: What they convert to. The lists of parts must be copies.
    """
    decoded = (msgspec.json.decode(element) for element in elements if _MENTIONS_MEDIA(element))
    media = [part for element in decoded for part in _media(element)]
    lists = [parts for message in messages if type(parts := message.get("content")) is list]
    places = [(parts, index) for parts in lists for index, part in enumerate(parts) if part["type"] != "text"]
    if len(places) != len(media):
        raise Refusal(400, "An image, audio or video part must give a URL or base64 data.")
    for (parts, index), part in zip(places, media, strict=True):
        parts[index] = part


def _part(kind: str, url: str, **others: Any) -> dict[str, Any]:
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **others}}


def _media(node: Any) -> Iterator[dict[str, Any]]:
    """Yield each medium of a message, block or item."""
    match node:
        case {"type": "image_url" | "audio_url" | "video_url"}:
            yield node
        case {"type": "input_audio", "input_audio": {"format": str(kind), "data": str(data)}}:
            yield _part("audio", f"data:audio/{kind};base64,{data}")
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            yield _part("image", f"data:{kind};base64,{data}")
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            yield _part("image", url)
        case {"type": "input_image", "image_url": str(url)}:
            yield _part("image", url, detail=node.get("detail") or "auto")
        case {"content": list(parts)} | {"output": list(parts)} | {"source": {"content": list(parts)}}:
            for part in parts:
                yield from _media(part)
