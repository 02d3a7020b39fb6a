"""Parse the JSON of prompts with msgspec, which takes a third of the standard library's time."""

from collections.abc import Callable
from typing import Any

import msgspec
from fastapi.routing import APIRoute, request_response

Parse = Callable[[bytes], Any]

_OTHER_PATHS = ("/v1/completions", "/v1/messages", "/v1/responses", "/tokenize")


def replace_parsers(app: Any, parse_chat: Parse) -> None:
    """Change the routes of vLLM's FastAPI `app` that take prompts."""
    parsers: dict[str, Parse] = dict.fromkeys(_OTHER_PATHS, msgspec.json.decode)
    parsers["/v1/chat/completions"] = parse_chat
    for route in app.routes:
        if isinstance(route, APIRoute) and route.path in parsers:
            route.app = request_response(_with_parser(route.get_route_handler(), parsers[route.path]))


def _with_parser(handler: Any, parse: Parse) -> Any:
    async def handle(request: Any) -> Any:
        parse_slowly = request.json

        async def json() -> Any:
            try:
                return parse(await request.body())
            except (ValueError, RecursionError):  # the standard library takes more, and words the errors
                return await parse_slowly()

        request.json = json
        try:
            return await handler(request)
        finally:
            del request.json  # a reference cycle, which would keep the body until the next collection

    return handle
