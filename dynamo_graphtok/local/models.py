"""What local workers serve: a model folder with no weights, and a scripted reply."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynamo_graphtok.errors import TokenizerFileError
from dynamo_graphtok.tokenizer import files

_FILES = (
    "tokenizer.json",
    files.RANKS_FILE,
    "tokenizer_config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
)


@dataclass(frozen=True)
class Model:
    """A model for local workers to serve, with its card's values.

    `tokenizer` is a folder or a Hugging Face model name.
    """

    name: str
    tokenizer: str | Path
    context_length: int = 2_097_152
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    chat_template: str | None = None  # replaces the tokenizer's own
    config: Mapping[str, Any] = field(default_factory=dict)  # laid over config.json
    runtime_data: Mapping[str, Any] = field(default_factory=dict)  # the card's engine-specific values
    structural_tag: Mapping[str, Any] | None = None

    def write_folder(self, folder: Path) -> None:
        """Copy the tokenizer's files, and complete config.json with the keys that Dynamo requires."""
        source = self._source()
        folder.mkdir(parents=True)
        for name in _FILES:
            if (source / name).is_file():
                (folder / name).write_bytes(files.read(source / name))
        settings = _read(folder / "tokenizer_config.json")
        if self.chat_template is not None:
            (folder / "chat_template.jinja").unlink(missing_ok=True)
            settings["chat_template"] = self.chat_template
        config = {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            **_read(folder / "config.json"),
            "max_position_embeddings": self.context_length,
            **self.config,
        }
        if "eos_token_id" not in config:
            config["eos_token_id"] = _eos_id(folder, settings)
        settings["model_max_length"] = self.context_length
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        (folder / "config.json").write_text(json.dumps(config))

    def _source(self) -> Path:
        source = Path(self.tokenizer)
        if not source.is_dir():
            from huggingface_hub import snapshot_download

            try:
                source = Path(snapshot_download(str(self.tokenizer), allow_patterns=list(_FILES)))
            except (OSError, ValueError) as error:
                raise TokenizerFileError(
                    f"{self.tokenizer} is neither a folder nor a model that can be downloaded: {error}"
                ) from error
        if not files.locate(source.absolute()).vocabulary.is_file():
            raise TokenizerFileError(f"{self.tokenizer} has no tokenizer.json")
        return source


@dataclass(frozen=True)
class Script:
    """A reply for the scripted worker to play. The request's `max_tokens` cuts it short."""

    ids: Sequence[int] = tuple(range(1000, 1016))
    tokens_per_chunk: int = 10  # after the first token, which comes alone, as from a real engine
    first_delay: float = 0.0  # seconds before the first chunk
    chunk_delay: float = 0.0  # seconds between chunks
    finish_reason: Any = "stop"  # on the last chunk, in Dynamo's wire form; None sends none
    cached_tokens: int | None = None  # for the last chunk's usage; by default, what the worker's cache had
    error: str | None = None  # raised after the ids, in place of finishing
    error_status: int | None = None  # makes that error an HTTP one, as an engine refuses a request
    # As vLLM does, send larger chunks at the same pace if the request has a `stream_interval`.
    obeys_interval: bool = False
    ending: Sequence[int] = ()  # replaces the last ids of any longer reply, which then does not count as cut
    kv_cache_tokens: int | None = None  # a new size for the worker's cache, if it has one


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise TokenizerFileError(f"{path.name} is not JSON: {error}") from error


def _eos_id(folder: Path, settings: Mapping[str, Any]) -> int:
    token = settings.get("eos_token") or "<|endoftext|>"  # GPT-2's files name none
    content = token["content"] if isinstance(token, dict) else token
    configured = [
        {"id": int(index), **entry} for index, entry in (settings.get("added_tokens_decoder") or {}).items()
    ]
    for added in _read(folder / "tokenizer.json").get("added_tokens", []) + configured:
        if added["content"] == content:
            return added["id"]
    raise TokenizerFileError("neither config.json nor tokenizer_config.json names an end-of-sequence token")
