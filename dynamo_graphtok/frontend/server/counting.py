"""The routes that tokenize a request and generate nothing: exact token counts, and vLLM's `/tokenize`."""

import contextlib
from typing import Any

import msgspec
import numpy as np
import orjson
from aiohttp import web

from dynamo_graphtok.chat.outcomes import HandOver, Refusal
from dynamo_graphtok.errors import InputError
from dynamo_graphtok.tokenizer.text import join_ids

from ..apis.base import UNREADABLE, Api
from ..apis.chat import CHAT, LenientChatRequest
from .admission import Place
from .path import RequestPath, tokenized_headers


class _TokenizeOptions(msgspec.Struct):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class _TokenizeMessages(LenientChatRequest, kw_only=True):
    model: str = ""


TOKENIZE = CHAT._replace(name="tokenize", request_type=_TokenizeMessages)


def _json(value: dict[str, Any], headers: dict[str, str] | None = None) -> web.Response:
    body = orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)
    return web.Response(body=body, content_type="application/json", headers=headers)


async def count_tokens(
    path: RequestPath, fields: dict[str, str], request: web.BaseRequest, api: Api
) -> web.StreamResponse:
    """Answer with `fields` and the prompt's length. Stock estimates it if only stock can make the prompt."""

    async def count(body: bytes) -> web.StreamResponse:
        await path.gate.enter()
        try:
            turn = path.turn(api, body, request)
            model, _ = await path.models.choose(turn.request.model, request.headers, endings)
            prompt = await model.tokenize(turn, model.settings(turn))
        except (HandOver, *UNREADABLE) as error:
            return await path.hand_over(request, api, path.transfer(error, body), place)
        return _json({**fields, "input_tokens": prompt.encoded.tokens}, tokenized_headers(turn, prompt))

    async with contextlib.AsyncExitStack() as endings:
        place = endings.enter_context(Place(path.queue))
        return await path.with_body(request, place, count)


async def tokenize(path: RequestPath, request: web.BaseRequest, api: Api) -> web.StreamResponse:
    """Answer with the ids of a `prompt`, or of `messages` as a chat completion would send them."""
    async with contextlib.AsyncExitStack() as endings:
        body = await endings.enter_context(Place(path.queue)).read(request)
        await path.gate.enter()
        try:
            options = msgspec.json.decode(body, type=_TokenizeOptions)
            model, _ = await path.models.choose(options.model or _only_model(path), request.headers, endings)
            tokenizer = model.tokenizer
            if options.prompt is not None:
                ids = await tokenizer.encode_async(options.prompt, options.add_special_tokens is not False)
            else:
                turn = path.turn(api, body, request)
                ids = np.frombuffer((await model.tokenize(turn, model.settings(turn))).ids, np.uint32)
                if turn.messages.has_media:  # only the worker knows its tokens
                    raise HandOver("media")
                if options.add_special_tokens:
                    ids = join_ids([ids], *tokenizer.model.special_ids)
        except (InputError, *UNREADABLE) as error:
            raise Refusal(400, f"The request cannot be read: {error}") from None
        except HandOver as error:
            status = 400 if error.reason == "body" else 501
            raise Refusal(status, f"This request cannot be tokenized here ({error.reason}).") from None
    names = [*map(tokenizer.id_to_token, ids.tolist())] if options.return_token_strs else None
    return _json(
        {"count": len(ids), "max_model_len": model.card.context_length, "tokens": ids, "token_strs": names}
    )


def _only_model(path: RequestPath) -> str:
    names = {model.card.name for model in path.models.preprocessors()}
    if len(names) != 1:
        raise Refusal(400, f"`model` is required, since {len(names)} are served.")
    return names.pop()
