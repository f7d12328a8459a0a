"""The evidence and the probe that a checkpoint records: what quantizing lost, on held-out text."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nybble_model.nn.weights import ModelWeights
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.quality.predictors import HeadLogits
from nybble_quantize.quality.scoring import Windows, score_tokens, summarize

_PROBE_TOKENS = 48
_CPU_BUDGET_FLOPS = 3e12  # about half a minute on two cores
MAX_TOKENS = 8192


def affordable_tokens(num_parameters: int, device: torch.device) -> int:
    """How many held-out tokens to measure on. Each goes through two models, at two operations a parameter."""
    if device.type != "cpu":
        return MAX_TOKENS
    return min(MAX_TOKENS, max(256, int(_CPU_BUDGET_FLOPS / (4 * num_parameters))))


@dataclass(frozen=True, slots=True)
class ModelRun:
    """A model, and what its last layer made of a text."""

    weights: ModelWeights
    hidden: Tensor  # [num_tokens, hidden_size]


def measure(
    windows: Windows, original: ModelRun, candidate: ModelRun, ops: ExactBackend, *, text: str
) -> tuple[Evidence, Probe]:
    """The candidate's KL divergence from the original, and more, on the windows of the text named `text`."""
    original_logits = HeadLogits(original.weights, original.hidden, windows, ops)
    candidate_logits = HeadLogits(candidate.weights, candidate.hidden, windows, ops)
    by_token = score_tokens(windows, original_logits, candidate_logits, ops.device)
    scores = summarize(windows, [by_token])
    evidence = Evidence(
        text=text,
        num_tokens=scores.num_tokens,
        kl=scores.kl,
        top1=scores.top1,
        perplexity=scores.perplexity,
        original_perplexity=scores.original_perplexity,
    )
    probe_ids = windows[0][:_PROBE_TOKENS]
    probe_logprobs = by_token.logprobs[: len(probe_ids) - 1].tolist()
    return evidence, Probe(token_ids=probe_ids, logprobs=[round(logprob, 4) for logprob in probe_logprobs])
