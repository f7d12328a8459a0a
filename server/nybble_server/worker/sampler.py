"""Turns a step's logits into tokens and log-probabilities."""

import hashlib
import struct
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend, Draw
from nybble_server.engine.plan import Plan, Result, Score, Work
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.logit_edits import LogitEdits

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_GREEDY = Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.0)
_NOT_FINITE = -1  # what `Backend.sample` gives for a row that it cannot draw from


def pick_tokens(ops: Backend[Any], logits: Tensor, plan: Plan) -> list[Result]:
    """The result of each work. `logits` is [num_logits, vocab] fp32, in the plan's order, and is changed in place."""
    draws: list[Draw] = []  # one for each row
    logprobs: dict[int, Tensor] = {}
    edits = LogitEdits()
    for work in plan:
        if _needs_logprobs(work):
            logprobs[work.request_id] = logits[len(draws) : len(draws) + work.num_logits].log_softmax(-1)
        draws += [_GREEDY] * work.num_scored  # only a check that those rows are finite
        for num_drafted in range(work.num_draws):
            position = work.end - work.num_draft + num_drafted
            if work.penalties or work.early_bans or work.masks:
                edits.add(len(draws), work, num_drafted, position, logits.shape[1])
            draws.append(_draw(work.params, position))
    edits.apply(logits)

    picked = ops.sample(logits, draws) if draws else []
    results = []
    row = 0
    for work in plan:
        results.append(_result(work, picked[row : row + work.num_logits], logprobs.get(work.request_id)))
        row += work.num_logits
    return results


def pick_draft_tokens(ops: Backend[Any], logits: Tensor, plan: Plan, *, shift: int) -> list[Result]:
    """A drafter's token for each work that draws, scored at the work's temperature. `logits` is changed in place.

    The token will stand `shift` positions after the work's end. It is drawn with the random number that the model
    will use there, so the two agree as far as their distributions do.
    """
    drawing = [work for work in plan if work.num_logits]
    edits = LogitEdits()
    for row, work in enumerate(drawing):
        edits.add(row, work, 0, work.end + shift, logits.shape[1])
    edits.apply(logits)
    picked = ops.sample(logits, [_draw(work.params, work.end + shift) for work in drawing]) if drawing else []

    temperatures = logits.new_tensor([work.params.temperature or 1.0 for work in drawing])
    logprobs = (logits / temperatures[:, None]).log_softmax(-1)[range(len(picked)), picked].nan_to_num(0.0).tolist()
    results = {}
    for work, token, logprob in zip(drawing, picked, logprobs, strict=True):
        if token != _NOT_FINITE:
            results[work.request_id] = Result(token_ids=[token], scores=[Score(logprob, alternatives=[], rank=0)])
    return [results.get(work.request_id, Result()) for work in plan]


def reads_only_best(plan: Plan) -> bool:
    """Whether `pick_tokens` needs nothing of a row but its first largest logit."""
    for work in plan:
        is_edited = work.penalties or work.early_bans or work.masks
        if work.num_logits and (is_edited or work.params.temperature > 0 or _needs_logprobs(work)):
            return False
    return True


def _needs_logprobs(work: Work) -> bool:
    return work.num_scored > 0 or work.params.logprobs is not None


def _result(work: Work, picked: list[int], logprobs: Tensor | None) -> Result:
    num_scored = work.num_scored
    if _NOT_FINITE in picked[:num_scored]:
        return Result(failed=True)
    result = Result()
    for token, drafted in zip(picked[num_scored:], [*work.draft, None], strict=False):
        if token == _NOT_FINITE:
            result.failed = True
            break
        result.token_ids.append(token)
        if token != drafted:
            break
    if logprobs is not None:
        prompt_scores = _scores(logprobs, _scored_tokens(work), work.params.prompt_logprobs)
        result.scores = prompt_scores + _scores(logprobs[num_scored:], result.token_ids, work.params.logprobs)
    return result


def _scored_tokens(work: Work) -> list[int]:
    """The prompt token that follows each of the work's first `num_scored` rows of logits."""
    following = work.token_ids[1:]
    if work.next_token_id is not None:
        following.append(work.next_token_id)
    first = len(work.token_ids) - work.num_logits
    return following[first : first + work.num_scored]


def _draw(params: SamplingParams, position: int) -> Draw:
    if params.temperature == 0:
        return _GREEDY
    # Keyed by seed and position, so that neither neighbours, a preemption nor a draft can change the draw.
    digest = hashlib.blake2b(struct.pack("<QQ", params.seed, position), digest_size=8).digest()
    uniform = (int.from_bytes(digest, "little") >> 11) / 2**53  # a float holds 53 of the 64 bits
    return Draw(params.temperature, max(params.top_k, 0), params.top_p, params.min_p, uniform)


def _scores(logprobs: Tensor, targets: list[int], num_alternatives: int | None) -> list[Score]:
    """Score each target by its own row of `logprobs`, from the first row on. Those rows are overwritten."""
    if not targets or num_alternatives is None:
        return []
    logprobs = logprobs[: len(targets)].clamp_min_(_LOWEST_LOGPROB)
    chosen = logprobs[range(len(targets)), targets]
    top = logprobs.topk(min(num_alternatives, logprobs.shape[1]))
    # In place, since summing a bool tensor would copy it to int64. fp32 counts exactly to 2**24.
    ranks = logprobs.ge_(chosen[:, None]).sum(-1)
    rows = zip(chosen.tolist(), top.indices.tolist(), top.values.tolist(), ranks.tolist(), strict=True)
    return [Score(logprob, list(zip(ids, values, strict=True)), int(rank)) for logprob, ids, values, rank in rows]
