"""End a prompt inside its last message, so that the model goes on from there.

As in transformers, a tag is appended to that message's text, and the prompt is cut where the tag appears.
"""

import bisect
from typing import Any

from dynamo_graphtok.tokenizer.spans import LITERAL_END

from ..outcomes import Refusal
from .compiler.template import TemplateOutput
from .ranges.plan import PlanWriter

TAG = "CONTINUE_FINAL_MESSAGE_TAG "


def tagged(content: Any) -> Any:
    """Return a text, or a list of parts, with the tag after its last text."""
    if isinstance(content, str):
        return content + TAG
    for place in reversed(range(len(content) if isinstance(content, list | tuple) else 0)):
        if isinstance(part := content[place], dict) and isinstance(part.get("text"), str):
            return [*content[:place], {**part, "text": part["text"] + TAG}, *content[place + 1 :]]
    raise Refusal(400, "The final message cannot be continued, because it has no text.")


def cut_at_tag(output: TemplateOutput) -> TemplateOutput:
    """Return the plan up to the tag. The text before the tag must be literal, and not a range of the body."""
    for number, section in reversed([*enumerate(output.sections)]):
        if (end := section.literals.rfind(TAG.rstrip().encode())) < 0:
            continue
        start, _, size, _ = section.row_before(bisect.bisect_right(section.column(LITERAL_END), end))
        text = section.literals[start:end]
        if not section.literals.startswith(TAG.encode(), end):  # the template trims the message
            text = text.decode(errors="surrogateescape").rstrip().encode(errors="surrogateescape")
        plan = PlanWriter(None)
        plan.copy(output.sections[: number + 1], size + len(text))
        plan.end_section()
        traces = {loop: trace for loop, trace in output.traces.items() if trace.first_section <= number}
        return output._replace(sections=plan.sections, traces=traces)
    raise Refusal(400, "The final message cannot be continued, because the chat template leaves it out.")
