"""The evidence and the probe that a checkpoint records: what quantizing lost, on held-out text."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_kernels.packing import ceil_div
from nybble_model.nn.weights import ModelWeights
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.quality.predictors import HeadLogits
from nybble_quantize.quality.scoring import Windows, score_tokens, summarize

PROBE_TOKENS = 48
MIN_PREDICTED_TOKENS = 2048  # on a few hundred, the noise is as large as the difference between two recipes
MAX_TOKENS = 8192
_CPU_BUDGET_FLOPS = 3e12  # about half a minute on two cores


def num_evidence_windows(num_parameters: int, device: torch.device, *, length: int) -> int:
    """How many held-out windows of that length to measure on. More than the least are used where they cost little."""
    most = MAX_TOKENS // length
    if device.type != "cpu":
        return most
    least = ceil_div(MIN_PREDICTED_TOKENS, length - 1)
    window_flops = 4 * num_parameters * length  # two models, at two operations a parameter
    return min(most, max(least, int(_CPU_BUDGET_FLOPS / window_flops)))


@dataclass(frozen=True, slots=True)
class ModelRun:
    """A model, and what its last layer made of a text."""

    weights: ModelWeights
    hidden: Tensor  # [num_tokens, hidden_size]


def measure(
    windows: Windows, original: ModelRun | None, candidate: ModelRun, ops: ExactBackend, *, text: str
) -> tuple[Evidence | None, Probe]:
    """The candidate's KL divergence from the original, and more, on the windows of the text named `text`.

    Without an `original` there is no evidence, only the probe.
    """
    candidate_logits = HeadLogits(candidate.weights, candidate.hidden, windows, ops)
    original_logits = candidate_logits
    if original is not None:
        original_logits = HeadLogits(original.weights, original.hidden, windows, ops)
    by_token = score_tokens(windows, original_logits, candidate_logits, ops.device)

    probe_ids = windows[0][:PROBE_TOKENS]
    probe_logprobs = by_token.logprobs[: len(probe_ids) - 1].tolist()
    probe = Probe(token_ids=probe_ids, logprobs=[round(logprob, 4) for logprob in probe_logprobs])
    if original is None:
        return None, probe

    scores = summarize(windows, [by_token])
    evidence = Evidence(
        text=text,
        num_tokens=scores.num_tokens,
        kl=scores.kl,
        kl_stderr=scores.kl_stderr,
        top1=scores.top1,
        perplexity=scores.perplexity,
        original_perplexity=scores.original_perplexity,
    )
    return evidence, probe
