"""The class that vLLM's `--middleware` loads."""

import importlib.metadata
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

from .options import PluginOptions

TESTED_RELEASES = ("0.31", "0.36")


class Plugin:
    """ASGI middleware that hooks into the server's renderer at start-up, and passes every request through.

    vLLM loads middleware in each API server process, once the engine is running. So the engine can be
    asked how it hashes, and vLLM has already chosen the model's renderer.
    """

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if scope["type"] != "lifespan":
            return await self._app(scope, receive, send)
        try:
            options = PluginOptions.from_environment()
            check_release(importlib.metadata.version("vllm"), options)
            from .hooks import RendererHooks

            hooks = RendererHooks(scope["app"], options)
            await hooks.connect()
        except Exception as error:  # uvicorn would swallow it, and serve without the plug-in
            expected = isinstance(error, ValueError | RuntimeError)
            cause = str(error) if expected else traceback.format_exc()
            await receive()
            return await send({"type": "lifespan.startup.failed", "message": f"graphtok: {cause}"})
        try:
            await self._app(scope, receive, send)
        finally:
            hooks.close()


def check_release(version: str, options: PluginOptions) -> None:
    """Raise `RuntimeError` for a vLLM whose private methods may differ from those that the hooks replace."""
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES and not options.allow_untested_vllm:
        raise RuntimeError(
            f"vLLM {version} has not been tested, only {' and '.join(TESTED_RELEASES)}. "
            "Set GRAPHTOK_ALLOW_UNTESTED_VLLM=1 to try it."
        )
