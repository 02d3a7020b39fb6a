"""Rewrite some loops of templates, with the same result, so that a turn need not walk the conversation.

gpt-oss's template asks, at each tool call, whether any later message is a final answer. As written that takes
quadratic time, and ties every iteration to the conversation's end, so that none could be resumed. It is the
same to find the last such message once, before the loop, and to compare positions.

Qwen3's and Gemma 4's search for a message, and walk on after finding it, doing nothing. Gemma 4's also visits
the messages by number, and OLMo 3's counts them with a filter.
"""

import jinja2
from jinja2 import nodes

from ..resume.analysis import Survey, is_count
from .call_lookup import look_calls_up
from .uses import assigned, field_of, walk

_REPLACEMENT = """\
{% set FOUND = namespace(last=-1) %}\
{% for ITEM in LIST[::-1] %}\
{% if TEST %}{% set FOUND.last = loop.revindex0 %}{% break %}{% endif %}{% endfor %}\
{% if FOUND.last >= loop.index %}{% endif %}"""
_COUNT = """\
{% set FOUND = namespace(n=0) %}\
{% for m in messages %}{% if m.role == ROLE %}{% set FOUND.n = FOUND.n + 1 %}{% endif %}{% endfor %}\
{{ FOUND.n }}"""
_CANNOT_FAIL = (nodes.And, nodes.Or, nodes.Not, nodes.Const, nodes.Compare)
_NEIGHBOURS = (("loop", "previtem"), ("loop", "nextitem"))


def rewrite(tree: nodes.Template, parser: jinja2.Environment) -> None:
    """Apply every rewrite to `tree`, in place."""
    _hoist_searches(tree, parser)
    _count_by_loop(tree, parser)
    look_calls_up(tree, parser)
    survey = Survey(tree)
    for loop in list(tree.find_all(nodes.For)):
        _end_finished_search(loop)
    for statement in tree.body:
        if isinstance(statement, nodes.For):
            _visit_messages(statement, survey)


def _count_by_loop(tree: nodes.Template, parser: jinja2.Environment) -> None:
    """Turn `messages|selectattr('role', 'equalto', ...)|list|length` into a loop, which can be resumed."""
    if "messages" in assigned(tree.body):
        return
    for number, statement in enumerate(list(tree.body)):
        for node in statement.find_all(nodes.Filter) if isinstance(statement, nodes.Assign) else ():
            match node:
                case nodes.Filter(
                    name="length",
                    node=nodes.Filter(
                        name="list",
                        node=nodes.Filter(
                            name="selectattr",
                            node=nodes.Name(name="messages"),
                            args=[
                                nodes.Const(value="role"),
                                nodes.Const(value="equalto" | "eq" | "=="),
                                nodes.Const() as role,
                            ],
                        ),
                    ),
                ):
                    *counting, result = _parsed(_COUNT, {"FOUND": f"count {number} {id(node)}"}, parser)
                    next(counting[1].find_all(nodes.Operand)).expr = role
                    node.name, node.node = "int", next(result.find_all(nodes.Getattr))
                    place = next(place for place, each in enumerate(tree.body) if each is statement)
                    tree.body[place:place] = counting


def _parsed(source: str, names: dict[str, str], parser: jinja2.Environment) -> list[nodes.Node]:
    """Parse statements, and rename their variables. No template can spell a name that has a space."""
    tree = parser.parse(source)
    for node in walk([tree]):
        if isinstance(node, nodes.Name | nodes.NSRef):
            node.name = names.get(node.name, node.name)
    return tree.body


def _visit_messages(loop: nodes.For, survey: Survey) -> None:
    """Turn `for i in range(messages|length)` into a loop over the messages, which can be resumed."""
    match loop.iter:
        case nodes.Call(
            node=nodes.Name(name="range"), args=[nodes.Filter(name="length", node=nodes.Name() as source)]
        ):
            looks_around = any(field_of(node) in _NEIGHBOURS for node in loop.find_all(nodes.Getattr))
            if survey.is_conversation(source) and not loop.test and not looks_around:
                index = nodes.Getattr(nodes.Name("loop", "load"), "index0", "load")
                loop.body.insert(0, nodes.Assign(loop.target, index))
                loop.target, loop.iter = nodes.Name("unused message", "store"), source


