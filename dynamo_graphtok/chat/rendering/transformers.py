"""The dialect of transformers: Jinja2's sandbox, in which values and operators are Python's own.

The statements are compiled as for Dynamo's dialect, so loops resume in the same way. Lookups, filters and
tests are Jinja2's own functions. There are no placeholders here.
"""

import functools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, ClassVar

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.idtracking import VAR_LOAD_UNDEFINED, symbols_for_node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .compiler import call_lookup
from .compiler.expressions import COMPARISONS, Scope, parameter, unsupported
from .compiler.template import TemplateDialect
from .dynamo import operators
from .dynamo.operators import Namespace
from .resume.conversation import Messages
from .tools import ToolList


class _GenerationTag(Extension):
    """`{% generation %}` marks the model's text for training. It writes its body, in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_CONTEXT = _SANDBOX.from_string("").new_context()
_UNDEFINED = jinja2.Undefined()


def _parse(source: str) -> nodes.Template:
    """Parse a template. If its top level sets a name before reading it, Jinja2 hides the caller's value."""
    tree = _SANDBOX.parse(source)
    for variable, (how, _) in symbols_for_node(tree).loads.items():
        if how == VAR_LOAD_UNDEFINED:
            name = nodes.Name(variable.removeprefix("l_0_"), "store")
            tree.body.insert(0, nodes.Assign(name, nodes.Name("no such name", "load")))
    return tree


def _plain(value: Any) -> Any:
    """Return the list that transformers would have in the place of one of this package's."""
    return list(value) if type(value) is Messages or type(value) is ToolList else value


def _list_of_messages(value: Any) -> list[Any]:
    if type(value) is not Messages:
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return list(value)


def _tojson(
    value: Any, ensure_ascii: Any = False, indent: Any = None, separators: Any = None, sort_keys: Any = False
) -> str:
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=_list_of_messages,
    )


_SANDBOX.filters |= {"tojson": _tojson, call_lookup.FILTER: call_lookup.calling}


def _bound(function: Any) -> Callable[..., Any]:
    """Supply the first argument of a filter or test that asks for the environment or a context."""
    wanted = getattr(function, "jinja_pass_arg", None)
    given = {"environment": _SANDBOX, "context": _CONTEXT, "eval_context": _CONTEXT.eval_ctx}
    return functools.partial(function, given[wanted.name]) if wanted else function


def _attribute(value: Any, name: str) -> Any:
    if type(value) is Namespace:
        return value.get(name, _UNDEFINED)
    return _SANDBOX.getattr(_plain(value), name)


def _item(value: Any, key: Any) -> Any:
    if type(value) is Namespace or (type(value) is Messages and type(key) is int):
        return value.get(key, _UNDEFINED)
    return _SANDBOX.getitem(_plain(value), key)


def _elements(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list) or type(value) is Messages else list(value)


def _positions(start: Any, value: Any, whole_range: Callable[..., Any]) -> Iterable[int]:
    return value.positions(start) if type(value) is Messages else whole_range(start, len(value))


@dataclass(frozen=True)
class JinjaScope(Scope):
    """Translates expressions as Jinja2 does."""

    UNSET: ClassVar[str] = "UNSET"
    BLOCKS_HAVE_SCOPES: ClassVar[bool] = True

    def code(self, node: nodes.Node | None) -> str:
        if node is not None and id(node) not in self.hoisted:
            if isinstance(node, nodes.BinExpr):
                return f"({self.code(node.left)} {node.operator} {self.code(node.right)})"
            if isinstance(node, nodes.UnaryExpr):
                return f"({node.operator} {self.code(node.node)})"
        return super().code(node)

    def output(self, node: nodes.Node) -> list[str]:
        parts = node.nodes if isinstance(node, nodes.Concat) else [node]
        is_text = [isinstance(part, nodes.TemplateData) for part in parts]
        return [
            self.code(part) if text else f"str({self.code(part)})"
            for part, text in zip(parts, is_text, strict=True)
        ]

    def _arithmetic(self, node: nodes.BinExpr) -> str:
        return f"({self.code(node.left)} {node.operator} {self.code(node.right)})"

    def _add(self, node: nodes.Add) -> str:
        return self._arithmetic(node)

    def _neg(self, node: nodes.Neg) -> str:
        return f"(-{self.code(node.node)})"

    def _tuple(self, node: nodes.Tuple) -> str:
        return f"({''.join(f'{self.code(each)}, ' for each in node.items)})"

    def _key(self, node: nodes.Node) -> str:
        return self.code(node)

    def _field(self, base: nodes.Node, name: str, general: str) -> str:
        if hasattr(dict, name):  # a method may take the place of the key
            return f"{general}({self.code(base)}, {name!r})"
        return super()._field(base, name, general)

    def _compare(self, node: nodes.Compare) -> str:
        spelled = {**COMPARISONS, "in": "in", "notin": "not in"}
        rest = " ".join(f"{spelled[operand.op]} {self.code(operand.expr)}" for operand in node.ops)
        return f"({self.code(node.expr)} {rest})"

    def _filter(self, node: nodes.Filter) -> str:
        if node.name not in _SANDBOX.filters or node.name == "random":
            return unsupported(f"`{node.name}`")
        return self._invoke(f"filter_{node.name}", [self.code(node.node)], node)

    def _test(self, node: nodes.Test) -> str:
        return self._invoke(f"TESTS[{node.name!r}]", [self.code(node.node)], node)

    def _call(self, node: nodes.Call) -> str:
        is_macro = isinstance(node.node, nodes.Name) and node.node.name in self.macros
        return self._invoke(self.code(node.node), [], node, parameter("") if is_macro else "")


TRANSFORMERS = TemplateDialect(
    _parse,
    JinjaScope,
    {
        **{f"filter_{name}": _bound(function) for name, function in _SANDBOX.filters.items()},
        "TESTS": {name: _bound(function) for name, function in _SANDBOX.tests.items()},
        "UNDEFINED": _UNDEFINED,
        "UNSET": object(),
        "Messages": Messages,
        "Namespace": Namespace,
        "attribute": _attribute,
        "elements": _elements,
        "item": _item,
        "joined": "".join,
        "numbers": _SANDBOX.globals["range"],
        "pairs": lambda value: _attribute(value, "items")(),
        "positions": _positions,
        "sliced": lambda value, *bounds: value[slice(*bounds)],
        "unsupported": operators.unsupported,
    },
    {
        "dict": lambda *positional, **keywords: dict(*positional, **keywords),
        "namespace": Namespace,
        "raise_exception": lambda message: operators.rejected(str(message)),
        "range": _SANDBOX.globals["range"],
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    },
)
