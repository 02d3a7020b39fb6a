"""Render chat templates at the cost of what a turn appended, into a plan that points into the request."""

from .dynamo.chat_template import ChatTemplate, Rendering
from .dynamo.habits import KEEP_REASONING
from .dynamo.layouts import builtin_template
from .ranges.body import Body
from .resume.conversation import AUDIO, IMAGE, VIDEO
from .tools import Tools

__all__ = [
    "AUDIO",
    "IMAGE",
    "KEEP_REASONING",
    "VIDEO",
    "Body",
    "ChatTemplate",
    "Rendering",
    "Tools",
    "builtin_template",
]
