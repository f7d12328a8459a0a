"""What cannot be read is named in one NybbleError, whatever was done to the folder."""

import contextlib
import json
import os
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from tests.model.formats import samples as s
from tests.model.formats.cases import write_case
from tests.model.formats.samples import DOWN, Q, edit_tensors
from tests.models import edit_json

GPTQ, AWQ, CT, FP8 = "gptq-4-act-order", "awq-gemm", "ct-act-order", "fp8"
HQQ, BNB, HIGGS = "hqq-3", "bnb-double-as-bf16", "higgs-padded-bf16"
MXFP4, NVFP4 = "ct-mxfp4", "nvfp4-modelopt"
STATE = f"{Q}.weight.quant_state.bitsandbytes__nf4"
NUM_TRIALS = int(os.environ.get("FUZZ_TRIALS", "60"))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for name in (GPTQ, AWQ, CT, FP8, MXFP4, NVFP4, HQQ, BNB, HIGGS):
        write_case(root / name, name)
    return root


def load(folder):
    checkpoint = Checkpoint(folder, quiet=True)
    for matrix in checkpoint.matrices.values():
        assert dense_matrix(matrix, torch.float32).shape == matrix.shape


def settings(**changes):
    def damage(folder):
        fields = json.loads((folder / "config.json").read_text())["quantization_config"] | changes
        edit_json(folder / "config.json", quantization_config={k: v for k, v in fields.items() if v is not ...})

    return damage


def tensor(name, change):
    return lambda folder: edit_tensors(folder, lambda old: {name: change(old.get(name))})


