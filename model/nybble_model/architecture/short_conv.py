"""The spec of LFM2's gated short convolution."""

from dataclasses import dataclass
from functools import cached_property

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Linear, Projection, Site
from nybble_model.architecture.splits import OrderedSplit
from nybble_model.architecture.state import ConvState


@dataclass(frozen=True, kw_only=True)
class ShortConvSpec:
    """output(c * convolution(b * x)), where b, c and x are the thirds of one projection."""

    hidden_size: int
    kernel_size: int
    input: Linear
    conv_module: str
    output: Linear

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        """b, c and x, and then the output."""
        channels = OrderedSplit(self.hidden_size)
        b, c, x = (
            Projection(name=name, linear=self.input, width=channels.width, split=channels, sensitivity_prior=2)
            for name in ("b", "c", "x")
        )
        output = Projection(name="output", linear=self.output, width=self.hidden_size, sensitivity_prior=2)
        return (
            Site(num_inputs=self.hidden_size, projections=(b, c, x)),
            Site(
                num_inputs=channels.width, projections=(output,), input_split=channels, made_from=(b, c, x), linear_in=c
            ),
        )

    @property
    def norms(self) -> list[NormSpec]:
        return []

    @property
    def vectors(self) -> dict[str, int]:
        return self.conv.vectors

    @property
    def conv(self) -> ConvState:
        return ConvState(name=self.conv_module, parts=(OrderedSplit(self.hidden_size),), kernel_size=self.kernel_size)

    @property
    def states(self) -> tuple[ConvState]:
        return (self.conv,)
