"""Compile a template's statements to the source of a Python function, `render(variables, run)`.

A loop over the messages becomes a `resume.Loop`, a search from their end a `resume.Search`, and a statement
that renders the tools a `memo.ToolsMemo`. `analysis` says what each of them depends on.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from jinja2 import nodes

from ..resume.analysis import Survey
from .expressions import Scope, parameter, unsupported
from .uses import Key, Uses, assigned, field_of, mentioned, walk


class Compiler:
    """Holds the function's `source`. `dialect` is the kind of scope, which translates expressions."""

    def __init__(self, tree: nodes.Template, dialect: type[Scope]) -> None:
        self._numbers = itertools.count(1)
        self._survey = Survey(tree)
        self._in_memo = False
        names = mentioned([tree]) | self._survey.macros.keys()
        spaces = (node.name for node in tree.find_all(nodes.NSRef))
        self._top = dialect({}, frozenset(self._survey.macros), frozenset(spaces)).inner(names, 0)
        lines = [f"{v} = variables.get({name!r}, UNDEFINED)" for name, v in self._top.variables.items()]
        lines += ["out, patience = run.plan.pending, PATIENCE.get()", *self._block(tree.body, self._top)]
        self.source = "\n".join(["def render(variables, run):", *_indented(lines)])

    def _block(self, body: list[nodes.Node], scope: Scope) -> Iterator[str]:
        pieces: list[str] = []  # neighbouring outputs are written at once
        for node in _one_output_each(body):
            uses = self._renders_tools(node, scope)
            if isinstance(node, nodes.Output) and not uses:
                pieces += scope.output(node.nodes[0])
                continue
            yield from _written(pieces, scope)
            pieces = []
            yield from self._memo(node, uses, scope) if uses else self._statement(node, scope)
        yield from _written(pieces, scope)

    def _renders_tools(self, node: nodes.Node, scope: Scope) -> Uses | None:
        uses = None if self._in_memo else self._survey.renders_tools(node)
        if (
            uses
            and scope.loop
            and any(self._variable(key, scope) != self._top.variables[key[0]] for key in uses.reads)
        ):
            return None  # it differs from one iteration to the next
        return uses

    def _statement(self, node: nodes.Node, scope: Scope) -> Iterator[str]:
        match node:
            case nodes.If():
                for branch in (node, *node.elif_):
                    yield f"{'if' if branch is node else 'elif'} {scope.code(branch.test)}:"
                    yield from _indented(self._block(branch.body, scope))
                if node.else_:
                    yield "else:"
                    yield from _indented(self._block(node.else_, scope))
            case nodes.Assign():
                yield from _assignment(node.target, scope.code(node.node), scope)
            case nodes.AssignBlock(filter=None):
                pieces = f"pieces{next(self._numbers)}"
                yield f"{pieces} = []"
                body: list[nodes.Node] = [nodes.Scope(node.body)] if scope.BLOCKS_HAVE_SCOPES else node.body
                yield from self._block(body, replace(scope, writer=pieces))
                yield from _assignment(node.target, f"joined({pieces})", scope)
            case nodes.Scope():
                own = assigned(node.body)
                inner = scope.inner(own, next(self._numbers))
                yield from _inherited(own, inner, scope)
                yield from self._block(node.body, inner)
            case nodes.For(recursive=False):
                yield from self._loop(node, scope)
            case nodes.Macro() if scope is self._top:
                yield from self._macro(node)
            case nodes.Break() | nodes.Continue():
                yield type(node).__name__.lower()
            case _:
                yield unsupported(f"a {type(node).__name__} statement")

    def _loop(self, node: nodes.For, outer: Scope) -> Iterator[str]:
        n = next(self._numbers)
        targets = assigned([node.target])
        own = assigned(node.body) - targets
        scope = replace(outer.inner(targets | own, n), loop=n, counted=False)
        uses = self._survey.uses(node.body, targets)
        on_top = outer is self._top and not node.test and "strftime_now" not in uses.names
        source, closing = (
            (node.iter, None) if "loop" in uses.names or node.else_ else _without_closing(node.iter)
        )
        resumable = on_top and self._survey.is_conversation(source)
        if resumable:
            pivots, tests = self._survey.steady_expressions(node)
            hoisted = {id(each): f"steady{n}_{index}" for index, each in enumerate([*pivots, *tests])}
            scope = replace(scope, counted=True, hoisted=hoisted)
            yield from self._resumable_head(node, n, (source, closing), hoisted, pivots, tests)
        elif on_top and (search := self._survey.backward_search(node)):
            scope, searched = replace(scope, effects=True), outer.code(search[0])
            yield f"items{n} = {searched} if type({searched}) is Messages else {outer.visited(node.iter)}"
            yield f"for index{n}, element{n} in Search(run, {n}, items{n}, {self._inputs(search[1], outer)}):"
        else:
            yield from self._plain_head(node, n, outer, "loop" in uses.names or bool(node.else_))
        # What an iteration sets is gone by the next one, and never seen outside.
        lines = [*_inherited(own, scope, outer), *_assignment(node.target, f"element{n}", scope)]
        lines.append("if monotonic() > patience.until: patience.expire()")
        if resumable and isinstance(node.target, nodes.Name):
            for index, field in enumerate(_fields_to_fetch(node, node.target.name)):
                lines.append(f"field{n}_{index} = {scope.code(nodes.Getattr(node.target, field, 'load'))}")
                key = scope.variables[node.target.name], field
                scope = replace(scope, fetched={**scope.fetched, key: f"field{n}_{index}"})
        yield from _indented([*lines, *self._block(node.body, scope)])
        if resumable:
            yield f"loop{n}.finish()"
        if node.else_:
            yield f"if not items{n}:"
            yield from _indented(self._block(node.else_, outer))

    def _plain_head(self, node: nodes.For, n: int, outer: Scope, uses_loop: bool) -> Iterator[str]:
        yield f"items{n} = {outer.visited(node.iter, uses_loop, isinstance(node.target, nodes.Tuple))}"
        if node.test:
            testing = outer.inner(assigned([node.target]), next(self._numbers))
            yield f"candidates{n}, items{n} = items{n}, []"
            yield f"for element{n} in candidates{n}:"
            yield from _indented(_assignment(node.target, f"element{n}", testing))
            yield f"    if {testing.code(node.test)}: items{n}.append(element{n})"
        yield (
            f"for index{n}, element{n} in enumerate(items{n}):"
            if uses_loop
            else f"for element{n} in items{n}:"
        )

    def _resumable_head(
        self,
        node: nodes.For,
        n: int,
        visited: tuple[nodes.Node, nodes.Node | None],
        hoisted: dict[int, str],
        pivots: list[nodes.Node],
        tests: list[nodes.Node],
    ) -> Iterator[str]:
        top, (source, closing) = self._top, visited
        if closing:  # messages of the template's own, which follow the request's in every turn
            yield f"items{n}, closing{n} = {top.code(source)}, {top.code(closing)}"
            yield f"if type(items{n}) is not Messages: items{n}, closing{n} = {top.visited(node.iter)}, []"
        else:
            yield f"items{n} = {top.visited(source)}"
        for expression in (*pivots, *tests):  # if one fails, it may be that the body never reaches it
            yield f"try: {hoisted[id(expression)]} = {top.code(expression)}"
            yield f"except Exception: {hoisted[id(expression)]} = FAILED"
        uses = self._survey.uses(node.body, {"loop", *assigned([node.target])}, hoisted)
        inputs = self._inputs(uses, top, [f"({hoisted[id(test)]}, None)" for test in tests])
        writes = any(isinstance(each, nodes.Output) and not _only_raises(each) for each in walk(node.body))
        yield (
            f"loop{n} = Loop(run, {n}, items{n}, {inputs}, {_tuple(hoisted[id(each)] for each in pivots)}, "
            f"{self._cells(uses, top, self._survey.only_appended(node))}, {writes})"
        )
        rest = f"loop{n}.rest + closing{n}" if closing else f"loop{n}.rest"
        yield f"count{n}, neighbour{n}, due{n} = loop{n}.count, loop{n}.neighbour, loop{n}.next_checkpoint()"
        yield f"for index{n}, element{n} in enumerate({rest}, loop{n}.start):"
        yield f"    if index{n} == due{n}: due{n} = loop{n}.checkpoint(index{n})"

    def _memo(self, node: nodes.Node, uses: Uses, scope: Scope) -> Iterator[str]:
        n = next(self._numbers)
        results = _tuple(scope.variables[name] for name in sorted(assigned([node])))
        yield f"memo{n} = ToolsMemo(run, {n}, {self._inputs(uses, scope)}, {self._cells(uses, scope)})"
        yield f"if memo{n}.is_missing:"
        self._in_memo = True
        yield from _indented([f"pieces{n} = []", *self._block([node], replace(scope, writer=f"pieces{n}"))])
        self._in_memo = False
        yield f"    memo{n}.store(pieces{n}, {results})"
        yield f"{results} = memo{n}.replay({scope.writer})"
        yield "run.effects += 1"

    def _macro(self, node: nodes.Macro) -> Iterator[str]:
        top = self._top
        parameters = {each.name: parameter(each.name) for each in node.args}
        own = assigned(node.body) - parameters.keys()
        scope = top.inner(own, next(self._numbers))
        scope = replace(scope, variables={**scope.variables, **parameters}, effects=True, writer="pieces")
        lines = list(_inherited(own, scope, top))
        defaults = [None] * (len(parameters) - len(node.defaults)) + node.defaults
        for name, default in zip(parameters.values(), defaults, strict=True):
            if default or scope.UNSET != "UNDEFINED":
                lines.append(
                    f"if {name} is {scope.UNSET}: {name} = {scope.code(default) if default else 'UNDEFINED'}"
                )
        lines += ["pieces = []", *self._block(node.body, scope), "return joined(pieces)"]
        signature = ", ".join(f"{name}={scope.UNSET}" for name in parameters.values())
        yield f"def {top.variables[node.name]}({signature}):"
        yield from _indented(lines)

    def _variable(self, key: Key, scope: Scope) -> str:
        return (self._top if key[1] else scope).variables[key[0]]

    def _inputs(self, uses: Uses, scope: Scope, more: Iterable[str] = ()) -> str:
        """Return code for `inputs.Inputs`."""
        pairs = (
            f"({self._variable(key, scope)}, {fields if fields is None else tuple(sorted(fields))})"
            for key, fields in sorted(uses.reads.items())
        )
        return _tuple(dict.fromkeys([*pairs, *more]))

    def _cells(self, uses: Uses, scope: Scope, appended: Collection[str] = ()) -> str:
        """Return code for `inputs.Cells`."""
        kinds = dict.fromkeys(uses.fields_read, "read") | dict.fromkeys(appended, "appended")
        cells = (
            f"({self._variable(key, scope)}, {name!r}, {kinds.get(name, 'written')!r})"
            for key, name in sorted(uses.writes)
        )
        return _tuple(dict.fromkeys(cells))


