"""Runs the calibration text through a layer one site at a time, and gathers what each site reads.

A site is seen after those before it have been quantized.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec, SublayerSpec
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import SiteInput
from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer, Sublayer
from nybble_model.nn.weights import ModelWeights, Overlay
from nybble_quantize.calibration.backends import ExactBackend, fastest_backend
from nybble_quantize.calibration.drift import DriftAccumulator, can_carry, drift_shares, with_sample_first
from nybble_quantize.calibration.experts import ExpertInputs
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.calibration.token_weights import token_factors

# Given the statistics of a site's input, and each expert's inputs if it has experts, returns its matrices by module.
QuantizeSite = Callable[[Site, InputStatistics, ExpertInputs | None], Mapping[str, LazyWeight]]

_HOST = torch.device("cpu")


class Calibrator:
    """Carries the calibration text through a model while that is quantized. Call it for each layer in order."""

    def __init__(
        self,
        windows: list[list[int]],
        source: ModelWeights,
        embedded: ModelWeights,
        ops: ExactBackend,
        *,
        carries: bool,
    ) -> None:
        """`embedded` is the source with its embedding quantized."""
        self._source = source
        self._device = ops.device
        self._ops = fastest_backend(ops)
        self._original_stream = None
        if carries and any(map(can_carry, source.layout.spec.layers)):
            windows, count = with_sample_first(windows)
            self._original_stream = Stream(windows[:count], source, self._ops)
        self._stream = Stream(windows, embedded, self._ops)

    def calibrate(self, layer: LayerSpec, quantize: QuantizeSite) -> None:
        """Have each site of the layer quantized in turn, and move the text past the result."""
        self._advance_original(layer)
        residuals = inputs = self._stream.by_batch
        for spec, following in zip(layer.sublayers, [*layer.sublayers[1:], None], strict=True):
            if not spec.parallel:
                inputs = residuals
                if following is not None and following.parallel:  # it reads them after the residuals have changed
                    inputs = tuple(x.clone() for x in residuals)
            self._calibrate_sublayer(layer, spec, inputs, quantize)

    def skip(self, layer: LayerSpec, quantized: ModelWeights) -> None:
        """Move the text past a layer that is already quantized, to where `calibrate` would have left it."""
        self._stream.advance(DecoderLayer(self._ops, quantized, layer))
        self._advance_original(layer)

    def head_statistics(self) -> InputStatistics:
        """Those of the head's input, after the last layer. No later token depends on it, so all count alike."""
        norm = Head(self._ops, self._source).norm
        sums = StatisticsAccumulator(self._source.layout.spec.hidden_size, self._device)
        for residual in self._stream.by_batch:
            sums.add(torch.nn.functional.normalize(norm(residual.to(self._device)), dim=1))
        return sums.finish()

    def _advance_original(self, layer: LayerSpec) -> None:
        if self._original_stream is not None:
            self._original_stream.advance(DecoderLayer(self._ops, self._source, layer))

    def _calibrate_sublayer(
        self, layer: LayerSpec, spec: SublayerSpec, inputs: Sequence[Tensor], quantize: QuantizeSite
    ) -> None:
        """`inputs` are the sublayer's, by batch, on the host."""
        sublayer = Sublayer(self._ops, self._source, spec)
        quantized: dict[str, LazyWeight] = {}
        mixed: list[SiteInput] = []  # the last site's input, by batch, kept so that nothing is computed twice
        for site in spec.sites:
            if site.stays_dense:  # whatever it reads
                quantize(site, InputStatistics(energy=torch.ones(site.num_inputs, device=self._device)), None)
                continue
            sums = StatisticsAccumulator(site.num_inputs, self._device)
            experts = ExpertInputs(site.num_experts) if site.is_routed else None
            for index, x in enumerate(inputs):
                context = self._stream.context(index, layer)
                read = sublayer.site_input(site, x.to(self._device), context)
                rows = read.values.reshape(-1, site.num_inputs)  # one for each token, or for each of its choices
                factors = token_factors(rows, context.batch.positions.repeat_interleave(len(rows) // len(x)))
                sums.add(rows * factors)
                if site.writes_residual or site.is_routed:
                    read = _moved(read, _HOST)
                if site.writes_residual:
                    mixed.append(read)
                if experts is not None and read.routes is not None:
                    experts.add(read.values.reshape(rows.shape), factors.cpu(), read.routes)
            statistics = sums.finish()
            if site == layer.sites[-1] and self._original_stream is not None and can_carry(layer):
                statistics = replace(statistics, drift=self._drift(layer, sublayer, inputs, mixed))
            quantized |= quantize(site, statistics, experts)
            del statistics, sublayer  # the next site needs the room
            sublayer = Sublayer(self._ops, Overlay(self._source, quantized), spec)

        for index, (x, residual) in enumerate(zip(inputs, self._stream.by_batch, strict=True)):
            read = _moved(mixed.pop(0), self._device)
            context = self._stream.context(index, layer)
            residual.copy_(sublayer.write(x.to(self._device), residual.to(self._device), read, context))

    def _drift(self, layer: LayerSpec, last: Sublayer, inputs: Sequence[Tensor], mixed: list[SiteInput]) -> Tensor:
        """The drift after the layer, whose last matrix is not yet quantized, against that matrix's inputs."""
        assert self._original_stream is not None
        site = layer.sites[-1]
        sums = DriftAccumulator((self._source.layout.spec.hidden_size, site.num_inputs), self._device)
        for index, wanted in enumerate(self._original_stream.by_batch):
            context = self._stream.context(index, layer)
            read = _moved(mixed[index], self._device)
            residual = self._stream.by_batch[index].to(self._device)
            wanted = wanted.to(self._device)
            drift = wanted - last.write(inputs[index].to(self._device), residual, read, context)
            drift *= drift_shares(wanted, context.batch.positions) / last.spec.residual_scale
            factors = token_factors(read.values, context.batch.positions)
            sums.add(read.values * factors, drift * factors)
        return sums.finish()


def _moved(x: SiteInput, device: torch.device) -> SiteInput:
    return SiteInput(x.values.to(device), None if x.routes is None else x.routes.to(device))
