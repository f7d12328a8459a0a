"""Turns a step's logits into tokens and log-probabilities."""

import hashlib
import math
import struct
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Draw
from nybble_server.engine.plan import Plan, Result, Score, Work
from nybble_server.engine.sampling_params import SamplingParams

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_GREEDY = Draw(0.0, 0, 1.0, 0.0, 0.0)


def pick_tokens(ops: Backend[Any], logits: Tensor, plan: Plan) -> list[Result]:
    """logits: [num_logits, vocab] fp32, in the plan's order. They are changed in place."""
    draws: list[Draw] = []
    logprobs: dict[int, Tensor] = {}
    for work in plan:
        if work.params.logprobs is not None:
            logprobs[work.request_id] = logits[len(draws) : len(draws) + work.num_logits].log_softmax(-1)
        draws += [_GREEDY] * (work.num_logits - work.num_draws)  # for a scored row, only a check that it is finite
        for index in range(work.num_draws):
            _adjust(logits, len(draws), work, index)
            draws.append(_draw(work.params, work.end - work.num_draft + index))

    picked, results, row = ops.sample(logits, draws) if draws else [], [], 0
    for work in plan:
        results.append(_result(work, picked[row : row + work.num_logits], logprobs.get(work.request_id)))
        row += work.num_logits
    return results


def _result(work: Work, picked: list[int], logprobs: Tensor | None) -> Result:
    num_scored = work.num_logits - work.num_draws
    if -1 in picked[:num_scored]:
        return Result(failed=True)
    result = Result()
    for token, guess in zip(picked[num_scored:], [*work.draft, None], strict=False):
        if token == -1:
            result.failed = True
            break
        result.token_ids.append(token)
        if token != guess:
            break
    if logprobs is not None and work.params.logprobs is not None:
        following = work.token_ids[1:] + ([] if work.next_token_id is None else [work.next_token_id])
        targets = following[len(work.token_ids) - work.num_logits :][:num_scored] + result.token_ids
        result.scores = _scores(logprobs[: len(targets)], targets, work.params.logprobs) if targets else []
    return result


def _draw(params: SamplingParams, position: int) -> Draw:
    if params.temperature == 0:
        return _GREEDY
    # Keyed by seed and position, so that neither neighbours, a preemption nor a draft can change the draw.
    digest = hashlib.blake2b(struct.pack("<QQ", params.seed, position), digest_size=8).digest()
    uniform = (int.from_bytes(digest, "little") >> 11) / 2**53
    return Draw(params.temperature, max(params.top_k, 0), params.top_p, params.min_p, uniform)


def _adjust(logits: Tensor, row: int, work: Work, index: int) -> None:
    """For the draw that follows `index` tokens of the draft."""
    params = work.params
    history = work.history + work.draft[:index] if index else work.history
    if params.repetition_penalty != 1:
        seen = torch.tensor(list(set(history)), device=logits.device)
        values = logits[row, seen]
        penalty = params.repetition_penalty
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)

    shifts = dict(params.logit_bias)
    if params.presence_penalty or params.frequency_penalty:
        for token, count in Counter(history[work.num_prompt_tokens :]).items():
            shifts[token] = shifts.get(token, 0.0) - params.presence_penalty - params.frequency_penalty * count
    if work.masks:
        allowed = np.unpackbits(np.frombuffer(work.masks[index], np.uint8), count=logits.shape[1], bitorder="little")
        logits[row].masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -math.inf)
    is_early = work.end - work.num_draft + index - work.num_prompt_tokens < params.min_tokens
    # Where a grammar leaves nothing but stop tokens, it wins over min_tokens.
    if is_early and (not work.masks or allowed.sum() > allowed[params.stop_token_ids].sum()):
        shifts |= dict.fromkeys(params.stop_token_ids, -math.inf)
    if shifts:
        logits[row, list(shifts)] += torch.tensor(list(shifts.values()), device=logits.device)


def _scores(logprobs: Tensor, targets: list[int], num_alternatives: int) -> list[Score]:
    logprobs = logprobs.clamp_min_(_LOWEST_LOGPROB)
    chosen = logprobs[range(len(targets)), targets].tolist()
    values, ids = (part.tolist() for part in logprobs.topk(min(num_alternatives, logprobs.shape[1])))
    return [Score(c, list(zip(i, v, strict=True))) for c, i, v in zip(chosen, ids, values, strict=True)]
