"""Put a request's messages in the order and the grouping that a template can show.

The unit of this work is a block, which is arranged without a look at the messages around it. It is either a
tool step (calls, and all that follows them up to the assistant's next turn), or a run of messages that are
joined into one. So a next turn arranges only its last blocks again.
"""

import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from ...call_ids import CallId
from ..ranges.body import LONGEST_ESCAPE, SHORTEST_RANGE
from ..resume.conversation import Message
from .habits import TemplateHabits

# A block's origin is its position among the request's messages times this, plus the calls before it.
POSITION = 1 << 32

_ONE_CALL_AND_RESULT = 2 * POSITION + 1
_NO_RESULT = "[This call has no result.]"
_SILENCE: Message = {"role": "assistant", "content": ""}


class MessageArranger:
    """Arranges messages for one template. It never modifies those that it is given."""

    def __init__(self, habits: TemplateHabits) -> None:
        self._habits = habits
        self._joins = {"system": habits.demotes_system, "user": habits.joins_users}
        # The most calls with which a step needs no change, if it has only their results, in their order.
        changes_all = habits.call_id or habits.parts_text_from_calls
        self._most_calls = 0 if changes_all else 1 if habits.takes_one_call else sys.maxsize

    def arranged(self, messages: Sequence[Message], origin: int) -> tuple[list[Message], list[int]]:
        """Arrange whole blocks, of which the first has this `origin`.

        Returns:
            The messages, and the origin of each one's block, followed by that of the next block.
        """
        result: list[Message] = []
        origins: list[int] = []
        stops = [index for index, each in enumerate(messages) if each["role"] == "assistant" and index]
        start, count, most_calls = 0, len(messages), self._most_calls
        for stop in [*stops, count] if messages else ():
            calls, last = messages[start].get("tool_calls"), messages[stop - 1]
            if calls and stop - start == 2 and most_calls and len(calls) == 1 and last["role"] == "tool":
                result += messages[start:stop]  # most of an agent's turns are like this
                origins += (origin, origin)
                start, origin = stop, origin + _ONE_CALL_AND_RESULT
                continue
            if stop < count and last.get("tool_calls") and messages[stop].get("tool_calls"):
                continue  # more calls come before any result
            turn = messages[start:stop]
            if calls:
                ids = [call["id"] for message in turn for call in message.get("tool_calls") or ()]
                if len(ids) > most_calls or ids != [message.get("tool_call_id") for message in turn[1:]]:
                    turn = self._steps(turn, origin % POSITION)
                origins += [origin] * len(turn)
                origin += len(ids)
            else:
                turn, starts = self._joined(turn, opens_conversation=origin < POSITION)
                origins += [origin + index * POSITION for index in starts]
            result += turn
            start, origin = stop, origin + (stop - start) * POSITION
        origins.append(origin)
        return result, origins

    def _joined(
        self, messages: Sequence[Message], *, opens_conversation: bool = False, in_step: bool = False
    ) -> tuple[list[Message], list[int]]:
        """Demote and join messages for a template that is strict about them, and say where each starts."""
        habits, last_role = self._habits, None
        result: list[Message] = []
        starts: list[int] = []
        runs: dict[int, list[Message]] = {}
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "developer" and habits.renames_developer:
                message, role = {**message, "role": "system"}, "system"
            joins = role == last_role and self._joins.get(role)
            if role == "system" and habits.demotes_system and not joins and (index or not opens_conversation):
                if in_step and last_role == "tool" and habits.question_drops_reasoning:
                    role, joins = "tool", True  # as a user's message, it would end the tool loop
                else:
                    message, role = {**message, "role": "user"}, "user"
                    joins = last_role == "user" and habits.joins_users
            if joins:
                runs.setdefault(len(result) - 1, [result[-1]]).append(message)
            else:
                result.append(message)
                starts.append(index)
                last_role = role
        for place, run in runs.items():
            result[place] = _one_message(run)
        return result, starts

    def _steps(self, turn: Sequence[Message], calls_before: int) -> list[Message]:
        """Arrange a run of messages with calls, and what follows. They are one if their results mingle."""
        heads = [message for message in turn if message["role"] == "assistant"]
        rest = turn[len(heads) :]
        earlier = {call["id"] for head in heads[:-1] for call in head["tool_calls"]}
        earlier -= {call["id"] for call in heads[-1]["tool_calls"]}
        if any(message.get("tool_call_id") in earlier for message in rest):
            heads = [_with_all_calls(heads)]
        steps: list[Message] = []
        for place, head in enumerate(heads, 1):
            steps += self._step(head, rest if place == len(heads) else [], calls_before)
            calls_before += len(head["tool_calls"])
        return steps

    def _step(self, head: Message, rest: Sequence[Message], calls_before: int) -> list[Message]:
        habits, calls = self._habits, head["tool_calls"]
        results = [message for message in rest if message["role"] == "tool"]
        places = _places(calls, results)
        if habits.call_id:
            calls, results = _with_own_ids(calls, results, places, habits.call_id, calls_before)
            head = {**head, "tool_calls": calls}
        step = [head]
        if habits.parts_text_from_calls and not is_blank(head.get("content")):
            calling = {"role": "assistant", "tool_calls": calls}
            step = [{key: value for key, value in head.items() if key != "tool_calls"}, calling]
        elif habits.parts_text_from_calls:
            step = [{**head, "content": None}]
        ordered = results
        if len(calls) > 1 and habits.takes_one_call:
            step[-1:], ordered = _one_by_one(step[-1], _by_call(calls, results, places)), []
        elif len(calls) > 1 and habits.needs_order and None not in places and places != [*range(len(places))]:
            ordered = _in_order(calls, _by_call(calls, results, places), fills_gaps=habits.ignores_ids)
        if ordered is results and not habits.needs_results_first:
            renamed = iter(results)
            rest = [next(renamed) if message["role"] == "tool" else message for message in rest]
        else:
            rest = [*ordered, *(message for message in rest if message["role"] != "tool")]
        if len(rest) == len(results) == len(ordered):
            return step + rest
        step[-1:] = self._joined([step[-1], *rest], in_step=True)[0]
        if habits.needs_answer and "user" in (roles := [message["role"] for message in step]):
            step.insert(roles.index("user"), _SILENCE)
        return step


