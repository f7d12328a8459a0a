"""Shares a device's memory between weights, working space and the KV cache."""

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.spec import ModelSpec
from nybble_server.config import EngineConfig
from nybble_server.engine.plan import Limits


def kv_bytes_per_token(spec: ModelSpec, element_bytes: int) -> int:
    padded_head_dim = ceil_div(spec.head_dim, 16) * 16
    return 2 * spec.num_layers * spec.num_key_value_heads * padded_head_dim * element_bytes


def plan_limits(
    config: EngineConfig, spec: ModelSpec, *, usable_bytes: int, weights_bytes: int, kv_element_bytes: int, on_gpu: bool
) -> Limits:
    if (config.max_model_len or 0) > spec.max_position_embeddings:
        raise NybbleError(
            f"--max-model-len {config.max_model_len} is more than the model's context.",
            f"Use {spec.max_position_embeddings} or less.",
        )
    # Past a few hundred tokens a CPU gains no speed, and running streams only wait longer for their step.
    max_tokens = config.max_num_batched_tokens or max(config.max_num_seqs, 2048 if on_gpu else 512)
    max_logits = min(max_tokens, max(config.max_num_seqs, 64))
    # fp32 activations of one block with their temporaries; logits, log-probabilities and a sort of them.
    widths = 6 * spec.intermediate_size + 12 * spec.hidden_size
    working_bytes = 4 * max_tokens * widths + (48 if on_gpu else 12) * max_logits * spec.vocab_size

    block_bytes = KV_BLOCK * kv_bytes_per_token(spec, kv_element_bytes)
    kv_bytes = usable_bytes - weights_bytes - working_bytes
    if kv_bytes < block_bytes:
        raise NybbleError(
            f"The model does not fit: its weights take {format_bytes(weights_bytes)} and a step needs "
            f"{format_bytes(working_bytes + block_bytes)} more, but only {format_bytes(usable_bytes)} may be used.",
            "Use fewer bits (--bits 4, or `nybble quantize`), lower --max-num-seqs, raise --gpu-memory-utilization, "
            "or free some memory.",
        )
    num_fit = kv_bytes // block_bytes
    max_model_len = config.max_model_len or min(spec.max_position_embeddings, num_fit * KV_BLOCK)
    blocks_per_seq = ceil_div(max_model_len, KV_BLOCK)
    if blocks_per_seq > num_fit:
        raise NybbleError(
            f"A {max_model_len}-token context needs {format_bytes(blocks_per_seq * block_bytes)} of KV cache, "
            f"but {format_bytes(kv_bytes)} is left beside the weights.",
            f"Pass --max-model-len {num_fit * KV_BLOCK} or less.",
        )
    return Limits(
        max_model_len=max_model_len,
        max_num_seqs=config.max_num_seqs,
        max_tokens_per_step=max_tokens,
        max_logits_per_step=max_logits,
        num_blocks=min(num_fit, config.max_num_seqs * blocks_per_seq),
        block_size=KV_BLOCK,
    )
