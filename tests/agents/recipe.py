"""The settings of docs/agents.md, so that the tests run what a reader would."""

import re
import shlex
from pathlib import Path

from dynamo_graphtok.local import Model
from tests.support.families import folder

PAGE = (Path(__file__).parents[2] / "docs/agents.md").read_text()
PORT = 8000  # Dynamo's default, which the page relies on


def block(heading):
    """The first block of code under a heading."""
    return re.search(rf"^## {heading}\n.*?^```\w+\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]


_, _WORKER, _FRONTEND = block("Start the server").replace("\\\n", "").split("python -m ")
FRONTEND = ["-m", *shlex.split(_FRONTEND)]


def model():
    """The model as the page's worker registers it."""
    words = shlex.split(_WORKER)[1:]
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert flags["--model"].startswith("Qwen/Qwen3-")
    length = int(flags["--max-model-len"])
    budget = {"combined_limit": length, "reject_prompt_overflow": True, "reject_total_overflow": True}
    return Model(
        flags["--served-model-name"],
        folder("qwen3"),
        length,
        flags["--dyn-tool-call-parser"],
        flags["--dyn-reasoning-parser"],
        runtime_data={"token_budget": budget},
    )
