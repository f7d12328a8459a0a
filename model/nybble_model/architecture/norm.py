"""The spec of a normalization."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class NormSpec:
    """An RMSNorm or a LayerNorm, over each run of `width` channels."""

    module: str
    width: int
    eps: float
    center: bool = False  # LayerNorm, which subtracts the mean and has a bias
    offset: float = 0.0  # added to the stored weight
    gain: float = 1.0  # multiplies the result
    weight_field: str | None = "weight"  # the name of its weight within the module; None if it has none

    @property
    def vectors(self) -> dict[str, int]:
        """The length of each of its tensors, by name."""
        fields = (self.weight_field, "bias") if self.center else (self.weight_field,)
        return {f"{self.module}.{field}": self.width for field in fields if field is not None}
