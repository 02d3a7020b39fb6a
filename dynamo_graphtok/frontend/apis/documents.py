"""Documents and files in a request, as text for the model.

A file that no worker can read becomes a note, because an agent cannot take it back out of its
history, and an error would end the session.
"""

import base64
import codecs
import contextlib
import mimetypes
import re
from typing import Any

from msgspec import Struct

from .base import Message

_DATA_URL = re.compile(r"data:([^;,]{0,128})((?:;[^;,]{0,128}){0,8}),")
_CHARSET = re.compile(r";\s*charset=\"?(iso-8859-\d+|windows-125\d)", re.IGNORECASE)
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_PDF = "application/pdf"
_UNKNOWN = "application/octet-stream"
_MOST_TYPES, _LONGEST_TYPE = 16, 128  # that a response names
_known_types = mimetypes.MimeTypes()  # Python's own table, and not the host's, so that all pods agree


class InputFile(Struct, gc=False):
    """A file on either of OpenAI's APIs. One that has an id or a URL in place of its data is not fetched."""

    filename: str | None = None
    file_data: str | None = None


def framed(tag: str, pieces: list[Any], **fields: str | None) -> list[Any]:
    """Set a document's texts and images apart from the text around it. The pieces become lines."""
    heading = [f"{name.capitalize()}: {value}" for name, value in fields.items() if value]
    return [f"<{tag}>", *heading, *pieces, f"</{tag}>"]


def file_note(name: str | None, media_type: str | None, left_out_files: list[str]) -> str:
    """Return what the model reads in the place of a file, and add its type to `left_out_files`."""
    media_type = (media_type or _known_types.guess_type(name or "")[0] or _UNKNOWN)[:_LONGEST_TYPE]
    if media_type not in left_out_files and len(left_out_files) < _MOST_TYPES:
        left_out_files.append(media_type)
    file = f"The file {name}" if name else "A file"
    return f"[{file} ({media_type}) was left out, because this model cannot read it.]"


def leave_out_media(messages: list[Message], left_out_files: list[str]) -> None:
    """Put a note in the place of each image, audio and video, for a model that reads only text."""
    for message in messages:
        parts: Any = message.get("content")
        for place, part in enumerate(parts if type(parts) is list else ()):
            if part["type"] != "text":
                parts[place] = {"type": "text", "text": file_note(None, part["type"], left_out_files)}


def file_text(file: InputFile, left_out_files: list[str]) -> str:
    """Return a text file as a document, and a note for any other."""
    data = file.file_data or ""
    url = _DATA_URL.match(data)
    media_type, parameters = url.groups() if url else (None, "")
    if data and media_type != _PDF:
        charset = _CHARSET.search(parameters)
        text = _decoded(data[url.end() :] if url else data, charset[1] if charset else "utf-8-sig")
        if text is not None:
            return "\n".join(framed("document", [text], title=file.filename))
    return file_note(file.filename, media_type, left_out_files)


def _decoded(encoded: str, charset: str) -> str | None:
    with contextlib.suppress(ValueError, LookupError):
        data = base64.b64decode("".join(encoded.split()), validate=True)
        text = data.decode("utf-16" if data.startswith(_UTF16_MARKS) else charset)
        if "\0" not in text and not text.startswith("%PDF-"):
            return text
    return None
