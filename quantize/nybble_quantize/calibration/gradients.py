"""Measures how much the model's predictions hang on each matrix, with one backward pass, a layer at a time.

A small error d in a matrix's output costs d.T F d / 2 in KL divergence, where F is the Fisher information there.
Back-propagating noise whose covariance is the Fisher information of the logits gives gradients g with
E[g g.T] = F in every layer at once.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nybble_kernels.reference.experts import choices_by_expert
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import SiteInput
from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.cuts import stored_rows
from nybble_model.storage.file_errors import reading, writing
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.side_gradients import SideGradients
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.calibration.vocabulary import vocabulary_chunks

_LOWEST_LOGPROB = -40  # lower ones would give subnormal numbers, which are slow


@dataclass(frozen=True, slots=True)
class Curvature:
    """The loss's curvature in one matrix.

    An error D in it costs about `gain` * sum over n of `rows[n]` * `inputs.output_energy(D)[n]`.
    """

    rows: Tensor  # [N] on the CPU; adds up to 1
    inputs: InputStatistics
    gain: float


@dataclass(frozen=True, slots=True)
class _LogitNoise:
    """Noise on the logits with covariance diag(p) - p p.T, for the predicted distributions p."""

    gradient: Tensor  # [num_tokens, hidden_size]: at the head's input
    uncertainty: Tensor  # [num_tokens, 1]: 1 - sum(p ** 2)
    frequencies: Tensor  # [vocab_size] on the CPU: p summed over the tokens


def measure_curvatures(
    weights: ModelWeights, windows: list[list[int]], ops: ExactBackend, scratch: Path, tick: Callable[[], None]
) -> Iterator[dict[str, Curvature]]:
    """The curvatures of each site's matrices, and last the tables'. Layer inputs wait on disk, in `scratch`."""
    layout = weights.layout
    spec = layout.spec
    stream = Stream(windows, weights, ops)
    num_tokens = len(stream.hidden)

    with ExitStack() as cleanup:
        with writing(scratch):
            spill = cleanup.enter_context(tempfile.TemporaryFile(dir=scratch))
        for layer in spec.layers:
            with writing(scratch):
                spill.write(stream.hidden.numpy().data)
                spill.flush()
            stream.advance(DecoderLayer(ops, weights, layer))
            tick()

        with torch.enable_grad():
            residual = stream.hidden.to(ops.device, copy=True).requires_grad_()
            head_input = Head(ops, weights).norm(residual)
        noise = _logit_noise(head_input.detach(), weights.matrices[layout.head], spec.logit_cap)
        (gradient,) = torch.autograd.grad(head_input, residual, noise.gradient)
        gradients = list(gradient.cpu().split([len(x) for x in stream.by_batch]))
        sums = StatisticsAccumulator(spec.hidden_size, ops.device)
        sums.add(head_input.detach() * noise.uncertainty.sqrt())

        side = SideGradients(spec)
        for index in reversed(range(spec.num_layers)):
            with reading(scratch):
                spill.seek(index * stream.hidden.nbytes)
                spill.readinto(stream.hidden.numpy().data.cast("B"))
            yield from _backward(weights, spec.layers[index], stream, gradients, side, ops)
            tick()

    def table_curvature(table_sums: StatisticsAccumulator) -> Curvature:
        # A row's error matters as often as its token occurs, both where it is read and where it is predicted.
        gain = table_sums.mean_energy() / num_tokens / 2
        return Curvature(noise.frequencies / noise.frequencies.sum(), table_sums.finish(), gain)

    if spec.layer_embedding is not None:
        inputs = InputStatistics(energy=side.table_energy.to(ops.device))
        yield {spec.layer_embedding.table: Curvature(noise.frequencies / num_tokens, inputs, gain=1 / num_tokens / 2)}
    if not spec.tie_word_embeddings:
        yield {layout.head: table_curvature(sums)}
        sums = StatisticsAccumulator(spec.hidden_size, ops.device)
    sums.add(torch.cat(gradients).to(ops.device) * spec.embedding_scale)
    yield {layout.names.embedding: table_curvature(sums)}


def _logit_noise(x: Tensor, head: LazyWeight, cap: float | None) -> _LogitNoise:
    """For the head's inputs x. The noise is u - p * sum(u), with u = sqrt(p) * (random signs)."""

    def capped(logits: Tensor) -> Tensor:
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)

    normalizer = torch.full_like(x[:, :1], -torch.inf)
    for rows in vocabulary_chunks(head, x):
        logits = capped(x @ head.read(rows).to(x.device).dequantize().T)
        torch.logaddexp(normalizer, logits.logsumexp(1, keepdim=True), out=normalizer)

    generator = torch.Generator().manual_seed(0)
    u_gradient = torch.zeros_like(x)
    p_gradient = torch.zeros_like(x)
    u_sum = torch.zeros_like(normalizer)
    uncertainty = torch.ones_like(normalizer)
    frequencies = torch.empty(head.shape[0])
    for rows in vocabulary_chunks(head, x):
        weight = head.read(rows).to(x.device).dequantize()
        logits = capped(x @ weight.T)
        slopes = None if cap is None else 1 - (logits / cap).square()
        p = logits.sub_(normalizer).clamp_min_(_LOWEST_LOGPROB).exp_()
        signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(x.device) * 2 - 1
        u = p.sqrt().mul_(signs)
        u_sum += u.sum(1, keepdim=True)
        frequencies[rows] = p.sum(0).cpu()
        if slopes is not None:  # back through the cap
            uncertainty -= (p * (1 - slopes.square())).sum(1, keepdim=True)
            u, p = u.mul_(slopes), p.mul_(slopes)
        u_gradient.addmm_(u, weight)
        p_gradient.addmm_(p, weight)
        uncertainty -= p.square_().sum(1, keepdim=True)
    return _LogitNoise(u_gradient - u_sum * p_gradient, uncertainty.clamp_min(0), frequencies)


