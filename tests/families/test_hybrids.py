"""What is special to delta nets, short convolutions and latent attention: their settings, files and exports."""

import errno
from functools import partial

import pytest
import torch
import transformers

import nybble
from nybble import LLM, NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.families import read_layout
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Decoder
from nybble_model.outline import Outline
from nybble_model.planning.sharding import Shard
from nybble_model.storage import writer
from nybble_model.storage.hub import resolve_model
from nybble_model.text.tokenizer_loader import load_tokenizer
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import METHODS, Recipe
from tests.builders import relative_error
from tests.families.table import tiny_config
from tests.families.test_wrappers import save_wrapper
from tests.model.formats import samples as s
from tests.model.formats.mixtures import changed_copy, tensors_of
from tests.models import edit_json, random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps

IDS = random_ids(24)
FEW = {"samples": 2, "seq_len": 32}

# Sizes that other tools' formats take.
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32}
PACKABLE = {
    "qwen3_5_moe_text": {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32, "num_experts": 3},
    "lfm2": {"block_auto_adjust_ff_dim": False},
    "deepseek_v3": {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16}
    | {"v_head_dim": 16, "num_local_experts": 4, "n_group": 2},
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {name: save_model(tmp_path_factory.mktemp(name), name, **_SIZES | own) for name, own in PACKABLE.items()}


def logprobs(folder):
    steps = [range(20), range(20, len(IDS))]
    return logits_in_steps(ReferenceBackend(), Checkpoint(folder), IDS, steps).log_softmax(-1)


def quantized(source, output, **settings):
    quantize_model(resolve_model(source), output, Recipe(measures_loss=False, **settings), quiet=True)
    return output


@pytest.mark.parametrize(
    ("family", "settings", "spelling"),
    [
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, {}),
        ("qwen3_5_text", {}, {"layer_types": ..., "full_attention_interval": 2}),
        ("lfm2", {}, {"layer_types": ..., "full_attn_idxs": [1], "intermediate_size": 8, "block_ff_dim": 168}),
        ("lfm2_moe", {"use_expert_bias": False}, {"tie_word_embeddings": ..., "tie_embedding": True}),
    ],
)
def test_other_settings_and_published_spellings_match_transformers(family, settings, spelling, tmp_path):
    edit_json(save_model(tmp_path, family, **settings) / "config.json", **spelling)
    assert relative_error(logprobs(tmp_path), transformers_logprobs(tmp_path, IDS)) < 1e-4


def test_kimi_k2_is_read_as_deepseek_v3_without_its_own_code(sources, tmp_path):
    source = sources["deepseek_v3"]
    kimi = changed_copy(source, tmp_path / "kimi", {})
    own_code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    edit_json(kimi / "config.json", model_type="kimi_k2", auto_map=own_code, topk_method="noaux_tc")
    exported = nybble.export(kimi, tmp_path / "dense", dtype="float32")
    assert torch.equal(transformers_logprobs(exported, IDS), transformers_logprobs(source, IDS))


def test_qwens_decoder_is_read_as_transformers_saves_it_out_of_its_wrapper(tmp_path):
    save_wrapper(tmp_path / "wrapper", "qwen3_5", "qwen3_5_text")
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wrapper").save_pretrained(tmp_path / "alone")
    assert "model.language_model.norm.weight" in tensors_of(tmp_path / "alone")
    assert torch.equal(logprobs(tmp_path / "alone"), logprobs(tmp_path / "wrapper"))


def test_qwens_tokenizer_keeps_its_class_out_of_the_wrapper(tmp_path):
    save_wrapper(tmp_path / "wrapper", "qwen3_5", "qwen3_5_text")
    edit_json(tmp_path / "wrapper" / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    for folder in (tmp_path / "wrapper", nybble.export(tmp_path / "wrapper", tmp_path / "dense")):
        for tokenizer in (load_tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)):
            assert len(tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str("हिन्दी")) == 1


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_5_text", {"model_type": "qwen4_moe"}, "'qwen4_moe', is not supported: it has extra residual streams"),
        ("lfm2", {"model_type": "nemotron_h"}, "it has Mamba layers"),
        ("deepseek_v3", {"model_type": "deepseek_v32"}, "it has a sparse indexer"),
        ("qwen3_5_text", {"layer_types": ["linear_attention"] * 2}, "at least one full_attention layer"),
        ("qwen3_5_text", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("qwen3_5_text", {"linear_num_key_heads": 3}, "linear_num_key_heads to 3, but they must share the 4"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type to 'sigmoid'"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"block_ffn_dim_multiplier": 1e-9}, "block_ffn_dim_multiplier"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"]}, "each of the 2 layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, changes, message):
    with pytest.raises(NybbleError, match=message):
        read_layout(tiny_config(family).to_dict() | changes)


