"""`quantize --target gguf`."""

import errno
import json

import gguf
import pytest

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.storage import writer
from nybble_quantize.job import layer_quantizer
from tests.model.export.gguf_models import WIDE, metadata_of, save_family, tensors_of
from tests.model.formats.samples import logprobs
from tests.models import edit_json, random_ids, save_model

IDS = random_ids(24)
FEW = {"target": "gguf", "samples": 2, "seq_len": 32, "progress": False}
NO_TEXT = {"target": "gguf", "method": "rtn", "progress": False}


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 512)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("narrow"), "qwen3")


def types_of(file):
    return {name: tensor.tensor_type.name for name, tensor in tensors_of(file).items() if len(tensor.shape) > 1}


def exported(source, folder, **settings):
    """The file, once it is known to answer as the checkpoint does."""
    packed = nybble.quantize(source, folder / "packed", **settings)
    file = nybble.export(packed, folder / "model.gguf", format="gguf", progress=False)
    assert (logprobs(Checkpoint(file), IDS) - logprobs(Checkpoint(packed), IDS)).abs().mean() < 1e-3
    return file


@pytest.mark.parametrize("method", ["auto", "awq"])
def test_superblocks_fill_the_budget_and_channel_scales_fold_into_the_norms(wide, method, tmp_path):
    file = exported(wide, tmp_path, method=method, bits=3, **FEW)
    assert set(types_of(file).values()) & {"Q2_K", "Q3_K"}
    scaled = {
        name.rpartition(".")[2] for name, each in Checkpoint(tmp_path / "packed").matrices.items() if each.transform
    }
    assert scaled == {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}

    matrices = {name: tensor for name, tensor in tensors_of(file).items() if len(tensor.shape) > 1}
    bits = {"token_embd.weight": 4.5, "output.weight": 6.5}
    budget = sum(tensor.n_elements * bits.get(name, 3.5) / 8 for name, tensor in matrices.items())
    assert 0.98 * budget < sum(tensor.n_bytes for tensor in matrices.values()) <= budget


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_experts_are_stacked_and_moved_heads_keep_whole_blocks(family, tmp_path):
    sizes = {"num_hidden_layers": 1} if family == "qwen3_moe" else {"linear_num_value_heads": 8}
    file = exported(save_family(tmp_path / "source", family, **sizes), tmp_path, **FEW)
    types = types_of(file)
    assert types["blk.0.ffn_gate_inp.weight"] == "F32" and "Q" in types["blk.0.ffn_up_exps.weight"]
    assert len(tensors_of(file)["blk.0.ffn_up_exps.weight"].shape) == 3
    assert not {"Q4_K", "Q5_K", "Q6_K", "IQ4_XS"} & set(types.values())


def test_widths_and_overrides_name_block_types(wide, tmp_path):
    overrides = ["q_proj=iq4_xs", "k_proj=Q4_0", "v_proj=5", "up_proj=dense"]
    types = types_of(exported(wide, tmp_path, allocation="uniform", overrides=overrides, **NO_TEXT))
    expected = {"attn_q": "IQ4_XS", "attn_k": "Q4_0", "attn_v": "Q5_K", "ffn_up": "F32", "ffn_down": "Q4_K"}
    assert {name: types[f"blk.0.{name}.weight"] for name in expected} == expected
    assert types["output.weight"] == nybble.inspect(tmp_path / "packed")["layers"]["lm_head"]["block_type"] == "Q6_K"
    with pytest.raises(NybbleError, match="has the two levels of scales"):
        nybble.export(tmp_path / "packed", tmp_path / "other", format="gptq")


def test_a_run_to_a_file_resumes_and_records_its_evidence(narrow, tmp_path, monkeypatch):
    whole = nybble.quantize(narrow, tmp_path / "whole.gguf", **FEW)

    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    save = writer.save_file
    failures = [
        (
            writer,
            "save_file",
            lambda tensors, path, **options: (full_disk if "00003-of" in path.name else save)(tensors, path, **options),
        ),
        (gguf.GGUFWriter, "write_tensor_data", full_disk),
    ]
    for failure in failures:
        with monkeypatch.context() as patch, pytest.raises(NybbleError, match="No space left.*resumes"):
            patch.setattr(*failure)
            nybble.quantize(narrow, tmp_path / "resumed.gguf", **FEW)
        assert not (tmp_path / "resumed.gguf").exists()
    monkeypatch.delattr(layer_quantizer, "quantize_matrices")  # only the export is left to do
    resumed = nybble.quantize(narrow, tmp_path / "resumed.gguf", **FEW)

    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed.gguf", "whole.gguf"]
    first, second = (
        {name: each.data.tobytes() for name, each in tensors_of(file).items()} for file in (whole, resumed)
    )
    assert first == second
    recorded = json.loads(metadata_of(resumed)["nybble.origin"])
    assert recorded["evidence"]["kl"] > 0 and str(narrow) not in json.dumps(recorded)
    assert nybble.inspect(resumed)["evidence"] == recorded["evidence"]
    assert nybble.evaluate(resumed, windows=1, progress=False)["kl"] > 0  # it finds the original by that record


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3}, r"as small as --bits 3\. Use 3\.\d or more"),
        ({"bits": 3, "allocation": "uniform"}, "Q3_K has blocks of 256 weights, and .* has runs of 64"),
        ({"overrides": ["down_proj=Q9_K"]}, "Q9_K.*IQ4_XS"),
        ({"overrides": ["down_proj=4:64"]}, "has a group size"),
        ({"overrides": ["down_proj=Q4_0"], "target": "nybble"}, "--target gguf"),
        ({"group_size": 32}, "fix their own --group-size"),
        ({"method": "higgs"}, "the gguf format cannot hold"),
    ],
)
def test_settings_that_cannot_work_are_refused(narrow, settings, message, tmp_path):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(narrow, tmp_path / "packed", **NO_TEXT | settings)
    assert not list(tmp_path.iterdir())


def test_a_model_that_could_not_be_exported_is_refused_before_the_work(tiny_copy, narrow, tmp_path, monkeypatch):
    monkeypatch.delattr("nybble_quantize.job.preflight.check_weights")
    output = tmp_path / "model.gguf"
    with pytest.raises(NybbleError, match="has runs of 80.*--override embed_tokens=dense"):
        nybble.quantize(tiny_copy, output, **NO_TEXT)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=[1, 40, 41, 42])
    with pytest.raises(NybbleError, match="three tokens"):
        nybble.quantize(tiny_copy, output, overrides=["*=dense"], **NO_TEXT)
    edit_json(tiny_copy / "config.json", hidden_act="relu")
    with pytest.raises(NybbleError, match="hidden_act"):
        nybble.quantize(tiny_copy, output, **NO_TEXT)
    with pytest.raises(NybbleError, match="Use --target gguf"):
        nybble.quantize(narrow, output)
    with pytest.raises(NybbleError, match="--overwrite replaces only"):
        nybble.quantize(narrow, output, overwrite=True, **NO_TEXT)
