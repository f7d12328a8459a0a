"""What the weights alone tell of each layer's inputs, for recipes that read no text."""

import torch
from torch import Tensor

from nybble_kernels.packing import row_chunks
from nybble_model.architecture.layout import Role
from nybble_model.checkpoint import Checkpoint


def guess_energy(checkpoint: Checkpoint, layer: int, role: Role) -> Tensor:
    """[K]. A norm's outputs are taken to be as large as its gains, and unrelated to each other."""
    layout, spec = checkpoint.layout, checkpoint.spec
    norm = layout.names.attention_norm if role in ("qkv", "out") else layout.names.mlp_norm
    gains = norm_energy(checkpoint, layout.in_block(layer, norm))
    if role in ("qkv", "up"):
        return gains

    def outputs(module: str) -> Tensor:
        matrix = checkpoint.matrices[module]
        return torch.cat([matrix.read(rows).dequantize().square() @ gains for rows in row_chunks(matrix.shape)])

    if role == "down":  # a gated MLP multiplies two outputs
        return torch.stack([outputs(module) for module in layout.linears(layer, "up")]).prod(0)
    values = outputs(layout.linears(layer, "qkv")[-1])  # attention only averages them
    if layout.names.qkv_per_head:
        values = values.view(-1, 3, spec.head_dim)[:, 2].flatten()
    values = values[-spec.num_key_value_heads * spec.head_dim :].view(-1, spec.head_dim)
    return values.repeat_interleave(spec.num_attention_heads // spec.num_key_value_heads, dim=0).flatten()


def guess_table_energy(checkpoint: Checkpoint, module: str) -> Tensor:
    if module != checkpoint.layout.head:
        return torch.ones(checkpoint.spec.hidden_size)
    return norm_energy(checkpoint, checkpoint.layout.names.final_norm)


def norm_energy(checkpoint: Checkpoint, norm: str) -> Tensor:
    parts = (checkpoint.vectors.get(f"{norm}.{field}") for field in ("weight", "bias"))
    return torch.stack([part.read().float().square() for part in parts if part]).sum(0)
