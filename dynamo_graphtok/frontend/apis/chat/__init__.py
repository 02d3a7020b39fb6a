"""OpenAI's chat completions, and vLLM's `/tokenize` for the same messages."""

from ..base import Api
from ..openai_errors import error_body
from .request import ChatRequest, LenientChatRequest

CHAT = Api("chat_completions", "messages", ChatRequest, error_body)
# For DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS.
LENIENT_CHAT = CHAT._replace(request_type=LenientChatRequest)

__all__ = ["CHAT", "LENIENT_CHAT", "LenientChatRequest"]
