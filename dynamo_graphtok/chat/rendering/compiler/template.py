"""A chat template, compiled to a Python function. Jinja2 parses it, and a dialect gives it its meaning.

MiniJinja's Python binding would not do for Dynamo's dialect. It shows templates the methods of Python's
dicts, so that `schema['items']` is always true, it prints values differently, and it cannot resume a loop.
"""

import contextlib
import itertools
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes

from dynamo_graphtok.tokenizer.spans import Section

from ...outcomes import HandOver, Refusal
from ..dynamo import builtins, operators
from ..patience import PATIENCE, Interrupted
from ..ranges.body import CURRENT, Body
from ..resume.derived import Forgotten
from ..resume.fingerprints import FAILED
from ..resume.loops import Loop, LoopTrace, Run, Search
from ..resume.tools_memo import ToolsMemo
from ..tools import Tools
from .expressions import Scope
from .rewrites import rewrite
from .statements import Compiler

_PARSER = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
_UNCOMMON_ESCAPE = re.compile(r"""(?<!\\)(?:\\\\)*\\(?![\\'"bfnrt]|u(?![dD][89a-fA-F]))""")
_GENERATION = re.compile(r"(\{%[-+]?)\s*(?:end)?generation\s*([-+]?%\})")
_numbers = itertools.count()


class TemplateDialect(NamedTuple):
    """The meaning that one template engine gives to Jinja."""

    parse: Callable[[str], nodes.Template]
    scope: type[Scope]
    runtime: Mapping[str, Any]  # the names that compiled code uses
    functions: Mapping[str, Any]  # those that templates may call


def _parse_as_dynamo(source: str) -> nodes.Template:
    strings = (value for _, kind, value in _PARSER.lex(source) if kind == "string")
    if any(map(_UNCOMMON_ESCAPE.search, strings)):  # MiniJinja reads these differently
        operators.unsupported("an uncommon escape")
    # These tags only mark the model's text for training. A block that does nothing keeps their white space.
    return _PARSER.parse(_GENERATION.sub(r"\1 if false %}{% endif \2", source))


DYNAMO = TemplateDialect(
    _parse_as_dynamo,
    Scope,
    {
        **vars(operators),
        **vars(builtins),
        "pairs": builtins.FILTERS["items"],
        **{f"filter_{name}": function for name, function in builtins.FILTERS.items()},
        **{f"method_{name}": function for name, function in builtins.STRING_METHODS.items()},
    },
    builtins.FUNCTIONS,
)


class TemplateOutput(NamedTuple):
    """A prompt's plan, and what its loops left for the next turn."""

    sections: Sequence[Section]
    traces: Mapping[int, LoopTrace]

    @property
    def nbytes(self) -> int:
        """The memory that it holds."""
        own = sum([section.nbytes for section in self.sections])
        containers = sys.getsizeof(self.sections) + sys.getsizeof(self.traces)
        return own + containers + sum([trace.nbytes for trace in self.traces.values()])


NOTHING = TemplateOutput((), {})


class Template:
    """Compiles a template's source. Raises `HandOver` if it cannot."""

    def __init__(self, source: str, dialect: TemplateDialect = DYNAMO) -> None:
        names = {**dialect.runtime, "Loop": Loop, "ToolsMemo": ToolsMemo, "Search": Search, "FAILED": FAILED}
        names |= {"PATIENCE": PATIENCE, "monotonic": time.monotonic}
        try:
            tree = dialect.parse(source)
            rewrite(tree, _PARSER)
            exec(Compiler(tree, dialect.scope).source, names)
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            operators.unsupported(f"syntax that cannot be compiled ({error})")
        self._render, self._functions = names["render"], dialect.functions
        self.number = next(_numbers)  # unique in the process

    def render(
        self,
        variables: Mapping[str, Any],
        body: Body | None = None,
        tools: Tools | None = None,
        earlier: TemplateOutput = NOTHING,
    ) -> TemplateOutput:
        """Run the template. `earlier` must come from this template. Raises `HandOver` or `Refusal`."""
        # Derived lists are given up in two steps: first what was kept of them, and then altogether.
        for reused in (NOTHING,) if earlier is NOTHING else (earlier, NOTHING):
            with contextlib.suppress(Forgotten):
                return self._run(variables, body, Run(self.number, body, tools, *reused, True))
        return self._run(variables, body, Run(self.number, body, tools, *NOTHING, False))

    def _run(self, variables: Mapping[str, Any], body: Body | None, run: Run) -> TemplateOutput:
        if body and run.tools:
            body.shared = run.tools.texts
        outside = CURRENT.set(body)
        try:
            self._render({**self._functions, **variables}, run)
            run.plan.end_section()
            return TemplateOutput(run.plan.sections, run.traces)
        except (HandOver, Refusal, Forgotten, Interrupted):
            raise
        except Exception as error:  # Python has no meaning for what the template did; the engine may
            raise HandOver(
                "template", f"the chat template raises {type(error).__name__} in Python"
            ) from error
        finally:
            CURRENT.reset(outside)
