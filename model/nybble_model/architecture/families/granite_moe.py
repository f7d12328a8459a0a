"""Granite MoE: dense Granite with experts in place of each MLP."""

from dataclasses import replace

from nybble_model.architecture.config import Config
from nybble_model.architecture.expert_storage import fused, per_expert
from nybble_model.architecture.families import moe
from nybble_model.architecture.families.granite import GRANITE
from nybble_model.architecture.family import Family
from nybble_model.architecture.layout import Layout
from nybble_model.architecture.spec import LayerSpec


def _with_experts(config: Config, layer: LayerSpec) -> LayerSpec:
    block = f"{layer.name}.block_sparse_moe"
    router = replace(moe.router(config, f"{block}.router.layer", normalize=True), other_modules=(f"{block}.router",))
    published = fused(block, gate_up="input_linear.weight", down="output_linear.weight")
    as_in_vllm = per_expert(f"{block}.experts", gate="w1", up="w3", down="w2")
    experts = moe.experts(config, f"{block}.experts", router, storages=(published, as_in_vllm))
    attention, mlp = layer.sublayers
    return replace(layer, sublayers=(attention, replace(mlp, mixer=experts)))


def _build(config: Config) -> Layout:
    dense = GRANITE.build(config)
    layers = tuple(_with_experts(config, layer) for layer in dense.spec.layers)
    return replace(dense, spec=replace(dense.spec, layers=layers))


GRANITE_MOE = Family(build=_build, reads={**moe.KEYS, **GRANITE.reads}, harmless=moe.HARMLESS)
