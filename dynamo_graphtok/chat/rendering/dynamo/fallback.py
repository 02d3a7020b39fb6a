"""Render in transformers' dialect whatever Dynamo's does not reproduce, so that no request needs stock."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from ...outcomes import HandOver
from ..compiler.template import NOTHING, Template, TemplateOutput
from ..ranges.body import Body
from ..resume.conversation import Conversation, Messages
from ..tools import Tools
from ..transformers import TRANSFORMERS


class TemplateWithFallback:
    """A template in both dialects. The second builds every string, and resumes nothing.

    Raises:
        HandOver: Neither dialect compiles the template.
    """

    def __init__(self, source: str) -> None:
        self._fallback = functools.cache(lambda: Template(source, TRANSFORMERS))
        self._first: Template | None = None
        try:
            self._first = Template(source)
        except HandOver:
            self._fallback()

    def render(
        self,
        variables: Mapping[str, Any],
        body: Body | None = None,
        tools: Tools | None = None,
        earlier: TemplateOutput = NOTHING,
    ) -> TemplateOutput:
        """Run the template as `Template.render` does."""
        if self._first:
            with contextlib.suppress(HandOver):
                return self._first.render(variables, body, tools, earlier)
        messages = list(variables["messages"])
        whole = Conversation(lambda start, stop: [], 0, body.resolve(messages) if body else messages, 0)
        output = self._fallback().render({**variables, "messages": Messages(whole)})
        return TemplateOutput(output.sections, {})
