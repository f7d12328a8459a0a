"""Turns a step's logits into tokens and log-probabilities."""

import hashlib
import math
import struct
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Draw
from nybble_server.engine.plan import Plan, Result, Score, Work

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)


def pick_tokens(ops: Backend[Any], logits: Tensor, plan: Plan) -> list[Result]:
    """logits: [num_logits, vocab] fp32, in the plan's order. They are changed in place."""
    draws: list[Draw] = []
    logprobs: dict[int, Tensor] = {}
    for work in plan:
        first = len(draws)
        draws += [_GREEDY] * work.num_logits  # for a scored row, only a check that it is finite
        if work.params.logprobs is not None:
            logprobs[work.request_id] = logits[first : len(draws)].log_softmax(-1)
        if work.draws:
            draws[-1] = _draw(work)
            _adjust(logits, len(draws) - 1, work)

    tokens = iter(ops.sample(logits, draws) if draws else ())
    results = []
    for work in plan:
        picked = [next(tokens) for _ in range(work.num_logits)]
        result = Result(token_id=picked[-1] if work.draws else None, failed=-1 in picked)
        if picked and work.params.logprobs is not None and not result.failed:
            targets = [*work.token_ids, picked[-1] if work.next_token_id is None else work.next_token_id][
                -len(picked) :
            ]
            result.scores = _scores(logprobs[work.request_id], targets, work.params.logprobs)
        results.append(result)
    return results


def _draw(work: Work) -> Draw:
    params = work.params
    if params.temperature == 0:
        return _GREEDY
    # Keyed by seed and position, so that neither neighbours nor a preemption can change the draw.
    digest = hashlib.blake2b(struct.pack("<QQ", params.seed, work.end), digest_size=8).digest()
    uniform = (int.from_bytes(digest, "little") >> 11) / 2**53
    return Draw(params.temperature, max(params.top_k, 0), params.top_p, params.min_p, uniform)


def _adjust(logits: Tensor, row: int, work: Work) -> None:
    params = work.params
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(work.history)), device=logits.device)
        values = logits[row, seen]
        penalty = params.repetition_penalty
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)

    shifts = dict(params.logit_bias)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(work.history[work.num_prompt_tokens :]).items():
            shifts[token] = shifts.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
    if work.end - work.num_prompt_tokens < params.min_tokens:
        shifts |= dict.fromkeys(params.stop_token_ids, -math.inf)
    if shifts:
        logits[row, list(shifts)] += torch.tensor(list(shifts.values()), device=logits.device)


def _scores(logprobs: Tensor, targets: list[int], num_alternatives: int) -> list[Score]:
    logprobs = logprobs.clamp_min_(_LOWEST_LOGPROB)
    chosen = logprobs[range(len(targets)), targets].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(num_alternatives, logprobs.shape[1])))
    return [Score(c, list(zip(i, v, strict=True))) for c, i, v in zip(chosen, ids, values, strict=True)]
