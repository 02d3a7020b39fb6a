"""Run `vllm serve` with several kinds of API server before its one engine, each on a port of its own.

    python shared_engine.py FIRST_PORT MODEL [FLAG ...]

They share the engine as the servers of `--api-server-count` do, so they meet the same GPU and prefix cache.
"""

import os
import socket
import sys
from pathlib import Path

HOST = "127.0.0.1"
# In the order of their ports. The Rust frontend is first, because it always calls itself client 0.
SERVERS = RUST, PLUGIN, FASTOKENS, DEFAULT, LOAD = "Rust frontend", "Plug-in", "fastokens", "Default", "load"


def run_python_server(first_port, address, _, args, client):
    from vllm.tokenizers import fastokens
    from vllm.v1.utils import run_api_server_worker_proc

    client["client_index"] += 1
    client["client_count"] += 1
    del client["api_server_loads"]  # it balances a shared port
    name = SERVERS[client["client_index"]]
    if name == PLUGIN:
        args.middleware = ["dynamo_graphtok.vllm.Plugin"]
    if name == FASTOKENS:
        os.environ["VLLM_USE_FASTOKENS"] = "1"
        fastokens._MIN_FASTOKENS_VERSION = "0.3.5"  # this project's pin; vLLM 0.36 asks for 0.3.6
    args.port = first_port + client["client_index"]
    run_api_server_worker_proc(address, socket.create_server((HOST, args.port)), args, client)


def main(first_port, *arguments):
    import functools

    import vllm
    from vllm.entrypoints.cli import main, serve
    from vllm.v1.utils import APIServerProcessManager, RustFrontendProcessManager

    def start_servers(*, args, num_servers, input_listeners, output_listeners, **others):
        rust = RustFrontendProcessManager(
            str(Path(vllm.__file__).with_name("vllm-rs")),
            socket.create_server((HOST, int(first_port))),
            args,
            input_listeners[0],
            output_listeners[0],
            engine_start_index=0,
            engine_count=1,
            data_parallel_size=1,
            model_config=vllm.AsyncEngineArgs.from_cli_args(args).create_model_config(),
        )
        servers = APIServerProcessManager(
            args=args,
            num_servers=num_servers - 1,
            input_listeners=input_listeners[1:],
            output_listeners=output_listeners[1:],
            target_server_fn=functools.partial(run_python_server, int(first_port)),
            **others,
        )
        servers.rust = rust  # it stops when it is collected
        return servers

    serve.APIServerProcessManager = start_servers
    sys.argv[1:] = ["serve", *arguments, "--api-server-count", str(len(SERVERS))]
    main.main()


if __name__ == "__main__":
    main(*sys.argv[1:])
