"""Dynamo's real SGLang and TensorRT-LLM handlers, over stand-ins for the engines, which need a GPU."""

import json

from dynamo_graphtok.local.cluster import ScriptedWorker
from dynamo_graphtok.local.models import Script


def start_engines(cluster, workers):
    """Start one process for `workers`, each an engine's name, a mode and a `Model`.

    The engines play the script's `ids`, `chunk_delay` and `tokens_per_chunk`. They record their calls.
    """
    (folder := cluster.folder / "engines").mkdir()
    settings = [
        [engine, mode, {**vars(model), "tokenizer": str(cluster.model_folder(model))}]
        for engine, mode, model in workers
    ]
    arguments = ["-m", __name__, str(folder), json.dumps(settings)]
    process = cluster.start("engines", arguments, serves=[model.name for _, _, model in workers])
    worker = ScriptedWorker(process, folder)
    worker.play(Script())
    return worker
