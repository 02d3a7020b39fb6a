"""A vLLM platform that needs no GPU and no weights. vLLM finds it when the parent folder is on PYTHONPATH.

Only the model is replaced. The scheduler, prefix cache, grammars and output processing are vLLM's own.
It reads scripts and writes records in the folder $SCRIPTED_MODEL, as `local.cluster.ScriptedWorker` expects.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(os.environ["SCRIPTED_MODEL"])
RECORDS = bool(os.environ.get("SCRIPTED_MODEL_RECORDS"))


def platform():
    # dynamo.vllm imports this for images. It needs torchvision, which needs the CUDA build of torch.
    sys.modules["transformers.models.qwen2_vl.image_processing_qwen2_vl"] = SimpleNamespace(smart_resize=None)
    return "scripted_model.platform.ScriptedPlatform"


def record(kind, **values):
    with open(FOLDER / f"{kind}.jsonl", "a") as file:
        file.write(json.dumps(values) + "\n")
