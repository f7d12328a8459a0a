"""The settings and spellings of config.json, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from nybble import LLM, NybbleError, export
from nybble_model.architecture.families import read_layout
from nybble_model.storage.folder import read_config
from tests.families.table import ROWS, tiny_config
from tests.models import SMOL, edit_json, held_out_prose, logprob_gap, random_ids, save_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
VARIANTS = {
    "llama-tied-sharded-bf16": ("llama", {"tie_word_embeddings": True, "shard_size": "60KB", "dtype": torch.bfloat16}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "num_key_value_heads": 1}),
    "rope-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "rope-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 3.0}}),
    "rope-llama3": ("llama", {"rope_parameters": LLAMA3}),
    "rope-yarn": ("qwen2", {"rope_parameters": YARN}),
    "rope-yarn-tuned": (
        "qwen3",
        {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}},
    ),
    "mistral-no-window": ("mistral", {"sliding_window": None, "dtype": torch.float16}),
    "qwen2-late-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"attention_bias": True}),
    "gemma3-scaled-rope": ("gemma3_text", {"rope_parameters": GEMMA_ROPES, "attention_bias": True}),
    "gemma3-all-windowed": ("gemma3_text", {"sliding_window_pattern": 6, "tie_word_embeddings": False}),
    "gemma2-uncapped": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "granite-tied-biases": ("granite", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "relu"}),
    "gpt2-scaled-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80}),
}


def gap(folder, backend="cpu", **settings):
    llm = LLM(folder, backend=backend, device="cpu", dtype="float32", **settings)
    return logprob_gap(llm, folder, random_ids(150))


@pytest.mark.parametrize("variant", VARIANTS)
def test_tiny_models_match_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    save_model(tmp_path, family, **settings)
    assert gap(tmp_path, "reference") < 1e-4
    assert gap(tmp_path, "cpu", max_num_seqs=1, max_num_batched_tokens=37) < 1e-4


@pytest.mark.parametrize(
    ("family", "old"),
    [
        ("llama", {"rope_theta": 777, "rope_scaling": None}),
        ("llama", {"rope_theta": 777.0, "rope_scaling": {"type": "linear", "factor": 2}}),
        ("llama", {"rope_theta": 777.0, "rope_scaling": LLAMA3}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 16}),
        ("llama", {"rope_scaling": YARN | {"truncate": None}}),
        ("qwen2", {"rope_scaling": YARN, "layer_types": ..., "sliding_window": 5}),
        (
            "gemma3_text",
            {"rope_theta": 900, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 8}},
        ),
        ("gemma3_text", {"layer_types": ..., "sliding_window_pattern": 2}),
        ("olmo3", {"rope_theta": 900, "rope_scaling": YARN | {"attention_factor": 1.2}}),
        ("glm4", {"rope_theta": 900, "partial_rotary_factor": 0.25}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 777}),
    ],
)
def test_old_rope_spellings_match_transformers(family, old, tmp_path):
    edit_json(save_model(tmp_path, family) / "config.json", rope_parameters=..., **old)
    assert gap(tmp_path) < 1e-4


def test_gemmas_ropes_may_have_the_flat_keys_that_gptqmodel_adds(tmp_path):
    flat = {"rope_type": "default", "rope_theta": {"global": 1000000.0, "local": 10000.0}}
    edit_json(save_model(tmp_path, "gemma3_text") / "config.json", rope_parameters=GEMMA_ROPES | flat)
    assert gap(tmp_path) < 1e-4


def test_a_stray_window_that_a_released_checkpoint_kept_changes_nothing_as_in_transformers(packed_copy, tmp_path):
    dense = export(packed_copy, tmp_path / "dense", format="dense")
    for folder in (packed_copy, dense):
        edit_json(folder / "config.json", sliding_window=8, layer_types=["sliding_attention", "full_attention"])
    llm = LLM(packed_copy, activations="float", dtype="float32", verify=False)
    assert logprob_gap(llm, dense, random_ids(60)) < 1e-4


def test_tensor_names_may_lack_the_base_models_prefix(tmp_path):
    path = save_model(tmp_path, "gpt2") / "model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, metadata={"format": "pt"})
    assert gap(tmp_path) < 1e-4


def test_pickled_weights_load(tiny_copy):
    torch.save(load_file(tiny_copy / "model.safetensors"), tiny_copy / "pytorch_model.bin")
    (tiny_copy / "model.safetensors").unlink()
    assert gap(tiny_copy) < 1e-4


@pytest.mark.hub
@pytest.mark.parametrize("model", [SMOL, "EleutherAI/pythia-160m", "openai-community/gpt2"])
def test_real_models_match_transformers(model):
    llm = LLM(model, device="cpu")
    ids = llm.tokenizer.encode(held_out_prose())[:300]
    assert len(ids) == 300 and logprob_gap(llm, model, ids) < 0.03


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba', is not supported.*llama, mistral"),
        ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "'llava', is not supported.*on its own"),
        ({"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "model_type to 'mistral4'"),
        ({"model_type": "gemma3", "architectures": ["Gemma3ForSequenceClassification"]}, "does not generate text"),
        ({"model_type": "phi3", "rope_parameters": {"rope_type": "linear"}}, "rope_type to 'linear'"),
        ({"model_type": "phi3", "rope_parameters": {"type": "su", "short_factor": [1]}}, "list of 10 positive"),
        ({"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "own.Phi3ForCausalLM"}}, "never runs"),
        ({"model_type": "ministral3"}, "lacks llama_4_scaling_beta"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "each of the 2 layers"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "never runs"),
        ({"hidden_act": "xielu"}, "hidden_act to 'xielu', which nybble does not implement"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type to 'longrope'"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal to False"),
        ({"is_causal": None}, "is_causal to None"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder"),
        ({"configuration_files": ["config.5.0.0.json"]}, "configuration_files"),
        ({"rope_parameters": {"full_attention": YARN}}, "one set for all its layers"),
        ({"model_type": "gemma3_text", "rope_parameters": ..., "rope_scaling": {"type": "linear"}}, "under rope_type"),
        ({"attention_chunk_size": 8}, "attention_chunk_size to 8"),
        ({"sliding_window": 8}, "sliding_window to 8"),
        ({"model_type": "gemma3_text", "rope_parameters": ..., "final_logit_softcapping": 30}, "softcapping to 30"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"hidden_size": ...}, "lacks hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads to 0"),
        ({"num_key_value_heads": 3}, "cannot share evenly"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(tiny_copy, changes, message):
    edit_json(tiny_copy / "config.json", **changes)
    with pytest.raises(NybbleError, match=message):
        read_layout(read_config(tiny_copy))


@pytest.mark.parametrize("family", ROWS)
def test_no_value_of_a_config_field_gives_a_traceback(family):
    fields, num_refused = json.loads(tiny_config(family).to_json_string()), 0
    for name in fields:
        for value in (None, -1, 0, 1, 1.5, 10**9, 10**15, "x", [], [[]], {}, {"rope_type": 3}, True):
            try:
                read_layout(fields | {name: value})
            except NybbleError:
                num_refused += 1
    assert num_refused > 50
