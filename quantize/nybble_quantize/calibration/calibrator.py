"""Runs the calibration text through a layer one site at a time, and gathers what each site reads.

A site is seen after those before it have been quantized. With a second stream through the original model,
it also gathers how far the quantized model has drifted from that.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec, SublayerSpec
from nybble_model.formats.lazy import LazyWeight
from nybble_model.nn.context import SiteInput, StepContext
from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer, Sublayer
from nybble_model.nn.weights import ModelWeights, Overlay
from nybble_quantize.calibration.backends import ExactBackend, fastest_backend
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream

# Given the statistics of a site's input, returns its quantized matrices by module.
QuantizeSite = Callable[[Site, InputStatistics], Mapping[str, LazyWeight]]


class _Pass:
    """One stream's way through a layer, a sublayer at a time."""

    def __init__(self, stream: Stream, layer: LayerSpec) -> None:
        self.residuals = stream.by_batch
        self._stream = stream
        self._layer = layer
        self.inputs = self.residuals  # of the current sublayer, by batch, on the host

    def enter(self, position: int) -> None:
        """Go on to the layer's next sublayer, which has that index."""
        current, *later = self._layer.sublayers[position:]
        if current.parallel:
            return
        self.inputs = self.residuals
        if later and later[0].parallel:  # it will read them after this one has overwritten the residuals
            self.inputs = tuple(x.clone() for x in self.residuals)

    def context(self, index: int) -> StepContext:
        return self._stream.context(index, self._layer)


class Calibrator:
    """Carries the calibration text through a model while that is quantized. Call it for each layer in order."""

    def __init__(
        self,
        windows: list[list[int]],
        source: ModelWeights,
        embedded: ModelWeights,
        ops: ExactBackend,
        *,
        measures_drift: bool,
    ) -> None:
        """`embedded` is the source with its embedding quantized."""
        self._source = source
        self._device = ops.device
        self._ops = fastest_backend(ops)
        self._stream = Stream(windows, embedded, self._ops)
        self._original_stream = Stream(windows, source, self._ops) if measures_drift else None

    def calibrate(self, layer: LayerSpec, quantize: QuantizeSite) -> None:
        """Have each site of the layer quantized in turn, and move the text past the result."""
        own = _Pass(self._stream, layer)
        original = None if self._original_stream is None else _Pass(self._original_stream, layer)
        for position, spec in enumerate(layer.sublayers):
            own.enter(position)
            if original is not None:
                original.enter(position)
            self._calibrate_sublayer(spec, own, original, quantize)

    def skip(self, layer: LayerSpec, quantized: ModelWeights) -> None:
        """Move the text past a layer that is already quantized, to where `calibrate` would have left it."""
        self._stream.advance(DecoderLayer(self._ops, quantized, layer))
        if self._original_stream is not None:
            self._original_stream.advance(DecoderLayer(self._ops, self._source, layer))

    def head_statistics(self) -> InputStatistics:
        """Those of the head's input, after the last layer."""
        norm = Head(self._ops, self._source).norm
        sums = StatisticsAccumulator(self._source.layout.spec.hidden_size, self._device)
        for index, residual in enumerate(self._stream.by_batch):
            x = norm(residual.to(self._device))
            if self._original_stream is None:
                sums.add(x)
            else:
                original_x = norm(self._original_stream.by_batch[index].to(self._device))
                sums.add(x, input_drift=original_x - x)
        return sums.finish()

    def _calibrate_sublayer(
        self, spec: SublayerSpec, own: _Pass, original: _Pass | None, quantize: QuantizeSite
    ) -> None:
        unquantized = Sublayer(self._ops, self._source, spec)
        current = unquantized
        quantized: dict[str, LazyWeight] = {}
        mixed: list[Tensor] = []  # the last site's input, by batch, kept so that nothing is computed twice
        for site in spec.sites:
            sums = StatisticsAccumulator(site.num_inputs, self._device)
            for index in range(len(own.residuals)):
                x = self._site_input(current, site, own, index)
                if site.writes_residual:
                    mixed.append(x.cpu())
                drift = {} if original is None else self._follow_original(unquantized, site, x, own, original, index)
                sums.add(x, **drift)
            quantized |= quantize(site, sums.finish())
            current = Sublayer(self._ops, Overlay(self._source, quantized), spec)
        for index in range(len(own.residuals)):
            self._write(current, mixed.pop(0).to(self._device), own, index)

    def _follow_original(
        self, unquantized: Sublayer, site: Site, x: Tensor, own: _Pass, original: _Pass, index: int
    ) -> dict[str, Tensor]:
        """Take the original stream through the site, and return the drift of the other, whose input there is x."""
        original_x = self._site_input(unquantized, site, original, index)
        if not site.writes_residual:
            return {"input_drift": original_x - x}
        self._write(unquantized, original_x, original, index)
        if unquantized.spec.norm_after is not None:  # what it adds is then not linear in its weights
            return {"input_drift": original_x - x}
        # It can make up for the drift of the residual stream as well as for that of its input.
        wanted = (original.residuals[index] - own.residuals[index]).to(self._device)
        lacking = wanted - unquantized.contribution(SiteInput(x), own.context(index))
        return {"output_drift": lacking.div_(unquantized.spec.residual_scale)}

    def _site_input(self, sublayer: Sublayer, site: Site, stream: _Pass, index: int) -> Tensor:
        x = stream.inputs[index].to(self._device)
        return sublayer.site_input(site, x, stream.context(index)).values

    def _write(self, sublayer: Sublayer, mixed: Tensor, stream: _Pass, index: int) -> None:
        residual = stream.residuals[index]
        x = stream.inputs[index].to(self._device)
        residual.copy_(sublayer.write(x, residual.to(self._device), SiteInput(mixed), stream.context(index)))
