"""Recognize the loops and statements of a template whose last result can be reused, and what that needs."""

from collections.abc import Collection, Iterable, Iterator

from jinja2 import nodes

from ..compiler.uses import Uses, assigned, field_of, is_loop_number, mentioned, walk

_STEADY = (
    *(nodes.Name, nodes.Const, nodes.List, nodes.Tuple, nodes.Getattr, nodes.Getitem, nodes.Filter),
    *(nodes.Neg, nodes.Add, nodes.Sub, nodes.Compare, nodes.Operand),
)


class Survey:
    """What is known of a whole template. A wrong guess about its names costs only time."""

    def __init__(self, tree: nodes.Template) -> None:
        self.macros: dict[str, list[nodes.Macro]] = {}
        for macro in tree.find_all(nodes.Macro):
            self.macros.setdefault(macro.name, []).append(macro)
        self.conversations = {"messages"}  # names that probably hold the conversation or a slice of it
        self._from_messages = {"messages", "loop", "strftime_now"}  # names and fields that vary by request
        self._derived: set[tuple[str, str] | None] = set()  # the fields from which such names are set
        appended = set()
        for node in tree.find_all(nodes.Assign):
            source = node.node
            if isinstance(source, nodes.Getitem) and isinstance(source.arg, nodes.Slice):
                source = source.node
            if found := _appended_field(node):
                appended.add(found)
            if derived := field_of(source) in appended:
                self._derived.add(field_of(source))
            if derived or (isinstance(source, nodes.Name) and source.name in self.conversations):
                self.conversations |= assigned([node.target])
            if mentioned([node.node]) & self._from_messages - {"loop"}:
                self._from_messages |= assigned([node.target]) or {getattr(node.target, "attr", "")}

    def uses(
        self, body: Iterable[nodes.Node], bound: Iterable[str] = (), skipped: Collection[int] = ()
    ) -> Uses:
        uses = Uses(self.macros, skipped)
        uses.visit(body, bound)
        return uses

    def is_conversation(self, node: nodes.Node) -> bool:
        if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice) and not node.arg.step:
            node = node.node
        return isinstance(node, nodes.Name) and node.name in self.conversations

    def only_appended(self, loop: nodes.For) -> set[str]:
        """Return the fields in which a loop builds a list of messages, by appending and without looking."""
        appends = [(node, found) for node in loop.find_all(nodes.Assign) if (found := _appended_field(node))]
        fields = {found[1] for _, found in appends if found in self._derived}
        skipped = {
            id(part) for node, _ in appends for part in (node.target, next(node.node.iter_child_nodes()))
        }
        rest = self.uses(loop.body, assigned([loop.target]), skipped)
        return fields - rest.fields_read - {name for _, name in rest.writes}

    def renders_tools(self, statement: nodes.Node) -> Uses | None:
        """Return a statement's uses if it does real work on the tools, and depends on no message."""
        if "tools" not in mentioned([statement]) and not any(
            "tools" in mentioned(self.macros[name]) for name in mentioned([statement]) & self.macros.keys()
        ):
            return None
        inside = list(walk([statement]))
        if any(isinstance(node, nodes.Macro) for node in inside) or _leaves_loop(statement):
            return None
        uses = Uses(self.macros)
        for name in assigned([statement]) - uses.visit([statement], ()):  # it may keep its earlier value
            uses.reads[name, False] = None
        works = uses.names & self.macros.keys() or any(
            isinstance(node, nodes.For) or (isinstance(node, nodes.Filter) and node.name == "tojson")
            for node in inside
        )
        varies = (uses.names | uses.fields_read) & self._from_messages
        return uses if works and "tools" in uses.names and not varies else None

    def steady_expressions(self, loop: nodes.For) -> tuple[list[nodes.Node], list[nodes.Node]]:
        """Return expressions in a loop's body that are the same in every iteration, in two lists.

        The first are pivots, which are only compared with the loop's index, such as the position of the last
        question. The second are tests of the conversation, such as of its last message's role.
        """
        uses = self.uses(loop.body, assigned([loop.target]))
        changing = {"loop", *(n.name for n in walk([loop]) if isinstance(n, nodes.Name) and n.ctx == "store")}
        written = {name for _, name in uses.writes}

        def is_steady(expression: nodes.Node) -> bool:
            return not mentioned([expression]) & changing and all(
                isinstance(node, _STEADY)
                and not (isinstance(node, nodes.Filter) and node.name != "length")
                and not (isinstance(node, nodes.Getitem) and mentioned([node.arg]))
                and (field_of(node) or ("", ""))[1] not in written
                for node in walk([expression])
            )

        stores = [n.name for n in walk(loop.body) if isinstance(n, nodes.Name) and n.ctx == "store"]
        aliases = {
            node.target.name
            for node in loop.body
            if isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name)
            if _is_index(node.node, set(), True) and stores.count(node.target.name) == 1
        } - uses.names
        pivots: list[nodes.Node] = []
        tests: list[nodes.Node] = []

        def search(node: nodes.Node, own_loop: bool) -> None:
            if isinstance(node, nodes.Compare) and len(node.ops) == 1:
                if is_steady(node) and mentioned([node]) & self.conversations:
                    tests.append(node)
                    return
                left, right = node.expr, node.ops[0].expr
                for index, other in ((left, right), (right, left)):
                    if _is_index(index, aliases, own_loop) and node.ops[0].op not in ("in", "notin"):  # noqa: SIM102
                        if mentioned([other]) and is_steady(other):
                            pivots.append(other)
            for child in node.iter_child_nodes():
                search(child, own_loop and not isinstance(node, nodes.For))

        for statement in loop.body:
            search(statement, True)
        return pivots, tests

    def backward_search(self, loop: nodes.For) -> tuple[nodes.Node, Uses] | None:
        """Return the conversation and the body's uses, if a loop searches it from the end.

        What the loop does with a message must not depend on where the message stands. It may compute that
        position, but only to store it.
        """
        source = _reversed_source(loop.iter)
        if source is None or loop.test or loop.else_ or not self.is_conversation(source):
            return None
        positions: set[str] = set()
        skipped = set()
        for node in walk(loop.body):
            if isinstance(node, nodes.Assign) and is_count(node.node, positions):
                skipped.add(id(node.node))
                positions |= assigned([node.target])
        rest = self.uses(loop.body, assigned([loop.target]), skipped)
        used = {n.name for n in _outside(loop.body, skipped) if isinstance(n, nodes.Name) and n.ctx == "load"}
        return None if used & positions or rest.names & {"loop", "strftime_now"} else (source, rest)


