"""Dense Granite: Llama with multipliers on the embedding, the scores, each sublayer's output and the logits."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.families import llama
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout


def _build(config: Config) -> Layout:
    rope = llama.rope(config)
    layers = []
    for name in llama.layer_names(config):
        attention = replace(llama.attention(config, name, rope), score_scale=config.number("attention_multiplier"))
        layers.append(llama.layer(config, name, attention, residual_scale=config.number("residual_multiplier")))
    spec = llama.model(config, layers, rope.context_length)
    # The head has no bias, so dividing its input divides the logits.
    final_norm = replace(spec.final_norm, gain=1 / config.number("logits_scaling"))
    spec = replace(spec, embedding_scale=config.number("embedding_multiplier"), final_norm=final_norm)
    return Layout(spec, llama.NAMES)


_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")

GRANITE = Family(build=_build, reads={**llama.LLAMA.reads, **dict.fromkeys(_MULTIPLIERS, 1.0)})
