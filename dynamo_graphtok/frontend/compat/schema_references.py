"""Write out a JSON schema's `$ref`s, as Dynamo does for the grammars of GLM and Kimi K3."""

from typing import Any

import msgspec

from dynamo_graphtok.chat.outcomes import HandOver, Refusal

ANNOTATIONS = {"description", "title", "default", "examples", "deprecated"}
_MAX_NODES = 10_000  # writing references out can multiply them
_MAX_DEPTH = 50  # which a recursive definition reaches too
_MAX_COPIED_MB = 4


class GrammarCopies:
    """Counts what one grammar repeats of the tools' schemas, which can be far more than the request holds."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, value: Any) -> None:
        self._bytes += len(msgspec.json.encode(value))
        if self._bytes > _MAX_COPIED_MB << 20:
            raise Refusal(
                400, f"The tools' schemas repeat over {_MAX_COPIED_MB} MB once they are written out."
            )


class References:
    """The definitions in one tool's schema. A reference to anything else raises `HandOver`."""

    def __init__(self, root: dict[str, Any], copies: GrammarCopies) -> None:
        self.copies = copies
        self.definitions: dict[str, Any] = {key: root[key] for key in ("$defs", "definitions") if key in root}
        self._targets = {
            f"#/{key}/{name}": target
            for key, named in self.definitions.items()
            if isinstance(named, dict)
            for name, target in named.items()
        }
        self._nodes = 0

    def follow(self, node: Any) -> Any:
        """Replace a node that is a reference by its target, with the annotations that stood beside it."""
        for _ in range(_MAX_DEPTH):
            if not isinstance(node, dict) or "$ref" not in node:
                return node
            target = self._targets.get(str(node["$ref"]))
            beside = {key: value for key, value in node.items() if key != "$ref"}
            if not isinstance(target, dict) or not ANNOTATIONS.issuperset(beside):
                break
            self.copies.add(target)
            node = target | beside
        raise HandOver("structural_tag")

    def expand(self, node: Any, depth: int = 0) -> Any:
        """Follow every reference in a node. Each must stand alone."""
        self._nodes += 1
        if self._nodes > _MAX_NODES or depth > _MAX_DEPTH:
            raise HandOver("structural_tag")
        if isinstance(node, list):
            return [self.expand(item, depth + 1) for item in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node and len(node) > 1:
            raise HandOver("structural_tag")
        return {key: self.expand(value, depth + 1) for key, value in self.follow(node).items()}
