"""A decoder layer and its sublayers. Serving and calibration both run these, so their arithmetic has one copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.attention import AttentionSpec
from nybble_model.architecture.delta_net import DeltaNetSpec
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.architecture.latent_attention import LatentAttentionSpec
from nybble_model.architecture.layer_embedding import EmbeddingGateSpec
from nybble_model.architecture.mlp import MlpSpec
from nybble_model.architecture.short_conv import ShortConvSpec
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec, SublayerSpec
from nybble_model.nn.attention import Attention
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.delta_net import DeltaNet
from nybble_model.nn.experts import MixtureOfExperts
from nybble_model.nn.latent_attention import LatentAttention
from nybble_model.nn.layer_embedding import EmbeddingGate
from nybble_model.nn.linear import SiteLinear
from nybble_model.nn.mixer import Mixer
from nybble_model.nn.mlp import Mlp
from nybble_model.nn.norm import Norm
from nybble_model.nn.parallel import ALONE, TensorGroup
from nybble_model.nn.short_conv import ShortConv
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.cuts import SublayerCut

# The kinds of sublayer, by the type of their spec.
MIXERS: dict[type, Callable[[Backend[Any], ModelWeights, Any, TensorGroup], Mixer]] = {
    AttentionSpec: Attention,
    MlpSpec: Mlp,
    EmbeddingGateSpec: EmbeddingGate,
    ExpertsSpec: MixtureOfExperts,
    LatentAttentionSpec: LatentAttention,
    DeltaNetSpec: DeltaNet,
    ShortConvSpec: ShortConv,
}


class _SiteReached(Exception):
    """Stops a mixer at a site, so that nothing after it is computed."""

    def __init__(self, x: SiteInput) -> None:
        self.x = x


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
        self._norm_of_sum = Norm(ops, weights, spec.norm_of_sum)
        self._mixer = MIXERS[type(spec.mixer)](ops, weights, spec.mixer, group)
        self._stream_scale = 1.0 if spec.stream_scale is None else float(weights.vectors[spec.stream_scale].read())
        cut = SublayerCut(weights.matrices, spec, group.rank)
        self._linears = {site: SiteLinear(ops, weights, site, cut) for site in spec.sites if not site.is_absorbed}
        self.nbytes = self._norm_before.nbytes + self._norm_after.nbytes + self._norm_of_sum.nbytes + self._mixer.nbytes
        self.nbytes += sum(linear.nbytes for linear in self._linears.values())

    def mix(self, x: Tensor, context: StepContext) -> SiteInput:
        """From the sublayer's input, [num_tokens, hidden_size], to the input of its last site."""
        return self._mixer(self._norm_before(x), partial(self._project, context), context)

    def write(self, x: Tensor, residual: Tensor, mixed: SiteInput, context: StepContext) -> Tensor:
        """The residual stream after this sublayer, given its input, the stream before it, and what `mix` returned.

        x and `residual` differ only for a parallel sublayer.
        """
        contribution = self.contribution(mixed, context)
        if self.spec.starts_sum:
            return contribution
        total = self._ops.add(residual, contribution)
        if self.spec.norm_of_sum is not None:
            total = self._ops.add(x, self._norm_of_sum(total))
        return total if self._stream_scale == 1 else self._ops.scale(total, self._stream_scale)

    def contribution(self, mixed: SiteInput, context: StepContext) -> Tensor:
        """What `write` adds to the residual stream, [num_tokens, hidden_size]."""
        output = self._norm_after(self.mixer_output(mixed, context))
        if self.spec.residual_scale != 1:
            output = self._ops.scale(output, self.spec.residual_scale)
        return output

    def mixer_output(self, mixed: SiteInput, context: StepContext) -> Tensor:
        """The output of the last site, summed over a token's experts and over the tensor ranks."""
        (output,) = self._project(context, self.spec.sites[-1], mixed)
        if mixed.routes is not None:
            output = self._ops.combine(output, mixed.routes)
        return self._group.sum(self._ops, output)

    def site_input(self, site: Site, x: Tensor, context: StepContext) -> SiteInput:
        """What one of its sites reads, given the sublayer's input. Only the sites before it are computed."""

        def project_until_site(reached: Site, reached_input: SiteInput) -> list[Tensor]:
            if reached == site:
                raise _SiteReached(reached_input)
            return self._project(context, reached, reached_input)

        try:
            return self._mixer(self._norm_before(x), project_until_site, context)
        except _SiteReached as stop:
            return stop.x

    def _project(self, context: StepContext, site: Site, x: SiteInput) -> list[Tensor]:
        outputs = self._linears[site](x, context.rounding, context.adapters)
        if context.observer is not None:
            context.observer(site, x, outputs)
        return outputs


class DecoderLayer:
    """A sequence of sublayers."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, spec: LayerSpec, group: TensorGroup = ALONE) -> None:
        self.spec = spec
        self.sublayers = [Sublayer(ops, weights, sublayer, group) for sublayer in spec.sublayers]
        self.nbytes = sum(sublayer.nbytes for sublayer in self.sublayers)

    def __call__(self, layer_input: Tensor, context: StepContext) -> Tensor:
        """The residual stream, [num_tokens, hidden_size], before and after the layer."""
        x = residual = layer_input
        for sublayer in self.sublayers:
            if not sublayer.spec.parallel:
                x = residual
            residual = sublayer.write(x, residual, sublayer.mix(x, context), context)
        return residual
