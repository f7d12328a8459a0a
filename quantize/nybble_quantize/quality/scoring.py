"""Compares two models' next-token distributions, and sums the result up with its standard error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_quantize.calibration.vocabulary import logit_chunks

Windows = list[list[int]]  # token ids; each token but a window's first is predicted

_LARGEST_LOSS = 700  # nats; its exponential is near the largest float


class Logits(Protocol):
    """A model's logits for some predicted tokens. They are read in chunks, so they need never all be in memory."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def row_cost(self) -> int:
        """How many numbers reading one entry of the vocabulary takes."""

    def read(self, token_ids: slice) -> Tensor:
        """[num_predicted, len(token_ids)] fp32."""


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenScores:
    """What was measured at each predicted token. All are [num_predicted] float64, on the host."""

    kl: Tensor
    agreement: Tensor  # 1 where the two models' top tokens are the same
    logprobs: Tensor
    original_logprobs: Tensor


class Scores(msgspec.Struct, frozen=True, kw_only=True):
    """A model's quality on a text, against the original."""

    num_windows: int
    num_tokens: int  # that were predicted
    kl: float
    kl_stderr: float | None  # None for a single window
    top1: float
    perplexity: float
    original_perplexity: float


class _Distributions:
    """One model's predicted distributions, summed up while its vocabulary is scanned in chunks."""

    def __init__(self, logits: Logits, targets: Tensor) -> None:
        self._logits = logits
        self._targets = targets
        self._target_logits = torch.zeros(len(targets), device=targets.device)
        self._top_logits = torch.full_like(self._target_logits, -torch.inf)
        self.top_ids = torch.zeros_like(targets)
        self.log_normalizer = torch.full_like(self._target_logits, -torch.inf, dtype=torch.float64)

    def scan(self, token_ids: slice) -> tuple[Tensor, Tensor]:
        """Take in a run of the vocabulary. Returns its logits, and their logsumexp."""
        logits = self._logits.read(token_ids).to(self._targets.device)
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
        return logprobs.cpu()


def score_tokens(windows: Windows, original: Logits, candidate: Logits, device: torch.device) -> TokenScores:
    """Compare the two models at each predicted token. If they are one object, it is read once."""
    targets = torch.tensor([token for window in windows for token in window[1:]], device=device)
    p = _Distributions(original, targets)
    q = p if candidate is original else _Distributions(candidate, targets)

    mean_gap = torch.zeros_like(p.log_normalizer)  # E_p[logit_p - logit_q] over the vocabulary so far
    with stage("Comparing predictions", original.vocab_size) as scanned:
        for token_ids in logit_chunks(original.vocab_size, max(original.row_cost, candidate.row_cost)):
            p_logits, p_log_mass = p.scan(token_ids)
            if q is not p:
                q_logits, _ = q.scan(token_ids)
                chunk_gap = (p_logits.softmax(-1) * (p_logits - q_logits)).sum(-1)
                chunk_share = (p_log_mass - p.log_normalizer).exp()
                mean_gap = mean_gap.lerp(chunk_gap.double(), chunk_share)
            scanned.advance(token_ids.stop - token_ids.start)
    return TokenScores(
        kl=(mean_gap - p.log_normalizer + q.log_normalizer).cpu(),
        agreement=(p.top_ids == q.top_ids).double().cpu(),
        logprobs=q.logprobs(),
        original_logprobs=p.logprobs(),
    )


def summarize(windows: Windows, parts: Sequence[TokenScores]) -> Scores:
    """The means over all predicted tokens. `parts` cover the windows in order."""
    kl = torch.cat([part.kl for part in parts])
    return Scores(
        num_windows=len(windows),
        num_tokens=len(kl),
        kl=max(0.0, float(kl.mean())),
        kl_stderr=clustered_standard_error(kl, [len(window) - 1 for window in windows]),
        top1=float(torch.cat([part.agreement for part in parts]).mean()),
        perplexity=_perplexity(torch.cat([part.logprobs for part in parts])),
        original_perplexity=_perplexity(torch.cat([part.original_logprobs for part in parts])),
    )


def clustered_standard_error(values: Tensor, cluster_sizes: list[int]) -> float | None:
    """The standard error of the mean of `values`, which come in runs. None for a single run.

    The tokens of a window share a topic and a context, so only whole windows count as independent samples. With
    windows of one length, this is the standard deviation of their means over the root of their number.
    """
    num_clusters = len(cluster_sizes)
    if num_clusters < 2:
        return None
    deviations = values - values.mean()
    cluster_sums = torch.stack([cluster.sum() for cluster in deviations.split(cluster_sizes)])
    variance_of_sum = float(cluster_sums.square().sum()) * num_clusters / (num_clusters - 1)
    return math.sqrt(variance_of_sum) / len(values)


def _perplexity(logprobs: Tensor) -> float:
    return float((-logprobs.mean()).clamp_max(_LARGEST_LOSS).exp())
