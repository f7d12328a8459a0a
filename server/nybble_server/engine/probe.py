"""Proves at start-up that this machine computes what the quantizer measured."""

import math
from statistics import fmean

from nybble_model.errors import NybbleError
from nybble_model.storage.manifest import Probe
from nybble_server.engine.core import Engine
from nybble_server.engine.messages import Output, Request
from nybble_server.engine.sampling_params import SamplingParams

# Mean absolute difference in log-probability. A false alarm takes down a healthy fleet, so these are
# several times what rounding causes in the touchiest models; a wrong kernel is off by several nats.
FINE_TOLERANCE = 0.3  # fp32 or fp16
COARSE_TOLERANCE = 1.0  # bf16, or 8 bits for the activations or the KV cache


def replay_probe(engine: Engine, probe: Probe, tolerance: float) -> float:
    """Score the probe's tokens, and return the mean difference from the recorded log-probabilities.

    The engine must be idle, and is idle again afterwards.
    """
    prompt = probe.token_ids[: engine.workers.limits.max_model_len]
    engine.receive(Request(id=-1, prompt=prompt, params=SamplingParams(max_tokens=0, logprobs=0, score_prompt=True)))
    outputs: list[Output] = []
    while not outputs:
        outputs = engine.step().outputs
    scores = outputs[0].prompt_scores
    difference = math.inf
    if scores:
        pairs = zip(scores, probe.logprobs, strict=False)
        difference = fmean(abs(score.logprob - recorded) for score, recorded in pairs)
    if difference > tolerance:
        raise NybbleError(
            f"The checkpoint's probe failed: log-probabilities here differ from the quantizer's by {difference:.2f} "
            f"on average, and at most {tolerance} is rounding. A kernel is wrong or config.json was changed.",
            "Try --backend reference to tell which. --no-verify skips this check.",
        )
    return difference
