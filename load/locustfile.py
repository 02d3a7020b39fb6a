"""Open-loop agent traffic for a server of the chat completions, Messages or Responses API.

    locust -f locustfile.py --host http://127.0.0.1:8000 --model NAME --rate 5

Each user is a stream of `--rate` requests a second that never waits for a reply. The times in
Locust's statistics run from the scheduled send to the first token. `graphtok load` and
`graphtok capacity` run this file too, and then steer its one user over a socket.
"""

import argparse
import functools
import itertools
import logging
import random
import socket
import time
from typing import Any

from locust import User, events, task
from locust.env import Environment
from locust.exception import StopUser

from dynamo_graphtok.errors import InputError, TokenizerFileError
from dynamo_graphtok.inputs import values
from dynamo_graphtok.sizing import options
from dynamo_graphtok.sizing.loadgen.samples import Sample
from dynamo_graphtok.sizing.loadgen.sender import Sender, obey
from dynamo_graphtok.sizing.loadgen.target import Target
from dynamo_graphtok.sizing.workload import arrivals, streams

LAP_SECONDS = 600  # a user's arrivals are drawn for this long at a time


@events.init_command_line_parser.add_listener
def add_flags(parser: Any) -> None:
    def add(flag: str, **settings: Any) -> None:
        # The web page would show the headers, and let a visitor name files of this machine.
        shown = flag in ("--rate", "--context-tokens", "--model")
        parser.add_argument(flag, include_in_web_ui=shown, **settings)

    add("--rate", type=values.positive, default=1.0, help="requests a second for each user")
    add("--context-tokens", default="121k", help="a length, or tracelab")
    add("--api", type=options.api, default="chat", help=options.API_HELP)
    options.add_traffic(add)
    options.add_arrivals(add)
    parser.set_defaults(model="")
    add("--control-fd", type=int, help=argparse.SUPPRESS)


def report(environment: Environment, sample: Sample) -> None:
    environment.events.request.fire(
        request_type="TTFT",
        name=sample.kind,
        response_time=1000 * (sample.total_s if sample.ttft_s is None else sample.ttft_s),
        response_length=sample.request_bytes,
        exception=RuntimeError(sample.error) if sample.error else None,
    )


@functools.lru_cache(maxsize=1)
def shared_sender(environment: Environment, host: str, model: str, context: str, rate: float) -> Sender:
    """Make the conversations that this process's users share, anew whenever the web form changes."""
    flags: Any = environment.parsed_options
    traffic = streams.from_flags(flags, options.context(context), flags.api)
    urls = [values.url(url) for url in host.split(",")]
    # Locust's workers share their flags, and must not send each other's conversations.
    stream = streams.RequestStream(traffic, streams.prepare(traffic), len(urls), random.getrandbits(64))
    stream.resize(streams.live_conversations(traffic, rate * (flags.num_users or 1)))
    return Sender(stream, Target(urls, flags.header, flags.timeout), functools.partial(report, environment))


class Agents(User):
    @task
    def send(self) -> None:
        flags = self.environment.parsed_options
        if flags.control_fd is not None:
            try:
                obey(socket.socket(fileno=flags.control_fd), functools.partial(report, self.environment))
            finally:
                self.environment.runner.quit()
            raise StopUser
        try:
            rate = values.positive(str(flags.rate))
            pattern = arrivals.pattern(flags.arrivals, flags.trace_start)
            sender = shared_sender(self.environment, self.host or "", flags.model, flags.context_tokens, rate)
        except (InputError, TokenizerFileError, OSError, argparse.ArgumentTypeError) as error:
            logging.error("%s", error)
            self.environment.process_exit_code = 2
            if flags.headless:
                self.environment.runner.quit()
            raise StopUser from None
        for start in itertools.count(time.monotonic(), LAP_SECONDS):
            sender.follow(start, arrivals.due_times(pattern, rate, LAP_SECONDS, random.getrandbits(32)))
