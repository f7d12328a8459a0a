"""The steps of quantizing a model: its embedding, each block, and its head."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field

from nybble_kernels.weights import WeightFormat
from nybble_model.architecture.layout import ROLES
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.nn.decoder import Block
from nybble_model.planning.sharding import Shard
from nybble_model.storage.manifest import Evidence, Probe
from nybble_quantize.calibration.calibrator import Calibration
from nybble_quantize.calibration.estimates import guess_energy, guess_table_energy
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream, StreamOps
from nybble_quantize.data.corpora import HELD_OUT_NAME
from nybble_quantize.methods.solver import quantize_matrices
from nybble_quantize.methods.steps import Steps
from nybble_quantize.quality.evidence import Subject, measure


@dataclass(slots=True)
class Outcome:
    """Of one step. One that arrives already filled, from an earlier run, is replayed and not solved again."""

    matrices: dict[str, InMemoryWeight] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True, kw_only=True)
class Texts:
    held_out: list[list[int]]
    calibration: list[list[int]]


class Run:
    """Call the steps in order. The held-out text passes through them in both models, as may the calibration text."""

    def __init__(
        self, source: Checkpoint, schemes: Mapping[str, WeightFormat | None], steps: Steps, texts: Texts, ops: StreamOps
    ) -> None:
        self._source, self._schemes, self._steps, self._texts, self._ops = source, schemes, steps, texts, ops
        self._layout = source.layout
        # The quantized model: the source, with the matrices of the step at hand and the head replaced.
        self._model = copy.copy(source)
        self._model.matrices = dict(source.matrices)
        self._calibration: Calibration | None = None

    def embedding(self, outcome: Outcome, measured: InputStatistics | None) -> None:
        """`measured` is what the sensitivities' backward pass saw of the table, if there was one."""
        module = self._layout.names.embedding
        if not outcome.matrices:
            guess = InputStatistics(energy=guess_table_energy(self._source, module).to(self._ops.device))
            self._solve([module], measured if measured and self._steps.calibrates else guess, outcome)
        self._model.matrices |= outcome.matrices

        self._held_out = [Stream(self._texts.held_out, model, self._ops) for model in (self._source, self._model)]
        if self._steps.calibrates:
            original = self._source if self._steps.carry else None
            self._calibration = Calibration(self._texts.calibration, self._model, original, self._ops)
        if module != self._layout.head:
            self._model.matrices[module] = self._source.matrices[module]

    def block(self, outcome: Outcome, layer: int) -> None:
        calibration, device, solves = self._calibration, self._ops.device, not outcome.matrices
        self._held_out[0].advance(self._block(layer))
        if calibration:
            calibration.begin(layer)
        for role in ROLES:
            modules = self._layout.linears(layer, role)
            sums = (
                StatisticsAccumulator(self._source.matrices[modules[0]].shape[1], device)
                if calibration and solves
                else None
            )
            if calibration:
                calibration.observe(role, sums)
            if solves:
                inputs = (
                    sums.finish()
                    if sums
                    else InputStatistics(energy=guess_energy(self._source, layer, role).to(device))
                )
                self._solve(modules, inputs, outcome)
                del inputs  # the next role's Hessian may need the room
            self._model.matrices |= {module: outcome.matrices[module] for module in modules}
            if calibration:
                calibration.advance(role)
        self._held_out[1].advance(self._block(layer))
        self._model.matrices |= {module: self._source.matrices[module] for module in outcome.matrices}

    def head(self, outcome: Outcome) -> None:
        module = self._layout.head
        if not outcome.matrices and module != self._layout.names.embedding:
            if self._calibration:
                inputs = self._calibration.observe_head()
            else:
                inputs = InputStatistics(energy=guess_table_energy(self._source, module).to(self._ops.device))
            self._solve([module], inputs, outcome)
        self._model.matrices |= outcome.matrices

    def evidence(self) -> tuple[Evidence, Probe]:
        subjects = [
            Subject(model, stream.hidden)
            for model, stream in zip((self._source, self._model), self._held_out, strict=True)
        ]
        return measure(self._texts.held_out, subjects, self._ops, text=HELD_OUT_NAME)

    def _block(self, layer: int) -> Block:
        return Block(self._ops, self._model, layer, Shard.whole(self._source.spec))

    def _solve(self, modules: list[str], inputs: InputStatistics, outcome: Outcome) -> None:
        matrices = {module: self._source.matrices[module] for module in modules}
        held, errors, notes = quantize_matrices(matrices, self._schemes, inputs, self._steps)
        outcome.matrices |= held
        outcome.errors |= {module: round(error, 5) for module, error in errors.items()}
        outcome.notes += notes
