"""Compares a GPU's kernels with the reference on a model's own weights, before the model is loaded."""

# The whole model would take the reference minutes. So each trial is a model of one layer, between the first rows of
# the embedding and of the head, and layers are chosen so that every weight format and kind of state is in some trial.
# A trial is captured as the server's model is, so it runs the same fused kernels, graphs and split attention.
#
# No fixed limit would do: outliers make some layers a hundred times as sensitive to rounding as others. So the
# reference runs twice, in fp32 and in the server's types, and the limit follows from how far apart those two are.
# Tokens at which a router nearly ties are left out.

import logging
import math
import random
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend, Draw
from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.packing import ceil_div
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weights import ALL, Weight
from nybble_model.architecture.experts import experts_of
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import ModelSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import SiteInput
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.experts import read_routing
from nybble_model.nn.weights import ModelWeights, Overlay
from nybble_model.planning.sharding import Shard
from nybble_server.engine.plan import Limits, Plan, PoolSize, StateMove, StateSlots, Work
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.worker.input_buffers import InputBuffers
from nybble_server.worker.near_ties import is_near_tie

log = logging.getLogger(__name__)

WRONG_KERNEL_REMEDY = "Run `nybble doctor` to find the kernel at fault. --no-verify skips this check."

# The new tokens of three sequences in each step: a long prompt, a shorter one, prompts beside decoding sequences, and
# decode steps with and without padding. By then the first sequence is long enough for attention to split it.
_STEPS = [(264, 0, 0), (70, 0, 0), (1, 29, 0), (1, 1, 7), (1, 1, 1), (1, 1, 0), (1, 0, 0)]
# A server whose steps can be longer than this may multiply those in another way, so one comes first.
_SHORT_STEP_TOKENS = 512
_LONG_STEP_TOKENS = 2048
_MAX_SEQS = 4  # of a step. The long step has as many of its own, and a decode step of three is padded to it.
_MAX_LOGITS = 32  # of a step
_MAX_VOCAB = 4096
# Kernels round in a few more places than the reference, such as weights and attention's probabilities.
_ROUNDING_FACTOR = 4
# Temperature, top_k, top_p and min_p. Each filter is strong enough to change most draws.
_SAMPLINGS = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (2.0, 2, 1.0, 0.0), (2.0, 0, 0.2, 0.0), (2.0, 0, 1.0, 0.5)]
_NUM_DRAWS = 8 * len(_SAMPLINGS)
_MOST_OTHER_DRAWS = 2  # rounding may move a draw that falls on the border between two tokens


def check_kernels(
    ops: Backend[Any],
    checkpoint: Checkpoint,
    shard: Shard,
    max_model_len: int,
    max_tokens_per_step: int,
    states: StateSlots | None = None,
) -> None:
    """Raise NybbleError if `ops` computes this shard's kinds of layer wrongly, or samples wrongly.

    A tensor rank checks its own part of each layer, and needs no peer. `states` is the server's, if it has any.
    """
    started_s = time.monotonic()
    vocab = range(min(len(shard.vocab), _MAX_VOCAB))
    plans = _plans(_steps(max_tokens_per_step), max_model_len, len(vocab), len(checkpoint.spec.cache_groups))
    trial_states = None
    if checkpoint.spec.is_recurrent:
        trial_states = _add_state_moves(plans, 0 if states is None else states.max_drafts)
    findings = []
    for layers in _covering_layers(checkpoint, shard.layers):
        name = checkpoint.spec.layers[layers[-1]].name if layers else "the embedding and the head"
        trial = replace(shard, layers=layers, vocab=vocab, has_embedding=True, has_head=True)
        error, limit = _compare(ops, checkpoint, trial, plans, max_model_len, trial_states)
        if not error <= limit:
            raise NybbleError(
                f"The {ops.name} back end computes {name} wrongly on {ops.detail}: its logits differ from the "
                f"reference's by {error:.2%}, and at most {limit:.2%} is rounding.",
                WRONG_KERNEL_REMEDY,
            )
        findings.append(f"{name} within {error:.2%} (limit {limit:.2%})")
    if shard.has_head:
        _check_sampling(ops, checkpoint.spec.vocab_size)
    log.info("The kernels match the reference, in %.1f s: %s.", time.monotonic() - started_s, ", ".join(findings))


