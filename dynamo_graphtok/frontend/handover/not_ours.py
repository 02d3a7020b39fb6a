"""Pass on a request that stock Dynamo answers by itself, with its salt, and without hosted tools."""

import contextlib
from collections.abc import Callable

import aiohttp
import msgspec
from aiohttp import web
from msgspec import Raw, Struct

from ..apis.base import UNREADABLE
from ..apis.raw_json import NULL, raw_fields
from ..apis.responses.tools import CUSTOM, FUNCTION, SEARCH
from ..compat import headers as dynamo_headers
from .stock import StockFrontend, model_of


class _ToolKind(Struct):
    type: str | None = None
    execution: str | None = None

    @property
    def is_hosted(self) -> bool:
        if self.type == SEARCH:
            return self.execution != "client"
        return self.type not in (None, FUNCTION, CUSTOM, "namespace")


_list = msgspec.json.Decoder(list[Raw] | None).decode
_optional_fields = msgspec.json.Decoder(dict[str, Raw] | None).decode
_optional_text = msgspec.json.Decoder(str | None).decode
_kind = msgspec.json.Decoder(_ToolKind).decode


async def pass_on(
    stock: StockFrontend,
    request: web.BaseRequest,
    body: bytes,
    on_sending: Callable[[], None],
    *,
    no_nvext: bool,
    takes_salt: bool,
) -> tuple[aiohttp.ClientResponse, tuple[str, ...]]:
    """Return stock's response, and the types of the hosted tools that were left out.

    Args:
        no_nvext: Whether clients may not use Dynamo's extensions. Stock has them on, to take our ids.
        takes_salt: Whether the route has `nvext.cache_salt`, where stock heeds a salt on every API.
    """
    left_out: tuple[str, ...] = ()
    with contextlib.suppress(*UNREADABLE):  # stock words the error
        given = raw_fields(body)
        fields = {name: value for name, value in given.items() if name != "nvext" or not no_nvext}
        if takes_salt:
            nvext = _optional_fields(given.get("nvext", NULL)) or {}
            salts = (_optional_text(each.get("cache_salt", NULL)) for each in (nvext, given))
            if salt := dynamo_headers.salt(request.headers, *salts):
                fields["nvext"] = Raw(msgspec.json.encode(({} if no_nvext else nvext) | {"cache_salt": salt}))
            left_out = _leave_out_hosted(fields)
        if no_nvext or fields != given:
            body = msgspec.json.encode(fields)

    async def send() -> aiohttp.ClientResponse:
        on_sending()
        return await stock.upstream.send(request, body, dynamo_headers.HINT_HEADERS if no_nvext else ())

    return await stock.when_ready(model_of(body), send), left_out


def _leave_out_hosted(fields: dict[str, Raw]) -> tuple[str, ...]:
    """Stock refuses hosted tools, and Codex always offers one. They stay only if there is no other."""
    tools = [(tool, _kind(tool)) for tool in _list(fields.get("tools", NULL)) or ()]
    kept = [tool for tool, kind in tools if not kind.is_hosted]
    if len(kept) in (0, len(tools)):
        return ()
    fields["tools"] = Raw(msgspec.json.encode(kept))
    return tuple({kind.type or "": None for _, kind in tools if kind.is_hosted})
