"""Measures what quantizing lost, on held-out text."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.nn.layers import Norm
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.stream import StreamOps
from nybble_quantize.calibration.vocabulary import vocabulary_chunks

_PROBE_TOKENS = 48
_CPU_BUDGET_FLOPS = 3e12  # about half a minute on two cores
MAX_TOKENS = 8192


def affordable_tokens(num_parameters: int, device: torch.device) -> int:
    """Each token goes through two models, at two operations a parameter."""
    if device.type != "cpu":
        return MAX_TOKENS
    return min(MAX_TOKENS, max(256, int(_CPU_BUDGET_FLOPS / (4 * num_parameters))))


@dataclass(frozen=True, slots=True)
class Subject:
    model: Checkpoint
    hidden: Tensor  # [num_tokens, hidden]: what its last block made of the windows


def measure(windows: list[list[int]], subjects: list[Subject], ops: StreamOps, *, text: str) -> tuple[Evidence, Probe]:
    """`subjects` are the original and then the candidate.

    The vocabulary is scanned in chunks, so neither a whole head nor all the logits are ever in memory.
    """
    device, ends = ops.device, set(accumulate(map(len, windows)))
    scored = torch.tensor([row for row in range(max(ends)) if row + 1 not in ends])
    targets = torch.tensor([token for window in windows for token in window[1:]], device=device)
    heads, inputs = [subject.model.matrices[subject.model.layout.head] for subject in subjects], []
    for subject, head in zip(subjects, heads, strict=True):
        x = Norm(ops, subject.model, subject.model.layout.names.final_norm)(subject.hidden[scored].to(device))
        inputs.append(ops.prepare(x, head.transform.to(device)) if head.transform else x)

    target_logits = torch.zeros(2, len(targets), device=device)
    normalizer, best = (torch.full_like(target_logits, -torch.inf, dtype=torch.float64) for _ in range(2))
    top, gap = torch.zeros_like(target_logits, dtype=torch.int64), torch.zeros_like(normalizer[0])
    for rows in vocabulary_chunks(heads[0], inputs[0]):
        logits = torch.stack(
            [x @ head.read(rows).to(device).dequantize().T for x, head in zip(inputs, heads, strict=True)]
        )
        inside = (targets >= rows.start) & (targets < rows.stop)
        target_logits[:, inside] = logits[:, inside, targets[inside] - rows.start]
        largest, ids = logits.max(-1)
        top, best = (ids + rows.start).where(largest > best, top), best.maximum(largest)
        mass = logits.logsumexp(-1).double()
        normalizer = normalizer.logaddexp(mass)
        chunk_gap = (logits[0].softmax(-1) * (logits[0] - logits[1])).sum(-1)
        gap = gap.lerp(chunk_gap.double(), (mass[0] - normalizer[0]).exp())

    kl = gap - normalizer[0] + normalizer[1]  # KL(p || q) = E_p[logit_p - logit_q] - log Z_p + log Z_q
    logprobs = target_logits - normalizer
    if not logprobs.isfinite().all():
        raise NybbleError("The model's outputs are not finite on the text.", "Check its weights.")
    original_perplexity, perplexity = (-logprobs.mean(-1)).clamp_max(700).exp().tolist()
    evidence = Evidence(
        text=text,
        num_tokens=len(targets),
        kl=max(0.0, float(kl.mean())),
        top1=float((top[0] == top[1]).double().mean()),
        perplexity=perplexity,
        original_perplexity=original_perplexity,
    )
    probe_ids = windows[0][:_PROBE_TOKENS]
    return evidence, Probe(
        token_ids=probe_ids, logprobs=[round(x, 4) for x in logprobs[1, : len(probe_ids) - 1].tolist()]
    )
