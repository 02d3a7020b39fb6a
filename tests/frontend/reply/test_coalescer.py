"""When a worker's chunks are passed on."""

import asyncio
import functools
from types import SimpleNamespace

import pytest

from dynamo_graphtok.chat.outcomes import Refusal
from dynamo_graphtok.chat.replies import ReplyFormat, StopConditions
from dynamo_graphtok.frontend.apis.base import Reply
from dynamo_graphtok.frontend.metrics.requests import RequestMetrics, RequestRecord
from dynamo_graphtok.frontend.reply.coalescer import ChunkCoalescer
from dynamo_graphtok.frontend.reply.pacing import ChunkSize, Pace
from dynamo_graphtok.frontend.server.gate import Gate
from dynamo_graphtok.tokenizer.model import TokenizerModel
from tests.support.families import expected, folder
from tests.support.loops import on_a_loop

NEVER = 1000


@functools.cache
def plain_text():
    return ReplyFormat(TokenizerModel.load(folder("smollm2")).decoder)


class Stream:
    """Stands for the routed engine's stream, and keeps what is written of it."""

    def __init__(self, merge_seconds, interval=None, timeout=0, stop=None):
        self.queue, self.written = asyncio.Queue(), []
        self.reply = Reply("id", 5, plain_text().start(stops=StopConditions(stop=stop)))
        record, pace = RequestRecord(RequestMetrics("p"), "chat"), Pace(merge_seconds)
        record.begin(5)
        size = ChunkSize(merge_seconds, interval)
        self.reading = asyncio.create_task(
            ChunkCoalescer(self.reply, record, pace, size, Gate(), self.flush).read(self, timeout)
        )

    async def flush(self):
        self.written += [text for _, text in self.reply.reader.take()]

    async def send(self, text="", ids=None, **fields):
        self.queue.put_nowait({"token_ids": ids or expected("smollm2", text), **fields})
        for _ in range(4):
            await asyncio.sleep(0)

    def __aiter__(self):
        return self

    async def __anext__(self):
        chunk = await self.queue.get()
        return SimpleNamespace(data=lambda: chunk)


@on_a_loop
async def test_the_first_text_and_the_end_never_wait_and_the_rest_is_merged():
    stream, face = Stream(NEVER), expected("smollm2", "🧑")
    await stream.send(ids=face[:1])
    await stream.send(ids=face[1:])
    for word in (" one", " two"):
        await stream.send(word)
    assert stream.written == ["🧑"]
    await stream.send(" three", finish_reason="length")  # and this worker then lingers
    await stream.reading
    await stream.flush()
    assert (stream.written, stream.reply.finish_reason) == (["🧑", " one two three"], "length")


@on_a_loop
async def test_text_that_the_worker_has_held_is_not_held_again():
    stream = Stream(NEVER, interval=2)
    for text in ("a", " one two", " three", " four"):
        await stream.send(text)
    assert stream.written == ["a", " one two", " three four"]


@on_a_loop
async def test_merged_tokens_leave_when_the_worker_stalls():
    stream = Stream(0.01)
    for count, word in enumerate((" one", " two", " three"), 1):
        await stream.send(word)
        while len(stream.written) < count:
            await asyncio.sleep(0.005)
    assert stream.written == [" one", " two", " three"]


@on_a_loop
async def test_a_stop_string_among_merged_tokens_ends_the_reply_though_the_worker_stalls():
    stream = Stream(0.01, stop=["two"])
    for word in ("a", " one two"):
        await stream.send(word)
    await stream.reading
    await stream.flush()
    assert ("".join(stream.written), stream.reply.finish_reason) == ("a one ", "stop")


@on_a_loop
async def test_text_from_the_engine_is_passed_on():
    stream = Stream(NEVER)
    stream.queue.put_nowait({"token_ids": [], "text": "already decoded"})
    await stream.send()
    assert stream.written == ["already decoded"]


@on_a_loop
async def test_a_silent_worker_times_out():
    with pytest.raises(Refusal, match="504"):
        await Stream(NEVER, timeout=0.01).reading
