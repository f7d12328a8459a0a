"""Measures how much the model's predictions hang on each matrix, with one backward pass, a block at a time.

A small error d in a layer's output costs d.T F d / 2 in KL divergence, where F is the Fisher information there.
Back-propagating noise whose covariance is the Fisher information of the logits gives gradients g with
E[g g.T] = F in every layer at once.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from nybble_model.architecture.layout import ROLES, Role
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.decoder import Block
from nybble_model.nn.layers import Norm
from nybble_model.planning.sharding import Shard
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream, StreamOps
from nybble_quantize.calibration.vocabulary import vocabulary_chunks


@dataclass(frozen=True, slots=True)
class Curvature:
    """An error D in a matrix costs about `gain` * sum over n of `rows[n]` * `inputs.output_energy(D)[n]`."""

    rows: Tensor  # [N] on the CPU; adds up to 1
    inputs: InputStatistics
    gain: float


def measure_curvatures(
    checkpoint: Checkpoint, windows: list[list[int]], ops: StreamOps, scratch: Path, tick: Callable[[], None]
) -> Iterator[dict[str, Curvature]]:
    """For each set of matrices that share an input. The blocks' inputs wait on disk, in the folder `scratch`."""
    layout, spec, device = checkpoint.layout, checkpoint.spec, ops.device
    stream = Stream(windows, checkpoint, ops)
    num_tokens = len(stream.hidden)

    with tempfile.TemporaryFile(dir=scratch) as spill:
        for layer in range(spec.num_layers):
            spill.write(stream.hidden.numpy().data)
            stream.advance(Block(ops, checkpoint, layer, Shard.whole(spec)))
            tick()

        with torch.enable_grad():
            last = stream.hidden.to(device, copy=True).requires_grad_()
            normed = Norm(ops, checkpoint, layout.names.final_norm)(last)
        noise, doubt, frequencies = _logit_noise(normed.detach(), checkpoint.matrices[layout.head])
        gradients = list(torch.autograd.grad(normed, last, noise)[0].cpu().split([len(x) for x in stream.states]))
        sums = StatisticsAccumulator(spec.hidden_size, device)
        sums.add(normed.detach() * doubt.sqrt())

        for layer in reversed(range(spec.num_layers)):
            spill.seek(layer * stream.hidden.nbytes)
            spill.readinto(stream.hidden.numpy().data.cast("B"))
            yield from _through_block(checkpoint, layer, stream, gradients, ops)
            tick()

    def table(sums: StatisticsAccumulator, rows: Tensor) -> Curvature:
        gain = sums.total() / num_tokens / 2
        return Curvature(rows / rows.sum(), sums.finish(), gain)

    if not spec.tie_word_embeddings:
        yield {layout.head: table(sums, frequencies)}
        sums = StatisticsAccumulator(spec.hidden_size, device)
    # A row's error matters as often as its token occurs, both where it is read and where it is predicted.
    sums.add(torch.cat(gradients).to(device))
    yield {layout.names.embedding: table(sums, frequencies)}


def _logit_noise(x: Tensor, head: LazyWeight) -> tuple[Tensor, Tensor, Tensor]:
    """For the head's inputs x: the noise's gradient, each token's 1 - sum(p ** 2), and p summed over the tokens.

    The noise is u - p * sum(u) with u = sqrt(p) * (random signs), whose covariance is diag(p) - p p.T.
    """
    normalizer = torch.full_like(x[:, :1], -torch.inf)
    for rows in vocabulary_chunks(head, x):
        logits = x @ head.read(rows).to(x.device).dequantize().T
        torch.logaddexp(normalizer, logits.logsumexp(1, keepdim=True), out=normalizer)
    generator = torch.Generator().manual_seed(0)
    drawn, mean, frequencies = torch.zeros_like(x), torch.zeros_like(x), torch.empty(head.shape[0])
    total, doubt = torch.zeros_like(normalizer), torch.ones_like(normalizer)
    for rows in vocabulary_chunks(head, x):
        weight = head.read(rows).to(x.device).dequantize()
        p = (x @ weight.T).sub_(normalizer).clamp_min_(-40).exp_()  # subnormal numbers would be slow
        signs = torch.randint(2, p.shape, generator=generator, dtype=torch.int8).to(x.device) * 2 - 1
        u = p.sqrt().mul_(signs)
        drawn.addmm_(u, weight)
        mean.addmm_(p, weight)
        total += u.sum(1, keepdim=True)
        frequencies[rows] = p.sum(0).cpu()
        doubt -= p.square_().sum(1, keepdim=True)
    return drawn - total * mean, doubt.clamp_min(0), frequencies


def _through_block(
    checkpoint: Checkpoint, layer: int, stream: Stream, gradients: list[Tensor], ops: StreamOps
) -> Iterator[dict[str, Curvature]]:
    """Replaces `gradients`, by batch, with those at the block's input."""
    layout, spec = checkpoint.layout, checkpoint.spec
    block = Block(ops, checkpoint, layer, Shard.whole(spec))
    rows: dict[str, Tensor] = {}
    energies: dict[str, Tensor] = {}

    def watched(role: Role) -> Callable[[Tensor], list[Tensor]]:
        project, modules = block.projections[role], layout.linears(layer, role)

        def call(x: Tensor) -> list[Tensor]:
            outputs = project(x)
            seen[role] = modules, x.detach(), outputs
            return outputs

        return call

    seen: dict[Role, tuple[list[str], Tensor, list[Tensor]]] = {}
    block.projections = {role: watched(role) for role in ROLES}
    for index, state in enumerate(stream.states):
        with torch.enable_grad():
            x = state.to(ops.device, copy=True).requires_grad_()
            y = block(x, *stream.context(index))
        wanted = [output for _, _, outputs in seen.values() for output in outputs]
        first, *found = torch.autograd.grad(y, [x, *wanted], gradients[index].to(ops.device))
        gradients[index] = first.cpu()
        for modules, inputs, outputs in seen.values():
            squares, found = [g.square() for g in found[: len(outputs)]], found[len(outputs) :]
            if len(modules) < len(squares):  # back into the order of the rows of one fused matrix
                width = spec.head_dim if layout.names.qkv_per_head else squares[0].shape[1]
                squares = [torch.stack([part.view(len(part), -1, width) for part in squares], dim=2).flatten(1)]
            for module, square in zip(modules, squares, strict=True):
                rows[module] = rows.get(module, 0) + square.sum(0)
                energies[module] = energies.get(module, 0) + square.sum(1) @ inputs.square()
        seen.clear()

    for role in ROLES:
        yield {
            module: Curvature(
                (rows[module] / rows[module].sum().clamp_min(1e-30)).cpu(),
                InputStatistics(energy=energies[module]),
                1 / len(stream.hidden) / 2,
            )
            for module in layout.linears(layer, role)
        }
