"""Find the names that a part of a template reads and sets."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from jinja2 import nodes

Key = tuple[str, bool]  # a name, and whether a macro uses it, which makes it one of the top level

_LOOP_NUMBERS = ("index", "index0", "length", "revindex", "revindex0")


def walk(roots: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    for root in roots:
        yield root
        yield from root.find_all(nodes.Node)


def mentioned(roots: Iterable[nodes.Node]) -> set[str]:
    return {node.name for node in walk(roots) if isinstance(node, nodes.Name | nodes.NSRef)}


def assigned(roots: Iterable[nodes.Node]) -> set[str]:
    """Return the names that these statements may set in their own scope."""
    found: set[str] = set()
    for node in roots:
        match node:
            case nodes.Macro(name=name) | nodes.Name(name=name, ctx="store"):
                found.add(name)
            case nodes.For():
                found |= assigned(node.else_)
            case nodes.Scope():
                pass
            case _:
                found |= assigned(node.iter_child_nodes())
    return found


def field_of(node: nodes.Node) -> tuple[str, str] | None:
    """Return the two names of `name.field` or `name['field']`."""
    match node:
        case (
            nodes.Getattr(node=nodes.Name(name=name), attr=key)
            | nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=str(key)))
        ):
            return name, key
    return None


def is_loop_number(node: nodes.Node) -> bool:
    return any(field_of(node) == ("loop", name) for name in _LOOP_NUMBERS)


@dataclass
class Uses:
    """What some statements, and the macros that they call, take from outside and do to namespaces there."""

    macros: Mapping[str, list[nodes.Macro]]
    skipped: Collection[int] = ()  # the ids of expressions to leave out
    reads: dict[Key, set[str] | None] = field(default_factory=dict)  # its fields, or None for all of it
    writes: set[tuple[Key, str]] = field(default_factory=set)
    _entered: set[str] = field(default_factory=set)

    @property
    def names(self) -> set[str]:
        return {name for name, _ in self.reads}

    @property
    def fields_read(self) -> set[str]:
        return {name for fields in self.reads.values() for name in fields or ()}

    def visit(self, body: Iterable[nodes.Node], bound: Iterable[str], in_macro: bool = False) -> set[str]:
        """Add the uses of `body`, where `bound` are set already. Return the names that are set after it."""
        bound = set(bound)
        for node in body:
            if id(node) not in self.skipped:
                self._visit(node, bound, in_macro)
        return bound

    def _visit(self, node: nodes.Node, bound: set[str], in_macro: bool) -> None:
        match node:
            case nodes.Name(ctx="load"):
                self._read(node.name, None, bound, in_macro)
            case nodes.Name() | nodes.Macro():
                bound.add(node.name)
            case nodes.NSRef() if node.name not in bound:
                self.reads.setdefault((node.name, in_macro), set())
                self.writes.add(((node.name, in_macro), node.attr))
            case nodes.Call(node=nodes.Getattr(node=receiver)):  # a method may read all of its receiver
                self.visit([receiver, *node.iter_child_nodes(exclude=["node"])], bound, in_macro)
            case nodes.Getattr() | nodes.Getitem() if names := field_of(node):
                self._read(*names, bound, in_macro)
            case nodes.Assign():
                bound |= self.visit([node.node, node.target], bound, in_macro)
            case nodes.AssignBlock():
                self.visit(node.iter_child_nodes(exclude=["target"]), bound, in_macro)
                bound |= self.visit([node.target], bound, in_macro)
            case nodes.Tuple(ctx="store"):
                bound |= self.visit(node.items, bound, in_macro)
            case nodes.If():
                branches = [*([each.test, *each.body] for each in (node, *node.elif_)), node.else_]
                bound |= set.intersection(*(self.visit(branch, bound, in_macro) for branch in branches))
            case nodes.For():
                self.visit([node.iter, *node.else_], bound, in_macro)
                inside = self.visit([node.target, *filter(None, [node.test])], bound, in_macro)
                self.visit(node.body, inside | {"loop"}, in_macro)
            case _:
                self.visit(node.iter_child_nodes(), bound, in_macro)

    def _read(self, name: str, part: str | None, bound: set[str], in_macro: bool) -> None:
        if name not in self._entered:
            self._entered.add(name)
            for macro in self.macros.get(name, ()):
                self.visit([*macro.defaults, *macro.body], [each.name for each in macro.args], True)
        if name in bound:
            return
        if part is None:
            self.reads[name, in_macro] = None
        elif (fields := self.reads.setdefault((name, in_macro), set())) is not None:
            fields.add(part)
