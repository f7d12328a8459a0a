"""Runs the calibration text through a block one projection at a time, and gathers what each is fed.

A projection is seen after those before it have been quantized, and nothing is computed twice. With a second
stream through the original model, it also gathers how far the quantized model has drifted from that.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.cpu.native import supported_isas
from nybble_kernels.reference.backend import PlainLayer, ReferenceBackend
from nybble_kernels.weights import DenseWeight, Weight
from nybble_model.architecture.layout import Role
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Block
from nybble_model.nn.layers import Norm
from nybble_model.planning.sharding import Shard
from nybble_quantize.calibration.statistics import InputStatistics, StatisticsAccumulator
from nybble_quantize.calibration.stream import Stream, StreamOps

_WRITERS = ("out", "down")  # the roles whose outputs are added to the residual stream


class _NativeOps(CpuBackend):
    """The server's kernels run a packed layer several times faster than torch does. A dense one they do not."""

    def load(self, weight: Weight, bias: Tensor | None = None) -> Any:
        return PlainLayer(weight, bias) if isinstance(weight, DenseWeight) else super().load(weight, bias)

    def linear(self, x: Tensor, layer: Any, *, float32: bool = False) -> Tensor:
        return ReferenceBackend().linear(x, layer) if isinstance(layer, PlainLayer) else super().linear(x, layer)

    def embed(self, ids: Tensor, table: Any, first_id: int = 0) -> Tensor:
        return ReferenceBackend().embed(ids, table, first_id)


class Calibration:
    """For each block call `begin`, and then `observe` and `advance` for each role in order."""

    def __init__(self, windows: list[list[int]], model: Checkpoint, source: Checkpoint | None, ops: StreamOps) -> None:
        """`model` is the quantized one, whose matrices the caller replaces as it goes. `source` is for the drift."""
        self._model, self._device = model, ops.device
        self._ops: Backend[Any] = ops
        if ops.device.type == "cpu" and supported_isas()[0] != "portable":
            self._ops = _NativeOps(num_threads=torch.get_num_threads(), kv_dtype=torch.float32)
        self._stream = Stream(windows, model, self._ops)
        self._original = Stream(windows, source, self._ops) if source else None
        self._blocks: dict[Stream, Block] = {}
        self._mlp_sources: dict[Stream, list[Tensor]] = {}
        self._held: list[Tensor] = []  # a writer's inputs, by batch

    def begin(self, layer: int) -> None:
        """The model's matrices in that layer must still be the original ones."""
        spec = self._model.spec
        block = Block(self._ops, self._model, layer, Shard.whole(spec))
        for stream in filter(None, (self._stream, self._original)):
            self._blocks[stream] = copy.copy(block)
            self._blocks[stream].projections = dict(block.projections)
            # With a parallel residual the MLP reads the block's input, and not attention's result.
            self._mlp_sources[stream] = [x.clone() if spec.parallel_residual else x for x in stream.states]

    def observe(self, role: Role, sums: StatisticsAccumulator | None) -> None:
        """Add the role's inputs to `sums`, which a step that is only replayed does not need."""
        for index in range(len(self._stream.states)):
            x = self._inputs(self._stream, role, index)
            if role in _WRITERS:
                self._held.append(x.cpu())
            drifts = {}
            if self._original:
                reference = self._inputs(self._original, role, index)
                if role not in _WRITERS:
                    drifts["input_drift"] = reference.sub_(x)
                else:  # a writer can make up for the drift of the residual stream as well
                    project, state = self._blocks[self._original].projections[role], self._original.states[index]
                    state += project(reference)[0].cpu()
                    if sums:
                        drifts["output_drift"] = (state - self._stream.states[index]).to(x.device) - project(x)[0]
            if sums:
                sums.add(x, **drifts)

    def advance(self, role: Role) -> None:
        """The model now holds the role's quantized matrices."""
        block = self._blocks[self._stream]
        project = block.projections[role] = block.load_projection(role)
        if role in _WRITERS:
            for state in self._stream.states:
                state += project(self._held.pop(0).to(self._device))[0].cpu()
        if role == "down":
            self._blocks.clear()

    def observe_head(self) -> InputStatistics:
        norm = Norm(self._ops, self._model, self._model.layout.names.final_norm)
        sums = StatisticsAccumulator(len(norm.weight), self._device)
        for index, state in enumerate(self._stream.states):
            x = norm(state.to(self._device))
            if self._original:
                sums.add(x, input_drift=norm(self._original.states[index].to(self._device)) - x)
            else:
                sums.add(x)
        return sums.finish()

    def _inputs(self, stream: Stream, role: Role, index: int) -> Tensor:
        block = self._blocks[stream]
        x = (stream.states if role in ("qkv", "out") else self._mlp_sources[stream])[index].to(self._device)
        match role:
            case "qkv":
                return block.attention_norm(x)
            case "out":
                return block.attend(x, *stream.context(index))
            case "up":
                return block.mlp_norm(x)
            case "down":
                return block.expand(x)
