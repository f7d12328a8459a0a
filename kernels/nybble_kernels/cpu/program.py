"""Translates ops into a native program: the kernels of csrc/program.h, on fixed buffers."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from nybble_kernels.cpu.fusion import (
    MAX_LINEARS,
    LinearsWithLora,
    RowChain,
    RowOp,
    SharedInputExperts,
    SharedInputLinears,
)
from nybble_kernels.cpu.hybrid_ops import append_hybrid_op
from nybble_kernels.cpu.lora import LoraProducts, bind_products, halves
from nybble_kernels.cpu.native import address, as_rows, element_format, padded_width
from nybble_kernels.cpu.row_ops import bind_row_op
from nybble_kernels.oplist import ops

_NO_WINDOW = 2**31  # longer than any sequence


class Program:
    """Kernels that run in one native call. It holds only addresses, so the caller keeps the tensors alive."""

    def __init__(self, native: ModuleType, pool: Any) -> None:
        self._native, self._pool = native, pool
        self._program = native.Program()

    def run(self, num_tokens: int, num_logits: int) -> None:
        """Run every kernel on `num_tokens` rows, but from a `LogitRows` on, on `num_logits` rows."""
        self._program.run(self._pool, num_tokens, num_logits)

    def append(self, op: ops.Op) -> None:
        """Add the kernel of an op whose tensors, results included, are real."""
        match op:
            case RowChain():
                self._program.row_ops([bind_row_op(self._native, part) for part in op.parts])
            case ops.Linear() | SharedInputLinears():
                self._linears(op, self._native.SideWork())
            case LinearsWithLora():
                self._linears(op.linears, bind_products(self._native, op.products))
            case LoraProducts():
                self._program.side_work(bind_products(self._native, op))
            case ops.AddLora():
                for half in halves(op, op.out):
                    self.append(half)
            case ops.ExpertLinear():
                self._expert_linears([op])
            case SharedInputExperts():
                self._expert_linears(op.parts)
            case ops.Attention():
                self._attention(op)
            case ops.CausalConv() | ops.DeltaRule() | ops.HeadLinear() | ops.LatentAttention():
                append_hybrid_op(self._native, self._program, op)
            case ops.LogitRows():
                wanted = address(op.batch.logit_rows, torch.int32)
                self._program.logit_rows(self._rows(op.x), wanted, self._rows(op.out))
            case _ if isinstance(op, RowOp):
                self._program.row_ops([bind_row_op(self._native, op)])
            case _:
                raise NotImplementedError(f"The cpu back end has no kernel for {type(op).__name__}.")

    def _linears(self, op: ops.Linear | SharedInputLinears, side_work: Any) -> None:
        if isinstance(op, SharedInputLinears):
            self._int8_linears(op.parts, side_work)
        elif op.layer.rounds_inputs:
            self._int8_linears([op], side_work)
        else:
            self._program.float_linear(self._rows(op.x), op.layer.panels, self._rows(op.out), side_work)

    def _int8_linears(self, linears: Sequence[ops.Linear], side_work: Any) -> None:
        assert len(linears) <= MAX_LINEARS == self._native.MAX_TARGETS
        targets = [self._native.MatmulTarget(linear.layer.panels, self._rows(linear.out)) for linear in linears]
        self._program.int8_linears(self._rows(linears[0].x), targets, side_work)

    def _expert_linears(self, linears: Sequence[ops.ExpertLinear]) -> None:
        described = []
        for op in linears:
            layer, num_experts = op.experts.stacked, op.experts.num_experts
            assert layer.shape[0] == num_experts * padded_width(self._native, op.experts.shape[0])
            x, routes, out = self._rows(op.x), self._rows(op.routes), self._rows(op.out)
            if layer.pages is not None:
                self._native.fetch_experts(self._program, layer.pages, routes)
            described.append(self._native.ExpertLinear(x, layer.panels, num_experts, layer.rounds_inputs, routes, out))
        self._program.expert_linears(described)

    def _attention(self, op: ops.Attention) -> None:
        cache, batch, pages = op.cache, op.batch, op.batch.page_tables[op.group]
        kv_dtype = cache.keys.dtype
        no_rows = self._native.Rows(0, 0, 0)
        self._program.attention(
            self._rows(op.q),
            no_rows if op.k is None else self._rows(op.k),
            no_rows if op.v is None else self._rows(op.v),
            element_format(self._native, kv_dtype),
            address(cache.keys, kv_dtype),
            address(cache.values, kv_dtype),
            cache.num_kv_heads,
            cache.head_dim,
            address(batch.positions, torch.int32),
            address(pages.slots, torch.int32),
            address(batch.seq_starts, torch.int32),
            address(pages.block_tables[0], torch.int32),
            pages.block_tables.stride(0),
            op.scale,
            op.window or _NO_WINDOW,
            address(op.sinks, torch.float32),
            op.soft_cap or 0.0,
            self._rows(op.out),
        )

    def _rows(self, x: Tensor) -> Any:
        return as_rows(self._native, x)
