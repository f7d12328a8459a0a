"""Translates the ops of recurrent layers and of latent attention into the kernels of csrc/hybrid_ops.cpp."""

from functools import partial
from types import ModuleType
from typing import Any, assert_never

import torch

from nybble_kernels.batch import Batch
from nybble_kernels.cpu.native import address, as_rows, element_format, padded_width
from nybble_kernels.oplist import ops

HybridOp = ops.CausalConv | ops.DeltaRule | ops.HeadLinear | ops.LatentAttention

_floats = partial(address, dtype=torch.float32)
_indices = partial(address, dtype=torch.int32)


def append_hybrid_op(native: ModuleType, program: Any, op: HybridOp) -> None:
    """Add to a native program the kernel of an op whose tensors, the result included, are real."""
    rows = partial(as_rows, native)
    out = rows(op.out)
    match op:
        case ops.CausalConv(cache=cache):
            table = _state_table(native, op.batch)
            native.append_causal_conv(
                program, rows(op.x), _floats(op.taps), len(op.taps), rows(cache.slots), table, out
            )
        case ops.DeltaRule(cache=cache):
            native.append_delta_rule(
                program,
                *map(rows, (op.q, op.k, op.v, op.a, op.b)),
                _floats(op.decay_rates),
                _floats(op.dt_bias),
                op.key_dim,
                rows(cache.slots),
                cache.max_drafts,
                _state_table(native, op.batch),
                out,
            )
        case ops.HeadLinear(heads=heads):
            assert heads.stacked.shape[0] == heads.num_experts * padded_width(native, heads.shape[0])
            native.append_head_linear(program, rows(op.x), heads.stacked.panels, heads.num_experts, out)
        case ops.LatentAttention(cache=cache, batch=batch):
            pages, kv_dtype = batch.page_tables[op.group], cache.values.dtype
            native.append_latent_attention(
                program,
                *map(rows, (op.q_latent, op.q_rope, op.latent, op.k_rope)),
                element_format(native, kv_dtype),
                address(cache.values, kv_dtype),
                address(cache.keys, kv_dtype),
                *map(_indices, (batch.positions, pages.slots, batch.seq_starts, pages.block_tables[0])),
                pages.block_tables.stride(0),
                op.scale,
                out,
            )
        case _:
            assert_never(op)


def _state_table(native: ModuleType, batch: Batch) -> Any:
    table = batch.states
    assert table is not None
    columns = table.starts, table.sources, table.slots, table.num_accepted, table.num_drafts
    return native.StateTable(*map(_indices, columns))
