"""Experts that other tools quantized stay packed, and answer as transformers does with the same weights."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

import nybble
from nybble import NybbleError
from nybble_kernels.weights import DenseWeight
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from nybble_model.outline import Outline
from nybble_model.storage.weight_files import SafetensorsFile
from tests.model.formats import samples as s
from tests.model.formats.cases import FP8, MODELOPT, MXFP4, NVFP4
from tests.model.formats.mixtures import EXPERTS, changed_copy, save_mixture, tensors_of, write_gpt_oss, write_twins
from tests.models import random_ids, transformers_logprobs

IDS = random_ids(24)
UP = f"{EXPERTS}.up_proj"
GPTQ = s.gptq_settings(4, 32)
gptq = partial(s.gptq, group=32)
fp8_rows = partial(s.fp8, block=(1, 0))
modelopt = partial(s.nvfp4, modelopt=True)
CT_MIXED = s.ct_settings() | {
    "format": "mixed-precision",
    "config_groups": {
        "attention": s.ct_group(["re:.*self_attn"], **FP8, strategy="channel"),
        "experts": s.ct_group([r"re:.*experts\.\d+\."], **NVFP4),
    },
}
MODELOPT_MIXED = MODELOPT | {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"model.layers.0.self_attn": {"quant_algo": "FP8"}, EXPERTS: {"quant_algo": "NVFP4"}},
}
# The settings, the packer, and those of some modules. In NVFP4, up's global scales are ten times gate's.
CASES = {
    "gptq": (GPTQ, gptq, {r"\.0\.up_proj": partial(gptq, sym=True)}),
    "gptq-wider-down": (GPTQ | {"dynamic": {".*down_proj": {"bits": 8}}}, gptq, {"down": partial(gptq, bits=8)}),
    "awq": (s.awq_settings(32), partial(s.awq, group=32), {}),
    "ct": (s.ct_settings(group_size=32), partial(s.compressed, group=32, dtype=torch.bfloat16), {}),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [64, 32]}, partial(s.fp8, block=(64, 32)), {}),
    "mxfp4": (s.ct_settings(**MXFP4), s.mxfp4, {}),
    "nvfp4-ct": (CT_MIXED, s.nvfp4, {"self_attn": fp8_rows, "up_proj": partial(s.nvfp4, size=10)}),
    "nvfp4-modelopt": (MODELOPT_MIXED, modelopt, {"self_attn": fp8_rows, "up_proj": partial(modelopt, size=10)}),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_mixture(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def check_weights(packed, dense, tolerance=0.0):
    checkpoint = Checkpoint(packed)
    for module, matrix in Checkpoint(dense).matrices.items():
        weights = dense_matrix(checkpoint.matrices[module], torch.float32)
        torch.testing.assert_close(weights, matrix.read().dequantize(), rtol=tolerance, atol=0)
    assert not [note for note in checkpoint.notes if "also quantizes" not in note]
    return checkpoint


def check_answers(checkpoint, expected):
    for tensor_size in (1, 2):
        assert (s.logprobs(checkpoint, IDS, tensor_size) - expected).abs().mean() < 2e-3


def check_parts(matrix):
    """Any rows and columns are those of the whole, and can be stacked with each other."""
    whole = matrix.read()
    assert not isinstance(whole, DenseWeight)
    for rows in (slice(3, 9), slice(50, 171), slice(7, 7), slice(5, None, 13), slice(1, 333, 150)):
        part = matrix.read(rows, slice(32, 64))
        assert torch.equal(part.dequantize(), whole.dequantize()[rows, 32:64]) and part.kind == whole.kind


@pytest.mark.parametrize("name", CASES)
def test_a_format_gives_its_weights_and_transformers_answers(qwen, name, tmp_path):
    packed, dense = write_twins(qwen, tmp_path, *CASES[name])
    checkpoint = check_weights(packed, dense, 1.001 * 2**-11 if name.startswith("nvfp4") else 0)
    check_parts(checkpoint.matrices[UP])
    check_answers(checkpoint, transformers_logprobs(dense, IDS))
    sizes = {module: matrix.nbytes for module, matrix in Outline(packed).matrices.items()}
    assert sizes == {module: matrix.nbytes for module, matrix in checkpoint.matrices.items()}


def test_mixtral_as_autogptq_wrote_it_has_biases_of_zeros(tmp_path):
    def with_bias(n, k, value=0.0):
        fields, weights = gptq(n, k)
        return fields | {"bias": torch.full((n,), value)}, weights

    source = save_mixture(tmp_path / "source", "mixtral")
    check_weights(*write_twins(source, tmp_path, GPTQ, with_bias))
    packed, _ = write_twins(source, tmp_path / "bad", GPTQ, with_bias, {r"2\.w3": partial(with_bias, value=1.0)})
    with pytest.raises(NybbleError, match=r"experts\.2\.w3\.bias, which is not zero"):
        Checkpoint(packed)


def test_gpt_oss_answers_as_when_transformers_dequantizes_it(tmp_path):
    packed = write_gpt_oss(tmp_path)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "dtype": torch.float32}
    model = transformers.AutoModelForCausalLM.from_pretrained(packed, **options).float().requires_grad_(False)
    theirs = {name: tensor for name, tensor in model.state_dict().items() if name.endswith("_proj")}
    checkpoint = check_weights(packed, changed_copy(tmp_path / "source", tmp_path / "dense", theirs))
    check_parts(checkpoint.matrices[UP])
    check_answers(checkpoint, model(torch.tensor([IDS])).logits[0].log_softmax(-1))
    assert Outline(packed).nbytes == checkpoint.nbytes
    assert nybble.inspect(packed)["layers"][UP]["bits_per_weight"] == pytest.approx(4.5, abs=0.05)


@pytest.mark.parametrize(
    ("family", "scale_fmt"), [("qwen3_moe", "ue8m0"), ("granitemoe", "float"), ("gpt_oss", "ue8m0")]
)
def test_fp8_that_transformers_made_is_read_per_expert_fused_and_transposed(family, scale_fmt, tmp_path):
    source = save_mixture(tmp_path / "source", family)
    config = transformers.FineGrainedFP8Config(weight_block_size=[32, 16], scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)
    packed, dense = {}, {}
    for name, tensor in tensors_of(source).items():
        if (".experts." in name or "put_linear" in name) and not name.endswith("bias"):
            fields = Fp8Quantize(quantizer).convert({name: tensor})
            dense[name] = Fp8Dequantize(quantizer)._dequantize_one(*fields.values(), torch.float32)
            packed |= fields
    settings = config.to_dict() | {"modules_to_not_convert": ["self_attn"]}
    twins = changed_copy(source, tmp_path / "packed", packed, settings), changed_copy(source, tmp_path / "dense", dense)
    checkpoint = check_weights(*twins, 2**-11 if scale_fmt == "float" else 0)
    check_parts(next(matrix for module, matrix in checkpoint.matrices.items() if module.endswith("up_proj")))


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "W4A16"])
def test_experts_that_compressed_tensors_packed_give_its_weights(qwen, scheme, tmp_path):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    own = quantization.preset_name_to_scheme(scheme, ["Linear"])
    own.weights.group_size = min(own.weights.group_size, 32)

    def pack(n, k):
        layer = torch.nn.Linear(k, n, bias=False).requires_grad_(False)
        quantization.initialize_module_for_quantization(layer, own)
        low, high = layer.weight.unflatten(1, (-1, own.weights.group_size)).aminmax(dim=2)
        global_scale = None
        if scheme == "NVFP4A16":
            global_scale = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
        layer.weight_scale.data = calculate_qparams(low, high, own.weights, global_scale)[0].float()
        compress_module(layer)
        fields = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
        decompress_module(layer)
        return fields, layer.weight.float()

    settings = s.ct_settings() | {"config_groups": {"all": json.loads(own.model_dump_json())}}
    tolerance = {"NVFP4A16": 2**-7, "MXFP4A16": 0, "W4A16": 2**-11}[scheme]  # the library decodes FP4 in bfloat16
    check_weights(*write_twins(qwen, tmp_path, settings, pack), tolerance)


def test_modelopts_oldest_settings_are_read_from_its_own_file(qwen, tmp_path):
    packed, dense = write_twins(qwen, tmp_path, ..., modelopt, {"self_attn": None})
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "model.layers.0.self_attn*"]}
    (packed / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert check_weights(packed, dense, 1.001 * 2**-11).nbytes == Outline(packed).nbytes


def test_exponents_are_exact_over_all_of_fp16s_range(qwen, tmp_path):
    check_weights(*write_twins(qwen, tmp_path, s.ct_settings(**MXFP4), partial(s.mxfp4, exponents=(-30, 9))))


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (s.ct_settings(**MXFP4), lambda n, k, size: s.mxfp4(n, k, exponents=(size - 2, size))),
        (CASES["ct"][0], lambda n, k, size: CASES["ct"][1](n, k, size=2.0**size)),
    ],
)
def test_a_stack_has_one_gain_for_scales_beyond_fp16s_range(qwen, settings, make, tmp_path):
    special = {r"experts\.2\.": partial(make, size=-36)}
    checkpoint = check_weights(*write_twins(qwen, tmp_path, settings, partial(make, size=-40), special))
    check_parts(checkpoint.matrices[UP])


def test_an_act_order_that_all_experts_share_is_read(qwen, tmp_path):
    def make(n, k):
        fields, weights = gptq(n, k)
        order = torch.randperm(k, generator=torch.Generator().manual_seed(k))
        codes = (fields["qweight"][:, None] >> 4 * torch.arange(8)[:, None] & 15).flatten(0, 1)[order]
        return fields | {"qweight": s.stream(codes.T, 4).T, "g_idx": fields["g_idx"][order]}, weights[:, order]

    packed, dense = write_twins(qwen, tmp_path, GPTQ, make)
    check_answers(check_weights(packed, dense), transformers_logprobs(dense, IDS))


@pytest.mark.parametrize(
    ("settings", "own", "message"),
    [
        (GPTQ, partial(gptq, shuffled=True), r"experts\.2\.up_proj has act-order groups of its own.*desc_act"),
        (GPTQ, None, r"experts\.2\.up_proj is not quantized, but other experts"),
        (
            GPTQ | {"dynamic": {r".*\.2\.up_proj": {"bits": 8}}},
            partial(gptq, bits=8),
            r"experts\.2\.up_proj has 8-bit integers in groups of 32, but .*experts\.0\.up_proj has 4-bit",
        ),
        (..., gptq, r"experts\.0\.gate_proj\.qweight, but no settings"),
    ],
)
def test_experts_that_cannot_be_stacked_are_named(qwen, settings, own, message, tmp_path):
    packed, _ = write_twins(qwen, tmp_path, settings, gptq, {r"\.2\.up_proj": own, "self_attn": None})
    with pytest.raises(NybbleError, match=message):
        Checkpoint(packed)


def test_fused_experts_in_a_format_that_has_none_are_refused(tmp_path):
    packed = changed_copy(write_gpt_oss(tmp_path), tmp_path / "other", {}, MODELOPT)
    with pytest.raises(NybbleError, match=r"no dense .*experts\.gate_up_proj, and no module for each"):
        Checkpoint(packed)


def test_only_the_experts_that_are_asked_for_are_read(qwen, tmp_path, monkeypatch):
    packed, _ = write_twins(qwen, tmp_path, *CASES["nvfp4-ct"])
    keys, read = [], SafetensorsFile.read
    monkeypatch.setattr(SafetensorsFile, "read", lambda *arguments: keys.append(arguments[1].key) or read(*arguments))
    checkpoint = Checkpoint(packed)
    assert checkpoint.nbytes and not keys
    checkpoint.matrices[UP].read(slice(200, 220))
    assert {key.split(".")[5] for key in keys} == {"0", "2"}  # the first one's scales give the gain
    assert [key for key in keys if key.endswith("packed")] == [f"{EXPERTS}.2.up_proj.weight_packed"]
