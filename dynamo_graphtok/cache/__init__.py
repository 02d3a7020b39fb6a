"""The conversation cache: finds earlier text by content, and encodes only what changed."""

from .race import Race
from .repair import ConversationCache

__all__ = ["ConversationCache", "Race"]
