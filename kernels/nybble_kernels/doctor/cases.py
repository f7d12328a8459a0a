"""Each op of the back end interface, with inputs that can be placed on any back end."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from nybble_kernels import trellis
from nybble_kernels.backend import Draw
from nybble_kernels.doctor import inputs
from nybble_kernels.doctor.attention_cases import attention_cases
from nybble_kernels.doctor.case import LONG_TOKENS, PREFILL_TOKENS, Call, Case, Ops, activations, exact_values, made
from nybble_kernels.doctor.expert_cases import expert_cases
from nybble_kernels.doctor.fused_cases import fused_cases
from nybble_kernels.doctor.hybrid_cases import hybrid_cases
from nybble_kernels.doctor.lora_cases import lora_cases
from nybble_kernels.doctor.row_cases import row_cases
from nybble_kernels.doctor.shapes import GROUP_SIZE
from nybble_kernels.packing import WIDTHS, round_up
from nybble_kernels.weight_format import SUPERBLOCK, SUPERBLOCK_FORMATS
from nybble_kernels.weights import DenseWeight, Weight


def cases(width: int) -> Iterator[Case]:
    """All the cases, for a model `width` channels wide: a power of two, 128 or more."""
    yield from _weight_cases(width)
    yield from expert_cases(width)
    yield from lora_cases(width)
    yield from row_cases(width)
    yield from attention_cases(width)
    yield from hybrid_cases(width)
    yield from fused_cases(width)
    yield Case("sample", len(_DRAWS), partial(_sample, 16 * width), waits=True)


def _weight_cases(width: int) -> Iterator[Case]:
    square = (width, width)
    symmetric = partial(inputs.random_affine, *square, zeros=False)
    superblocks = partial(inputs.random_superblocks, width, round_up(width, SUPERBLOCK))
    weights: dict[str, Callable[[], Weight]] = {
        **{f"affine {bits}-bit": partial(inputs.random_affine, *square, bits, GROUP_SIZE) for bits in WIDTHS},
        # The default recipe's usual formats.
        **{f"symmetric {bits}-bit": partial(symmetric, bits, GROUP_SIZE) for bits in (3, 4, 5, 6)},
        "symmetric 4-bit, g256": partial(symmetric, 4, 256),
        "symmetric 5-bit, g64": partial(symmetric, 5, 64),
        # Groups that are shorter than a block of codes, as in GGUF and NVFP4.
        "affine 4-bit, g16": partial(inputs.random_affine, *square, 4, 16),
        "symmetric 6-bit, g16": partial(symmetric, 6, 16),
        "codebook 4-bit, g16": partial(inputs.random_codebook, *square, 4, 16),
        **{name: partial(superblocks, name) for name in SUPERBLOCK_FORMATS},
        "affine 4-bit, ragged": partial(inputs.random_affine, width - 5, width - 20, 4, 32, zeros=False),
        "codebook 4-bit": partial(inputs.random_codebook, *square, 4, GROUP_SIZE),
        "codebook 4-bit, pairs": partial(inputs.random_codebook, *square, 8, GROUP_SIZE, pairs=True),
        **{f"trellis {bits}-bit": partial(inputs.random_trellis, *square, bits, GROUP_SIZE) for bits in trellis.CODES},
        # A tensor rank's columns, whose first values depend on the codes before them.
        "trellis 3-bit, ragged": partial(inputs.random_trellis, width - 5, width - 20, 3, 256, history=True),
        "dense": lambda: DenseWeight(exact_values(*square)),
    }
    token_counts = {
        "affine 4-bit": (1, 16, PREFILL_TOKENS, LONG_TOKENS),
        "symmetric 5-bit": (1, 16, PREFILL_TOKENS, LONG_TOKENS),
        "affine 4-bit, g16": (1, PREFILL_TOKENS, LONG_TOKENS),
        "affine 4-bit, ragged": (1, PREFILL_TOKENS, LONG_TOKENS),
        "codebook 4-bit, pairs": (1, PREFILL_TOKENS, LONG_TOKENS),
        "trellis 4-bit": (1, 16, PREFILL_TOKENS, LONG_TOKENS),
        "trellis 3-bit, ragged": (1, PREFILL_TOKENS, LONG_TOKENS),
    }
    for name, make in weights.items():
        for num_tokens in token_counts.get(name, (1, PREFILL_TOKENS)):
            yield Case(f"linear {name}", num_tokens, partial(_linear, make))
    for name in ("affine 4-bit", "affine 4-bit, g16", "Q4_K", "codebook 4-bit, pairs", "trellis 3-bit", "dense"):
        yield Case(f"embed {name}", PREFILL_TOKENS, partial(_embed, weights[name]))


def _linear(make: Callable[[], Weight], ops: Ops, num_tokens: int) -> Call:
    weight = made(make)
    num_outputs, num_inputs = weight.shape
    is_ragged = num_outputs != num_inputs
    layer = ops.load(weight, inputs.randn(num_outputs) if is_ragged else None)
    x = activations(ops, num_tokens, num_inputs, seed=1)
    return Call(partial(ops.linear, x, layer), layer.nbytes if num_tokens < PREFILL_TOKENS else None)


def _embed(make: Callable[[], Weight], ops: Ops, num_tokens: int) -> Call:
    """The first ids and the last fall outside the table."""
    weight = made(make)
    ids = torch.linspace(0, weight.shape[0] + 10, num_tokens).to(ops.device, torch.int32)
    return Call(partial(ops.embed, ids, ops.load(weight), 5))


_DRAWS = [
    Draw(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5),
    Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.6),
    Draw(temperature=2.0, top_k=20, top_p=1.0, min_p=0.0, uniform=0.8),
    Draw(temperature=1.5, top_k=50, top_p=0.7, min_p=0.0, uniform=0.3),
    Draw(temperature=1.5, top_k=0, top_p=1.0, min_p=0.1, uniform=0.9),
    Draw(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, uniform=0.5),  # for a row with a NaN
]


def _sample(vocab_size: int, ops: Ops, num_tokens: int) -> Call:
    # A few tokens hold most of the weight, as in a model, so rounding does not move a draw to a neighbour.
    logits = 4 * inputs.randn(num_tokens, vocab_size).to(ops.device)
    logits[-1, 7] = torch.nan
    return Call(lambda: torch.tensor(ops.sample(logits, _DRAWS)))
