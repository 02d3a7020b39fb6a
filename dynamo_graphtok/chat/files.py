"""Read a model's chat templates and special tokens, from the files in which transformers looks for them."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from dynamo_graphtok.errors import TokenizerFileError
from dynamo_graphtok.tokenizer.files import TokenizerFiles, read

_CONFIG, _TOKEN_MAP = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _MORE_TEMPLATES = "chat_template.jinja", "additional_chat_templates/*.jinja"


class ChatFiles(NamedTuple):
    """What `apply_chat_template` takes from a model's files."""

    templates: dict[str, str]  # by name; the usual one is "default"
    special_tokens: dict[str, str]
    sanitizes: bool  # whether transformers encodes control tokens in messages as plain text
    control_tokens: list[str] | None  # the added tokens that count as those, if the model lists them


def read_chat_files(
    name_or_folder: str | os.PathLike[str], revision: str | None = None, token: str | bool | None = None
) -> ChatFiles:
    """Read a folder or a hub model. Raises `TokenizerFileError`."""
    folder = Path(name_or_folder).expanduser()
    if folder.is_file():
        folder = folder.parent
    elif not folder.is_dir():
        if os.fspath(name_or_folder).startswith(("/", ".", "~")):
            raise TokenizerFileError(f"there is no folder {name_or_folder}")
        folder = _download(os.fspath(name_or_folder), revision, token)
    settings = _settings(folder / _CONFIG)
    if "added_tokens_decoder" not in settings:
        settings |= _settings(folder / _TOKEN_MAP)
    templates = {path.stem: _text(path) for path in folder.glob(_MORE_TEMPLATES)}
    if (folder / _TEMPLATE).exists():
        templates["default"] = _text(folder / _TEMPLATE)
    if not templates and (given := settings.get("chat_template")):
        templates = {each["name"]: each["template"] for each in given} if isinstance(given, list) else given
    named = {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        named |= extra
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value for name, value in named.items()
    }
    return ChatFiles(
        {"default": templates} if isinstance(templates, str) else templates,
        {name: spelling for name, spelling in spellings.items() if isinstance(spelling, str)},
        bool(settings.get("sanitize_control_tokens")),
        settings.get("chat_control_tokens"),
    )


def _download(name: str, revision: str | None, token: str | bool | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [_CONFIG, _TOKEN_MAP, _TEMPLATE, _MORE_TEMPLATES]
    try:
        return Path(snapshot_download(name, revision=revision, token=token, allow_patterns=patterns))
    except Exception as error:  # the hub's client raises its own errors and those of its HTTP library
        cause = " ".join(str(error).split())
        raise TokenizerFileError(
            f"{name} is no local path, and cannot be had from the hub: {cause}"
        ) from None


def _settings(path: Path) -> dict[str, Any]:
    return TokenizerFiles(path, path if path.exists() else None).settings()


def _text(path: Path) -> str:
    try:
        return read(path).decode()
    except UnicodeDecodeError as error:
        raise TokenizerFileError(f"{path} is not UTF-8: {error}") from None
