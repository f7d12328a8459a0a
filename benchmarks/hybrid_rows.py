"""The rows of cpu_kernels.py for hybrid models: the short convolution, the delta rule and latent attention."""

from functools import partial

from kernel_row import FLOAT_COST, Row

from nybble_kernels.batch import make_batch
from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor import inputs, timing
from nybble_kernels.doctor.hybrid_cases import ConvShape, DeltaShape, StateEntry, fill_latent_cache, state_batch

# Qwen3.5-4B's
CONV = ConvShape(num_channels=8192, kernel_size=4)
DELTA = DeltaShape(num_key_heads=16, num_value_heads=32, key_dim=128, value_dim=128)
# GLM-4.7-Flash's
NUM_HEADS, LATENT_DIM, ROPE_DIM = 20, 512, 64


def hybrid_rows(ops: CpuBackend, num_tokens: int, context: int) -> list[Row]:
    """One layer's op of each kind, on that many tokens of one sequence."""
    state_size = DELTA.slot_size(0)
    return [
        recurrent_row(ops, "convolution", CONV, num_tokens, 2 * CONV.kernel_size * CONV.num_channels),
        # An entry of the state is decayed, and takes part in three multiply-adds.
        recurrent_row(ops, "delta-rule", DELTA, num_tokens, 7 * state_size),
        latent_row(ops, range(context, context + num_tokens)),
    ]


def recurrent_row(ops: CpuBackend, name: str, shape: ConvShape | DeltaShape, num_tokens: int, operations: int) -> Row:
    """An op that does `operations` for each token. Only reading the state counts as bytes, though it is written too."""
    nbytes = 4 * shape.slot_size(0)
    num_copies = timing.num_copies(ops.device, nbytes) if num_tokens == 1 else 1
    cache = ops.new_slot_cache(num_copies, shape.slot_size(0), 0)
    cache.slots.zero_()
    x = inputs.randn(num_tokens, shape.input_width)
    calls = [shape.bind(ops, x, cache, state_batch([StateEntry(num_tokens, slot, slot)])) for slot in range(num_copies)]
    return Row(
        name=name,
        num_tokens=num_tokens,
        run=timing.capture_calls(ops, calls, num_tokens),
        num_copies=num_copies,
        nbytes=nbytes,
        operations=num_tokens * operations,
        operation_cost=FLOAT_COST,
    )


def latent_row(ops: CpuBackend, span: range) -> Row:
    """Latent attention from the positions of `span`, over a cache that is full up to its end. Arithmetic bounds it."""
    tables, num_blocks = inputs.shuffled_tables([span.stop])
    cache = ops.new_latent_cache(num_blocks, LATENT_DIM, ROPE_DIM)
    fill_latent_cache(ops, cache, ROPE_DIM)
    widths = [NUM_HEADS * LATENT_DIM, NUM_HEADS * ROPE_DIM, LATENT_DIM, ROPE_DIM]
    operands = inputs.randn(len(span), sum(widths)).split(widths, dim=1)
    scale = (LATENT_DIM + ROPE_DIM) ** -0.5
    call = partial(ops.latent_attention, *operands, cache, make_batch([span], tables), group=0, scale=scale)
    return Row(
        name="latent-attention",
        num_tokens=len(span),
        run=timing.capture_calls(ops, [call], len(span)),
        num_copies=1,
        nbytes=cache.nbytes,
        operations=2 * NUM_HEADS * (2 * LATENT_DIM + ROPE_DIM) * sum(position + 1 for position in span),
        operation_cost=FLOAT_COST,
    )
