"""Measures at start-up what 8-bit activations and the KV cache's type cost this model, and finds the layers to spare.

One outlier among 32 activations leaves the others only a few levels, and some models have such outliers. So a short
text is scored as it would be served and in float32. The choice is made once, from the weights alone, so it needs no
record in the checkpoint, and a token still gets the same bits in any batch.

Where a router nearly ties, any rounding may change a token's experts. That costs several times what the rounding itself
does, and sparing layers is no cure for it. So roundings are judged with the experts that float32 chose.
"""

import copy
import math
import random
from collections.abc import Collection
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.packing import ceil_div
from nybble_model.architecture.sites import Site
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.context import SiteInput
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.rounding import Rounding, RoundingObserver
from nybble_model.planning.sharding import Shard
from nybble_server.engine.plan import RoundingReport
from nybble_server.worker.collectives import Collectives

# KL divergences from float32, in nats a token. docs/cpu.md gives those of real models.
_NEGLIGIBLE_KL = 0.002  # nothing is looked into
_MAX_ACTIVATION_KL = 0.007  # layers are spared until it holds
_NEGLIGIBLE_ERROR = 0.04  # the mean error in a log-probability that goes with _NEGLIGIBLE_KL
# A matmul's rounding error, against how much its outputs vary from token to token. About 0.01 is usual.
_OUTLIER_ERROR = 0.05

# For a checkpoint with no probe. A vocabulary begins with its commonest tokens, and rounding costs as much on a
# random run of them as on prose.
_NUM_TOKENS = 24
_NUM_COMMON_TOKENS = 2000

_NUM_SAMPLED_TOKENS = 2  # the fewest for which attention and recurrent state matter
_NUM_SAMPLED_SCORES = 16


