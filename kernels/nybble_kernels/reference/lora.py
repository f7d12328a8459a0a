"""LoRA adapters in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nybble_kernels.lora import NO_ADAPTER, LoraSlots


def add_lora(x: Tensor, ys: Sequence[Tensor], lora: LoraSlots, token_slots: Tensor) -> Tensor:
    """As `Backend.add_lora`, in fp32."""
    token_slots = token_slots[: len(x)]
    outputs = [y.float() for y in ys]
    for slot in sorted(set(token_slots.tolist()) - {NO_ADAPTER}):
        rows = (token_slots == slot).nonzero()[:, 0]
        for index, rank in enumerate(lora.ranks[slot - 1].tolist()):
            if rank == 0:
                continue
            a = lora.a[slot - 1, index, :rank, : x.shape[1]].float()
            panels = lora.b[slot - 1, lora.panels(index), :rank]
            b = panels.transpose(0, 1).flatten(1)[:, : lora.shape.widths[index]].float()
            components = x[rows].float() @ a.T * lora.scales[slot - 1, index, :rank]
            outputs[index] = outputs[index].index_add(0, rows, components @ b)
    return torch.cat(outputs, dim=1)
