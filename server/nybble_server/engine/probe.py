"""Proves at start-up that this machine computes what the quantizer measured."""

import logging
import math
from statistics import fmean

from nybble_model.errors import NybbleError
from nybble_model.storage.manifest import Probe
from nybble_server.engine.core import Engine
from nybble_server.engine.messages import Output, Request
from nybble_server.engine.plan import Numerics
from nybble_server.engine.sampling_params import SamplingParams

log = logging.getLogger(__name__)

# Mean absolute differences in log-probability.
# A CPU has measured what its rounding does to this very text. The margin is for float32 sums in another order.
_MARGIN = 0.02
# A GPU has not. With the reference ops, float16 moves Pythia-160M by 0.02, and bfloat16 with an 8-bit KV cache moves
# SmolLM2-135M by 0.05. A false alarm takes down a healthy fleet, so the limits are several times that.
_FLOAT16_TOLERANCE = 0.15
_COARSE_TOLERANCE = 0.4


def replay_probe(engine: Engine, probe: Probe, numerics: Numerics) -> None:
    """Score the probe's tokens, and raise NybbleError unless rounding explains how they differ from the record.

    The engine must be idle, and is idle again afterwards.
    """
    prompt = probe.token_ids[: engine.workers.limits.max_model_len]
    engine.receive(Request(id=-1, prompt=prompt, params=SamplingParams(max_tokens=0, prompt_logprobs=0)))
    outputs: list[Output] = []
    while not outputs:
        outputs = engine.step().outputs
    scores = outputs[0].prompt_scores
    difference = math.inf
    if scores:
        pairs = zip(scores, probe.logprobs, strict=False)
        difference = fmean(abs(score.logprob - recorded) for score, recorded in pairs)
    tolerance = rounding_tolerance(numerics, len(prompt) - 1)
    if not difference <= tolerance:  # NaN fails too
        raise NybbleError(
            f"The checkpoint's probe failed: log-probabilities here differ from the quantizer's by {difference:.3f} "
            f"on average, and at most {tolerance:.3f} is rounding. A kernel is wrong, config.json was changed, or "
            "the precision is too low for this model.",
            "Try --backend reference to tell which. Deliberate changes go through --hf-overrides, and --no-verify "
            "skips this check.",
        )
    log.info("Checksums match, and the probe is within %.3f (limit %.3f).", difference, tolerance)


def rounding_tolerance(numerics: Numerics, num_scores: int) -> float:
    """The mean error that rounding may cause in the first log-probabilities of the probe's text."""
    if numerics.token_errors:
        return fmean(numerics.token_errors[:num_scores]) + _MARGIN
    is_float16 = numerics.activations == numerics.kv_dtype == "float16"
    return _FLOAT16_TOLERANCE if is_float16 else _COARSE_TOLERANCE
