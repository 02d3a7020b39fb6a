"""The published traffic figures in load/traffic.json."""

import json
from collections.abc import Mapping

import numpy as np

from dynamo_graphtok.paths import data_folder

_FIGURES = json.loads((data_folder("load") / "traffic.json").read_bytes())
TRACELAB, BURSTS = _FIGURES["tracelab"], _FIGURES["bursts"]
MEDIAN_OUTPUT_TOKENS = TRACELAB["output_tokens"]["0.5"]
LONGEST_OUTPUT_TOKENS = TRACELAB["output_tokens"]["1"]
COLD_SHARE = round(TRACELAB["cold_start_share"] + TRACELAB["compaction_share"], 4)
STEP_SECONDS = TRACELAB["step_seconds_mean"]


def spread(quantiles: Mapping[str, float], count: int) -> np.ndarray:
    """Return `count` rising values at even quantiles, so that a small sample has the distribution's shape."""
    places = [float(place) for place in quantiles]
    return np.exp(np.interp((np.arange(count) + 0.5) / count, places, np.log(list(quantiles.values()))))


OUTPUT_TOKENS = [round(tokens) for tokens in spread(TRACELAB["output_tokens"], 200)]
MEAN_OUTPUT_TOKENS = round(np.mean(OUTPUT_TOKENS))
