"""Take over rendering and encoding in a running API server, by wrapping methods of its objects.

vLLM's classes stay as they are. Each hook gets the method that it wraps, and falls back to it.
"""

import asyncio
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
import vllm
from vllm.parser.engine import streaming_parser_engine

from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer import Tokenizer
from dynamo_graphtok.tokenizer.model import TokenizerModel
from dynamo_graphtok.tokenizer.reference import HuggingFaceReference

from . import metrics
from .bodies import replace_parsers
from .chat import ResumingRenderer, unroll
from .coverage import encodes_plainly, renders_plainly
from .ids import IdLists, PromptIds
from .metrics import Fallback, logger
from .options import PluginOptions
from .room import check_room
from .validation import ChatValidator

Method = Callable[..., Any]

_SINCE_0_36 = vllm.__version_tuple__[:2] >= (0, 36)
_MAX_LEXERS = 64


@dataclass(slots=True)
class _RequestScope:
    """What the steps of one request pass to each other, past vLLM's code between them."""

    namespace: str
    rendered: tuple[str, bytes] = ("", b"")  # the prompt, and its UTF-8


_SCOPE: ContextVar[_RequestScope | None] = ContextVar("graphtok_request", default=None)
_lexers: dict[tuple[int, int], tuple[Any, Any, Any]] = {}


def _wrap(owner: object, name: str, hook: Method) -> None:
    """Route an object's method through `hook`. Raises `RuntimeError` if vLLM has no such method."""
    if (method := getattr(owner, name, None)) is None:
        raise RuntimeError(f"this vLLM has no {type(owner).__name__}.{name}, which the plug-in must wrap")
    setattr(owner, name, functools.partial(hook, method))


