"""A sample of each setting that the readers take: name -> (settings, packer, the model's sizes)."""

from functools import partial

import torch

from tests.model.formats import samples as s

ODD = {"hidden_size": 80, "intermediate_size": 168}
FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
MXFP4 = {"type": "float", "symmetric": True, "group_size": 32}
NVFP4 = {"type": "float", "symmetric": True, "group_size": 16, "strategy": "tensor_group"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
BY_GPTQMODEL = {"meta": {"quantizer": ["gptqmodel:1.2.3"]}}


def case(settings, make, sizes=None, **options):
    return settings, partial(make, **options), sizes or {}


CASES = {
    **{
        f"gptq-{bits}-act-order": case(
            s.gptq_settings(bits, 32, desc_act=True), s.gptq, bits=bits, group=32, shuffled=True
        )
        for bits in (2, 3, 4, 8)
    },
    **{
        f"gptq-{bits}-borrowed-zeros": case(s.gptq_settings(bits, **BY_GPTQMODEL), s.gptq, bits=bits, borrow=True)
        for bits in (2, 4, 8)
    },
    "gptq-rows-symmetric": case(s.gptq_settings(3, -1, sym=True, desc_act=True), s.gptq, bits=3, group=-1, sym=True),
    "gptq-short-last-group": case(s.gptq_settings(4, 128), s.gptq, group=128),
    "gptq-16-act-order": case(s.gptq_settings(4, 16, desc_act=True), s.gptq, group=16, shuffled=True),
    **{f"gptq-{group}": case(s.gptq_settings(4, group), s.gptq, group=group) for group in (16, 48)},
    "gptq-40": case(s.gptq_settings(4, 40), s.gptq, group=40),
    "gptq-v2": case(s.gptq_settings(checkpoint_format="gptq_v2"), s.gptq, version=2),
    "awq-gemm": case(s.awq_settings(version="GEMM"), s.awq),
    "awq-gemm-16": case(s.awq_settings(16), s.awq, group=16),
    "awq-gemm-rows": case(s.awq_settings(-1), s.awq, ODD, group=-1),
    "awq-gemv": case(s.awq_settings(32, version="gemv"), s.awq, group=32, gemv=True),
    **{f"ct-{bits}": case(s.ct_settings(num_bits=bits), s.compressed, bits=bits) for bits in range(1, 9)},
    "ct-16": case(s.ct_settings(group_size=16), s.compressed, group=16),
    "ct-7-symmetric": case(s.ct_settings(num_bits=7, symmetric=True), s.compressed, bits=7, sym=True),
    "ct-3-old-words": case(s.ct_settings(num_bits=3), s.compressed, bits=3, pack=s.whole_fields),
    "ct-act-order": case(s.ct_settings(actorder="group"), s.compressed, shuffled=True),
    "ct-rows-bf16": case(s.ct_settings(strategy="channel"), s.compressed, ODD, group=-1, dtype=torch.bfloat16),
    "ct-int8": case(s.ct_settings(num_bits=8), s.compressed, bits=8, pack=None),
    "ct-fp8-rows": case(s.ct_settings(**FP8, strategy="channel"), s.fp8, block=(1, 0)),
    "ct-fp8-tensor": case(s.ct_settings(**FP8, strategy="tensor"), s.fp8, block=(0, 0)),
    "ct-fp8-blocks": case(s.ct_settings(**FP8, strategy="block", block_structure=[48, 128]), s.fp8, block=(48, 128)),
    "fp8": case(
        {"quant_method": "fp8", "weight_block_size": [128, 128]}, s.fp8, block=(128, 128), name="weight_scale_inv"
    ),
    "ct-mxfp4": case(s.ct_settings(**MXFP4), s.mxfp4),
    "nvfp4-ct": case(s.ct_settings(**NVFP4), s.nvfp4, {"hidden_size": 80, "intermediate_size": 176}),
    "nvfp4-modelopt": case(MODELOPT, s.nvfp4, modelopt=True),
    "modelopt-fp8": case(MODELOPT | {"quant_algo": "FP8"}, s.fp8, block=(0, 0)),
    **{f"hqq-{bits}": case(s.hqq_settings(bits), s.hqq, bits=bits) for bits in (1, 2, 3, 4, 5, 8)},
    "hqq-across-rows": case(s.hqq_settings(group=128), s.hqq, group=128, as_float=True),
    "hqq-16": case(s.hqq_settings(4, 16), s.hqq, group=16),
    "hqq-8-wide": case(s.hqq_settings(2, 8), s.hqq, bits=2, group=8),
    "hqq-axis-0": case(s.hqq_settings(3, axis=0), s.hqq, bits=3, axis=0),
    "bnb-fp4-unnamed": case({"load_in_4bit": True}, s.bnb, kind="fp4"),
    "bnb-double-as-bf16": case(BNB, s.bnb, double=True, storage=torch.bfloat16),
    "bnb-odd": case(BNB, s.bnb, ODD | {"intermediate_size": 67}),
    "bnb-int8": case({"quant_method": "bitsandbytes", "load_in_8bit": True}, s.bnb_int8),
    **{
        f"higgs-{bits}-p{p}": case(s.higgs_settings(bits, p), s.higgs, s.FLUTE_SIZES, bits=bits, p=p)
        for bits in (2, 3, 4)
        for p in (1, 2)
    },
    "higgs-wide-tile": case(s.higgs_settings(template=48), s.higgs, s.FLUTE_SIZES, tile=64),
    "higgs-padded-bf16": case(
        s.higgs_settings(hadamard=256),
        s.higgs,
        {"intermediate_size": 384, "num_key_value_heads": 4},
        hadamard=256,
        dtype=torch.bfloat16,
    ),
}


def write_case(folder, name):
    settings, make, sizes = CASES[name]
    return s.write_sample(folder, settings, make, **sizes)
