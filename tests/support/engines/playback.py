"""What both stand-in engines do: record a call, and play the script."""

import asyncio
import json
import sys
from pathlib import Path

FOLDER = Path(sys.argv[1])


def record(kind, **values):
    with open(FOLDER / f"{kind}.jsonl", "a") as file:
        file.write(json.dumps(values, default=vars) + "\n")


async def play(max_tokens, stop_ids):
    """Yield the ids so far, and with the last ones "stop" or "length"."""
    script = json.loads((FOLDER / "script.json").read_bytes())
    ids = script["ids"][:max_tokens]
    end = next((place for place, token in enumerate(ids, 1) if token in (stop_ids or ())), None)
    for count in range(1, end or len(ids), script["tokens_per_chunk"]):
        yield ids[:count], None
        await asyncio.sleep(script["chunk_delay"])
    yield ids[:end], "stop" if end else "length"
