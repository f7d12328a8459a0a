"""Measures what quantizing lost, on held-out text."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from nybble_model.errors import NybbleError
from nybble_model.nn.head import Head
from nybble_model.nn.weights import ModelWeights
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.vocabulary import vocabulary_chunks

_PROBE_TOKENS = 48
_CPU_BUDGET_FLOPS = 3e12  # about half a minute on two cores
_LARGEST_LOSS = 700  # nats; its exponential is near the largest float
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


class _Predictions:
    """One model's predicted distributions, summed up while its vocabulary is scanned in chunks."""

    def __init__(self, run: ModelRun, rows: Tensor, targets: Tensor, ops: ExactBackend) -> None:
        self._ops = ops
        self._targets = targets
        self._head = Head(ops, run.weights)
        self.matrix = run.weights.matrices[run.weights.layout.head]
        self.inputs = self._head.prepare(run.hidden[rows].to(ops.device))
        self._target_logits = torch.zeros(len(targets), device=ops.device)
        self._top_logits = torch.full_like(self._target_logits, -torch.inf)
        self.top_ids = torch.zeros_like(targets)
        self.log_normalizer = torch.full_like(self._target_logits, -torch.inf, dtype=torch.float64)

    def scan(self, token_ids: slice) -> tuple[Tensor, Tensor]:
        """Take in a run of the vocabulary. Returns its logits, and their logsumexp."""
        logits = self._head.logits(self.inputs, self._ops.load(self.matrix.read(token_ids)))
        is_inside = (self._targets >= token_ids.start) & (self._targets < token_ids.stop)
        self._target_logits[is_inside] = logits[is_inside, self._targets[is_inside] - token_ids.start]
        largest, columns = logits.max(-1)
        self.top_ids = torch.where(largest > self._top_logits, columns + token_ids.start, self.top_ids)
        self._top_logits = self._top_logits.maximum(largest)
        log_mass = logits.logsumexp(-1).double()
        self.log_normalizer = self.log_normalizer.logaddexp(log_mass)
        return logits, log_mass

    def logprobs(self) -> Tensor:
        """Of the targets, once all the vocabulary is scanned."""
        logprobs = self._target_logits - self.log_normalizer
        if not logprobs.isfinite().all():
            raise NybbleError("The model's outputs are not finite on the text.", "Check its weights.")
        return logprobs

    def perplexity(self) -> float:
        return float((-self.logprobs().mean()).clamp_max(_LARGEST_LOSS).exp())


def measure(
    windows: list[list[int]], original: ModelRun, candidate: ModelRun, ops: ExactBackend, *, text: str
) -> tuple[Evidence, Probe]:
    """The candidate's KL divergence from the original, and more, on the windows of the text named `text`.

    The vocabulary is scanned in chunks, so neither a whole head nor all the logits are ever in memory.
    """
    window_ends = set(accumulate(map(len, windows)))
    rows = torch.tensor([row for row in range(max(window_ends)) if row + 1 not in window_ends])
    targets = torch.tensor([token for window in windows for token in window[1:]], device=ops.device)
    p = _Predictions(original, rows, targets, ops)
    q = _Predictions(candidate, rows, targets, ops)

    mean_gap = torch.zeros_like(p.log_normalizer)  # E_p[logit_p - logit_q] over the vocabulary so far
    for token_ids in vocabulary_chunks(p.matrix, p.inputs):
        p_logits, p_log_mass = p.scan(token_ids)
        q_logits, _ = q.scan(token_ids)
        chunk_gap = (p_logits.softmax(-1) * (p_logits - q_logits)).sum(-1)
        chunk_share = (p_log_mass - p.log_normalizer).exp()
        mean_gap = mean_gap.lerp(chunk_gap.double(), chunk_share)
    kl = mean_gap - p.log_normalizer + q.log_normalizer

    evidence = Evidence(
        text=text,
        num_tokens=len(targets),
        kl=max(0.0, float(kl.mean())),
        top1=float((p.top_ids == q.top_ids).double().mean()),
        perplexity=q.perplexity(),
        original_perplexity=p.perplexity(),
    )
    probe_ids = windows[0][:_PROBE_TOKENS]
    probe_logprobs = q.logprobs()[: len(probe_ids) - 1].tolist()
    return evidence, Probe(token_ids=probe_ids, logprobs=[round(logprob, 4) for logprob in probe_logprobs])