def _with_all_calls(heads: list[Message]) -> Message:
    """Join messages with calls. Each one's reasoning goes before its first call."""
    segments: list[str] = []
    for head in heads:
        given = head.get("reasoning_content") or []
        own = given if isinstance(given, str) else "\n".join(filter(None, given))
        segments += [own, *[""] * (len(head["tool_calls"]) - 1)]
    joined = _one_message(heads) | {"tool_calls": [call for head in heads for call in head["tool_calls"]]}
    return joined | {"reasoning_content": [*segments, ""]} if any(segments) else joined


def _places(calls: list[dict[str, Any]], results: list[Message]) -> list[int | None]:
    """Return the place of each result's call, if it has one. Calls that share an id are answered in order."""
    waiting: dict[str | None, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        waiting[call["id"]].append(place)
    queues = [waiting[result.get("tool_call_id")] for result in results]
    return [queue.popleft() if len(queue) > 1 else queue[0] if queue else None for queue in queues]


def _by_call(calls: list[Any], results: list[Message], places: list[int | None]) -> list[list[Message]]:
    """Return the results of each call. One that names none of them is taken by its own place."""
    answers: list[list[Message]] = [[] for _ in calls]
    for index, (result, place) in enumerate(zip(results, places, strict=True)):
        answers[min(index, len(calls) - 1) if place is None else place].append(result)
    return answers


def _in_order(calls: list[Any], answers: list[list[Message]], *, fills_gaps: bool) -> list[Message]:
    """List the results by their calls. With `fills_gaps`, a note keeps the later ones in their places."""
    while not answers[-1]:
        answers.pop()
    for call, results in zip(calls, answers, strict=False):
        if fills_gaps and not results:
            results.append({"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"]})
    return [*itertools.chain.from_iterable(answers)]


def _with_own_ids(
    calls: list[Any], results: list[Message], places: list[int | None], own_id: CallId, calls_before: int
) -> tuple[list[Any], list[Message]]:
    """Return calls and their results with the ids that the model needs."""
    ids = [own_id(call["id"], call["function"]["name"], n) for n, call in enumerate(calls, calls_before)]
    renamed = [
        {**result, "tool_call_id": own_id(result["tool_call_id"], None, 0) if place is None else ids[place]}
        for result, place in zip(results, places, strict=True)
    ]
    return [{**call, "id": new} for call, new in zip(calls, ids, strict=True)], renamed


def _one_by_one(head: Message, answers: list[list[Message]]) -> list[Message]:
    """Give each call a message of its own, with the reasoning that led to it, and then its results."""
    reasoning, last = head.get("reasoning_content") or [], len(answers) - 1
    segments = [reasoning] if isinstance(reasoning, str) else reasoning
    messages: list[Message] = []
    for place, (call, results) in enumerate(zip(head["tool_calls"], answers, strict=True)):
        message = {**({"role": "assistant"} if place else head), "tool_calls": [call]}
        if segments:
            own = segments[place : None if place == last else place + 1]
            message["reasoning_content"] = "\n".join(filter(None, own))
        messages += (message, *results)
    return messages


def is_blank(text: Any) -> bool:
    """Tell whether a text is empty or a little white space. A longer one may come as a placeholder."""
    return not text or (type(text) is str and len(text) < SHORTEST_RANGE // LONGEST_ESCAPE and text.isspace())


def _one_message(run: list[Message]) -> Message:
    """Join messages: strings by a blank line, and from the first list on as parts."""
    contents = [content for message in run if (content := message.get("content"))]
    texts = list(itertools.takewhile(lambda content: type(content) is str, contents))
    if len(texts) == len(contents):
        return {**run[0], "content": "\n\n".join(texts)}
    contents[: len(texts)] = ["\n\n".join(texts)] if texts else []
    return {**run[0], "content": [part for content in contents for part in content_parts(content)]}


def content_parts(content: Any) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if type(content) is str else content
