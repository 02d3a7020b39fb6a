"""The routes that generate nothing: exact token counts, and vLLM's `/tokenize` and `/detokenize`."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any

import msgspec
import numpy as np
import orjson
from aiohttp import web

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer.text import join_ids

from ..apis.base import UNREADABLE, Api, unreadable
from ..apis.chat import CHAT, LenientChatRequest
from ..apis.conversion import dumps
from ..apis.settings import U32
from ..prompt.aside import parsed, patiently, slices
from ..prompt.preprocessor import Preprocessor
from .admission import Place
from .path import RequestPath, Transfer, tokenized_headers


class _TokenizeOptions(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _DetokenizeOptions(msgspec.Struct):
    tokens: list[U32]
    model: str | None = None


class _TokenizeMessages(LenientChatRequest, kw_only=True):
    model: str = ""


TOKENIZE = CHAT._replace(name="tokenize", request_type=_TokenizeMessages)


def _json(value: dict[str, Any], headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(value), content_type="application/json", headers=headers)


async def count_tokens(
    path: RequestPath, fields: dict[str, str], request: web.BaseRequest, api: Api
) -> web.StreamResponse:
    """Answer with `fields` and the prompt's length. Stock estimates it if only stock can make the prompt."""

    async def count(body: bytes) -> web.StreamResponse:
        await path.gate.enter()
        try:
            turn, model, _ = await path.open(request, api, body, endings)
            prompt = (await model.chat_prompt(turn)).prompt
        except HandOver as error:
            return await path.hand_over(request, Transfer(error.reason, body), place, api)
        except UNREADABLE as error:
            raise unreadable(error) from None
        return _json({**fields, "input_tokens": prompt.tokens}, tokenized_headers([prompt], turn))

    async with contextlib.AsyncExitStack() as endings:
        place = endings.enter_context(Place(path.queue))
        return await path.with_body(request, place, count)


async def tokenize(path: RequestPath, request: web.BaseRequest, api: Api) -> web.StreamResponse:
    """Answer with the ids of a `prompt`, or of `messages` as a chat completion would send them."""
    async with _vllm_request(path, request, _TokenizeOptions) as (body, options, model):
        tokenizer = model.tokenizer
        if options.prompt is not None:
            ids = await tokenizer.encode_async(options.prompt, options.add_special_tokens is not False)
        else:
            turn = await path.turn(api, body, request)
            ids = np.frombuffer((await model.chat_prompt(turn)).prompt.ids, np.uint32)
            if turn.messages.has_media:  # only the worker knows its tokens
                raise HandOver("media")
            if options.add_special_tokens:
                ids = join_ids([ids], *tokenizer.model.special_ids)
    fields: dict[str, Any] = {
        "count": len(ids),
        "max_model_len": model.card.context_length,
        "token_strs": None,
    }
    fields["tokens"] = await patiently(lambda: _list(slices(ids)))
    if options.return_token_strs:
        name = functools.cache(tokenizer.id_to_token)
        fields["token_strs"] = await patiently(lambda: _list([*map(name, some)] for some in slices(ids.data)))
    return _json(fields)


def _list(parts: Iterable[Any]) -> orjson.Fragment:
    """Return the JSON of one list that has the values of all these."""
    return orjson.Fragment(b"[%b]" % b",".join([dumps(part)[1:-1] for part in parts]))


async def detokenize(path: RequestPath, request: web.BaseRequest, _: Api) -> web.StreamResponse:
    """Answer with the text of `tokens`, special ones included."""
    async with _vllm_request(path, request, _DetokenizeOptions) as (_body, options, model):
        model.check_ids(options.tokens, "tokens")
        return _json({"prompt": await model.text_of(options.tokens)})


@contextlib.asynccontextmanager
async def _vllm_request(
    path: RequestPath, request: web.BaseRequest, kind: Any
) -> AsyncIterator[tuple[bytes, Any, Preprocessor]]:
    """Give the body, its fields as a `kind`, and its model. Stock lacks these routes, and gets none."""
    async with contextlib.AsyncExitStack() as endings:
        body = await endings.enter_context(Place(path.queue)).read(request)
        await path.gate.enter()
        try:
            options = await parsed(functools.partial(msgspec.json.decode, type=kind), body)
            model, _ = await path.models.choose(options.model or _only_model(path), request.headers, endings)
            yield body, options, model
        except (InputError, *UNREADABLE) as error:
            raise unreadable(error) from None
        except HandOver as error:
            raise Refusal(501, f"This request cannot be tokenized here ({error.reason}).") from None


def _only_model(path: RequestPath) -> str:
    names = {model.card.name for model in path.models.preprocessors()}
    if len(names) != 1:
        raise Refusal(400, f"`model` is required, since {len(names)} are served.")
    return names.pop()
