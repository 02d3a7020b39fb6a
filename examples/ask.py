"""Ask a real model a question with the official `openai` client, through this frontend and Dynamo.

Without --url, it starts the frontend and torch_worker.py on loopback, and stops them afterwards.
"""

import argparse
from pathlib import Path

import openai

from dynamo_graphtok.local import Cluster


def ask(url: str, model: str, question: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    stream = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=200,
        stream=True,
    )
    for chunk in stream:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--url", help="a frontend that is running already, as in http://127.0.0.1:8000")
    arguments = parser.parse_args()
    if arguments.url:
        ask(arguments.url, arguments.model, arguments.question)
        return
    with Cluster() as cluster:
        worker = str(Path(__file__).with_name("torch_worker.py"))
        cluster.start("torch-worker", [worker, "--model", arguments.model], serves=[arguments.model])
        frontend = cluster.frontend()
        cluster.wait_ready()
        ask(frontend.url, arguments.model, arguments.question)


if __name__ == "__main__":
    main()
