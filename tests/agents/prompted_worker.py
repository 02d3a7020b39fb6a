"""The scripted worker, which first notes each prompt in questions.jsonl and waits for its reply's script."""

import array
import asyncio
import secrets
import sys
from pathlib import Path

import uvloop

from dynamo_graphtok.local import scripted_worker


class PromptedPlayer(scripted_worker.Player):
    async def generate(self, request, context, response_sender=None):
        seed = request["sampling_options"]["seed"] = secrets.randbits(60)
        self._record("questions", {"seed": seed, "ids": array.array("I", request["token_ids"]).tolist()})
        while not (self._folder / f"script-{seed}.json").exists():
            await asyncio.sleep(0.02)
        async for chunk in super().generate(request, context, response_sender):
            yield chunk


if __name__ == "__main__":
    scripted_worker.Player = PromptedPlayer
    uvloop.run(scripted_worker.main(Path(sys.argv[1])))