def _end_finished_search(loop: nodes.For) -> None:
    """Break out of a loop once a flag switches its body off: nothing is left to switch it on again."""
    match loop.body:
        case _ if loop.else_:
            return
        case [*counters, nodes.If(test=test, body=[])]:
            finished = test
        case [*counters, nodes.If(test=test, elif_=[], else_=[])]:
            while isinstance(test, nodes.And):
                test = test.left
            finished = nodes.Not(test)
        case _:
            return
    names = field_of(test.node if isinstance(test, nodes.Not) else test)
    only_counts = all(
        isinstance(node, nodes.Assign) and isinstance(node.target, nodes.Name) and is_count(node.node)
        for node in counters
    )
    if names and names[0] not in {"loop", *assigned([loop.target, *loop.body])} and only_counts:
        loop.body.append(nodes.If(finished, [nodes.Break()], [], []))


def _hoist_searches(tree: nodes.Template, parser: jinja2.Environment) -> None:
    body = []
    for number, statement in enumerate(tree.body):
        if isinstance(statement, nodes.For):
            branches: list[nodes.For | nodes.If] = [statement, *_branches(statement.body)]
            for count, branch in enumerate(branches):
                for place, node in enumerate(branch.body):
                    if _is_search(node, tree, statement):
                        *before, branch.body[place] = _replacement(node, f"{number}_{count}_{place}", parser)
                        body += before
        body.append(statement)
    tree.body = body


def _branches(body: list[nodes.Node]) -> list[nodes.If]:
    """Return the conditionals in which `loop` is still the outer loop."""
    found = [branch for node in body if isinstance(node, nodes.If) for branch in (node, *node.elif_)]
    return [*found, *(inner for branch in found for inner in _branches([*branch.body, *branch.else_]))]


def _is_search(node: nodes.Node, tree: nodes.Template, outer: nodes.For) -> bool:
    """Whether this is `for item in messages[loop.index:]`, and only sets a flag after a plain test."""
    match node:
        case nodes.For(
            target=nodes.Name(name=item),
            iter=nodes.Getitem(
                node=nodes.Name(name=source),
                arg=nodes.Slice(
                    start=nodes.Getattr(node=nodes.Name(name="loop"), attr="index"), stop=None, step=None
                ),
            ),
            body=[
                nodes.If(
                    body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const())], elif_=[], else_=[]
                ) as check
            ],
            else_=[],
            test=None,
        ):
            return _holds_messages(source, tree, outer) and _cannot_fail(check.test, item)
    return False


def _holds_messages(name: str, tree: nodes.Template, outer: nodes.For) -> bool:
    """Whether `name` can only be the messages or a slice of them, and the same throughout `outer`."""

    def stores(root: nodes.Node, stored: str) -> int:
        return sum(node.name == stored and node.ctx != "load" for node in root.find_all(nodes.Name))

    sources = [node.node for node in tree.find_all(nodes.Assign) if node.target == nodes.Name(name, "store")]
    sources = [
        s.node if isinstance(s, nodes.Getitem) and isinstance(s.arg, nodes.Slice) else s for s in sources
    ]
    return (
        not stores(outer, name)
        and not stores(tree, "messages")
        and sources == [nodes.Name("messages", "load")] * stores(tree, name)
        and outer.iter == nodes.Name(name, "load")
    )


def _cannot_fail(test: nodes.Node, item: str) -> bool:
    """Whether `test` reads nothing but the message `item`, and raises for no message."""
    message = nodes.Name(item, "load")
    match test:
        case nodes.Operand(op="in" | "notin"):
            return test.expr == message
        case nodes.Operand(op="eq" | "ne"):
            return _cannot_fail(test.expr, item)
        case nodes.Getattr():
            return test.node == message
    return isinstance(test, _CANNOT_FAIL) and all(_cannot_fail(n, item) for n in test.iter_child_nodes())


def _replacement(search: nodes.Node, label: str, parser: jinja2.Environment) -> list[nodes.Node]:
    """Return two statements for before the outer loop, and one for the search's place."""
    (check,) = search.find_all(nodes.If)
    item, source = [node.name for node in search.find_all(nodes.Name)][:2]
    statements = _parsed(_REPLACEMENT, {"FOUND": f"last match {label}", "ITEM": item, "LIST": source}, parser)
    hoisted, in_place = (node for node in walk(statements) if isinstance(node, nodes.If))
    hoisted.test, in_place.body = check.test, check.body
    return statements
