"""Runs the calibration text through a block one projection at a time, and gathers what each is fed.

A projection is seen after those before it have been quantized, and nothing is computed twice. With a second
stream through the original model, it also gathers how far the quantized model has drifted from that.
"""

import torch
from torch import Tensor

from nybble_model.decoder import Block
from nybble_model.layers import Norm
from nybble_model.layout import Role
from nybble_quantize.statistics import Inputs, InputSums
from nybble_quantize.stream import Stream

_WRITERS = ("out", "down")  # the roles whose outputs are added to the residual stream


class Calibration:
    """For each block, call `observe` and then `advance` for each role in order."""

    def __init__(self, stream: Stream, original: Stream | None, device: torch.device, *, parallel: bool) -> None:
        """`parallel`: the MLP reads the block's input, and not attention's result."""
        self._stream, self._original, self._device, self._parallel = stream, original, device, parallel
        self._mlp_sources: dict[Stream, list[Tensor]] = {}
        self._held: list[Tensor] = []  # a writer's inputs, by batch

    def observe(self, block: Block, original: Block, role: Role, sums: InputSums | None) -> None:
        """Add the role's inputs to `sums`, which a step that is only replayed does not need."""
        if role == "qkv":
            streams = filter(None, (self._stream, self._original))
            self._mlp_sources = {s: [x.clone() if self._parallel else x for x in s.states] for s in streams}
        for index in range(len(self._stream.states)):
            x = self._inputs(self._stream, block, role, index)
            if role in _WRITERS:
                self._held.append(x.cpu())
            drifts = {}
            if self._original:
                reference = self._inputs(self._original, original, role, index)
                if role not in _WRITERS:
                    drifts["input_drift"] = reference.sub_(x)
                else:  # a writer can make up for the drift of the residual stream as well
                    project, state = original.projections[role], self._original.states[index]
                    state += project(reference)[0].cpu()
                    if sums:
                        drifts["output_drift"] = (state - self._stream.states[index]).to(x.device) - project(x)[0]
            if sums:
                sums.add(x, **drifts)

    def advance(self, block: Block, role: Role) -> None:
        if role in _WRITERS:
            for state in self._stream.states:
                state += block.projections[role](self._held.pop(0).to(self._device))[0].cpu()

    def observe_head(self, norm: Norm) -> Inputs:
        sums = InputSums(len(norm.weight), self._device)
        for index, state in enumerate(self._stream.states):
            x = norm(state.to(self._device))
            if self._original:
                sums.add(x, input_drift=norm(self._original.states[index].to(self._device)) - x)
            else:
                sums.add(x)
        return sums.finish()

    def _inputs(self, stream: Stream, block: Block, role: Role, index: int) -> Tensor:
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
