"""Shape a request's messages for a template, as stock Dynamo does, except where that would lose some."""

import bisect
import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import msgspec

from ...outcomes import HandOver
from ..ranges.body import MARK, Body
from ..resume.conversation import MEDIA, Conversation, Message
from .builtins import parse_json
from .habits import ROLES, TemplateHabits

_ASSISTANT_FIELDS = frozenset({"role", "content", "name", "reasoning_content", "refusal", "tool_calls"})
_MEDIA_IDS = frozenset(map(id, MEDIA))
_LOOKBACK = 2  # a resumed loop reads this many old messages in any case, and one slice costs less than three
_ABSENT: Message = {}
_EMPTY: Message = {"content": ""}


class MessageNormalizer:
    """Converts messages for one template. It never modifies those that it is given."""

    def __init__(self, habits: TemplateHabits) -> None:
        self._habits = habits
        self._joins = {"system": habits.demotes_system, "user": habits.joins_users}
        # The roles whose messages need no change if their content is a string.
        self._plain_roles = set() if habits.text_parts else set(ROLES) - {"assistant"}
        if habits.renames_developer:
            self._plain_roles.discard("developer")

    def conversation(
        self, messages: Sequence[Message], body: Body | None, shared: int, earlier: Sequence[int]
    ) -> tuple[Conversation, Sequence[int]]:
        """Convert the new messages now, and the first `shared` when the template reads them.

        Returns:
            The conversation, and its origins: where each of its messages starts among the request's, and then
            the number of those. `earlier` is the origins of the last turn.
        """
        count = len(messages)
        shared = min(shared, count, earlier[-1])
        if not any(self._joins.values()):

            def load(start: int, stop: int) -> list[Message]:
                return self._converted(messages[start:stop], body)

            skipped = max(shared - _LOOKBACK, 0)
            return Conversation(load, skipped, load(skipped, count), shared), range(count + 1)

        # At least the last shared message is converted again, because the next one may be joined to it.
        kept = max(bisect.bisect_left(earlier, shared) - _LOOKBACK, 0)
        origins = array("I", earlier[:kept])

        def load_joined(start: int, stop: int) -> list[Message]:
            first = origins[start]
            return self._converted(self._joined(messages[first : origins[stop]], first, []), body)

        starts: list[int] = []
        rest = self._converted(self._joined(messages[earlier[kept] : count], earlier[kept], starts), body)
        origins.extend([*starts, count])
        same = kept
        while same + 1 < min(len(origins), len(earlier)) and origins[same + 1] == earlier[same + 1] <= shared:
            same += 1
        return Conversation(load_joined, kept, rest, same), origins

    def _joined(self, messages: Sequence[Message], first: int, starts: list[int]) -> list[Message]:
        """Demote and join messages for a template that is strict about their order.

        `first` is the position of `messages[0]`, and `starts` receives that of each result.
        """
        result: list[Message] = []
        runs: dict[int, list[Message]] = {}
        last_role, joins, demotes = None, self._joins, self._habits.demotes_system
        for index, message in enumerate(messages, first):
            role = message["role"]
            if role == "developer" and self._habits.renames_developer:
                message, role = {**message, "role": "system"}, "system"
            if role == "system" and demotes and index and last_role != "system":
                message, role = {**message, "role": "user"}, "user"
            if role == last_role and joins.get(role):
                runs.setdefault(len(result) - 1, [result[-1]]).append(message)
            else:
                result.append(message)
                starts.append(index)
                last_role = role
        for place, run in runs.items():
            result[place] = _one_message(run)
        return result

    def _converted(self, messages: Sequence[Message], body: Body | None) -> list[Message]:
        plain, assistant, other = self._plain_roles, self._assistant, self._other
        return [
            assistant(message, body)
            if (role := message["role"]) == "assistant"
            else message
            if role in plain and type(message.get("content")) is str
            else other(message)
            for message in messages
        ]

    def _other(self, message: Message) -> Message:
        if message["role"] not in ROLES:
            raise HandOver("message_field")
        if message["role"] == "developer" and self._habits.renames_developer:
            message = {**message, "role": "system"}
        content = message.get("content")
        return {**message, "content": self._content("" if content is None else content, message["role"])}

    def _content(self, content: Any, role: str) -> Any:
        if type(content) is not list:
            return _as_parts(content) if self._habits.text_parts else content
        if others := [part for part in content if part["type"] != "text"]:
            if not (self._habits.takes_media and _MEDIA_IDS.issuperset(map(id, others))):
                raise HandOver("media")
            return content
        if not content:
            return "" if role in self._habits.needs_text else content
        return content if self._habits.text_parts else "\n".join([part["text"] for part in content])

    def _assistant(self, message: Message, body: Body | None) -> Message:
        habits = self._habits
        if not _ASSISTANT_FIELDS.issuperset(message):
            raise HandOver("message_field")
        message = message.copy()
        content = message.get("content")
        if content is None:
            message.pop("content", None)
        elif type(content) is not str or habits.text_parts:
            content = message["content"] = self._content(content, "assistant")
        if calls := message.get("tool_calls"):
            for call in calls:  # as a rule, a template that takes JSON text gets the calls as they are
                given = call["function"].get("arguments") if "function" in call else None
                if not (habits.raw_arguments and type(given) is str and given and not given.isspace()):
                    message["tool_calls"] = [self._call(each, body) for each in calls]
                    break
        elif "tool_calls" in message:
            del message["tool_calls"]
        if (reasoning := message.get("reasoning_content")) is not None:
            if not habits.inlines_reasoning:
                if habits.joins_reasoning and type(reasoning) is list:
                    message["reasoning_content"] = "\n".join(filter(None, reasoning))
            elif content or not (calls and habits.text_hides_calls):
                message = _with_inline_reasoning(message, reasoning)
                content = message.get("content")
        if calls and not content:
            if (_ABSENT if content is None else _EMPTY) not in habits.no_content:
                message.pop("content", None)
                message |= habits.no_content[0]
        elif content is None and habits.needs_content:
            message["content"] = ""
        return message

    def with_calls_converted(self, message: Message, body: Body | None) -> Message:
        """Return a message with its calls' arguments in the form that the template takes."""
        calls = message.get("tool_calls")
        return {**message, "tool_calls": [self._call(call, body) for call in calls]} if calls else message

    def _call(self, call: dict[str, Any], body: Body | None) -> dict[str, Any]:
        """Return a call with its arguments in the form that the template takes."""
        if "function" not in call:
            raise HandOver("message_field")
        function, raw = call["function"].copy(), self._habits.raw_arguments
        given = function.get("arguments")
        if not given or (type(given) is str and given.isspace()):
            function["arguments"] = "{}" if raw else {}
        elif raw and type(given) is not str:
            function["arguments"] = msgspec.json.encode(body.resolve(given) if body else given).decode()
        elif not raw and type(given) is str:
            try:  # noqa: SIM105 (`suppress` costs more than the parse)
                function["arguments"] = parse_json(body.resolve(given) if body and MARK in given else given)
            except (ValueError, RecursionError):
                pass
        return {**call, "function": function}


def _one_message(run: list[Message]) -> Message:
    """Join messages of one role: strings by a blank line, and from the first list on as parts."""
    contents = [content for message in run if (content := message.get("content"))]
    texts = list(itertools.takewhile(lambda content: type(content) is str, contents))
    if len(texts) == len(contents):
        return {**run[0], "content": "\n\n".join(texts)}
    contents[: len(texts)] = ["\n\n".join(texts)] if texts else []
    return {**run[0], "content": [part for content in contents for part in _as_parts(content)]}


def _as_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if type(content) is str else content


def _with_inline_reasoning(message: Message, reasoning: str | list[str]) -> Message:
    segments = [reasoning] if isinstance(reasoning, str) else reasoning
    if not (thoughts := "".join(f"<think>{segment}</think>" for segment in segments if segment)):
        return message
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
