"""The angles of rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from nybble_kernels.backend import Backend
from nybble_model.architecture.rope import Rotary
from nybble_model.nn.context import StepContext


class RotaryAngles:
    """A `Rotary` on a device. A step computes its angles once, for all the sublayers that have the same one."""

    def __init__(self, ops: Backend[Any], rotary: Rotary) -> None:
        self._ops = ops
        self._rotary = rotary
        self._frequencies = torch.tensor(rotary.frequencies, device=ops.device)

    def __call__(self, context: StepContext) -> Tensor:
        """The result of `Backend.rotary_angles` for the step's positions."""
        rotary = self._rotary
        if rotary not in context.angles:
            context.angles[rotary] = self._ops.rotary_angles(context.batch.positions, self._frequencies, rotary.gain)
        return context.angles[rotary]