def file(name, content):
    return lambda folder: (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def scheme(**weights):
    return settings(config_groups={"a": s.ct_group(**weights)})


def two_sets_of_weights(folder):
    shutil.copy((folder / "model.safetensors").rename(folder / "a.safetensors"), folder / "b.safetensors")


def in_version_2_by_its_header(folder):
    tensors = {name: values.clone() for name, values in load_file(folder / "model.safetensors").items()}
    save_file(tensors, folder / "model.safetensors", {"gptq_checkpoint_format": "gptq_v2"})
    settings(checkpoint_format="gptq")(folder)


def lost_shard(folder):
    (folder / "model.safetensors").unlink()
    file("model.safetensors.index.json", {"weight_map": {"a": "gone.safetensors"}})(folder)


def beyond_the_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    settings(model_file_base_name="../outside")(folder)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (GPTQ, settings(quant_method="auto-round"), "'auto-round', a format that nybble does not read"),
        (GPTQ, settings(quant_method=..., desc_act=...), "lacks quant_method"),
        (GPTQ, settings(checkpoint_format="marlin"), "checkpoint_format to 'marlin'.*gptq, gptq_v2"),
        (GPTQ, settings(format="bitblas"), "'bitblas'"),
        (GPTQ, settings(checkpoint_format="gptq_p"), "'gptq_p'"),
        (GPTQ, settings(is_marlin_format=True), "is_marlin_format"),
        (GPTQ, settings(pack_dtype="int16"), "pack_dtype to 'int16'"),
        (GPTQ, settings(rotation="hadamard"), "rotation to 'hadamard'"),
        (GPTQ, settings(bits=5), "bits to 5"),
        (GPTQ, settings(bits=...), "lacks bits"),
        (GPTQ, settings(bits=8), r"q_proj.qweight.*\[16, 128\].*\[32, 128\]"),
        (GPTQ, settings(group_size=64), r"q_proj.scales.*\[4, 128\].*\[2, 128\]"),
        (GPTQ, settings(dynamic={"(": {}}), "pattern, '\\(', that cannot be used"),
        (GPTQ, settings(dynamic={"((a{999}){999}){999}": {}}), "too large"),
        (GPTQ, file("quantize_config.json", {"bits": 8}), "sets bits to 4, but quantize_config.json sets bits to 8"),
        (GPTQ, file("quantize_config.json", "version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (GPTQ, in_version_2_by_its_header, "header gives its format as 'gptq_v2'"),
        (GPTQ, settings(quant_method="hqq"), "q_proj.qweight, which the hqq format"),
        (
            GPTQ,
            lambda folder: edit_json(folder / "config.json", quantization_config=...),
            'no quantization_config in config.json, and no quantize_config.json.*"bits": 4, "group_size": 32',
        ),
        (GPTQ, two_sets_of_weights, "no index that chooses among these: a.safetensors, b.safetensors"),
        (GPTQ, beyond_the_folder, "has no weights"),
        (GPTQ, lost_shard, "gone.* is missing"),
        (GPTQ, tensor(f"{Q}.qzeros", lambda _: None), "lack the tensor .*q_proj.qzeros"),
        (GPTQ, tensor(f"{Q}.g_idx", lambda old: old * 9), "g_idx does not put its inputs into groups of 32"),
        (GPTQ, tensor(f"{Q}.scales", lambda old: old / 0), "scales hold NaN"),
        (GPTQ, tensor(f"{Q}.bias", lambda _: torch.ones(128)), "q_proj.bias, which is not zero"),
        (AWQ, settings(version="gemv_fast"), "'gemv_fast'.*gemm, gemv"),
        (AWQ, settings(version="Marlin"), "'marlin'"),
        (AWQ, settings(backend="llm-awq"), "backend to 'llm-awq'"),
        (AWQ, settings(zero_point=False), "zero_point to False"),
        (AWQ, settings(version="gemv"), "q_proj.qzeros.*call for"),
        (CT, settings(format="mxfp6-pack-quantized"), "'mxfp6-pack-quantized'"),
        (CT, settings(transform_config={"config_groups": {"u": 1}}), "transform_config"),
        (CT, settings(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (CT, settings(quantization_status="initialized"), "quantization_status"),
        (CT, settings(config_groups={}), "config_groups"),
        (CT, settings(ignore=["re:.*q_proj"]), "q_proj is quantized, but .* ignores it"),
        (CT, scheme(strategy="tensor_group"), "strategy to 'tensor_group'"),
        (CT, scheme(type="float"), "group_size to 64.*16, 32"),
        (CT, scheme(type="float", num_bits=6), "num_bits to 6"),
        (CT, scheme(symmetric=True), "symmetric, but it has zero points"),
        (CT, scheme(num_bits=8), r"weight_packed is \[128, 16\], but 128 codes of 8 bits take 32"),
        (CT, tensor(f"{Q}.weight_shape", lambda old: old + 1), r"weight_shape is \[129, 129\]"),
        (CT, tensor(f"{Q}.weight_g_idx", lambda _: None), "lack the tensor .*weight_g_idx"),
        (FP8, settings(fmt="e5m2"), "fmt to 'e5m2'"),
        (FP8, settings(expert_dtype="fp4"), "expert_dtype to 'fp4'"),
        (NVFP4, settings(quant_algo="W4A8_AWQ"), "quant_algo to 'W4A8_AWQ'"),
        (NVFP4, settings(quant_algo="MIXED_PRECISION", quantized_layers={Q: {"quant_algo": "MXFP8"}}), "'MXFP8'"),
        (NVFP4, tensor(f"{Q}.weight_scale_2", lambda _: None), "lack the tensor .*weight_scale_2"),
        (NVFP4, tensor(f"{Q}.weight_scale_2", lambda old: old / 0), "weight_scale_2 is inf"),
        (NVFP4, tensor(f"{Q}.pre_quant_scale", lambda _: torch.ones(128)), "pre_quant_scale.* has no place for"),
        (MXFP4, tensor(f"{Q}.weight_scale", lambda old: old | 255), "scales hold NaN"),
        (FP8, settings(weight_block_size=[128]), "two positive numbers"),
        (FP8, tensor(f"{Q}.weight", lambda old: (old.float() / 0 * 0).to(old.dtype)), "weights hold NaN"),
        (HQQ, tensor(f"{Q}.packing", lambda _: s.text("__import__('os')")), "packing to .*__import__"),
        (HQQ, tensor(f"{Q}.nbits", lambda old: old + 1), "packing to '3bit_32', but its codes have 4 bits"),
        (HQQ, tensor(f"{DOWN}.shape", lambda old: old.flip(0)), r"shape to \[192, 128\]"),
        (BNB, settings(bnb_4bit_quant_type="nf3"), "'nf3'"),
        (BNB, tensor(STATE, lambda old: old[:20]), "quant_state is not a JSON object"),
        (BNB, tensor(STATE, lambda _: None), "lack the tensor .*quant_state"),
        (HIGGS, settings(p=4), "sets p to 4"),
        (HIGGS, settings(p=1), "not made of single weights"),
        (HIGGS, settings(hadamard_size=96), "power of two"),
        (HIGGS, settings(tune_metadata=...), "no tune_metadata for .*q_proj"),
        (HIGGS, settings(tune_metadata={Q: {"template_id": 144}}), "template_id to 144"),
        (HIGGS, settings(tune_metadata={Q: {"template_id": 16, "N": 64}}), "sets N to 64"),
        (HIGGS, settings(tune_metadata={Q: {"template_id": 0}}), "FLUTE packs 256 outputs"),
    ],
)
def test_bad_input_is_named(originals, name, damage, message, tmp_path):
    folder = shutil.copytree(originals / name, tmp_path / "model")
    damage(folder)
    with pytest.raises(NybbleError, match=message):
        load(folder)


def test_settings_without_quantized_weights_are_refused(tmp_path):
    s.write_sample(tmp_path, s.awq_settings(), None)
    with pytest.raises(NybbleError, match="say awq, but none of its weights"):
        Checkpoint(tmp_path)


def test_a_pickle_that_holds_itself_is_refused(tmp_path):
    s.write_config(tmp_path, None)
    entries = {}
    entries["a"] = entries["b"] = entries
    torch.save(entries, tmp_path / "qmodel.pt")
    with pytest.raises(NybbleError, match="more than tensors"):
        Checkpoint(tmp_path)


JUNK = [None, True, False, -1, 0, 1, 2, 3, 7, 64, 2**31 - 1, 2**70, 0.5, 4.0, float("nan"), "", "re:[", "gemv", "../x"]
JUNK += [[], [[]], [1, 1], ["q_proj"], {}, {"a": None}, {"a": {"bits": []}}, "group", "block", "tensor", "float"]
KEYS = ["dynamic", "meta", "sym", "lm_head", "modules_to_not_convert", "modules_in_block_to_quantize", "backend"]
KEYS += ["model_file_base_name", "load_in_8bit", "skip_modules", "block_structure", "format", "actorder"]


def scramble(rng, fields):
    """Change one value, at any depth."""
    key = rng.choice(list(fields)) if fields and rng.random() < 0.8 else rng.choice(KEYS)
    if isinstance(fields.get(key), dict) and rng.random() < 0.8:
        return fields | {key: scramble(rng, fields[key])}
    return fields | {key: rng.choice(JUNK)}


def scramble_tensor(rng, name, old):
    octets = old.flatten().view(torch.uint8)
    if "quant_state" in name and rng.random() < 0.7:
        return s.text(json.dumps(scramble(rng, json.loads(bytes(octets.tolist())))))
    dtype = rng.choice([torch.int8, torch.uint8, torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.bool])
    noise = torch.randint(
        256, octets.shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(rng.randrange(99))
    )
    options = [None, old[None], old.flatten(), old.flatten()[:0], old.flatten()[0], old.float().to(dtype)]
    return rng.choice(
        [*options, *(part.view(old.dtype).view(old.shape) for part in (noise, noise, noise * 0, noise | 255))]
    )


@pytest.mark.parametrize("name", [GPTQ, AWQ, CT, FP8, MXFP4, NVFP4, HQQ, BNB, HIGGS])
def test_a_scrambled_checkpoint_loads_or_is_refused(originals, name, tmp_path):
    rng, outcomes = random.Random(name), set()
    config = json.loads((originals / name / "config.json").read_text())
    data, tensors = (
        (originals / name / "model.safetensors").read_bytes(),
        load_file(originals / name / "model.safetensors"),
    )
    for _ in range(NUM_TRIALS):
        own, path = config["quantization_config"], tmp_path / "model.safetensors"
        path.write_bytes(data)
        if (kind := rng.random()) < 0.45:
            own = scramble(rng, own)
        elif kind < 0.9:
            key = rng.choice([key for key in tensors if key.startswith((Q, DOWN))])
            edit_tensors(tmp_path, lambda old, key=key: {key: scramble_tensor(rng, key, old[key])})
        else:
            place = rng.randrange(8 + int.from_bytes(data[:8], "little"))
            path.write_bytes(data[:place] + rng.choice([b"0", b"9", b"\xff", b"I"]) + data[place + 1 :])
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": own}))
        with contextlib.suppress(NybbleError):
            nybble.inspect(tmp_path, config_only=True, tensor_parallel_size=2)
        try:
            load(tmp_path)
            outcomes.add("loaded")
        except NybbleError:
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}
