"""OpenAI's completions, whose prompts are texts or ids and pass through no template."""

from ..base import Api
from ..openai_errors import error_body
from .request import CompletionRequest, LenientCompletionRequest

COMPLETIONS = Api("completions", "prompt", CompletionRequest, error_body)
# For DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS.
LENIENT_COMPLETIONS = COMPLETIONS._replace(request_type=LenientCompletionRequest)

__all__ = ["COMPLETIONS", "LENIENT_COMPLETIONS", "LenientCompletionRequest"]
