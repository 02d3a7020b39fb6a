"""Keeps white space from becoming a block of its own. Anthropic's clients refuse to send one back."""

from dynamo_graphtok.chat.replies import CALLS, Run


class BlankFilter:
    """Holds white space that would begin a block until words follow it, and drops it if none do."""

    def __init__(self) -> None:
        self._open = self._held_kind = ""
        self._held: list[str] = []

    def __call__(self, runs: list[Run]) -> list[Run]:
        if len(runs) == 1 and runs[0][0] == self._open:
            return runs
        kept: list[Run] = []
        for kind, value in runs:
            if kind != self._open and kind != CALLS:
                if kind != self._held_kind:
                    self._held_kind, self._held = kind, []
                self._held.append(value)
                if value.isspace():
                    continue
                value = "".join(self._held)
            self._open, self._held_kind = kind, ""
            kept.append((kind, value))
        return kept
