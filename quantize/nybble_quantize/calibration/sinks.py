"""Finds the inputs that a model's attention sink uses, with no text.

Most models give a sequence's first token, whichever it is, a few activations that are a thousand times larger than the
rest (Sun et al., "Massive Activations in Large Language Models", 2024). Every later token attends to it, so a rounding
error in those channels reaches them all. The weights do not show the channels, but sequences of one token do.
"""

import torch
from torch import Tensor

from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec
from nybble_model.nn.context import SiteInput
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import ModelWeights
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.stream import Stream


class FirstTokens:
    """Carries a few sequences of one token through the original model. Call `advance` for each layer in order."""

    def __init__(self, source: ModelWeights, ops: ExactBackend) -> None:
        self._source = source
        self._ops = ops
        # Vocabularies start with their special and commonest tokens, so the ids are powers of two.
        last_id = source.layout.spec.vocab_size - 1
        token_ids = [0, *(2**power for power in range(last_id.bit_length()))]
        self._stream = Stream([[token_id] for token_id in token_ids], source, ops)

    def advance(self, layer: LayerSpec) -> dict[Site, Tensor]:
        """Run the layer. Returns the [K] energy of each site's input, in which all tokens count alike."""
        energies = {}

        def observe(site: Site, x: SiteInput, outputs: list[Tensor]) -> None:
            directions = torch.nn.functional.normalize(x.values, dim=1)
            energies[site] = directions.square().view(-1, site.num_inputs).sum(0)

        self._stream.advance(DecoderLayer(self._ops, self._source, layer), observe)
        return energies


def with_sink(estimate: Tensor, sink_energy: Tensor) -> Tensor:
    """[K]: an estimate of the other tokens' energy and the first token's energy, in equal parts."""
    sink_energy = sink_energy.nan_to_num(0)  # a matrix that must stay dense may overflow
    return estimate / estimate.mean().clamp_min(1e-30) + sink_energy / sink_energy.mean().clamp_min(1e-30)