def _covering_layers(checkpoint: Checkpoint, layers: range) -> list[range]:
    """A few of the layers, one at the end of each range, that between them have all the traits that any has."""
    if not layers:
        return [layers]
    # The middle ones come first, since the outer ones have the largest outliers, which loosen the limit.
    middle = layers[len(layers) // 2]
    uncovered = {index: _traits(checkpoint, index) for index in sorted(layers, key=lambda index: abs(index - middle))}
    chosen = []
    while any(uncovered.values()):
        best = max(uncovered, key=lambda index: len(uncovered[index]))
        chosen.append(_with_cache_owner(checkpoint.spec, best))
        covered = uncovered[best]
        uncovered = {index: traits - covered for index, traits in uncovered.items()}
    return chosen


def _with_cache_owner(spec: ModelSpec, layer: int) -> range:
    """A range that holds only the layer and, if it borrows a cache, the layer that writes that."""
    for state in spec.layers[layer].states:
        if state.is_borrowed:
            owner = next(index for index in range(layer) if state.name in [own.name for own in spec.states([index])])
            return range(owner, layer + 1, layer - owner)
    return range(layer, layer + 1)


def _traits(checkpoint: Checkpoint, layer: int) -> set[object]:
    """What decides which kernels a layer runs: its kinds of state, weight formats and kinds of input transform."""
    states = checkpoint.spec.layers[layer].states
    traits: set[object] = {(state.group, state.heads, state.rope_dim, state.is_borrowed) for state in states}
    traits.update(replace(state, name="") for state in checkpoint.spec.layers[layer].recurrent_states)
    for site in checkpoint.spec.layers[layer].sites:
        for module in site.modules:
            matrix = checkpoint.matrices[module]
            traits.add((matrix.read(slice(0, 1)).format, site.is_routed))  # experts have kernels of their own
            transform = matrix.transform
            if transform is not None:
                traits.add((transform.gather is None, transform.scale is None, transform.hadamard))
    return traits


def _steps(max_tokens_per_step: int) -> list[tuple[int, ...]]:
    """The new tokens of each sequence in each step."""
    if max_tokens_per_step <= _SHORT_STEP_TOKENS:
        return list(_STEPS)
    length = ceil_div(min(max_tokens_per_step, _LONG_STEP_TOKENS), _MAX_SEQS)
    long_step = (0,) * len(_STEPS[0]) + (length,) * _MAX_SEQS
    return [long_step, *(counts + (0,) * _MAX_SEQS for counts in _STEPS)]


def _plans(steps: list[tuple[int, ...]], max_model_len: int, vocab_size: int, num_groups: int) -> list[Plan]:
    """The steps on random tokens. A sequence that would be longer than the context loses its first tokens."""
    rng = random.Random(0)
    plans: list[Plan] = [[] for _ in steps]
    num_seqs = len(steps[0])
    for seq, counts in enumerate(zip(*steps, strict=True)):
        length = min(sum(counts), max_model_len)
        token_ids = rng.choices(range(vocab_size), k=length)
        blocks = [num_seqs * index + seq for index in range(ceil_div(length, KV_BLOCK))]
        end = length
        for plan, step in zip(reversed(plans), reversed(steps), strict=True):
            start = max(0, end - step[seq])
            most_logits = _MAX_LOGITS // sum(count > 0 for count in step)
            if start < end:
                work = Work(
                    request_id=seq,
                    token_ids=token_ids[start:end],
                    start=start,
                    num_logits=min(end - start, most_logits),
                    next_token_id=None,
                    block_tables=[blocks] * num_groups,
                    params=SamplingParams(),
                    num_prompt_tokens=length,
                )
                plan.append(work)
            end = start
    return [plan for plan in plans if plan]


def _add_state_moves(plans: list[Plan], max_drafts: int) -> StateSlots:
    """Give each sequence a slot, and return the room that takes. A work ends in drafts, which the next one accepts."""
    num_saved: dict[int, int] = {}  # by sequence
    for plan in plans:
        for work in plan:
            seq = work.request_id
            work.state = StateMove(source=seq if work.start else None, slot=seq, num_accepted=num_saved.get(seq, 0))
            work.num_draft = num_saved[seq] = min(max_drafts, len(work.token_ids) - 1)
    return StateSlots(num_running=1 + max(num_saved), num_snapshots=0, max_drafts=max_drafts)


class _ReadOnce:
    """A `LazyWeight` that keeps what it has read, since unpacking another tool's format is slow."""

    def __init__(self, matrix: LazyWeight) -> None:
        self.shape = matrix.shape
        self.transform = matrix.transform
        self.nbytes = matrix.nbytes
        self.column_step = matrix.column_step
        self.is_trellis = matrix.is_trellis
        self._matrix = matrix
        self._parts: dict[str, Weight] = {}

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Weight:
        key = repr((rows, columns))  # slices have no hash before Python 3.12
        if key not in self._parts:
            self._parts[key] = self._matrix.read(rows, columns)
        return self._parts[key]


@dataclass(frozen=True, slots=True)
class _ReferenceRun:
    """What the reference computes at the rows whose logits the plans ask for."""

    logits: Tensor
    router_logits: dict[Site, Tensor]


def _compare(
    ops: Backend[Any],
    checkpoint: Checkpoint,
    trial: Shard,
    plans: list[Plan],
    max_model_len: int,
    states: StateSlots | None,
) -> tuple[float, float]:
    """The largest relative error of a row of the trial's logits, and the most that rounding explains."""
    weights = Overlay(checkpoint, {module: _ReadOnce(matrix) for module, matrix in checkpoint.matrices.items()})
    exact = _run_reference(ReferenceBackend(ops.device), weights, trial, plans)
    rounding = ReferenceBackend(ops.device, dtype=ops.dtype, kv_dtype=ops.kv_dtype)
    rounded = _run_reference(rounding, weights, trial, plans)
    actual = _captured_logits(ops, weights, trial, plans, max_model_len, states)

    noise = _row_errors(rounded.logits, exact.logits)
    is_telling = noise.isfinite()  # where the reference overflows too, the kernels are not at fault
    for index in trial.layers:
        for experts in experts_of(checkpoint.spec.layers[index]):
            router = experts.sites[0]
            routing = read_routing(checkpoint, experts.router).to(ops.device)
            is_telling &= ~is_near_tie(
                exact.router_logits[router], rounded.router_logits[router], routing, _ROUNDING_FACTOR
            )
    error = _row_errors(actual, exact.logits).where(is_telling, 0).max().item()
    most_noise = noise.where(is_telling, 0).max().item()
    return math.inf if math.isnan(error) else error, _ROUNDING_FACTOR * (most_noise + torch.finfo(ops.dtype).eps)


def _row_errors(logits: Tensor, exact: Tensor) -> Tensor:
    """The error of each row as a share of its spread. A shift of a whole row changes no probability."""
    errors: Tensor = (logits - exact).std(1) / exact.std(1)
    return errors


def _keep_own_part(x: Tensor) -> None:
    """Stands in for the sum over tensor ranks."""


def _num_blocks(plans: list[Plan]) -> int:
    return 1 + max(max(work.block_tables[0]) for plan in plans for work in plan)


def _run_reference(ops: ReferenceBackend, weights: ModelWeights, trial: Shard, plans: list[Plan]) -> _ReferenceRun:
    """One pass over the plans' whole sequences."""
    works = [work for plan in plans for work in plan]
    token_ids: list[int] = []
    first_rows, spans, tables = [], [], []
    for seq in sorted({work.request_id for work in works}):
        own = [work for work in works if work.request_id == seq]
        first_rows.append(len(token_ids))
        token_ids += [token for work in own for token in work.token_ids]
        spans.append(range(own[-1].end))
        tables.append(own[-1].block_tables[0])
    rows = [first_rows[work.request_id] + p for work in works for p in range(work.end - work.num_logits, work.end)]

    decoder = Decoder(ops, weights, trial, _keep_own_part)
    num_groups = len(decoder.spec.cache_groups)
    batch = make_batch(spans, tables, token_ids, ops.device, num_groups=num_groups)
    router_logits = {}

    def keep_router_logits(site: Site, x: SiteInput, outputs: list[Tensor]) -> None:
        if site.is_router:
            router_logits[site] = outputs[0][rows]

    caches = decoder.new_kv_caches([_num_blocks(plans)] * num_groups, num_slots=len(spans))
    logits = decoder(batch, caches, keep_router_logits)
    return _ReferenceRun(logits[rows], router_logits)


def _captured_logits(
    ops: Backend[Any],
    weights: ModelWeights,
    trial: Shard,
    plans: list[Plan],
    max_model_len: int,
    states: StateSlots | None,
) -> Tensor:
    """The logits that the plans ask for, step by step as a server computes them."""
    decoder = Decoder(ops, weights, trial, _keep_own_part)
    pools = [PoolSize(_num_blocks(plans), group.window) for group in decoder.spec.cache_groups]
    limits = Limits(
        max_model_len=max_model_len,
        max_num_seqs=_MAX_SEQS,
        max_tokens_per_step=max(_MAX_LOGITS, *(sum(len(work.token_ids) for work in plan) for plan in plans)),
        max_logits_per_step=_MAX_LOGITS,
        pools=pools,
        block_size=KV_BLOCK,
        states=states,
    )
    num_slots, max_drafts = (1, 0) if states is None else (states.num_slots, states.max_drafts)
    caches = decoder.new_kv_caches([pool.num_blocks for pool in pools], num_slots=num_slots, max_drafts=max_drafts)
    inputs = InputBuffers(limits, ops.device, None, split_drafts=False)
    forward = ops.capture(lambda batch: decoder(batch, caches), inputs.buffers)
    return torch.cat([forward(inputs.write(plan)).clone() for plan in plans])


def _check_sampling(ops: Backend[Any], vocab_size: int) -> None:
    # Logits this far apart leave most of the probability to a few tokens, so that few draws fall near a border.
    logits = 6 * torch.randn(_NUM_DRAWS, vocab_size, generator=torch.Generator().manual_seed(0))
    logits = logits.to(ops.device)
    draws = [Draw(*_SAMPLINGS[row % len(_SAMPLINGS)], uniform=(row + 0.5) / _NUM_DRAWS) for row in range(_NUM_DRAWS)]
    expected = ReferenceBackend(ops.device).sample(logits, draws)
    actual = ops.sample(logits, draws)
    num_other = sum(token != other for token, other in zip(actual, expected, strict=True))
    if num_other > _MOST_OTHER_DRAWS:
        raise NybbleError(
            f"The {ops.name} back end samples wrongly on {ops.detail}: "
            f"{num_other} of {_NUM_DRAWS} tokens differ from the reference's.",
            WRONG_KERNEL_REMEDY,
        )
