"""Models with outliers, which the default roundings would spoil, against transformers."""

import logging

import pytest
from safetensors.torch import load_file, save_file

import nybble
from nybble import LLM, NybbleError
from tests.models import edit_json, logprob_gap, random_ids, save_model
from tests.server.worker.stand_ins import SoundKernels, use_backend

IDS = random_ids(100)
SPLIT = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


def edit_weights(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def norm_bias(norm, linear, size):
    """One channel of a norm gets a large bias, which the next layer's own bias takes out again."""

    def edit(tensors):
        tensors[f"{norm}.bias"][3] += size
        tensors[f"{linear}.bias"] -= size * tensors[f"{linear}.weight"][:, 3]

    return edit


def norm_gain(tensors):
    """Channels that a norm makes large, and that the next layer ignores."""
    for layer in range(2):
        tensors[f"model.layers.{layer}.post_attention_layernorm.weight"][[3, 40]] = 200
        for name in ("gate", "up"):
            tensors[f"model.layers.{layer}.mlp.{name}_proj.weight"][:, [3, 40]] = 0


def gated_channel(tensors):
    """An outlier that no norm's weights give away."""
    tensors["model.layers.0.mlp.up_proj.weight"][5] *= 1000
    tensors["model.layers.0.mlp.down_proj.weight"][:, 5] = 0


def final_gain(tensors):
    tensors["model.norm.weight"][3] = 300
    tensors["lm_head.weight"][:, 3] = 0


ATTENTION = "gpt_neox.layers.0.input_layernorm", "gpt_neox.layers.0.attention.query_key_value"
OUTLIERS = {
    "bias of 300": ("gpt_neox", norm_bias(*ATTENTION, 300)),
    "bias of 50": ("gpt_neox", norm_bias(*ATTENTION, 50)),
    "norm gain": ("llama", norm_gain),
    "gated channel": ("llama", gated_channel),
    "before the head": ("llama", final_gain),
}


def quantized(folder, name):
    """An unrotated 8-bit checkpoint, and its dense copy for transformers."""
    family, edit = OUTLIERS[name]
    edit_weights(save_model(folder / "source", family, hidden_size=160, intermediate_size=192), edit)
    settings = {"method": "rtn", "bits": 8, "group_size": 32, "progress": False}
    packed = nybble.quantize(folder / "source", folder / "packed", **settings)
    return packed, nybble.export(packed, folder / "dense", format="dense")


@pytest.fixture(scope="module")
def spoiled(tmp_path_factory):
    return quantized(tmp_path_factory.mktemp("spoiled"), "bias of 300")


@pytest.fixture(autouse=True)
def _log_everything(caplog):
    caplog.set_level(logging.INFO)


@pytest.mark.parametrize("name", OUTLIERS)
def test_the_layers_that_rounding_would_spoil_are_spared_and_no_others(name, tmp_path, caplog):
    packed, dense = quantized(tmp_path, name)
    assert logprob_gap(LLM(packed), dense, IDS) < 0.1
    assert f"Sparing {2 if name == 'norm gain' else 1} " in caplog.text


@pytest.mark.parametrize(
    "settings", [{"backend": "reference"}, {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}]
)
def test_every_back_end_and_split_spares_them(spoiled, settings):
    llm = LLM(spoiled[0], **settings)
    assert logprob_gap(llm, spoiled[1], IDS) < 0.1
    llm.close()


def test_a_checkpoint_with_no_record_is_surveyed_too(spoiled, tmp_path):
    foreign = nybble.export(spoiled[0], tmp_path / "gptq", format="gptq")
    assert logprob_gap(LLM(foreign), spoiled[1], IDS) < 0.1


def test_a_token_of_a_spared_model_gets_the_same_bits_in_any_batch(spoiled):
    options = {"max_tokens": 5, "temperature": 0, "echo": True, "logprobs": 0}
    alone = LLM(spoiled[0]).generate(IDS, **options)
    chunked = LLM(spoiled[0], max_num_seqs=2, max_num_batched_tokens=7, threads=2)
    assert chunked.generate([IDS[::-1], IDS], **options)[1].logprobs == alone.logprobs


def test_nothing_of_an_ordinary_model_is_spared(packed, caplog):
    LLM(packed)
    assert "the probe is within" in caplog.text and "Sparing" not in caplog.text and "KV cache is" not in caplog.text


@pytest.fixture(scope="module")
def large_keys(tmp_path_factory):
    """A bias that moves all of a query's scores alike, so that only the keys' precision suffers."""

    def edit(tensors):
        for layer in range(2):
            tensors[f"transformer.h.{layer}.attn.c_attn.bias"][80:160] += 3000

    folder = save_model(tmp_path_factory.mktemp("keys"), "gpt2")
    edit_weights(folder, edit)
    return folder


@pytest.mark.parametrize("ranks", [{}, {"pipeline_parallel_size": 2}])
def test_the_default_kv_cache_is_widened_where_16_bits_would_spoil_it(large_keys, ranks, caplog):
    llm = LLM(large_keys, **ranks)
    assert logprob_gap(llm, large_keys, IDS) < 0.005 and "KV cache is float32" in caplog.text
    llm.close()


@pytest.mark.parametrize("setting", [{"kv_cache_dtype": "int8"}, {"dtype": "bfloat16"}])
def test_a_kv_cache_that_was_asked_for_is_refused_only_where_it_spoils_the_model(tiny, large_keys, setting):
    assert logprob_gap(LLM(tiny, **setting), tiny, IDS) < 0.05
    with pytest.raises(NybbleError, match=r"KV cache of type .* spoils this model.*Leave out --(kv-cache-)?dtype"):
        LLM(large_keys, **setting)


def test_the_probe_allows_only_the_rounding_that_was_measured(packed_copy, monkeypatch):
    monkeypatch.setattr("nybble.locate.check_files", lambda *args, **options: None)  # as for format 1
    edit_json(packed_copy / "config.json", rope_parameters={"rope_theta": 8000.0})
    with pytest.raises(NybbleError, match=r"probe failed.* by 0\.[01]"):
        LLM(packed_copy)


def test_a_back_end_that_cannot_measure_refuses_an_8_bit_cache_for_a_fragile_family(spoiled, monkeypatch):
    use_backend(monkeypatch, SoundKernels)
    with pytest.raises(NybbleError, match="Leave out --kv-cache-dtype"):
        LLM(spoiled[0], backend="reference", kv_cache_dtype="int8")
