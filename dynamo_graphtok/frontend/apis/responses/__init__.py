"""OpenAI's Responses, and the route that counts the tokens of its requests."""

import re

from ..base import Api
from ..openai_errors import error_body
from .request import ResponsesRequest

_ITEM = re.compile(rb'\{"(?:role"|type": ?"(?:message"|reasoning"|\w+_call|tool_search_output))')

RESPONSES = Api("responses", "input", ResponsesRequest, error_body, lookback=1, element_opening=_ITEM)
INPUT_TOKENS = RESPONSES._replace()  # the same body, on a route of its own

__all__ = ["INPUT_TOKENS", "RESPONSES"]
