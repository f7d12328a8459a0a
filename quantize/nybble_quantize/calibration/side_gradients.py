"""The gradients that leave a layer by other ways than the residual stream, in a backward pass a layer at a time.

A layer that borrows a cache passes a gradient to the earlier layer that made those keys and values.
One that mixes in a per-layer embedding passes a gradient to that table.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble_model.architecture.spec import ModelSpec
from nybble_model.nn.context import StepContext


class SideGradients:
    """Call `watch` before a layer runs on a batch and `backward` after it, from the last layer to the first."""

    def __init__(self, spec: ModelSpec) -> None:
        self._embedding = spec.layer_embedding
        # [total_width]: the squared gradient at each column of the per-layer table, summed over the tokens
        self.table_energy = torch.zeros(0 if self._embedding is None else self._embedding.total_width)
        self._kv_gradients: dict[tuple[int, str], list[Tensor]] = {}  # by batch and state, on the host
        self._borrowed: dict[str, tuple[Tensor, Tensor]] = {}

    def watch(self, context: StepContext) -> StepContext:
        """The context of one layer, with its inputs open to gradients."""
        self._borrowed = {name: (_leaf(k), _leaf(v)) for name, (k, v) in context.unwritten_kv.items()}
        embeddings = {layer: _leaf(x) for layer, x in context.layer_embeddings.items()}
        return replace(context, shared_kv={}, unwritten_kv=dict(self._borrowed), layer_embeddings=embeddings)

    def backward(
        self, index: int, context: StepContext, output: Tensor, gradient: Tensor, inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The gradients at `inputs`, given that at the layer's output for batch `index`, and the watched context."""
        outputs, gradients = [output], [gradient]
        for name, keys_and_values in context.shared_kv.items():
            outputs += keys_and_values
            gradients += [each.to(gradient.device) for each in self._kv_gradients.pop((index, name))]
        side_inputs = [x for pair in self._borrowed.values() for x in pair] + list(context.layer_embeddings.values())
        found = torch.autograd.grad(outputs, [*inputs, *side_inputs], gradients)

        side_found = (each.cpu() for each in found[len(inputs) :])
        for name in self._borrowed:
            sums = self._kv_gradients.get((index, name), [torch.zeros(())] * 2)
            self._kv_gradients[index, name] = [total + next(side_found) for total in sums]
        for layer in context.layer_embeddings:
            assert self._embedding is not None
            by_layer = self.table_energy.view(self._embedding.num_layers, -1)
            by_layer[layer] += (next(side_found) * self._embedding.table_scale).square().sum(0)
        return found[: len(inputs)]


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()