def test_latent_attention_caches_only_the_latent_and_the_rotary_key(sources):
    checkpoint = Checkpoint(sources["deepseek_v3"])
    decoder = Decoder(ReferenceBackend(kv_dtype=torch.float16), checkpoint, Shard.whole(checkpoint.spec))
    token_bytes = 2 * (64 + 32) * 2  # in two layers
    assert sum(cache.nbytes for cache in decoder.new_kv_caches([3]).values()) == 3 * 16 * token_bytes
    assert nybble.inspect(sources["deepseek_v3"])["memory"]["kv_bytes_per_token"] == token_bytes


@pytest.mark.parametrize(
    ("family", "settings", "pack", "is_dense"),
    [
        ("qwen3_5_moe_text", s.gptq_settings(4, 32), partial(s.gptq, group=32), ("proj_a", "proj_b", "gate")),
        ("qwen3_5_moe_text", s.ct_settings(group_size=32), partial(s.compressed, group=32), ("gate",)),
        ("lfm2", s.awq_settings(32), partial(s.awq, group=32), ()),
        (
            "deepseek_v3",
            {"quant_method": "fp8", "weight_block_size": [64, 32]},
            partial(s.fp8, block=(64, 32)),
            ("gate",),
        ),
    ],
)
def test_another_tools_checkpoint_answers_as_its_weights_do(sources, family, settings, pack, is_dense, tmp_path):
    torch.manual_seed(0)
    packed, dense = {}, {}
    for name, tensor in tensors_of(sources[family]).items():
        module = name.removesuffix(".weight")
        if ".layers." in name and tensor.dim() == 2 and not module.endswith(is_dense):
            fields, dense[name] = pack(*tensor.shape)
            packed |= {name: None} | {f"{module}.{field}": value for field, value in fields.items()}
    checkpoint = Checkpoint(changed_copy(sources[family], tmp_path / "packed", packed, settings))
    assert not [note for note in checkpoint.notes if "also quantizes" not in note]
    assert Outline(checkpoint.folder).num_parameters == checkpoint.num_parameters
    expected = transformers_logprobs(changed_copy(sources[family], tmp_path / "dense", dense), IDS)
    for tensor_size in (1, 2):
        assert (s.logprobs(checkpoint, IDS, tensor_size) - expected).abs().mean() < 2e-3


@pytest.mark.parametrize("family", PACKABLE)
def test_transformers_opens_a_packed_export_with_its_scales_folded(sources, family, tmp_path):
    pytest.importorskip("compressed_tensors")
    packed = quantized(sources[family], tmp_path / "packed", target="compressed-tensors", method="awq", **FEW)
    exported = nybble.export(packed, tmp_path / "out", format="compressed-tensors", dtype="float32")
    model, info = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(info.values()), info
    with torch.no_grad():
        theirs = model(torch.tensor([IDS])).logits[0].log_softmax(-1)
    assert (theirs - logprobs(packed)).abs().mean() < 5e-3  # its weights are rounded to fp16


@pytest.mark.parametrize(
    ("method", "family"), [(method, list(PACKABLE)[index % len(PACKABLE)]) for index, method in enumerate(METHODS)]
)
def test_every_method_packs_all_but_the_matrices_that_stay_dense(sources, method, family, tmp_path):
    settings = FEW if METHODS[method].calibrates else {"samples": 0}
    checkpoint = Checkpoint(quantized(sources[family], tmp_path, method=method, allocation="uniform", **settings))
    dense = {module.rpartition(".")[2] for module in checkpoint.matrices.keys() - checkpoint.manifest.layers.keys()}
    expected = {
        "qwen3_5_moe_text": {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate"},
        "lfm2": set(),
        "deepseek_v3": {"kv_b_proj", "gate"},
    }
    assert dense == expected[family]
    LLM(tmp_path, device="cpu", max_num_seqs=1).close()  # which replays the probe


def test_a_stopped_run_resumes_to_the_same_bytes(sources, tmp_path, monkeypatch):
    run = partial(quantized, sources["qwen3_5_moe_text"], method="gptq", bits=3.5, **FEW)
    whole, save = run(tmp_path / "whole"), writer.save_file

    def full_disk(tensors, path, **options):
        if "model-00003" in path.name:  # that of the layer after the delta net
            raise OSError(errno.ENOSPC, "No space left on device")
        save(tensors, path, **options)

    with monkeypatch.context() as patch, pytest.raises(NybbleError, match="No space left.*resumes"):
        patch.setattr(writer, "save_file", full_disk)
        run(tmp_path / "resumed")
    assert Checkpoint(run(tmp_path / "resumed")).manifest.checksums == Checkpoint(whole).manifest.checksums
