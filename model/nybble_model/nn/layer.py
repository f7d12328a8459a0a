"""A decoder layer and its sublayers. Serving and calibration both run these, so their arithmetic has one copy."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.mlp import MlpSpec
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec, SublayerSpec
from nybble_model.nn.attention import Attention
from nybble_model.nn.context import StepContext
from nybble_model.nn.linear import SiteLinear
from nybble_model.nn.mixer import Mixer
from nybble_model.nn.mlp import Mlp
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import ALONE, TensorGroup
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.cuts import SublayerCut

# The kinds of sublayer, by the type of their spec.
MIXERS: dict[type, Callable[[Backend[Any], ModelWeights, Any], Mixer]] = {AttentionSpec: Attention, MlpSpec: Mlp}


class Sublayer:
    """A mixer with its matrices, its norms and its place in the residual stream.

    A forward pass is `mix` and then `write`. Calibration stops between them, to quantize the last site.
    """

    def __init__(
        self, ops: Backend[Any], weights: ModelWeights, spec: SublayerSpec, group: TensorGroup = ALONE
    ) -> None:
        self.spec = spec
        self._ops = ops
        self._group = group
        self._norm_before = Norm(ops, weights, spec.norm_before)
        self._norm_after = Norm(ops, weights, spec.norm_after)
        self._mixer = MIXERS[type(spec.mixer)](ops, weights, spec.mixer)
        cut = SublayerCut(weights.matrices, spec, group.rank)
        self._linears = {site: SiteLinear(ops, weights, site, cut) for site in spec.sites}
        self.nbytes = self._norm_before.nbytes + self._norm_after.nbytes + self._mixer.nbytes
        self.nbytes += sum(linear.nbytes for linear in self._linears.values())

    def mix(self, x: Tensor, context: StepContext) -> Tensor:
        """From the sublayer's input, [num_tokens, hidden_size], to the input of its last site."""
        return self._mixer(self._norm_before(x), partial(self._project, context), context)

    def write(self, residual: Tensor, mixed: Tensor, context: StepContext) -> Tensor:
        """The residual stream after this sublayer, given what `mix` returned."""
        return self._ops.add(residual, self.contribution(mixed, context))

    def contribution(self, mixed: Tensor, context: StepContext) -> Tensor:
        """What `write` adds to the residual stream."""
        (output,) = self._project(context, self.spec.sites[-1], mixed)
        output = self._group.sum(self._ops, output)
        output = self._norm_after(output)
        if self.spec.residual_scale != 1:
            output = self._ops.scale(output, self.spec.residual_scale)
        return output

    def site_input(self, site: Site, x: Tensor, context: StepContext) -> Tensor:
        """What one of its sites reads, given the sublayer's input."""
        if site == self.spec.sites[0]:
            return self._norm_before(x)
        inputs: dict[Site, Tensor] = {}

        def keep_input(seen: Site, site_input: Tensor, outputs: list[Tensor]) -> None:
            inputs[seen] = site_input

        inputs[self.spec.sites[-1]] = self.mix(x, replace(context, observer=keep_input))
        return inputs[site]

    def _project(self, context: StepContext, site: Site, x: Tensor) -> list[Tensor]:
        outputs = self._linears[site](x, context.rounding)
        if context.observer is not None:
            context.observer(site, x, outputs)
        return outputs


class DecoderLayer:
    """A sequence of sublayers."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: LayerSpec, group: TensorGroup = ALONE) -> None:
        self.spec = spec
        self._sublayers = [Sublayer(ops, weights, sublayer, group) for sublayer in spec.sublayers]
        self.nbytes = sum(sublayer.nbytes for sublayer in self._sublayers)

    def __call__(self, layer_input: Tensor, context: StepContext) -> Tensor:
        """The residual stream, [num_tokens, hidden_size], before and after the layer."""
        residual = layer_input
        for sublayer in self._sublayers:
            x = layer_input if sublayer.spec.reads_layer_input else residual
            residual = sublayer.write(residual, sublayer.mix(x, context), context)
        return residual
