"""Real agents work through a task against the real frontend, while the test plays the model."""

import base64
import contextlib
import json
import os
import random
import signal
import socket
import tempfile
import time
from pathlib import Path

import pytest

from dynamo_graphtok.local import Cluster, Frontend, Script
from tests.agents import recipe
from tests.agents.clients import AiSdk, ClaudeCode, Codex, OpenCode
from tests.support.families import expected, reference
from tests.support.pair import ask, metric

ROOT = Path(__file__).parents[2]
TASK, SUMMARY, ANSWER = "Find the password.", "Only c.txt is left to read.", "The password is rhubarb."
FILE_TOKENS = 8000


class Deployment:
    """The page's frontend, and a worker that waits to be told each reply."""

    def __init__(self, cluster):
        self.cluster, self.model = cluster, recipe.model()
        self.worker = cluster.scripted_worker(self.model)
        self._process, self._taken = self.worker.process, 0
        self._frontend = Frontend(cluster.start("frontend", recipe.FRONTEND), [recipe.PORT], checks=20)
        self.restart_worker()

    def restart_worker(self):
        """Kill the only worker, and start another once Dynamo has forgotten the model."""
        self._process.stop(signal.SIGKILL)
        if self._taken:
            probe = {"model": self.model.name, "prompt": "a"}
            self.cluster.wait_until(lambda: "has no worker" in ask(recipe.PORT, "/tokenize", probe).text)
            time.sleep(3)
        arguments = ["-m", "tests.agents.prompted_worker", str(self.worker.folder)]
        self._process = self.cluster.start("worker", arguments)
        self.cluster.wait_until(lambda: self._frontend.serves([self.model.name]), 300)

    def next_question(self):
        path = self.worker.folder / "questions.jsonl"
        if not path.exists():
            return None
        with path.open("rb") as file:
            file.seek(self._taken)
            if not (line := file.readline()).endswith(b"\n"):
                return None
        self._taken += len(line)
        return json.loads(line)


@pytest.fixture(scope="module")
def deployment():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these with `make test-agents`"
    with Cluster({"DYN_LOG": "warn", "RUST_BACKTRACE": "0", "PYTHONPATH": str(ROOT)}) as cluster:
        yield Deployment(cluster)


class Session:
    """One client at work. `prompt` is the last that it has sent to the model."""

    def __init__(self, deployment, client):
        self.deployment, self.client = deployment, client
        self.process = client.start(TASK)

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.client.output.read_text()[-3000:], self.deployment.cluster.log_tails())

    def listen(self):
        """Wait for the next prompt. Return None if the client ends first."""
        found = []
        self.deployment.cluster.wait_until(
            lambda: (
                found.extend(filter(None, [self.deployment.next_question()]))
                or found
                or self.process.poll() is not None
            ),
            120,
        )
        if not found:
            return None
        self._seed, self.tokens = found[0]["seed"], len(found[0]["ids"])
        self.prompt = reference("qwen3").decode(found[0]["ids"], skip_special_tokens=False)
        print(self.tokens, repr(self.prompt[-200:]))
        if "You are a title generator" in self.prompt:
            self.say("A title")
            return self.listen()
        return self.prompt

    def say(self, text, thought="", calls=(), **options):
        written = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
        parts = [text] * bool(text) + [f"<tool_call>\n{call}\n</tool_call>" for call in written]
        reply = "\n".join(parts)
        if not self.prompt.endswith("</think>\n\n"):
            reply = f"<think>\n{thought}\n</think>\n\n{reply}"
        self.deployment.worker.play(Script(expected("qwen3", reply), 3, **options), seed=self._seed)
        return reply

    def ask_for(self, files, text="", thought=""):
        """Have the model ask for all of these files at once."""
        for name, content in files.items():
            (self.client.project / name).write_text(content)
        return self.say(text, thought, map(self.client.read, files))

    def read(self, files, text="", thought=""):
        """As `ask_for`. The next prompt must have all that the model wrote, and then the files in order.

        White space may differ, since some clients write a call's arguments anew.
        """
        written = self.ask_for(files, text, thought)
        assert self.listen()
        rest = "".join(self.prompt.split())
        for part in (thought, written.partition("</think>")[2], *files.values()):
            _, found, rest = rest.partition("".join(part.split()))
            assert found, part

    def finish(self, status=0):
        self.say(ANSWER, "That is all.")
        assert self.listen() is None
        assert (self.process.returncode, ANSWER in self.client.output.read_text()) == (status, True)


