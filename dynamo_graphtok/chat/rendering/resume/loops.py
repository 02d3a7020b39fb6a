"""Let a template reuse what it did on the conversation's last turn.

A template is a pure function of its inputs. So the first iterations of a loop write what they wrote last time
if they read the same things: the variables that the loop's body names, which are compared, and the messages,
of which the conversation notes the furthest that was read. Nothing is assumed about the template.

Some variables are pivots, only ever compared with the loop's index. Qwen3's template drops old reasoning
after a new question by moving one. The iterations before both its old and its new value are not affected.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from dynamo_graphtok.tokenizer.spans import Section

from ..dynamo.operators import Namespace
from ..ranges.body import Body
from ..ranges.plan import PlanWriter
from ..tools import Tools
from .conversation import Messages
from .derived import DerivedList
from .fingerprints import Cells, Inputs, Opaque, fingerprint, flattened

_RECENT, _SPREAD = 8, 16  # a loop has a checkpoint before each of its last iterations, and a few throughout
_MOST_STATE_BYTES = 256 << 10  # for all checkpoints of a loop together
_TRACE_BYTES, _CHECKPOINT_BYTES = 400, 160  # their objects and numbers


class Checkpoint(Struct, frozen=True, gc=False):
    """A loop's state between two iterations. A history holds many, so the garbage collector skips them."""

    iteration: int  # the one that comes next
    reach: int  # the furthest message that the earlier iterations depend on
    sections: int  # how many sections of the plan they completed
    size: int  # how much they wrote into the next section
    state: bytes  # pickled: the namespace fields that they set, and the lengths of the lists that they filled


class LoopTrace(NamedTuple):
    """What a loop or a search leaves for the next turn."""

    inputs: bytes
    stops: tuple[int, ...]  # where each slice of the conversation that it reads ends
    pivots: tuple[int, ...] = ()
    first_section: int = 0
    checkpoints: tuple[Checkpoint, ...] = ()
    idle: tuple[int, int] = (0, 0)  # the messages that a search passed over
    lists: tuple[dict[int, bytes], ...] = ()  # what is kept of each `DerivedList`

    @property
    def nbytes(self) -> int:
        states = sum(map(sys.getsizeof, {checkpoint.state for checkpoint in self.checkpoints}))
        states += sum([sys.getsizeof(each) for kept in self.lists for each in (kept, *kept.values())])
        return _TRACE_BYTES + len(self.inputs) + _CHECKPOINT_BYTES * len(self.checkpoints) + states


class Run:
    """One rendering under way. `sections` and `earlier` are the plan and the traces of the last turn."""

    __slots__ = ("derives", "earlier", "effects", "key", "plan", "sections", "tools", "traces")

    def __init__(
        self,
        template: int,
        body: Body | None,
        tools: Tools | None,
        sections: Sequence[Section],
        earlier: Mapping[int, LoopTrace],
        derives: bool,
    ) -> None:
        self.derives = derives  # whether a list that a loop appends to may become a `DerivedList`
        self.key = template, body is not None
        self.plan = PlanWriter(body)
        self.tools, self.sections, self.earlier = tools, sections, earlier
        self.traces: dict[int, LoopTrace] = {}
        self.effects = 0  # rises when a search, or a macro that one may call, changes anything


def _compared(
    run: Run, number: int, items: Messages, values: list[Any]
) -> tuple[LoopTrace, LoopTrace | None, int]:
    """Return a new trace, the earlier one if it read the same values, and how many messages both share."""
    values.append(items)
    slices = [value for value in values if type(value) is Messages]
    if any(each.conversation is not items.conversation for each in slices):
        raise Opaque
    stops = tuple([each.stop for each in slices])
    trace, earlier = LoopTrace(fingerprint(values), stops), run.earlier.get(number)
    if earlier is None or earlier.inputs != trace.inputs:
        return trace, None, 0
    moved = [min(pair) for pair in zip(earlier.stops, stops, strict=True) if pair[0] != pair[1]]
    return trace, earlier, min([items.conversation.shared, *moved])


