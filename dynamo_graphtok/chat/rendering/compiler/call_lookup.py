"""Replace a template's search for the call that a result answers by a lookup.

For each tool's result, Muse's and Inkling's templates walk every call of every message, to find the name of
the last call with its id. That takes quadratic time. The loops stay as they are, but visit only such calls.
"""

from collections.abc import Iterator
from typing import Any

import jinja2
from jinja2 import nodes

from ..ranges.body import MARK
from ..resume.conversation import Message, Messages
from .uses import field_of, mentioned

FILTER = "graphtok_calling"


def look_calls_up(tree: nodes.Template, parser: jinja2.Environment) -> None:
    """Rewrite every such search in `tree`, in place."""
    for loop in tree.find_all(nodes.For):
        if key := _wanted_id(loop, parser):
            loop.iter = nodes.Filter(loop.iter, FILTER, [key], [], None, None)


def _conditions(test: nodes.Node) -> Iterator[nodes.Node]:
    if isinstance(test, nodes.And):
        yield from (*_conditions(test.left), *_conditions(test.right))
    else:
        yield test


def _nested(loop: nodes.Node) -> tuple[str, list[nodes.Node], nodes.Node] | None:
    """Take apart `for NAME in ...: if CONDITIONS: STATEMENT`."""
    match loop:
        case nodes.For(
            target=nodes.Name(name=name),
            body=[nodes.If(body=[statement], elif_=[], else_=[]) as check],
            else_=[],
            test=None,
        ):
            return name, list(_conditions(check.test)), statement
    return None


def _wanted_id(loop: nodes.For, parser: jinja2.Environment) -> nodes.Expr | None:
    """Return the expression for the id, if this loop does nothing but store the name of each call with it."""

    def expressions(*sources: str) -> list[nodes.Node]:
        return [next(parser.parse(f"{{{{ {each} }}}}").find_all(nodes.Expr)) for each in sources]

    if not ((outer := _nested(loop)) and (inner := _nested(outer[2]))):
        return None
    (message, of_message, inner_loop), (call, of_call, statement) = outer, inner
    if not (message.isidentifier() and call.isidentifier() and isinstance(inner_loop, nodes.For)):
        return None
    calls = expressions(f"{message}.tool_calls", f"{message}['tool_calls']", f"{message}.get('tool_calls')")
    call_id, name = expressions(f"{call}.id", f"{call}.function.name")
    match statement, [each for each in of_call if isinstance(each, nodes.Compare) and each.expr == call_id]:
        case nodes.Assign(target=nodes.NSRef(name=space), node=stored), [
            nodes.Compare(ops=[nodes.Operand(op="eq", expr=key)]) as comparison
        ]:
            allowed = [
                comparison,
                nodes.Not(nodes.Test(key, "none", [], [], None, None)),
                *expressions(f"{call}.id is defined", f"{call}.function.name is defined"),
            ]
            is_search = (
                inner_loop.iter in calls
                and stored == name
                and all(
                    each in [*calls, *expressions(f"{message}.role == 'assistant'")] for each in of_message
                )
                and all(each in allowed for each in of_call)
                and (isinstance(key, nodes.Name) or field_of(key))
                and not mentioned([key]) & {message, call, space, "loop"}
            )
            return key if is_search else None
    return None


def calling(messages: Any, call_id: Any) -> Any:
    """Return the last message of each role that makes this call, with no other call. In doubt, return all."""
    if type(messages) is not Messages or messages.sliced or type(call_id) is not str or MARK in call_id:
        return messages
    conversation = messages.conversation
    messages.note(messages.stop)  # a later message may use the id again
    if conversation.calls is None:
        conversation.calls = _by_id(messages)
    return [*conversation.calls.get(call_id, {}).values()] if conversation.calls else messages


def _by_id(messages: Messages) -> dict[str, dict[str, Message]]:
    """Index the calls by id and role. Return nothing if the template's own search might fail on one."""
    found: dict[str, dict[str, Message]] = {"": {}}
    for message in messages:
        role, calls = message.get("role"), message.get("tool_calls") or []
        if type(role) is not str or type(calls) is not list or "get" in message:
            return {}
        for call in calls:
            match call:
                case {"id": str(call_id), "function": {"name": str()}} if MARK not in call_id:
                    by_role = found.setdefault(call_id, {})
                    by_role.pop(role, None)
                    by_role[role] = {"role": role, "tool_calls": [call]}
                case _:
                    return {}
    return found