class _SiteSums:
    """Sums of squared gradients over the tokens, for each matrix of a site."""

    def __init__(self, site: Site, device: torch.device) -> None:
        self._site = site
        self._by_row = {module: torch.zeros(site.shape(module)[0], device=device) for module in site.modules}
        self._by_input = {module: torch.zeros(site.num_inputs, device=device) for module in site.modules}

    def add(self, x: SiteInput, output_gradients: list[Tensor]) -> None:
        site = self._site
        energies = x.values.square().reshape(-1, site.num_inputs)  # a row for each token, or for each of its choices
        for projection, gradient in zip(site.projections, output_gradients, strict=True):
            module = projection.linear.module
            square = gradient.square().reshape(-1, projection.width)  # at experts, a row for each choice
            by_row = square.sum(0)
            if x.routes is not None:
                by_expert = square.new_zeros(site.num_experts, projection.width)
                for expert, choices in choices_by_expert(x.routes):
                    by_expert[expert] = square[choices].sum(0)
                by_row = by_expert.flatten()
            self._by_row[module][stored_rows(site, projection)] += by_row
            self._by_input[module] += square.view(len(energies), -1).sum(1) @ energies

    def curvatures(self, num_tokens: int) -> dict[str, Curvature]:
        curvatures = {}
        for module, by_row in self._by_row.items():
            shares = by_row / by_row.sum().clamp_min(1e-30)
            inputs = InputStatistics(energy=self._by_input[module])
            curvatures[module] = Curvature(shares.cpu(), inputs, gain=1 / num_tokens / 2)
        return curvatures


def _backward(
    weights: ModelWeights,
    spec: LayerSpec,
    stream: Stream,
    gradients: list[Tensor],
    side: SideGradients,
    ops: ExactBackend,
) -> list[dict[str, Curvature]]:
    """The curvatures of each site, given the layer's input in `stream`.

    `gradients` holds those at the layer's output, by batch, and is overwritten with those at its input.
    """
    layer = DecoderLayer(ops, weights, spec)
    sums = {site: _SiteSums(site, ops.device) for site in spec.sites if not site.stays_dense}
    seen: list[tuple[Site, SiteInput, list[Tensor]]] = []

    def observe(site: Site, x: SiteInput, outputs: list[Tensor]) -> None:
        if site in sums:
            seen.append((site, x, outputs))

    for index, hidden in enumerate(stream.by_batch):
        with torch.enable_grad():
            layer_input = hidden.to(ops.device, copy=True).requires_grad_()
            context = side.watch(stream.context(index, spec, observe))
            layer_output = layer(layer_input, context)
        site_outputs = [output for _, _, outputs in seen for output in outputs]
        gradient = gradients[index].to(ops.device)
        found = iter(side.backward(index, context, layer_output, gradient, [layer_input, *site_outputs]))
        gradients[index] = next(found).cpu()
        for site, x, outputs in seen:
            sums[site].add(x, [next(found) for _ in outputs])
        seen.clear()
    return [site_sums.curvatures(len(stream.hidden)) for site_sums in sums.values()]
