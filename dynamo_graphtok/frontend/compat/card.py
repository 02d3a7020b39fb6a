"""What a model's deployment card and files say, read as stock Dynamo reads them."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from dynamo_graphtok.chat.outcomes import HandOver
from dynamo_graphtok.chat.rendering import builtin_template
from dynamo_graphtok.chat.rendering.dynamo.layouts.piecewise import piecewise_tokens
from dynamo_graphtok.tokenizer.files import RANKS_FILE
from dynamo_graphtok.tokenizer.reference import is_kimi

PARSERS = ("tool_call_parser", "reasoning_parser")

_NAMES_A_MEDIUM = re.compile(r"vision|visual|image|img|video|audio|speech|thinker|^mm_|^media_").search


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


@dataclass(frozen=True)
class Card:
    name: str
    base_name: str  # the same, unless `name` is a LoRA adapter's
    context_length: int | None
    checksum: str
    lora_name: str | None
    tokenizer_folder: Path
    tokenizer_checksum: str
    template: str | HandOver | None  # or why only stock can render it; None if the model has none
    template_tokens: dict[str, str | None]
    chat_control_tokens: list[str] | None  # this and the next are transformers' settings
    sanitize_control_tokens: bool
    vocabulary_size: int  # the model's own, which may exceed its tokenizer's, or 0
    is_multimodal: bool  # by its config.json
    eos_ids: list[int]
    added_ids: dict[str, int]
    runtime: dict[str, Any]

    @property
    def engine_data(self) -> dict[str, Any]:
        return self.runtime.get("runtime_data") or {}

    def takes_ids_of(self, other: "Card") -> bool:
        """Tell whether a prompt that was made for the other card's workers suits this one's too."""
        mine, theirs = (
            (card.tokenizer_checksum, card.template, card.eos_ids, *map(card.runtime.get, PARSERS))
            for card in (self, other)
        )
        return mine == theirs


def read_card(published: Any) -> Card:
    """Raises `HandOver` for a model whose tokenizer only stock Dynamo can load."""
    card = json.loads(published.to_json_str())
    folder, runtime = Path(published.local_dir()), published.runtime_config()
    kinds = card.get("tokenizer") or {}
    if not (tokenizer := kinds.get("hf_tokenizer_json") or kinds.get("tik_token_model")):
        raise HandOver("tokenizer", "it has no tokenizer.json")
    config, settings = _read(folder / "config.json"), _read(folder / "tokenizer_config.json")
    template: str | HandOver | None
    try:
        template = _template(card, runtime, config, settings)
    except HandOver as reason:
        template = reason.with_traceback(None)
    added: list[dict[str, Any]] = []
    if "hf_tokenizer_json" in kinds:
        added = msgspec.json.decode(Path(tokenizer["path"]).read_bytes(), type=_TokenizerFile).added_tokens
    elif Path(tokenizer["path"]).name != RANKS_FILE or not is_kimi(settings):
        raise HandOver("tokenizer", "its tiktoken file is not Kimi's")
    configured = settings.get("added_tokens_decoder") or {}
    added_ids = {token["content"]: int(number) for number, token in configured.items()}
    added_ids |= {token["content"]: token["id"] for token in added}
    tokens = {name: _spelling(settings.get(name)) for name in ("bos_token", "eos_token", "unk_token")}
    if (config.get("model_type") or "").lower() == "kimi_k3":
        if "hf_tokenizer_json" in kinds:
            raise HandOver("tokenizer", "Kimi K3 needs its tiktoken file")
        tokens |= piecewise_tokens(added_ids)
    named = {key: value for key, value in settings.items() if key.endswith(("_token", "_special_tokens"))}
    return Card(
        name=card["display_name"],
        base_name=card["display_name"],
        context_length=card.get("context_length"),
        checksum=folder.name,
        lora_name=(card.get("lora") or {}).get("name"),
        tokenizer_folder=folder,
        tokenizer_checksum=repr((tokenizer["checksum"], configured, named)),
        template=template,
        template_tokens=tokens,
        chat_control_tokens=settings.get("chat_control_tokens"),
        sanitize_control_tokens=bool(settings.get("sanitize_control_tokens")),
        vocabulary_size=(config.get("text_config") or config).get("vocab_size") or 0,
        is_multimodal=any(map(_NAMES_A_MEDIUM, config)),
        eos_ids=_eos_ids(folder, config, added_ids.get(tokens["eos_token"] or "")),
        added_ids=added_ids,
        runtime=runtime,
    )


def native_template(model_type: str, name: str) -> str | None:
    """Return the template of a model that Dynamo renders itself, if it is one. Raises `HandOver`."""
    if not model_type:  # without one, Dynamo guesses its renderer from the name
        raise HandOver("template", "Dynamo has a renderer of its own for it")
    return builtin_template(model_type, name)


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _spelling(token: str | dict[str, Any] | None) -> str | None:
    return token["content"] if isinstance(token, dict) else token


def _template(
    card: dict[str, Any], runtime: dict[str, Any], config: dict[str, Any], settings: dict[str, Any]
) -> str | None:
    if card.get("prompt_context") or runtime["tool_call_arguments_format"] != "json_string":
        raise HandOver("template", "its card changes what the template is given")
    if native := native_template(config.get("model_type") or "", card["display_name"]):
        return native
    source = settings.get("chat_template")
    for kind, artifact in (card.get("chat_template_file") or {}).items():
        text = Path(artifact["file"]["path"]).read_bytes().decode()
        source = text if kind.endswith("jinja") else json.loads(text)["chat_template"]
    if not isinstance(source, str | None):
        raise HandOver("template", "it has several chat templates")
    return source


def _eos_ids(folder: Path, config: dict[str, Any], tokenizer_eos: int | None) -> list[int]:
    sources = (_read(folder / "generation_config.json"), config, config.get("text_config") or {})
    given: Any = next((s["eos_token_id"] for s in sources if s.get("eos_token_id") is not None), [])
    ids = given if isinstance(given, list) else [given]
    if tokenizer_eos is not None and tokenizer_eos not in ids:
        ids.append(tokenizer_eos)
    if not ids:
        raise HandOver("tokenizer", "its files name no end-of-sequence token")
    return ids
