"""A long parse or rendering leaves the event loop to others, and what is too much is refused."""

import asyncio
import json
import threading

import pytest

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.frontend.apis.chat import CHAT
from dynamo_graphtok.frontend.compat.overflow import ContextOverflow
from dynamo_graphtok.frontend.compat.structural_tags import LAYOUTS, AllowedCalls
from dynamo_graphtok.frontend.compat.switches import Switches
from dynamo_graphtok.frontend.prompt import aside
from dynamo_graphtok.frontend.prompt.turn import RenderOptions, Turn
from tests.chat.rendering.cases import ASK, calls, says
from tests.frontend.prompt.test_turn import PLAIN, compiled, roomy, tokenizer
from tests.support.families import expected

ENDLESS = "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% for d in messages %}"
ENDLESS += "{{ probe() if probe else '' }}{% endfor %}{% endfor %}{% endfor %}{% endfor %}"


async def tokenize(messages, source=PLAIN, history=None, limit=None, **arguments):
    body = json.dumps({"model": "m", "messages": messages}).encode()
    turn = await aside.patiently(lambda: Turn(CHAT, body, (), history or roomy(), Switches()))
    await aside.patiently(turn.read_messages)
    return await turn.tokenize(compiled(source), tokenizer(), RenderOptions(arguments), limit)


def is_aside():
    return threading.current_thread() is not threading.main_thread()


def test_only_much_new_json_leaves_the_loop(monkeypatch):
    monkeypatch.setattr(aside, "_SLICE_SECONDS", 60)
    history, source = roomy(), "{{ probe() if probe }}" + PLAIN

    def leaves(messages):
        places = []
        prompt = asyncio.run(
            tokenize(messages, source, history, probe=lambda: places.append(is_aside()) or "")
        )
        assert prompt.tokens == len(expected("smollm2", "".join(each["content"] for each in messages)))
        return places[-1]

    many = [says("user", f"{number} ") for number in range(6000)]
    assert not leaves([ASK])
    assert leaves(many)
    assert not leaves([*many, ASK])
    assert leaves([says("user", "word " * 250_000)])


def test_endless_templates_let_others_by_and_end_with_their_clients():
    threads = set()

    def probe():
        threads.add(threading.get_ident())
        return ""

    async def main():
        endless = [asyncio.create_task(tokenize([ASK] * 999, ENDLESS, probe=probe)) for _ in range(4)]
        while len(threads) < 5:
            await asyncio.sleep(0.01)
        assert (await tokenize([ASK])).tokens and (await tokenize([ASK] * 6000)).tokens
        assert not any(task.done() for task in endless)
        for task in endless:
            task.cancel()
        while threads:
            threads.clear()
            await asyncio.sleep(0.2)

    asyncio.run(asyncio.wait_for(main(), 25))


def test_a_template_that_takes_too_long_is_refused(monkeypatch):
    monkeypatch.setattr(aside, "MOST_TEMPLATE_SECONDS", 0.05)
    with pytest.raises(Refusal) as refused:
        asyncio.run(tokenize([ASK] * 999, ENDLESS))
    assert refused.value.status == 400 and "takes over" in refused.value.message


@pytest.mark.parametrize("shift", range(3))
def test_values_are_counted_outside_strings_and_in_arguments(monkeypatch, shift):
    for name, value in (("MOST_OBJECTS", 9000), ("MOST_VALUES", 40_000), ("_BLOCK", 1000 + shift)):
        monkeypatch.setattr(aside, name, value)

    def status(*messages):
        try:
            asyncio.run(tokenize([says("user", '\\"[{,' * 50_000), *messages]))
        except Refusal as refusal:
            return refusal.status
        return 200

    assert status(*[ASK] * 1700) == status(calls(json.dumps({"a": [1] * 39_000}))) == 200
    assert status(*[ASK] * 1800) == status(says("user", "", more=[1] * 41_000)) == 413
    assert status(*[calls(json.dumps({"a": [[]] * 5000}))] * 2) == 413


def test_a_prompt_far_beyond_the_context_is_not_encoded_in_full():
    sizes, run = [], [says("user", "A" * 2_000_000)]
    tokenizer().observers.append(lambda encoded: sizes.append(encoded.bytes))
    try:
        with pytest.raises(ContextOverflow) as overflow:
            asyncio.run(tokenize(run, limit=8192))
        assert sum(sizes) < 600_000
        exact = asyncio.run(tokenize(run)).tokens
        assert exact == len(expected("smollm2", "A" * 2000)) * 1000
        assert overflow.value.prompt_tokens == pytest.approx(exact, rel=0.01)
        spaces = [says("user", " " * 2_000_000)]  # few tokens for so many bytes
        assert asyncio.run(tokenize(spaces, limit=80_000)).tokens < 80_000
    finally:
        tokenizer().observers.pop()


@pytest.mark.parametrize("parser", ["glm47", "kimi_k3"])
def test_a_grammar_does_not_repeat_a_definition_without_bound(parser):
    def build(count):
        properties = {f"p{number}": {"$ref": "#/$defs/big"} for number in range(count)}
        schema = {"properties": properties, "$defs": {"big": {"type": "integer", "title": "t" * 50_000}}}
        return LAYOUTS[parser].build(AllowedCalls([("f", schema)], True, False, False))

    assert build(10)
    with pytest.raises(Refusal) as refused:
        build(100)
    assert "repeat" in refused.value.message