class RendererHooks:
    """Hooks into the server whose FastAPI `app` is given. `connect` then hooks into its way to the engine.

    Raises:
        DeviceError: A GPU was asked for and cannot be used, or has no room.
    """

    def __init__(self, app: Any, options: PluginOptions) -> None:
        server, engine = app.state.online_renderer, app.state.engine_client
        eighth = options.cache_bytes // 8  # for the block hashes, and again for the lists
        self._engine, self._hash_bytes, self._lists = engine, eighth, IdLists(eighth)
        options = replace(options, cache_bytes=options.cache_bytes - 2 * eighth)
        self._renderer = renderer = server.renderer
        self._tokenizer: Tokenizer | None = None
        self._chat: ResumingRenderer | None = None
        self._template = (renderer.chat_template_config if _SINCE_0_36 else server).chat_template
        if encodes_plainly(renderer):
            # The model's file will not do: transformers rebuilds some pre-tokenizers, and vLLM adds tokens.
            source = renderer.tokenizer.backend_tokenizer.to_str().encode()
            reference = HuggingFaceReference(source, renderer.tokenizer.name_or_path)
            self._tokenizer = Tokenizer(TokenizerModel(reference), options)
            if options.needs_gpu:
                check_room(options, engine and engine.vllm_config, *torch.cuda.mem_get_info(options.ordinal))
            self._tokenizer.observers.append(metrics.encoded)
            if renders_plainly(renderer):
                self._chat = ResumingRenderer(renderer, self._tokenizer, options.history_bytes // 2)
        resumes = self._chat is not None and not server.use_harmony
        validator = ChatValidator(options.history_bytes // 2)
        replace_parsers(app, validator.parse if resumes and options.history_bytes else msgspec.json.decode)
        self._install(server)
        logger.info(self._summary(resumes))

    async def connect(self) -> None:
        if self._engine is None or not _SINCE_0_36:  # 0.31's engine takes only a list of ids, and no hashes
            return
        from .block_hashes import BlockHasher, engine_hash_config

        client = self._engine.engine_core
        # Hooks run in the reverse order of wrapping, so this one gets the ids as an array.
        if self._hash_bytes and (config := await engine_hash_config(client)):
            hasher = BlockHasher(config, self._hash_bytes)
            _wrap(client, "add_request_async", lambda send, request: send(hasher.add_hashes(request)))
        _wrap(client, "add_request_async", _send_packed)

    def _install(self, server: Any) -> None:
        renderer = self._renderer
        _wrap(renderer, "render_chat_async", self._in_scope)
        _wrap(renderer, "render_cmpl_async", self._in_scope)
        _wrap(renderer, "render_messages_async", self._render)
        _wrap(server, "_make_request_with_harmony", _count_harmony)
        _wrap(server, "_render_responses_with_harmony", _count_harmony)
        _wrap(streaming_parser_engine, "_build_drop_info", _reuse_lexer)
        if _SINCE_0_36:
            _wrap(renderer, "_tokenize_text_prompt_async", self._encode_untruncated)
            _wrap(renderer, "validate_token_ids", _validate)
        else:  # its input processor checks the ids itself
            _wrap(renderer, "_tokenize_prompt_async", self._encode)

    def _summary(self, resumes: bool) -> str:
        if self._tokenizer is None:
            return "graphtok leaves this model's tokenizer to vLLM"
        where = "the GPU" if self._tokenizer.stats().engine == "gpu" else "the CPU"
        chat = "resumes chat templates" if resumes else "leaves chat to vLLM"
        return f"graphtok encodes on {where}, and {chat}"

    def close(self) -> None:
        if self._tokenizer:
            self._tokenizer.close()

    async def _in_scope(self, render: Method, *arguments: Any, **options: Any) -> Any:
        """Tell the steps below whose request it is. vLLM attaches `cache_salt` only after tokenizing."""
        salt = (options.get("prompt_extras") or {}).get("cache_salt")
        outside = _SCOPE.set(_RequestScope(ascii(salt)))
        try:
            return await render(*arguments, **options)
        finally:
            _SCOPE.reset(outside)

    async def _render(self, render: Method, messages: list[Any], params: Any) -> tuple[Any, dict[str, Any]]:
        if (scope := _SCOPE.get()) is None:  # vLLM probes the template at start-up
            return await render(messages, params)
        try:
            if self._chat is None:
                raise Fallback("special_renderer" if self._tokenizer else "tokenizer")
            if params.get_apply_chat_template_kwargs().get("chat_template") != self._template:
                raise Fallback("request_template")
            unroll(messages)
            chat = await self._in_pool(self._chat.render_request, messages, params, scope.namespace)
        except Fallback as reason:
            metrics.fell_back("render", str(reason))
        else:
            metrics.rendered(len(messages), chat.known)
            text = chat.prompt.decode()
            scope.rendered = text, chat.prompt
            return chat.conversation, {"prompt": text}
        return await render(messages, params)

    async def _in_pool(self, function: Method, *arguments: Any) -> Any:
        """Run a template where vLLM runs its own, and under the same time limit."""
        result = asyncio.get_running_loop().run_in_executor(self._renderer._executor, function, *arguments)
        return await (self._renderer._render_with_timeout(result) if _SINCE_0_36 else result)

    async def _encode(self, tokenize: Method, prompt: dict[str, Any], params: Any) -> dict[str, Any]:
        return await self._encoded(prompt, params) or await tokenize(prompt, params)

    async def _encode_untruncated(self, tokenize: Method, prompt: dict[str, Any], params: Any) -> Any:
        """`_encode` for the method that also returns whether the tokenizer truncated."""
        encoded = await self._encoded(prompt, params)
        return (encoded, False) if encoded else await tokenize(prompt, params)

    async def _encoded(self, prompt: dict[str, Any], params: Any) -> dict[str, Any] | None:
        """Return the prompt with its ids, or None if vLLM must encode it."""
        try:
            return {"prompt_token_ids": await self._ids(prompt, params), **prompt}
        except Fallback as reason:
            metrics.fell_back("encode", str(reason))
            return None

    async def _ids(self, prompt: dict[str, Any], params: Any) -> PromptIds:
        if self._tokenizer is None:
            raise Fallback("tokenizer")
        if self._renderer._wants_offsets(prompt, params):
            raise Fallback("offsets")
        limit = params.truncate_prompt_tokens
        if limit is not None and params.needs_detokenization:  # the echo is then rebuilt from a mask
            raise Fallback("truncation")
        if limit is None or limit < 0:
            limit = params.max_input_tokens
        scope, text = _SCOPE.get(), prompt["prompt"]
        try:
            ids = await self._tokenizer.encode_async(
                scope.rendered[1] if scope and scope.rendered[0] is text else text,
                params.add_special_tokens,
                namespace=scope.namespace if scope else "",
                cache=scope is not None,  # a text whose tenant is unknown is shared with none
            )
        except InputError:
            raise Fallback("invalid") from None
        if limit is not None and len(ids) >= limit:
            raise Fallback("truncation")
        return self._lists.of(scope.namespace if scope else "", ids)


def _count_harmony(render: Method, *arguments: Any, **options: Any) -> Any:
    metrics.fell_back("render", "harmony")
    return render(*arguments, **options)


def _reuse_lexer(build: Method, config: Any, tokenizer: Any) -> Any:
    """vLLM builds the same read-only lexer for each reply parser, and makes three parsers for a request."""
    key = id(config), id(tokenizer)
    if key not in _lexers:
        if len(_lexers) == _MAX_LEXERS:
            _lexers.clear()
        _lexers[key] = build(config, tokenizer), config, tokenizer  # holding them keeps their ids unique
    return _lexers[key][0]


def _validate(validate: Method, ids: Any, **options: Any) -> None:
    """vLLM checks the smallest and the largest id, which numpy finds a hundred times as fast."""
    if type(ids) is PromptIds and ids.array is not None and ids:
        ids = [int(ids.array.min()), int(ids.array.max())]
    validate(ids, **options)


async def _send_packed(send: Method, request: Any) -> None:
    """Give the engine the ids' array, which vLLM would rebuild from the list."""
    ids = request.prompt_token_ids
    if type(ids) is PromptIds and ids.array is not None:
        request = msgspec.structs.replace(request, prompt_token_ids=ids.array.view(np.int32))
    await send(request)
