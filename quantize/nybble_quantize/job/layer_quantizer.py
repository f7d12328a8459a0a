"""The steps of quantizing a model: its embedding, each layer, and its head."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
from torch import Tensor

from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.nn.expert_probe import record_experts
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import ModelWeights, Overlay
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.calibrator import Calibrator
from nybble_quantize.calibration.estimates import estimate_energy, estimate_table_energy
from nybble_quantize.calibration.experts import ExpertInputs
from nybble_quantize.calibration.sinks import FirstTokens, with_sink
from nybble_quantize.calibration.statistics import InputStatistics
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.data.corpora import HELD_OUT_NAME
from nybble_quantize.methods.solver import quantize_matrices
from nybble_quantize.methods.steps import Steps
from nybble_quantize.quality.evidence import ModelRun, measure


@dataclass(slots=True)
class StepResult:
    """The quantized matrices of one step, by module, with their relative RMS errors."""

    matrices: dict[str, InMemoryWeight] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    num_unreached_experts: int = 0  # that no calibration token went to


@dataclass(frozen=True, slots=True, kw_only=True)
class Texts:
    """Windows of token ids: those on which the loss is measured, and those to calibrate on, if any."""

    held_out: list[list[int]]
    calibration: list[list[int]]
    measures_loss: bool = True  # without, `held_out` is only the probe, and the original does not run on it


class LayerQuantizer:
    """Quantizes a model part by part. Call `embedding`, then `layer` for each layer, `head` and `evidence`.

    The held-out text passes through each part in both models, and the calibration text in the quantized one.
    A step that is given the result of an `earlier` run only moves the texts on.
    """

    def __init__(
        self,
        source: ModelWeights,
        schemes: Mapping[str, WeightFormat | None],
        steps: Steps,
        texts: Texts,
        ops: ExactBackend,
    ) -> None:
        self._source = source
        self._layout = source.layout
        self._schemes = schemes
        self._steps = steps
        self._texts = texts
        self._ops = ops
        self._calibrator: Calibrator | None = None
        self._first_tokens = None
        if steps.scales == "balanced" and not steps.calibrates:
            self._first_tokens = FirstTokens(source, ops)
        self._original_stream: Stream | None = None
        self._head: dict[str, InMemoryWeight] = {}  # the only quantized matrix that outlives its step
        self._expert_signatures: dict[str, bytes] = {}

    def embedding(self, measured: InputStatistics | None, earlier: StepResult | None) -> StepResult:
        """Quantize the embedding. `measured` is what the backward pass for sensitivities saw of it, if one ran."""
        module = self._layout.names.embedding
        result = earlier or StepResult()
        if earlier is None:
            if measured is None or not self._steps.calibrates:
                measured = self._estimated_table_inputs(module)
            self._quantize([module], measured, self._steps.at_tables(), result)
            for table in self._layout.token_tables[1:]:
                self._quantize([table], self._estimated_table_inputs(table), self._steps.at_tables(), result)
        if module == self._layout.head:
            self._head = {module: result.matrices[module]}

        quantized = Overlay(self._source, result.matrices)
        if self._texts.measures_loss:
            self._original_stream = Stream(self._texts.held_out, self._source, self._ops)
        self._quantized_stream = Stream(self._texts.held_out, quantized, self._ops)
        if self._steps.calibrates:
            self._calibrator = Calibrator(
                self._texts.calibration, self._source, quantized, self._ops, carries=self._steps.carry
            )
        return result

    def layer(self, layer: LayerSpec, earlier: StepResult | None) -> StepResult:
        """Quantize the matrices of the next layer."""
        sink_energies = {} if self._first_tokens is None else self._first_tokens.advance(layer)
        result = earlier or self._quantize_layer(layer, sink_energies)
        quantized = Overlay(self._source, result.matrices)
        if earlier is not None and self._calibrator is not None:
            self._calibrator.skip(layer, quantized)
        if self._original_stream is not None:
            self._original_stream.advance(DecoderLayer(self._ops, self._source, layer))
        quantized_layer = DecoderLayer(self._ops, quantized, layer)
        self._quantized_stream.advance(quantized_layer)
        self._expert_signatures |= record_experts(self._ops, quantized_layer)
        return result

    def head(self, earlier: StepResult | None) -> StepResult:
        """Quantize the head, unless it is the embedding."""
        module = self._layout.head
        result = earlier or StepResult()
        if module == self._layout.names.embedding:
            return result
        if earlier is None:
            inputs = self._calibrator.head_statistics() if self._calibrator else self._estimated_table_inputs(module)
            self._quantize([module], inputs, self._steps.at_tables(), result)
        self._head = result.matrices
        return result

    def evidence(self) -> tuple[Evidence | None, Probe]:
        """What quantizing lost on the held-out text, if that is measured, and the probe that a server replays."""
        original = None
        if self._original_stream is not None:
            original = ModelRun(self._source, self._original_stream.hidden)
        quantized = ModelRun(Overlay(self._source, self._head), self._quantized_stream.hidden)
        evidence, probe = measure(self._texts.held_out, original, quantized, self._ops, text=HELD_OUT_NAME)
        return evidence, msgspec.structs.replace(probe, experts=self._expert_signatures)

    def _quantize_layer(self, layer: LayerSpec, sink_energies: Mapping[Site, Tensor]) -> StepResult:
        result = StepResult()
        steps = {site: self._steps.at(sublayer, site) for sublayer in layer.sublayers for site in sublayer.sites}

        def quantize_site(
            site: Site, inputs: InputStatistics, experts: ExpertInputs | None = None
        ) -> dict[str, InMemoryWeight]:
            if experts is not None and site.writes_residual:
                result.num_unreached_experts += experts.num_unreached
            return self._quantize(site.modules, inputs, steps[site], result, experts)

        if self._calibrator is not None:
            self._calibrator.calibrate(layer, quantize_site)
            return result
        for sublayer in layer.sublayers:
            for site in sublayer.sites:
                energy = estimate_energy(self._source, sublayer, site).to(self._ops.device)
                if site in sink_energies:
                    energy = with_sink(energy, sink_energies[site])
                quantize_site(site, InputStatistics(energy=energy))
        return result

    def _estimated_table_inputs(self, module: str) -> InputStatistics:
        return InputStatistics(energy=estimate_table_energy(self._source, module).to(self._ops.device))

    def _quantize(
        self,
        modules: Iterable[str],
        inputs: InputStatistics,
        steps: Steps,
        result: StepResult,
        experts: ExpertInputs | None = None,
    ) -> dict[str, InMemoryWeight]:
        """Quantize matrices that share an input, add them to `result`, and return them."""
        matrices = {module: self._source.matrices[module] for module in modules}
        quantized, errors, notes = quantize_matrices(matrices, self._schemes, inputs, steps, experts)
        result.matrices |= quantized
        result.errors |= {module: round(error, 5) for module, error in errors.items()}
        result.notes += notes
        return quantized