@pytest.fixture
def session(deployment, client):
    home = Path(tempfile.mkdtemp(dir=deployment.cluster.folder))
    with contextlib.closing(Session(deployment, client(home))) as session:
        assert TASK in session.listen()
        yield session
    assert "graphtok_handovers_total{" not in ask(recipe.PORT, "/metrics").text


@pytest.mark.parametrize("client", [ClaudeCode, Codex, OpenCode, AiSdk])
def test_parallel_calls_reasoning_and_a_restart_of_the_worker(session):
    long = "./" * 700 + "b.txt"  # so that its call is streamed as it is written
    session.read({"a.txt": "apricot", long: "bilberry"}, "I will read both.", "Two files may hold it.")

    session.say("Half a sentence " * 200, "Not there.", chunk_delay=0.1)
    time.sleep(1)
    session.deployment.restart_worker()
    assert "apricot" in session.listen()

    session.read({"c.txt": "rhubarb"}, thought="One more file.")
    if isinstance(session.client, AiSdk):
        session.say("It is rhubarb.", "Found.")
        assert "It is rhubarb." in session.listen()
    session.finish()


def numbers(name, tokens):
    """Files of digits, which have four times the tokens that an agent expects from their size."""
    rng = random.Random(name)
    lines = FILE_TOKENS // 100
    return {
        f"{name}{index}.txt": "".join(f"{rng.randrange(10**99):099}\n" for _ in range(lines))
        for index in range(tokens // FILE_TOKENS)
    }


@pytest.mark.parametrize("client", [ClaudeCode, Codex, OpenCode])
def test_an_overflow_ends_in_compaction(session):
    def overflows():
        return metric(recipe.PORT, "dynamo_frontend_requests_total", error_type="validation")

    limit, before = session.deployment.model.context_length, overflows()
    session.read(numbers("first", limit // 2 - session.tokens), thought="Many files.")
    session.ask_for(numbers("second", limit + 2 * FILE_TOKENS - session.tokens))
    assert session.client.summary_request in session.listen()
    assert overflows() > before
    session.say(f"<summary>{SUMMARY}</summary>")
    assert SUMMARY in session.listen()
    session.read({"c.txt": "rhubarb"}, thought="One more file.")
    session.finish(status=isinstance(session.client, OpenCode))  # it reports even an error that it overcame


def pdf(text):
    """A file of one page."""
    stream = f"BT /F1 12 Tf 20 50 Td ({text}) Tj ET"
    font = "/Resources<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 100]/Contents 4 0 R{font}>>",
        f"<</Length {len(stream)}>>stream\n{stream}\nendstream",
    ]
    file, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, each in enumerate(objects, 1):
        table += f"{len(file):010} 00000 n \n"
        file += f"{number} 0 obj\n{each}\nendobj\n"
    return f"{file}{table}trailer<</Size 5/Root 1 0 R>>\nstartxref\n{len(file)}\n%%EOF\n".encode()


@pytest.mark.parametrize("client", [ClaudeCode])
def test_a_pdf_becomes_a_note_and_the_session_goes_on(session):
    (path := session.client.project / "paper.pdf").write_bytes(pdf("Look in c.txt"))
    session.say("", "A paper.", [("Read", {"file_path": str(path)})])
    assert "application/pdf" in (result := session.listen().partition("A paper.")[2])
    assert base64.b64encode(path.read_bytes())[:40].decode() not in result
    session.read({"c.txt": "rhubarb"}, thought="The note says nothing.")
    session.finish()
