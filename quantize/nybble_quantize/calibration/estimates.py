"""Estimates the energy (mean square) of each matrix's inputs from the weights alone, for recipes without text.

A norm's outputs are taken to be as large as its weights, and unrelated to each other.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.architecture.experts import ExpertsSpec
from nybble_model.architecture.norm import NormSpec
from nybble_model.architecture.sites import Projection, Site
from nybble_model.architecture.spec import SublayerSpec
from nybble_model.nn.norm import read_norm
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.cuts import stored_rows

# By model and site. Each takes a pass over whole matrices, and a run needs it twice: to allocate, and to round.
_source_energies: WeakKeyDictionary[ModelWeights, dict[Site, Tensor]] = WeakKeyDictionary()


def estimate_energy(weights: ModelWeights, sublayer: SublayerSpec, site: Site) -> Tensor:
    """[K]: of the input of one of the sublayer's sites."""
    if site.is_routed and site.made_from:  # a channel is another neuron in each expert
        return torch.ones(site.num_inputs)
    if site.norm_in is not None:
        return _norm_energy(weights, site.norm_in)
    if not site.made_from and site.writes_residual:  # attention over normed latents, or another layer's normed values
        return torch.ones(site.num_inputs)
    if isinstance(sublayer.mixer, ExpertsSpec) and sublayer.mixer.input_norm is not None:
        return _norm_energy(weights, sublayer.mixer.input_norm)
    if not site.made_from:
        return _norm_energy(weights, sublayer.norm_before)
    known = _source_energies.setdefault(weights, {})
    if site not in known:
        factors = [_output_energy(weights, sublayer, projection) for projection in site.made_from]
        known[site] = torch.stack(factors).prod(0)
    energy = known[site]
    # A narrower source is shared by neighbours, as a KV head is by query heads.
    unit_width = 1 if site.input_split is None else site.input_split.unit_width
    return energy.view(-1, unit_width).repeat_interleave(site.num_inputs // len(energy), dim=0).flatten()


def estimate_table_energy(weights: ModelWeights, module: str) -> Tensor:
    """[K]: of the head's input. For an embedding that is not the head, all channels count alike."""
    layout = weights.layout
    if module != layout.head:
        return torch.ones(weights.matrices[module].shape[1])
    return _norm_energy(weights, layout.spec.final_norm)


def _output_energy(weights: ModelWeights, sublayer: SublayerSpec, projection: Projection) -> Tensor:
    site = next(site for site in sublayer.sites if projection in site.projections)
    input_energy = estimate_energy(weights, sublayer, site)
    matrix = weights.matrices[projection.linear.module]
    by_chunk = [matrix.read(rows).dequantize().square() @ input_energy for rows in row_chunks(matrix.shape)]
    return torch.cat(by_chunk)[stored_rows(site, projection)]


def _norm_energy(weights: ModelWeights, norm: NormSpec | None) -> Tensor:
    if norm is None:
        return torch.ones(weights.layout.spec.hidden_size)
    weight, bias = read_norm(weights, norm)
    return weight.square() if bias is None else weight.square() + bias.square()
