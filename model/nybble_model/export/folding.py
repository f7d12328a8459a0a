"""Folds the per-channel scales of layers' inputs into the weights before them, as other tools' formats require.

A norm takes them into its weight and bias. A gated MLP's up projection takes them into its rows.
"""

import torch
from torch import Tensor

from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Projection, Site
from nybble_model.architecture.spec import SublayerSpec
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.dense import LazyDense
from nybble_model.planning.cuts import stored_rows


class Folding:
    """What changes in a checkpoint's weights when its input scales are folded. All tensors are fp32."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.folded: set[str] = set()  # the modules whose input scale is taken care of
        self.vectors: dict[str, Tensor] = {}  # the new norms and biases, by tensor name
        self.row_factors: dict[str, Tensor] = {}  # [N], by module
        self.column_factors: dict[str, Tensor] = {}  # [K], for a dense matrix that reads an input now scaled
        for layer in checkpoint.spec.layers:
            for sublayer in layer.sublayers:
                for site in sublayer.sites:
                    self._fold_site(sublayer, site)

    def _fold_site(self, sublayer: SublayerSpec, site: Site) -> None:
        absorber = sublayer.scale_absorber(site)
        plain = [module for module in site.modules if self._is_plain(module)]
        scaled = [module for module in site.modules if module not in plain]
        scale = self._shared_scale(scaled)
        if absorber is None or scale is None:
            return
        self.folded.update(scaled)
        self.column_factors |= dict.fromkeys(plain, scale.reciprocal())
        if isinstance(absorber, NormSpec):
            self._fold_into_norm(absorber, scale)
        else:
            self._fold_into_rows(sublayer, absorber, scale)

    def _is_plain(self, module: str) -> bool:
        matrix = self._checkpoint.matrices[module]
        return isinstance(matrix, LazyDense) and matrix.transform is None

    def _shared_scale(self, modules: list[str]) -> Tensor | None:
        """The input scale of these matrices, if they all have the same one and no other transform."""
        scales = []
        for module in modules:
            matrix = self._checkpoint.matrices[module]
            transform = matrix.transform
            if transform is None or transform.scale is None or transform.gather is not None or transform.hadamard > 1:
                return None
            scales.append(transform.scale)
        if scales and all(torch.equal(scale, scales[0]) for scale in scales):
            return scales[0]
        return None

    def _fold_into_norm(self, norm: NormSpec, scale: Tensor) -> None:
        weight_name = f"{norm.module}.weight"
        self.vectors[weight_name] = (self._read(weight_name) + norm.offset) * scale - norm.offset
        if norm.center:
            self.vectors[f"{norm.module}.bias"] = self._read(f"{norm.module}.bias") * scale

    def _fold_into_rows(self, sublayer: SublayerSpec, projection: Projection, scale: Tensor) -> None:
        site = next(site for site in sublayer.sites if projection in site.projections)
        module = projection.linear.module
        factors = torch.ones(site.shape(module)[0])
        factors[stored_rows(site, projection)] = scale.repeat(site.num_experts)
        self.row_factors[module] = factors
        if projection.linear.bias:
            self.vectors[f"{module}.bias"] = self._read(f"{module}.bias") * factors

    def _read(self, name: str) -> Tensor:
        return self._checkpoint.vectors[name].read().float()