class RoundingSurvey:
    """Runs one CPU rank's shard on a short text with different roundings. All ranks run it, and get one answer."""

    def __init__(
        self, ops: Backend[Any], checkpoint: Checkpoint, decoder: Decoder, shard: Shard, peers: Collectives | None
    ) -> None:
        self._kv_dtype = ops.kv_dtype
        self._decoder = decoder
        self._shard = shard
        self._peers = peers
        self._modules = list(checkpoint.matrices)
        self._token_ids = choose_text(checkpoint)
        self._recorded = None if checkpoint.manifest is None else checkpoint.manifest.probe.logprobs
        self._rounds_activations = ops.int8_activations and checkpoint.format != "dense"
        layers = checkpoint.spec.layers
        self._routed_layers = {site: layer.name for layer in layers for site in layer.sites if site.is_routed}
        self._exact_routes: dict[str, Tensor] = {}  # by layer, once `_run_exactly` has run

    def run(self, *, may_widen_cache: bool) -> RoundingReport:
        """With `may_widen_cache`, a KV cache whose type costs anything noticeable is to be float32 instead."""
        kv_dtype = self._kv_dtype
        if kv_dtype == torch.float32 and not self._rounds_activations:
            return RoundingReport(token_errors=[0.0] * (len(self._token_ids) - 1))
        served = self._logprobs((), kv_dtype, as_served=True)
        if self._recorded is not None:  # the probe was scored in float32, which saves most models the slow pass
            errors = _differences(self._recorded, self._next_token_logprobs(served))
            if errors and fmean(errors) <= _NEGLIGIBLE_ERROR:
                return RoundingReport(token_errors=errors)
        exact, matmul_errors = self._run_exactly()
        total_kl = self._divergence(exact, self._logprobs((), kv_dtype) if self._routed_layers else served)
        if total_kl <= _NEGLIGIBLE_KL:
            return RoundingReport(token_errors=self._token_errors(exact, served))

        cache_kl = 0.0
        if kv_dtype != torch.float32:
            cache_kl = self._divergence(exact, self._logprobs(self._modules, kv_dtype))
        widens_cache = may_widen_cache and cache_kl > _NEGLIGIBLE_KL
        spared = []
        if total_kl > _MAX_ACTIVATION_KL or any(error > _OUTLIER_ERROR for error in matmul_errors.values()):
            spared = self._choose_spared(exact, matmul_errors)
        if spared or widens_cache:
            served = self._logprobs(spared, torch.float32 if widens_cache else kv_dtype, as_served=True)
        return RoundingReport(
            spared=spared, cache_kl=cache_kl, widens_cache=widens_cache, token_errors=self._token_errors(exact, served)
        )

    def sample(self) -> list[float]:
        """A few log-probabilities as served, after so few tokens that most experts are left alone."""
        short = copy.copy(self)
        short._token_ids = self._token_ids[:_NUM_SAMPLED_TOKENS]
        logprobs = short._logprobs((), self._kv_dtype, as_served=True)
        picked = torch.zeros(min(_NUM_SAMPLED_SCORES, self._decoder.spec.vocab_size))
        if logprobs is not None:
            picked += logprobs[-1, : len(picked)]
        return self._sum_over_ranks(picked).tolist()

    def _choose_spared(self, exact: Tensor | None, errors: dict[str, float]) -> list[str]:
        """The matmuls with outliers, and then as many of the next worst as it takes."""
        worst_first = sorted(errors, key=errors.__getitem__, reverse=True)
        count = sum(error > _OUTLIER_ERROR for error in errors.values())
        while count < len(worst_first):
            if self._divergence(exact, self._logprobs(worst_first[:count], torch.float32)) <= _MAX_ACTIVATION_KL:
                break
            count = max(1, 2 * count)
        return worst_first[:count]

    def _run_exactly(self) -> tuple[Tensor | None, dict[str, float]]:
        """The log-probabilities in float32, and the relative RMS error that each matmul's own rounding would add.

        Each output counts alike, and less its mean: an outlier makes some outputs large, and the rest matter too.
        """
        sums = torch.zeros(len(self._modules), 2, dtype=torch.float64)  # of squared errors, and of outputs
        rows = {module: row for row, module in enumerate(self._modules)}

        def observe(module: str, output: Tensor, rounded: Tensor) -> None:
            squared_errors = (rounded - output).square().mean(0) / output.var(0).clamp_min(1e-20)
            sums[rows[module], 0] = squared_errors.sum().item()
            sums[rows[module], 1] = len(squared_errors)

        exact = self._logprobs(self._modules, torch.float32, observe)
        by_module = zip(self._modules, self._sum_over_ranks(sums).tolist(), strict=True)
        return exact, {module: math.sqrt(total / count) for module, (total, count) in by_module if count}

    def _logprobs(
        self,
        spared: Collection[str],
        kv_dtype: torch.dtype,
        observer: RoundingObserver | None = None,
        *,
        as_served: bool = False,
    ) -> Tensor | None:
        """[num_tokens, vocab_size], on the first rank of the last stage alone.

        Unless it is `as_served`, tokens go to the experts of the first such run, which is the exact one.
        """
        peers, spec = self._peers, self._decoder.spec
        num_tokens = len(self._token_ids)
        blocks = list(range(ceil_div(num_tokens, KV_BLOCK)))
        num_groups = len(spec.cache_groups)
        batch = make_batch([range(num_tokens)], [blocks], self._token_ids, num_groups=num_groups)
        if peers and not self._shard.has_embedding:
            hidden = torch.empty(num_tokens, self._decoder.received_width)
            peers.receive_into(hidden)
            batch = replace(batch, hidden=hidden)

        caches = self._decoder.new_kv_caches([len(blocks)] * num_groups, kv_dtype)
        rounding = Rounding(frozenset(spared), observer)
        if as_served:
            output = self._decoder(batch, caches, rounding=rounding)
        else:
            output = self._decoder(batch, caches, self._keep_routes, rounding, self._exact_routes)
        if peers and not self._shard.has_head:
            peers.send_on(output)
            return None
        logits = peers.gather_logits(output, spec.vocab_size) if peers else output
        return None if logits is None else logits.log_softmax(-1)

    def _keep_routes(self, site: Site, x: SiteInput, outputs: list[Tensor]) -> None:
        if x.routes is not None:
            self._exact_routes.setdefault(self._routed_layers[site], x.routes)

    def _divergence(self, exact: Tensor | None, rounded: Tensor | None) -> float:
        """The mean KL divergence. It is 0 for a model that overflows even in float32, which nothing here can help."""
        kl = torch.zeros(1)
        if exact is not None and rounded is not None and exact.isfinite().all():
            kl += (exact.exp() * (exact - rounded)).sum(-1).mean().nan_to_num(math.inf).item()
        return self._sum_over_ranks(kl).item()

    def _token_errors(self, exact: Tensor | None, rounded: Tensor | None) -> list[float]:
        return _differences(self._next_token_logprobs(exact), self._next_token_logprobs(rounded))

    def _next_token_logprobs(self, logprobs: Tensor | None) -> list[float]:
        next_ids = self._token_ids[1:]
        picked = torch.zeros(len(next_ids))
        if logprobs is not None:
            picked += logprobs[range(len(next_ids)), next_ids]
        return self._sum_over_ranks(picked).tolist()

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        return values if self._peers is None else self._peers.sum_over_job(values)


def _differences(first: list[float], second: list[float]) -> list[float]:
    return [abs(a - b) for a, b in zip(first, second, strict=False)]


def choose_text(checkpoint: Checkpoint) -> list[int]:
    """The tokens on which rounding is measured: the probe's, if the checkpoint has one."""
    spec = checkpoint.spec
    if checkpoint.manifest is not None:
        token_ids = checkpoint.manifest.probe.token_ids
    else:
        token_ids = random.Random(0).choices(range(_NUM_COMMON_TOKENS), k=_NUM_TOKENS)
    return [id_ % spec.vocab_size for id_ in token_ids[: spec.max_position_embeddings]]
