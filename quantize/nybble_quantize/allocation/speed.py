"""How long a decoding step spends on each matrix, so that an allocation can weigh speed against loss.

A step reads each weight once. It waits for memory, unless the format's codes take longer to decode than to read.
"""

import math

from nybble_kernels.weight_format import WeightFormat
from nybble_model.architecture.layout import Layout

LEAST_SPEED = 0.85  # the share of the speed without trellis codes that `auto` keeps

# Billions of weights a second that a core decodes for one token, by width, as in docs/cpu.md. They are those of AVX2,
# whose decoding is slowest against its memory. Affine weights of 4 bits or more wait for memory instead.
_DECODING_RATES = {
    "affine": {2: 73, 3: 58},
    "trellis": {2: 35, 3: 26, 4: 28, 5: 22, 6: 20},
}
_MEMORY_RATE = 205  # billions of bits a second, for each core


def weights_read(layout: Layout) -> dict[str, float]:
    """By module, the weights that a step reads for one token. Of an embedding that is not the head it reads none."""
    spec = layout.spec
    counts = {layout.head: float(spec.vocab_size * spec.hidden_size)}
    for site in spec.sites():
        share = 1 if site.top_k is None else site.top_k / site.num_experts
        counts |= {module: share * math.prod(site.shape(module)) for module in site.modules}
    return counts


def time_per_weight(scheme: WeightFormat) -> float:
    """In nanoseconds on one core."""
    shape = (1, 8 * scheme.group_size)
    stored_bits = 8 * scheme.nbytes(shape) / shape[1]
    decoding_rate = _DECODING_RATES.get(scheme.type, {}).get(scheme.bits, math.inf)
    return max(stored_bits / _MEMORY_RATE, 1 / decoding_rate)
