"""Sites: the matrices of a sublayer, grouped by the input that they read.

Calibration, allocation, sharding, the memory plan and export see a layer only as its sites.
"""

from dataclasses import dataclass

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.splits import Split


@dataclass(frozen=True, slots=True)
class Linear:
    """A linear module in a checkpoint.

    If several projections name the same module, it is fused. Its rows then come in `num_row_groups` groups,
    and each group holds an equal share of every projection, in the site's order:

        1 group      q q q q k k k k v v v v
        2 groups     q q k k v v q q k k v v
    """

    module: str
    bias: bool = False
    num_row_groups: int = 1


@dataclass(frozen=True, slots=True, kw_only=True)
class Projection:
    """One output of a site, such as the keys."""

    name: str
    linear: Linear
    width: int  # of one expert, if its site has experts
    split: Split | None = None  # of its outputs over the tensor ranks; None if every rank computes all of them
    # What a given relative error in it costs, against other projections. Recipes that read no text go by this.
    # The figures are round ones, from the measured sensitivities of small models.
    sensitivity_prior: float
    head_order: tuple[int, ...] = ()  # the stored channel behind each output of a head, if they are not in order


@dataclass(frozen=True, slots=True, kw_only=True)
class Site:
    """The projections that read one input.

    At a site of experts, each module is one projection of all of them, stacked: expert e has rows e * width to
    (e + 1) * width. A token's outputs are those of its `top_k` experts, side by side.
    """

    num_inputs: int
    projections: tuple[Projection, ...]
    # Set where each tensor rank has a part of the input. The ranks' outputs are summed and join the residual.
    input_split: Split | None = None
    # The projections whose outputs, multiplied, are about as large as its input. Empty if that is the sublayer's.
    made_from: tuple[Projection, ...] = ()
    # The projection whose outputs its input is proportional to, channel by channel, if there is one.
    linear_in: Projection | None = None
    norm_in: NormSpec | None = None  # the norm inside the mixer whose output is its input, if there is one
    scratch_width: int = 0  # the channels that the mixer makes for a token on the way to it, and that no site sees
    num_experts: int = 1
    top_k: int | None = None  # the experts that each token goes to; None where the site has no experts
    stays_dense: bool = False  # its weights are never quantized, nor its inputs and outputs rounded
    is_router: bool = False  # its outputs choose experts
    is_absorbed: bool = False  # the mixer holds its weights in another form, and never calls `project` for it

    @property
    def is_routed(self) -> bool:
        """Whether its matrices are those of experts."""
        return self.top_k is not None

    @property
    def takes_adapters(self) -> bool:
        """Whether a LoRA adapter can run beside its matrices."""
        return not (self.is_routed or self.is_router or self.is_absorbed)

    @property
    def writes_residual(self) -> bool:
        return self.input_split is not None

    @property
    def modules(self) -> dict[str, list[Projection]]:
        """The projections that each module holds."""
        by_module: dict[str, list[Projection]] = {}
        for projection in self.projections:
            by_module.setdefault(projection.linear.module, []).append(projection)
        return by_module

    def shape(self, module: str) -> tuple[int, int]:
        """(N, K) of one of its modules, with the rows of all its experts."""
        return self.num_experts * sum(projection.width for projection in self.modules[module]), self.num_inputs