def is_count(node: nodes.Node, names: Collection[str] = ()) -> bool:
    """Whether this is a sum that cannot fail: of numbers, lengths, the loop's counters and `names`."""
    match node:
        case nodes.Add() | nodes.Sub():
            return is_count(node.left, names) and is_count(node.right, names)
        case nodes.Const(value=int()) | nodes.Filter(name="length", node=nodes.Name()):
            return True
        case nodes.Name():
            return node.name in names
    return is_loop_number(node)


def _appended_field(node: nodes.Assign) -> tuple[str, str] | None:
    """Return the two names of `set name.field = name.field + ...`."""
    match node.target, node.node:
        case nodes.NSRef(name=name, attr=attr), nodes.Add(left=left) if field_of(left) == (name, attr):
            return name, attr
    return None


def _outside(roots: Iterable[nodes.Node], skipped: Collection[int]) -> Iterator[nodes.Node]:
    for node in roots:
        if id(node) not in skipped:
            yield node
            yield from _outside(node.iter_child_nodes(), skipped)


def _is_index(node: nodes.Node, aliases: set[str], own_loop: bool) -> bool:
    """Whether this is the number of the iteration, or at most one more."""
    match node:
        case nodes.Name():
            return node.name in aliases
        case nodes.Add(left=left, right=nodes.Const(value=1)):
            return own_loop and field_of(left) == ("loop", "index0")
    return own_loop and field_of(node) in (("loop", "index0"), ("loop", "index"))


def _reversed_source(node: nodes.Node) -> nodes.Node | None:
    match node:
        case nodes.Getitem(arg=nodes.Slice(start=None, stop=None, step=nodes.Neg(node=nodes.Const(value=1)))):
            return node.node
        case nodes.Filter(name="reverse", node=nodes.Filter(name="list") as listed):
            return listed.node
        case nodes.Filter(name="reverse"):
            return node.node
    return None


def _leaves_loop(node: nodes.Node) -> bool:
    """Whether a `break` or `continue` in this statement belongs to a loop around it."""
    if isinstance(node, nodes.Break | nodes.Continue):
        return True
    return any(map(_leaves_loop, node.else_ if isinstance(node, nodes.For) else node.iter_child_nodes()))
