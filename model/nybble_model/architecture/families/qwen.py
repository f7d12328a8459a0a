"""Qwen2 (Llama with q, k and v biases) and Qwen3 (with q and k norms)."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families.llama import NAMES, llama_like, windows_by_type
from nybble_model.architecture.layout import Layout


def _windows(config: Config) -> tuple[int | None, ...]:
    window = config.window() if config.flag("use_sliding_window", False) else None
    return windows_by_type(config, window, first_sliding=config.get("max_window_layers", int, 28))


def qwen2(config: Config) -> Layout:
    return Layout(replace(llama_like(config, context=32768), qkv_bias=True, sliding_windows=_windows(config)), NAMES)


def qwen3(config: Config) -> Layout:
    bias = config.flag("attention_bias", False)
    spec = llama_like(config, context=32768, head_dim=128)
    return Layout(
        replace(spec, qkv_bias=bias, out_bias=bias, sliding_windows=_windows(config)),
        replace(NAMES, qk_norms=("self_attn.q_norm", "self_attn.k_norm")),
    )