def _without_closing(visited: nodes.Node) -> tuple[nodes.Node, nodes.Node | None]:
    """Split `messages + [constant]` into its two parts."""
    if (
        isinstance(visited, nodes.Add)
        and isinstance(visited.right, nodes.List)
        and not mentioned([visited.right])
    ):
        return visited.left, visited.right
    return visited, None


def _only_raises(output: nodes.Output) -> bool:
    raising = nodes.Name("raise_exception", "load")
    return all(isinstance(part, nodes.Call) and part.node == raising for part in output.nodes)


def _one_output_each(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    for node in body:
        yield from [nodes.Output([part]) for part in node.nodes] if isinstance(node, nodes.Output) else [node]


def _written(pieces: list[str], scope: Scope) -> Iterator[str]:
    if pieces:
        yield f"{scope.writer} += {_tuple(pieces)}" if pieces[1:] else f"{scope.writer}.append({pieces[0]})"
        if scope.effects and scope.writer == "out":
            yield "run.effects += 1"


def _inherited(names: Iterable[str], inner: Scope, outer: Scope) -> Iterator[str]:
    return (f"{inner.variables[name]} = {outer.variables[name]}" for name in sorted(names))


def _assignment(target: nodes.Node, value: str, scope: Scope) -> Iterator[str]:
    match target:
        case nodes.Name():
            yield f"{scope.variables[target.name]} = {value}"
        case nodes.NSRef():
            namespace = scope.variables[target.name]
            yield f"if type({namespace}) is not Namespace: {unsupported('a field of no namespace')}"
            yield f"{namespace}[{target.attr!r}] = {value}"
            if scope.effects:
                yield "run.effects += 1"
        case nodes.Tuple() if all(isinstance(part, nodes.Name) for part in target.items):
            names = _tuple(scope.variables[part.name] for part in target.find_all(nodes.Name))
            yield f"unpacked = {value}"
            yield f"{names} = unpacked if type(unpacked) is tuple else elements(unpacked)"
        case _:
            yield unsupported("nested unpacking")


def _fields_to_fetch(loop: nodes.For, message: str) -> list[str]:
    """Return the fields of the loop's message that are read often enough to look up once, at the start."""
    if message in assigned(loop.body):
        return []
    counts = Counter(map(field_of, walk(loop.body)))
    return [field for field in ("role", "content") if counts[message, field] > 1]


def _tuple(parts: Iterable[str]) -> str:
    return f"({''.join(f'{part}, ' for part in parts)})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]
