"""What must hold while a deployment's discovery is down."""

import time

import psutil

from tests.chat.rendering.cases import ASK
from tests.support.pair import CHAT, ask

SECONDS = 15


def status(frontend, model="m", **fields):
    return ask(frontend.ports[-1], CHAT, {"model": model, "messages": [ASK], **fields}).status


def assert_quiet_during_outage(server, frontend):
    root = psutil.Process(frontend.process.pid)

    def used():
        cpu = sum(sum(each.cpu_times()[:2]) for each in [root, *root.children()])
        return cpu, sum(" INFO " not in line for line in frontend.process.log().splitlines())

    before = used()
    server.kill()
    time.sleep(SECONDS)
    cpu, lines = (new - old for new, old in zip(used(), before, strict=True))
    print(f"{SECONDS} s of outage took {cpu:.2f} s of CPU and {lines} lines of log")
    assert 0 < lines < 20, frontend.process.log_tail()
    assert "Cannot read from discovery" in frontend.process.log()
    assert (status(frontend), ask(frontend.ports[0], "/health").status) == (200, 200)
    server.start()
