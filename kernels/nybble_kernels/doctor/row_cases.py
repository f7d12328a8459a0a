"""The cases of the row-wise ops. In a model these find their input in the cache, where the op before left it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from nybble_kernels.backend import Activation, ClampedSwiglu
from nybble_kernels.batch import make_batch
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.case import PREFILL_TOKENS, Call, Case, Ops, activations, head_size


class _Operands:
    """What the row-wise ops take, on one back end."""

    def __init__(self, ops: Ops, num_tokens: int, width: int) -> None:
        self.x, self.y = (activations(ops, num_tokens, width, seed=seed) for seed in range(2))
        self.logits = 20 * self.x.float()
        self.mean_square = 1 + self.y[:, :1].float().square()
        self.weight, self.bias = (inputs.randn(width, seed=seed).to(ops.device) for seed in (2, 3))
        self.transform = inputs.random_transform(width, hadamard=128).to(ops.device)
        self.batch = make_batch([range(num_tokens)], [[0] * num_tokens], device=ops.device)
        self.batch.logit_rows.copy_(self.batch.logit_rows.flip(0))
        self.positions = self.batch.positions * 300
        self.head_dim = head_size(width)
        self.frequencies = torch.logspace(0, -4, self.head_dim // 2).to(ops.device)


_Run = Callable[[Ops, _Operands], Tensor]


def _activate(kind: Activation | ClampedSwiglu) -> _Run:
    return lambda ops, t: ops.activate(t.x, kind, t.y)


# Limits are low enough that many of the standard normal inputs pass them.
_RUNS: dict[str, _Run] = {
    "prepare": lambda ops, t: ops.prepare(t.x, t.transform),
    "add": lambda ops, t: ops.add(t.x, t.y),
    "multiply": lambda ops, t: ops.multiply(t.x, t.y),
    "scale": lambda ops, t: ops.scale(t.x, 0.22),
    "scale by position": lambda ops, t: ops.scale_by_position(t.x, t.positions, beta=0.5, period=1500),
    "clamp": lambda ops, t: ops.clamp(t.x, 1.5),
    "soft cap logits": lambda ops, t: ops.soft_cap(t.logits, 30.0),
    "concat": lambda ops, t: ops.concat(t.x, t.y[:, 8:48]),
    "norm rms": lambda ops, t: ops.norm(t.x, t.weight, None, eps=1e-5, center=False),
    "norm layer": lambda ops, t: ops.norm(t.x, t.weight, t.bias, eps=1e-5, center=True),
    "mean square": lambda ops, t: ops.mean_square(t.x, 2 * len(t.weight)),
    "split norm": lambda ops, t: ops.split_norm(t.x, t.mean_square, t.weight, eps=1e-5),
    "rotary": lambda ops, t: ops.rotate(t.x, ops.rotary_angles(t.positions, t.frequencies, 1.1), t.head_dim),
    **{f"activate {kind}": _activate(kind) for kind in get_args(Activation)},
    "activate clamped swiglu": _activate(ClampedSwiglu(alpha=1.702, limit=1.5)),
    "logit rows": lambda ops, t: ops.logit_rows(t.x, t.batch),
}
_FLOAT32_RESULTS = ("soft cap logits", "mean square")


def row_cases(width: int) -> Iterator[Case]:
    """Each row-wise op by itself."""
    for name, run in _RUNS.items():
        yield Case(name, PREFILL_TOKENS, partial(_bind, run, width), is_float32=name in _FLOAT32_RESULTS)


def _bind(run: _Run, width: int, ops: Ops, num_tokens: int) -> Call:
    return Call(partial(run, ops, _Operands(ops, num_tokens, width)))
