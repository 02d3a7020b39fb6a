"""Mixed traffic with disconnects and a killed worker. GRAPHTOK_SOAK_REQUESTS=10000 is the full run."""

import asyncio
import collections
import json
import os
import random
import signal

import aiohttp

from dynamo_graphtok.local import Cluster, Model, Script
from tests.chat.rendering.cases import evolving
from tests.support.families import expected, folder
from tests.support.pair import ANTHROPIC, CHAT, QUIET, RESPONSES, metric

REQUESTS = int(os.environ.get("GRAPHTOK_SOAK_REQUESTS", "400"))
CLIENTS, ROUNDS, HISTORY_BYTES = 8, 10, 1 << 20
# It names reasoning_content, so that Dynamo leaves that field alone.
TEMPLATE = (
    "{# reasoning_content #}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
)
KINDS = {
    "chat": 55,
    "leaves": 10,
    "vanishes": 5,
    "responses": 8,
    "anthropic": 8,
    "handed over": 7,
    "malformed": 7,
}


def text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def prompt_of(messages):
    return "".join(f"<|im_start|>{m['role']}\n{text_of(m)}<|im_end|>\n" for m in messages)


class Traffic:
    """Every request has a `max_tokens` of its own, by which the worker's record is matched to its prompt."""

    def __init__(self, url):
        self.url = url
        self.rng = random.Random(0)
        self.prompts = {}
        self.outcomes = collections.Counter()
        self.agents = [self._agent(number) for number in range(CLIENTS)]

    @staticmethod
    def _agent(number):
        for life in range(REQUESTS):
            manual = {
                "role": "system",
                "content": f"Manual {number} {life}. " + "Read the file first.\n" * 150,
            }
            for messages in evolving(f"{number} {life}", 25):
                yield [manual, *messages]

    async def run(self, count):
        async with aiohttp.ClientSession() as session:

            async def client(agent):
                for _ in range(count // CLIENTS):
                    kind = self.rng.choices(list(KINDS), KINDS.values())[0]
                    self.outcomes[kind, await self._send(session, kind, next(agent))] += 1

            await asyncio.gather(*map(client, self.agents))

    async def _send(self, session, kind, messages):
        number = 1000 + len(self.prompts)
        stream = kind == "leaves" or self.rng.random() < 0.5
        path, body = CHAT, {"messages": messages, "max_tokens": number}
        if kind in ("responses", "anthropic"):
            messages = [{"role": "user", "content": text_of(messages[-1])}]
            path, body = ANTHROPIC, {"messages": messages, "max_tokens": number}
            if kind == "responses":
                path, body = RESPONSES, {"input": messages, "max_output_tokens": number}
        elif kind == "handed over":
            body["logit_bias"] = {"1": 1}
        elif self.rng.random() < 0.2:
            body["cache_salt"] = "salt"
        self.prompts[number] = prompt_of(messages)
        data = json.dumps({"model": "m", "stream": stream, **body}).encode()
        timeout = aiohttp.ClientTimeout(self.rng.uniform(0.001, 0.03) if kind == "vanishes" else 200)
        data = data[:-2] if kind == "malformed" else data
        headers = {"content-type": "application/json"}
        try:
            async with session.post(self.url + path, data=data, headers=headers, timeout=timeout) as response:
                if kind == "leaves":
                    await response.content.readany()
                    response.close()
                elif b'"error":{' in await response.read() and response.ok:
                    return "broke off"
                return response.status
        except TimeoutError:
            return "left" if kind == "vanishes" else "hung"


def test_mixed_traffic():
    with Cluster(QUIET) as cluster:
        model = Model("m", folder("smollm2"), chat_template=TEMPLATE)
        script = Script(range(1000, 1030), chunk_delay=0.01)
        workers = [cluster.scripted_worker(model, script=script, record=True) for _ in range(2)]
        flags = ["--router-mode", "kv", "--enable-anthropic-api"]
        flags += [f"--graphtok-history-bytes={HISTORY_BYTES}", "--graphtok-cache-bytes=1M"]
        frontend = cluster.frontend(flags=flags)
        cluster.wait_ready()
        traffic, port, (process,) = Traffic(frontend.url), frontend.ports[0], frontend.children()
        checked, memory, descriptors, after_the_kill = 0, [], [], collections.Counter()

        async def kill_in_mid_round():
            await asyncio.sleep(0.2)
            workers[0].process.stop(signal.SIGKILL)

        async def run(number):
            killing = [kill_in_mid_round()] if number == ROUNDS // 2 else []
            await asyncio.gather(traffic.run(REQUESTS // ROUNDS), *killing)

        for number in range(ROUNDS):
            before = traffic.outcomes.copy()
            asyncio.run(run(number))
            for gauge in (
                "graphtok_queue_depth",
                "dynamo_frontend_inflight_requests",
                "dynamo_frontend_worker_active_decode_blocks",
            ):
                cluster.wait_until(lambda gauge=gauge: metric(port, gauge) == 0)
            for worker in workers:
                for request in worker.requests():
                    prompt = traffic.prompts[request["stop_conditions"]["max_tokens"]]
                    assert request["token_ids"] == expected("smollm2", prompt)
                    checked += 1
                worker.forget()
            if number >= ROUNDS // 2:
                after_the_kill += traffic.outcomes - before
            else:
                assert "Traceback" not in frontend.process.log()
            memory.append(process.memory_info().rss >> 20)
            descriptors.append(process.num_fds())

        print(
            f"\n{checked} prompts checked; {dict(traffic.outcomes)}\nMiB {memory}\ndescriptors {descriptors}"
        )
        for kind, outcome in traffic.outcomes - after_the_kill:
            assert outcome in {"malformed": [400], "vanishes": [200, "left"]}.get(kind, [200])
        assert not any(outcome == "hung" for _, outcome in after_the_kill)
        assert after_the_kill["chat", 200] > 0
        assert checked > REQUESTS / 2
        assert metric(port, "graphtok_history_bytes") <= HISTORY_BYTES
        assert metric(port, "graphtok_mismatches_total") == 0
        assert memory[-1] - memory[ROUNDS // 2] < 50
        assert descriptors[-1] - descriptors[ROUNDS // 3] <= 3 * CLIENTS
