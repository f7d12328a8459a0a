"""Acts on what the ranks' rounding survey found."""

import logging

import msgspec

from nybble_model.errors import NybbleError
from nybble_server.engine.plan import Numerics, RoundingReport

log = logging.getLogger(__name__)

# The most KL divergence, in nats a token, that a KV cache type which was asked for may cost. 8 bits cost SmolLM2-135M
# 0.001 and Pythia-160M 0.07.
_MAX_CACHE_KL = 0.02
_NUM_NAMED = 4


def accept_report(report: RoundingReport, numerics: Numerics) -> Numerics:
    """The precision in which the model will run. Raises NybbleError if the KV cache's type spoils it."""
    if report.widens_cache:
        message = "The KV cache is float32, as %s would cost this model a KL divergence of %.3f."
        log.info(message, numerics.kv_dtype, report.cache_kl)
        numerics = msgspec.structs.replace(numerics, kv_dtype="float32", kv_bytes=4)
    elif report.cache_kl > _MAX_CACHE_KL:
        flag = "--kv-cache-dtype" if numerics.kv_dtype == "int8" else "--dtype"
        raise NybbleError(
            f"A KV cache of type {numerics.kv_dtype} spoils this model: the KL divergence from float32 is "
            f"{report.cache_kl:.2f}, and the limit is {_MAX_CACHE_KL}.",
            f"Leave out {flag}.",
        )
    if report.spared:
        named = ", ".join(report.spared[:_NUM_NAMED])
        if len(report.spared) > _NUM_NAMED:
            named += ", ..."
        log.info(
            "Sparing %d of the matmuls the 8-bit activations, which would spoil them: %s.", len(report.spared), named
        )
    return msgspec.structs.replace(numerics, token_errors=report.token_errors, is_checked=report.is_recalled)
