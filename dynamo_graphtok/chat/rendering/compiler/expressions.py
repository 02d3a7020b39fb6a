"""Translate a template's expressions into Python's, with the meaning that Dynamo's engine gives them.

Only `repr` of a constant carries template text over. Common operations are written out in place, with a call
into `operators` or `builtins` for everything but their usual operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from jinja2 import nodes

from ..dynamo import builtins
from ..ranges.body import LONGEST_ESCAPE, SHORTEST_RANGE
from .uses import field_of, is_loop_number

COMPARISONS = {"lt": "<", "lteq": "<=", "gt": ">", "gteq": ">=", "eq": "==", "ne": "!="}
_ARITHMETIC = {nodes.Sub: "integer", nodes.Mul: "integer", nodes.FloorDiv: "positive", nodes.Mod: "positive"}
_TESTS = {
    "defined": "({} is not UNDEFINED)",
    "undefined": "({} is UNDEFINED)",
    "none": "({} is None)",
    "true": "({} is True)",
    "false": "({} is False)",
    "string": "(type({}) is str)",
    "mapping": "isinstance({}, dict)",
}


@dataclass(frozen=True)
class Scope:
    """What names mean at one place in the template, and the Python code for expressions there."""

    UNSET: ClassVar[str] = "UNDEFINED"  # the value of a macro's parameter that takes its default
    BLOCKS_HAVE_SCOPES: ClassVar[bool] = False  # whether what a `set` block sets stays inside it

    variables: Mapping[str, str]  # the template's name -> Python's
    macros: frozenset[str]
    namespaces: frozenset[str]  # the names that probably hold one
    writer: str = "out"  # the Python list that takes output
    loop: int | None = None  # the number of the innermost loop
    counted: bool = False  # whether that loop has its length in a variable
    effects: bool = False  # whether to count what statements change, for `resume.Search`
    hoisted: Mapping[int, str] = field(default_factory=dict)  # an expression's id -> its value's variable
    fetched: Mapping[tuple[str, str], str] = field(default_factory=dict)  # the same for a variable's field
    temporaries: Iterator[int] = field(default_factory=itertools.count)

    def inner(self, names: Iterable[str], number: int) -> Self:
        """Return a scope in which `names` are new variables."""
        own = {name: f"v{number}_{index}" for index, name in enumerate(sorted(names))}
        return replace(self, variables={**self.variables, **own})

    def code(self, node: nodes.Node | None) -> str:
        """Return Python for an expression."""
        if node is None:
            return "None"
        if (names := field_of(node)) and (known := self.fetched.get((self.variables[names[0]], names[1]))):
            return known
        translate = getattr(self, f"_{type(node).__name__.lower()}", None)
        if type(node) in _ARITHMETIC:
            translate = self._arithmetic
        code = translate(node) if translate else unsupported(f"a {type(node).__name__} expression")
        if variable := self.hoisted.get(id(node)):
            return f"({variable} if {variable} is not FAILED else {code})"
        return code

    def output(self, node: nodes.Node) -> list[str]:
        """Return Python for the pieces of text that `{{ node }}` writes. Joining them checks their type."""
        if isinstance(node, nodes.Concat):
            return [self._as_text("text", part) for part in node.nodes]
        if isinstance(node, nodes.Add) and _is_text(node):
            left = self.output(node.left) if _is_text(node.left) else [self.code(node.left)]
            return [*left, self.code(node.right)]
        return [self._as_text("printed", node)]

    def visited(self, node: nodes.Node, uses_loop: bool = True, unpacks: bool = False) -> str:
        """Return Python for what a loop over `node` visits.

        It is a sequence if the body `uses_loop`. Its pairs may be tuples if the loop `unpacks` them at once.
        """
        match node:
            case nodes.Call(node=nodes.Name(name="range"), args=[start, nodes.Filter(name="length") as end]):
                if not uses_loop:
                    return f"positions({self.code(start)}, {self.code(end.node)}, numbers)"
            case nodes.Call(node=nodes.Name(name="range"), kwargs=[]) if not uses_loop:
                return self._invoke("numbers", [], node)
            case (
                nodes.Call(node=nodes.Getattr(node=mapping, attr="items"), args=[])
                | nodes.Filter(node=mapping, name="items", args=[])
            ):
                if not uses_loop and unpacks:
                    first, again = self._once(mapping)
                    general = "filter_items" if isinstance(node, nodes.Filter) else "pairs"
                    return f"({again}.items() if type({first}) is dict else {general}({again}))"
        first, again = self._once(node)
        return f"({again} if type({first}) is list else elements({again}))"

    def _once(self, node: nodes.Node | None) -> tuple[str, str]:
        """Return code that evaluates `node`, and code that reads the same value again."""
        code = self.code(node)
        if code.isidentifier():
            return code, code
        name = f"t{next(self.temporaries)}"
        return f"({name} := {code})", name

    def _as_text(self, convert: str, node: nodes.Node) -> str:
        if _is_text(node):
            return self.code(node)
        first, again = self._once(node)
        return f"({again} if type({first}) is str else {convert}({again}))"

    def _const(self, node: nodes.Const) -> str:
        return repr(node.value)

    def _templatedata(self, node: nodes.TemplateData) -> str:
        return repr(node.data)

    def _name(self, node: nodes.Name) -> str:
        if node.name == "loop" and self.loop is not None:
            return unsupported("`loop` as a value")
        return self.variables[node.name]

    def _list(self, node: nodes.List | nodes.Tuple) -> str:
        return f"[{', '.join(map(self.code, node.items))}]"

    def _tuple(self, node: nodes.Tuple) -> str:
        return self._list(node)

    def _dict(self, node: nodes.Dict) -> str:
        return "{" + ", ".join(f"{self._key(p.key)}: {self.code(p.value)}" for p in node.items) + "}"

    def _key(self, node: nodes.Node) -> str:
        return self.code(node) if isinstance(node, nodes.Const) else f"resolved({self.code(node)})"

    def _getattr(self, node: nodes.Getattr) -> str:
        return self._field(node.node, node.attr, "attribute")

    def _field(self, base: nodes.Node, name: str, general: str) -> str:
        if base == nodes.Name("loop", "load") and self.loop is not None:
            return self._loop_attribute(name)
        first, again = self._once(base)
        usual = "Namespace" if isinstance(base, nodes.Name) and base.name in self.namespaces else "dict"
        lookup = f"{again}.get({name!r}, UNDEFINED)"
        return f"({lookup} if type({first}) is {usual} else {general}({again}, {name!r}))"

    def _getitem(self, node: nodes.Getitem) -> str:
        base, key = node.node, node.arg
        if isinstance(key, nodes.Slice):
            return f"sliced({', '.join(map(self.code, (base, key.start, key.stop, key.step)))})"
        if isinstance(key, nodes.Const) and type(key.value) is str:
            return self._field(base, key.value, "item")
        if isinstance(base, nodes.Name) and self._is_integer(key):
            value, index = self.code(base), self.code(key)
            return (
                f"({value}.get({index}, UNDEFINED) if type({value}) is Messages else item({value}, {index}))"
            )
        return f"item({self.code(base)}, {self.code(key)})"

    def _loop_attribute(self, name: str) -> str:
        index, items = f"index{self.loop}", f"items{self.loop}"
        neighbour = f"neighbour{self.loop}({{}}, UNDEFINED)" if self.counted else f"item({items}, {{}})"
        return {
            "index0": index,
            "index": f"({index} + 1)",
            "first": f"({index} == 0)",
            "last": f"({index} + 1 == {f'count{self.loop}' if self.counted else f'len({items})'})",
            "previtem": f"({neighbour.format(f'{index} - 1')} if {index} else UNDEFINED)",
            "nextitem": neighbour.format(f"{index} + 1"),
            "length": f"len({items})",
            "revindex": f"(len({items}) - {index})",
            "revindex0": f"(len({items}) - {index} - 1)",
        }.get(name) or unsupported(f"`loop.{name}`")

    def _add(self, node: nodes.Add) -> str:
        if self._is_integer(node):
            return f"({self.code(node.left)} + {self.code(node.right)})"
        if _is_text(node):
            return f"joined(({', '.join(self.output(node))}))"
        return f"add({self.code(node.left)}, {self.code(node.right)})"

    def _concat(self, node: nodes.Concat) -> str:
        return f"''.join(({', '.join(self.output(node))}))"

    def _arithmetic(self, node: nodes.BinExpr) -> str:
        right = self._checked(_ARITHMETIC[type(node)], node.right)
        return f"({self._checked('integer', node.left)} {node.operator} {right})"

    def _neg(self, node: nodes.Neg) -> str:
        if isinstance(node.node, nodes.Getattr | nodes.Getitem | nodes.Call):
            return unsupported("a minus sign before a lookup")  # the engine applies it first
        return f"(-{self._checked('integer', node.node)})"

    def _checked(self, check: str, node: nodes.Node) -> str:
        if check == "positive":
            return f"positive({self.code(node)})"
        if self._is_integer(node):
            return self.code(node)
        first, again = self._once(node)
        return f"({again} if type({first}) is int else {check}({again}))"

    def _is_integer(self, node: nodes.Node) -> bool:
        match node:
            case nodes.Const():
                return type(node.value) is int
            case nodes.Add():
                return self._is_integer(node.left) and self._is_integer(node.right)
            case nodes.Filter():
                return node.name == "length"
        return type(node) in _ARITHMETIC or (self.loop is not None and is_loop_number(node))

    def _and(self, node: nodes.And | nodes.Or) -> str:
        if isinstance(node.left, nodes.Const) and isinstance(node.right, nodes.Const):
            return unsupported("logic between constants")  # the engine folds it by other rules
        return f"({self.code(node.left)} {node.operator} {self.code(node.right)})"

    def _or(self, node: nodes.Or) -> str:
        return self._and(node)

    def _not(self, node: nodes.Not) -> str:
        return f"(not {self.code(node.node)})"

    def _condexpr(self, node: nodes.CondExpr) -> str:
        otherwise = self.code(node.expr2) if node.expr2 else "UNDEFINED"
        return f"({self.code(node.expr1)} if {self.code(node.test)} else {otherwise})"

    def _compare(self, node: nodes.Compare) -> str:
        if len(node.ops) > 1:
            return unsupported("a chain of comparisons")
        how, left, right = node.ops[0].op, node.expr, node.ops[0].expr
        match left, right, how:
            case nodes.Filter(name="length") as counted, nodes.Const(value=0), "gt" | "ne" | "eq":
                if id(left) not in self.hoisted:
                    return f"({'not ' * (how == 'eq')}has_length({self.code(counted.node)}))"
            case _, nodes.List(items=options) | nodes.Tuple(items=options), "in" | "notin":
                if all(map(self._is_never_a_range, options)):
                    return f"({self.code(left)} {'not ' * (how == 'notin')}in {self.code(right)})"
            case nodes.Const(value=str(member)), _, "in" | "notin":
                first, again = self._once(right)
                usual = f"{_is_plain(first, again)} or type({again}) is dict"
                test = f"({member!r} in {again} if {usual} else contains({member!r}, {again}))"
                return test if how == "in" else f"(not {test})"
        if how in ("in", "notin"):
            return f"({'not ' * (how == 'notin')}contains({self.code(left)}, {self.code(right)}))"
        if how not in ("eq", "ne"):
            return f"({self._checked('ordered', left)} {COMPARISONS[how]} {self._checked('ordered', right)})"
        if self._is_never_a_range(left) or self._is_never_a_range(right):
            return f"({self.code(left)} {COMPARISONS[how]} {self.code(right)})"
        return f"({'not ' * (how == 'ne')}equal({self.code(left)}, {self.code(right)}))"

    def _is_never_a_range(self, node: nodes.Node) -> bool:
        """Whether no text with a placeholder can equal this, so that Python's `==` is right."""
        if isinstance(node, nodes.Const):
            return len(str(node.value).encode("utf-16-be")) // 2 * LONGEST_ESCAPE < SHORTEST_RANGE
        return isinstance(node, nodes.Compare | nodes.Test | nodes.Not) or self._is_integer(node)

    def _filter(self, node: nodes.Filter) -> str:
        if node.name not in builtins.FILTERS:
            return unsupported(f"`{node.name}`")
        if node.name in ("string", "safe") and not node.args and node.node:
            return self._as_text("printed" if node.name == "string" else "text", node.node)
        if node.name == "trim" and not node.args:
            first, again = self._once(node.node)
            return f"({again}.strip() if {_is_plain(first, again)} else filter_trim({again}))"
        return self._invoke(f"filter_{node.name}", [self.code(node.node)], node)

    def _test(self, node: nodes.Test) -> str:
        if node.name in _TESTS and not node.args and not isinstance(node.node, nodes.Const):
            return _TESTS[node.name].format(self.code(node.node))
        if node.name not in builtins.TESTS:
            return unsupported(f"`{node.name}`")
        return self._invoke(f"TESTS[{node.name!r}]", [self.code(node.node)], node)

    def _call(self, node: nodes.Call) -> str:
        if isinstance(node.node, nodes.Getattr):
            return self._method(node, node.node.node, node.node.attr)
        is_macro = isinstance(node.node, nodes.Name) and node.node.name in self.macros
        return self._invoke(self.code(node.node), [], node, parameter("") if is_macro else "")

    def _method(self, node: nodes.Call, receiver: nodes.Node, name: str) -> str:
        first, again = self._once(receiver)
        if all(isinstance(argument, nodes.Const) for argument in node.args):  # they are written twice
            general = self._invoke("method", [again, repr(name)], node)
            if name in ("strip", "lstrip", "rstrip"):
                usual = self._invoke(f"{again}.{name}", [], node)
                return f"({usual} if {_is_plain(first, again)} else {general})"
            if name in builtins.STRING_METHODS:
                usual = self._invoke(f"method_{name}", [again], node)
                return f"({usual} if type({first}) is str else {general})"
            if name == "get":
                usual = f"type({first}) is dict and 'get' not in {again}"
                return f"({self._invoke(f'{again}.get', [], node)} if {usual} else {general})"
        return self._invoke("method", [first, repr(name)], node)

    def _invoke(
        self, function: str, first: list[str], node: nodes.Call | nodes.Filter | nodes.Test, prefix: str = ""
    ) -> str:
        if node.dyn_args or (node.dyn_kwargs and prefix):
            return unsupported("unpacked arguments")
        arguments = [*first, *map(self.code, node.args)]
        if node.kwargs:
            pairs = (f"{prefix + str(pair.key)!r}: {self.code(pair.value)}" for pair in node.kwargs)
            arguments.append("**{" + ", ".join(pairs) + "}")
        if node.dyn_kwargs:
            arguments.append(f"**{self.code(node.dyn_kwargs)}")
        return f"{function}({', '.join(arguments)})"


def parameter(name: str) -> str:
    """Return Python's name for a macro's parameter."""
    return f"p_{name}"


def unsupported(what: str) -> str:
    """Return code that hands over the requests which reach it, and only those."""
    return f"unsupported({what!r})"


def _is_plain(first: str, again: str) -> str:
    """Return code that tests for text without placeholders, given the results of `Scope._once`."""
    return f"type({first}) is str and MARK not in {again}"


def _is_text(node: nodes.Node) -> bool:
    """Whether this is text if it has a value at all."""
    if isinstance(node, nodes.Add):
        return _is_text(node.left) or _is_text(node.right)
    is_constant = isinstance(node, nodes.Const) and type(node.value) is str
    return is_constant or isinstance(node, nodes.TemplateData | nodes.Concat)
