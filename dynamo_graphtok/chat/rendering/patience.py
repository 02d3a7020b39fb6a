"""Let a caller interrupt a rendering, which a template can make as long as it likes."""

import math
from contextvars import ContextVar


class Interrupted(Exception):
    """The rendering was given up, and has left nothing behind. It may be started again."""


class Patience:
    """Each iteration of a template's loops reads the clock, and calls `expire` once it is past `until`."""

    __slots__ = ("until",)

    def __init__(self, until: float = math.inf) -> None:
        self.until = until  # in the seconds of `time.monotonic`

    def expire(self) -> None:
        """Raise, or else move `until` on."""
        raise Interrupted


UNLIMITED = Patience()
PATIENCE = ContextVar("patience", default=UNLIMITED)
