"""Shape a request's messages so that a template shows all that the client sent and the model wrote."""

import bisect
from array import array
from collections.abc import Sequence
from typing import Any

from msgspec import json

from ...outcomes import HandOver
from ..continuation import tagged
from ..ranges.body import MARK, Body
from ..resume.conversation import MEDIA_IDS, Conversation, Message
from .arranger import POSITION, MessageArranger, content_parts, is_blank
from .builtins import parse_json
from .habits import TemplateHabits

_LOOKBACK = 2  # a resumed loop reads this many old messages in any case, and one slice costs less than three
_encode = json.Encoder().encode
_ABSENT: Message = {}
_EMPTY: Message = {"content": ""}


class MessageNormalizer:
    """Converts messages for one template. It never modifies those that it is given."""

    def __init__(self, habits: TemplateHabits) -> None:
        self._habits = habits
        self.arranger = MessageArranger(habits)

    def conversation(
        self,
        messages: Sequence[Message],
        body: Body | None,
        shared: int,
        earlier: Sequence[int],
        *,
        tags_last: bool = False,
    ) -> tuple[Conversation, Sequence[int]]:
        """Convert the new messages now, and the first `shared` when the template reads them.

        `earlier` is the origins of the last turn. With `tags_last`, the last message is to be continued.

        Returns:
            The conversation, and the origins of its blocks (see `arranger`) for the next turn.
        """
        count, arranged = len(messages), self.arranger.arranged
        shared = min(shared, count - tags_last, earlier[-1] // POSITION)
        # At least the last shared block is converted again, because the next message may belong to it.
        kept = bisect.bisect_left(earlier, shared * POSITION)
        kept = bisect.bisect_left(earlier, earlier[max(kept - _LOOKBACK, 0)])
        rest, new_origins = arranged(messages[earlier[kept] // POSITION : count], earlier[kept])
        origins = array("Q", earlier[:kept]) + array("Q", new_origins)
        same = kept
        for place in range(kept + 1, min(len(origins), len(earlier))):
            if origins[place] != earlier[place] or origins[place] // POSITION > shared:
                break
            if origins[place] != origins[place - 1]:
                same = place
        last_read: dict[tuple[int, int], list[Message]] = {}  # a search reads a block's messages one by one

        def load(start: int, stop: int) -> list[Message]:
            span = origin, end = origins[start], origins[bisect.bisect_right(origins, origins[stop - 1])]
            if span not in last_read:
                last_read.clear()
                last_read[span] = arranged(messages[origin // POSITION : end // POSITION], origin)[0]
            first = bisect.bisect_left(origins, origin)
            return self._converted(last_read[span][start - first : stop - first], body)

        reusable = origins
        if tags_last:
            rest[-1] = {**rest[-1], "content": tagged(_literal(rest[-1].get("content") or "", body))}
            reusable = origins[: bisect.bisect_left(origins, origins[-2]) + 1]
        return Conversation(load, kept, self._converted(rest, body), same), reusable

    def _converted(self, messages: Sequence[Message], body: Body | None) -> list[Message]:
        plain, assistant = None if self._habits.text_parts else str, self._assistant
        return [
            assistant(message, body)
            if (role := message["role"]) == "assistant"
            else message
            if type(content := message.get("content")) is plain
            else {**message, "content": self._content("" if content is None else content, role)}
            for message in messages
        ]

    def _content(self, content: Any, role: str) -> Any:
        if type(content) is not list:
            return content_parts(content) if self._habits.text_parts else content
        if others := [part for part in content if part["type"] != "text"]:
            if not (self._habits.takes_media and MEDIA_IDS.issuperset(map(id, others))):
                raise HandOver("template", "the chat template writes no marker for media")
            return content
        if not content:
            return "" if role in self._habits.needs_text else content
        return content if self._habits.text_parts else "\n".join([part["text"] for part in content])

    def _assistant(self, message: Message, body: Body | None) -> Message:
        habits = self._habits
        message = message.copy()
        content = message.get("content")
        if content is None:
            message.pop("content", None)
        elif type(content) is not str or habits.text_parts:
            content = message["content"] = self._content(content, "assistant")
        if calls := message.get("tool_calls"):
            for call in calls:  # as a rule, a template that takes JSON text gets the calls as they are
                given = call["function"].get("arguments")
                if not (habits.raw_arguments and type(given) is str and given and not given.isspace()):
                    message["tool_calls"] = [self._call(each, body) for each in calls]
                    break
        elif "tool_calls" in message:
            del message["tool_calls"]
        if (reasoning := message.get("reasoning_content")) is not None:
            if habits.reasoning_field != "reasoning_content":
                message = self._with_reasoning(message, reasoning)
                content = message.get("content")
            elif habits.joins_reasoning and type(reasoning) is list:
                message["reasoning_content"] = "\n".join(filter(None, reasoning))
        if calls and not content:
            if (_ABSENT if content is None else _EMPTY) not in habits.no_content:
                message.pop("content", None)
                message |= habits.no_content[0]
        elif not content and habits.needs_words and not reasoning:
            message["content"] = self._content(" ", "assistant")
        elif content is None and habits.needs_content:
            message["content"] = ""
        return message

    def _with_reasoning(self, message: Message, reasoning: str | list[str]) -> Message:
        """Move the reasoning to where a template reads it that does not know `reasoning_content`."""
        habits, content, has_calls = self._habits, message.get("content"), "tool_calls" in message
        segments = [*filter(None, [reasoning] if isinstance(reasoning, str) else reasoning)]
        if not segments or (habits.reasoning_field is None and has_calls and habits.text_hides_calls):
            return message
        if habits.reasoning_field is None:
            return _with_inline_reasoning(message, segments)
        del message["reasoning_content"]
        if has_calls and content and habits.text_excludes_reasoning:
            segments += [] if is_blank(message.pop("content")) else [content]
        if habits.reasoning_field == "content":
            thought = {"type": "thinking", "thinking": "\n".join(segments)}
            return message | {"content": [thought, *content_parts(content or [])]}
        return message | {habits.reasoning_field: "\n".join(segments)}

    def with_calls_converted(self, message: Message, body: Body | None) -> Message:
        """Return a message with its calls' arguments in the form that the template takes."""
        calls = message.get("tool_calls")
        return {**message, "tool_calls": [self._call(call, body) for call in calls]} if calls else message

    def _call(self, call: dict[str, Any], body: Body | None) -> dict[str, Any]:
        """Return a call with its arguments in the form that the template takes."""
        function, raw = call["function"], self._habits.raw_arguments
        if type(given := function.get("arguments")) is dict:
            if not raw:
                return call
            given = json.format(_encode(given), indent=0).decode()  # spaced as models write it
        elif is_blank(given):
            given = "{}" if raw else {}
        elif not raw:
            try:
                parsed = parse_json(body.resolve(given) if body and MARK in given else given)
            except (ValueError, RecursionError):
                parsed = None
            if type(parsed) is dict:
                given = parsed
            elif not self._habits.shows_any_arguments:
                given = {"input": given}
        return {**call, "function": {**function, "arguments": given}}


def _literal(value: Any, body: Body | None) -> Any:
    """Return a value with no placeholders. A list's media stay the very same objects."""
    if type(value) is list:
        return [part if id(part) in MEDIA_IDS else _literal(part, body) for part in value]
    return body.resolve(value) if body else value


def _with_inline_reasoning(message: Message, segments: list[str]) -> Message:
    thoughts = "".join(f"<think>{segment}</think>" for segment in segments)
    content = message.get("content", "")
    parts = type(content) is list
    changed = {
        **message,
        "content": [{"type": "text", "text": thoughts}, *content] if parts else thoughts + content,
    }
    # Dynamo's map fills the gap that a removed key leaves with its last key.
    keys = list(changed)
    keys[keys.index("reasoning_content")] = keys[-1]
    return {key: changed[key] for key in keys[:-1]}
