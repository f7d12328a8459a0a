"""Measures what quantizing lost, on held-out text."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

from nybble_kernels.weights import Weight
from nybble_model.errors import NybbleError
from nybble_model.manifest import Evidence, Probe
from nybble_quantize.matrices import row_chunks

_PROBE_TOKENS = 48
_CHUNK_LOGITS = 1 << 22
_CPU_BUDGET_FLOPS = 3e12  # about half a minute on two cores
MAX_TOKENS = 8192


def affordable_tokens(num_parameters: int, device: torch.device) -> int:
    """Each token goes through two models, at two operations a parameter."""
    if device.type != "cpu":
        return MAX_TOKENS
    return min(MAX_TOKENS, max(256, int(_CPU_BUDGET_FLOPS / (4 * num_parameters))))


def measure(
    windows: list[list[int]],
    hidden: tuple[Tensor, Tensor],
    heads: tuple[Callable[[slice], Weight], Callable[[slice], Weight]],
    vocab_size: int,
) -> tuple[Evidence, Probe]:
    """`hidden` (the head's inputs, [num_tokens, K]) and `heads` (row readers) are each (original, quantized).

    The vocabulary is scanned in chunks, so neither a whole head nor all the logits are ever in memory.
    """
    device = hidden[0].device
    ends = set(accumulate(map(len, windows)))
    scored = torch.tensor([row for row in range(len(hidden[0])) if row + 1 not in ends], device=device)
    targets = torch.tensor([token for window in windows for token in window[1:]], device=device)
    inputs = [x[scored] for x in hidden]

    target_logits = torch.zeros(2, len(targets), device=device)
    normalizers, bests, best_ids, gaps = [], [], [], []
    for rows in row_chunks((vocab_size, max(inputs[0].shape)), _CHUNK_LOGITS):
        logits = torch.stack([x @ head(rows).to(device).dequantize().T for x, head in zip(inputs, heads, strict=True)])
        inside = (targets >= rows.start) & (targets < rows.stop)
        target_logits[:, inside] = logits[:, inside, targets[inside] - rows.start]
        best, best_id = logits.max(-1)
        normalizers.append(logits.logsumexp(-1))
        bests.append(best)
        best_ids.append(best_id + rows.start)
        gaps.append((logits[0].softmax(-1) * (logits[0] - logits[1])).sum(-1))

    by_chunk = torch.stack(normalizers, -1).double()  # [2, tokens, chunks]
    normalizer = by_chunk.logsumexp(-1)
    # KL(p || q) = E_p[logit_p - logit_q] - log Z_p + log Z_q
    kl = (by_chunk[0].softmax(-1) * torch.stack(gaps, -1)).sum(-1) - normalizer[0] + normalizer[1]
    top = torch.stack(best_ids, -1).gather(-1, torch.stack(bests, -1).argmax(-1, keepdim=True))
    logprobs = target_logits - normalizer
    if not logprobs.isfinite().all():
        raise NybbleError("The model's outputs are not finite on the held-out text.", "Check the source model.")
    original_perplexity, perplexity = (-logprobs.mean(-1)).clamp_max(700).exp().tolist()
    evidence = Evidence(
        text="built-in held-out text",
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
