"""This project's tokenizer and renderer inside vLLM's API server.

    vllm serve MODEL --middleware dynamo_graphtok.vllm.Plugin

vLLM loads the middleware in each API server, where it wraps methods of the renderer. A server without the
flag is unchanged. It is not a `vllm.general_plugins` entry point, because installing one keeps every vLLM in
the environment off the Rust frontend. Nor is it a `--tokenizer-mode`, because naming a mode overrides vLLM's
choice of special renderers.
"""

from .plugin import Plugin

__all__ = ["Plugin"]