class Loop:
    """A top-level loop over the messages. The template visits `rest`, and counts from `start`."""

    def __init__(
        self,
        run: Run,
        number: int,
        items: Sequence[Any],
        inputs: Inputs,
        pivots: tuple[Any, ...],
        cells: Cells,
        writes: bool,
    ) -> None:
        self.start, self._due = 0, iter(())
        self._trace: LoopTrace | None = None
        if type(items) is not Messages:
            self.rest, self.count = items, len(items)
            self.neighbour = lambda index, missing: items[index] if index < len(items) else missing
            return
        self.count, self.neighbour = items.stop - items.first, items.get
        self._run, self._number, self._items, self._writes = run, number, items, writes
        try:
            self._prepare(flattened(inputs), pivots, cells)
        except Opaque:
            self.start = 0
        self.rest = items.conversation.between(items.first + self.start, items.stop)

    def _prepare(self, values: list[Any], pivots: tuple[Any, ...], cells: Cells) -> None:
        run, items = self._run, self._items
        values.append(run.derives)
        # A field that may be read under another name is restored whole, so its first value matters.
        values += [
            space.get(name, ()) for space, name, use in cells if use == "read" and type(space) is Namespace
        ]
        values += [("pivot",) if type(pivot) is int else pivot for pivot in pivots]
        self._pivots = tuple([pivot for pivot in pivots if type(pivot) is int])
        self._trace, earlier, shared = _compared(run, self._number, items, values)
        self._cells: list[tuple[Namespace, str]] = []
        self._unread, self._lists = [], []
        for space, name, use in cells:
            if type(space) is not Namespace:
                continue
            if use == "appended" and run.derives and space.get(name) == []:
                self._lists.append(DerivedList(space, name))
                continue
            self._cells.append((space, name))
            if use == "written" and name in space:  # its first value does not matter, unless it is the last
                self._unread.append((space, name, space.pop(name)))
        self._first_section = run.plan.end_section() if self._writes else 0
        self._state, self._state_bytes = b"", 0
        self._checkpoints: list[Checkpoint] = []
        self._new: list[tuple[int, int, bytes]] = []  # checkpoints whose place in the plan is not known yet
        items.conversation.reach = -1
        stride, recent = 1 << (self.count // _SPREAD).bit_length(), self.count - _RECENT
        pinned = [pivot - 1 for pivot in self._pivots]
        if earlier:
            self._resume(earlier, shared)
            self._checkpoints = [
                each
                for each in self._checkpoints
                if each.iteration >= recent or not each.iteration % stride or each.iteration in pinned
            ]
        start = self.start + 1
        due = {*range(start + -start % stride, self.count, stride), *range(max(start, recent), self.count)}
        self._due = iter(sorted(due.union([each for each in pinned if each >= start])))

    def _resume(self, earlier: LoopTrace, shared: int) -> None:
        moved = [min(pair) for pair in zip(earlier.pivots, self._pivots, strict=True) if pair[0] != pair[1]]
        limit = min(moved, default=self.count)
        self._checkpoints = [
            each for each in earlier.checkpoints if each.reach < shared and each.iteration < limit
        ]
        if not self._checkpoints:
            return
        last = self._checkpoints[-1]
        self.start, self._items.conversation.reach, self._state = last.iteration, last.reach, last.state
        if self._writes:
            first = earlier.first_section
            self._run.plan.copy(self._run.sections[first : first + last.sections + 1], last.size)
        if self._state:
            self._state_bytes = sum(map(len, {each.state for each in self._checkpoints}))
            fields, lengths = pickle.loads(self._state)
            for index, value in fields.items():
                space, name = self._cells[index]
                space[name] = value
            for derived, length, kept in zip(self._lists, lengths, earlier.lists, strict=True):
                derived.resume(length, kept)

    def next_checkpoint(self) -> int:
        """Return the iteration before which to call `checkpoint`, or -1."""
        return next(self._due, -1)

    def checkpoint(self, iteration: int) -> int:
        """Save the loop's state, and return `next_checkpoint()`."""
        conversation = self._items.conversation
        reach = max(conversation.reach, self._items.first + iteration)  # `loop.last` looks one message ahead
        if reach >= len(conversation.loaded) or ((self._cells or self._lists) and not self._save_state()):
            return -1
        if self._writes:
            self._run.plan.bookmark()
        self._new.append((iteration, reach, self._state))
        return next(self._due, -1)

    def _save_state(self) -> bool:
        fields = {index: space[name] for index, (space, name) in enumerate(self._cells) if name in space}
        try:
            state = pickle.dumps((fields, [derived.length() for derived in self._lists]))
        except (TypeError, AttributeError, pickle.PicklingError):
            return False
        if state != self._state:
            self._state = state
            self._state_bytes += len(state)
        return self._state_bytes <= _MOST_STATE_BYTES

    def finish(self) -> None:
        """Leave the trace for the next turn."""
        if trace := self._trace:
            for space, name, value in self._unread:
                space.setdefault(name, value)
            first = self._first_section
            places = self._run.plan.flush() if self._writes else [(0, 0)] * len(self._new)
            for (iteration, reach, state), (section, size) in zip(self._new, places, strict=True):
                self._checkpoints.append(Checkpoint(iteration, reach, section - first, size, state))
            lists = tuple([each.finish((self._number, index)) for index, each in enumerate(self._lists)])
            self._run.traces[self._number] = LoopTrace(
                trace.inputs, trace.stops, self._pivots, first, tuple(self._checkpoints), lists=lists
            )


class Search:
    """A top-level loop from the last message back. It skips those that it passed over on the last turn."""

    def __init__(self, run: Run, number: int, items: Sequence[Any], inputs: Inputs) -> None:
        self._run, self._number, self._items, self._inputs = run, number, items, inputs

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        run, items = self._run, self._items
        if type(items) is not Messages:  # it is reversed already
            yield from enumerate(items)
            return
        conversation, last = items.conversation, items.stop - 1
        position, values = last, flattened(self._inputs)
        try:
            if Messages in map(type, values):
                raise Opaque
            trace, earlier, shared = _compared(run, self._number, items, values)
        except Opaque:
            trace, earlier, shared = None, None, 0
        low, high = (earlier.idle[0], min(earlier.idle[1], shared)) if earlier else (0, 0)
        effects, idle = run.effects, items.stop
        try:
            while position >= items.first:
                if low <= position < high and effects == run.effects:
                    idle, position = low, low - 1
                    continue
                yield last - position, conversation.loaded[position] or items.get(position - items.first)
                if effects == run.effects:
                    idle = position
                position -= 1
        finally:  # also after a `break`, which closes this generator
            if trace:
                run.traces[self._number] = LoopTrace(trace.inputs, trace.stops, idle=(idle, items.stop))
