"""`from_pretrained(..., quantization_config=NybbleConfig(...))` quantizes any architecture, and saves it."""

import weakref

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble.hf import NybbleConfig
from nybble_quantize.torch_modules.recipe import ModuleRecipe
from tests.builders import randn
from tests.models import save_model, save_tokenizer
from tests.nybble.hf.helpers import IDS, load, logprobs, packed_names, served_logprobs

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOWER | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
VISION = TOWER | {"image_size": 8, "patch_size": 4}
TOKENS = {"input_ids": torch.arange(2, 14).view(2, 6)}
PIXELS = {"pixel_values": randn(2, 3, 8, 8)}
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}

# Models that nybble does not serve. Their files have other names than their layers, tied layers or stacked experts.
OTHERS = {
    "ViTForImageClassification": (VISION, PIXELS),
    "CLIPModel": ({"text_config": TEXT, "vision_config": VISION}, TOKENS | PIXELS),
    "SiglipVisionModel": (VISION, PIXELS),
    "FalconForCausalLM": ({key: TEXT[key] for key in TEXT if key != "intermediate_size"}, TOKENS),
    "BertForMaskedLM": (TEXT, TOKENS),
    "T5ForConditionalGeneration": (T5, TOKENS | {"decoder_input_ids": TOKENS["input_ids"]}),
    "MixtralForCausalLM": (TEXT | {"num_key_value_heads": 1, "num_local_experts": 4}, TOKENS),
}


@pytest.mark.parametrize("architecture", OTHERS)
def test_any_architecture_is_quantized_and_comes_back_the_same(architecture, tmp_path, caplog):
    settings, inputs = OTHERS[architecture]
    loader = getattr(transformers, architecture)
    torch.manual_seed(0)
    dense = loader(loader.config_class(**settings)).eval()
    dense.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", loader, quantization_config=NybbleConfig(bits=8))
    expected, actual = dense(**inputs)[0], model(**inputs)[0]
    assert len(packed_names(model)) >= 4 and 0 < (actual - expected).norm() / expected.norm() < 0.05
    assert ("mlp.experts" in caplog.text) == (architecture == "MixtralForCausalLM")

    model.save_pretrained(tmp_path / "packed")
    again = load(tmp_path / "packed", loader)
    assert packed_names(again) == packed_names(model) and torch.equal(again(**inputs)[0], actual)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt2", {"method": "higgs", "bits": 3}),
        ("gpt_neox", {"method": "hqq", "overrides": "lm_head=6"}),
        ("gemma3_text", {"method": "rtn", "group_size": 32, "overrides": ["lm_head=8", "down_proj=dense"]}),
    ],
)
def test_what_it_saves_of_a_family_that_we_serve_opens_in_llm(family, settings, tmp_path):
    config = NybbleConfig(**settings)
    model = load(save_model(tmp_path / "dense", family), quantization_config=config)
    assert ("lm_head" in packed_names(model)) == ("overrides" in settings)
    model.tie_weights()
    model.save_pretrained(saved := tmp_path / "saved")
    save_tokenizer(saved)
    assert logprobs(load(saved)) == logprobs(model) == pytest.approx(served_logprobs(saved), abs=1e-3)
    assert config.to_dict() == NybbleConfig(**settings).to_dict()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_it_makes_the_layers_that_quantize_module_makes(family, tmp_path):
    folder = save_model(tmp_path, family, dtype=torch.bfloat16)
    swapped = nybble.quantize_module(load(folder), 3, overrides="lm_head=dense", activations="float")
    model = load(folder, quantization_config=NybbleConfig(bits=3), device_map="auto")
    assert model.dtype == torch.bfloat16 and logprobs(model) == logprobs(swapped)
    assert model.generate(torch.tensor([IDS]), max_new_tokens=3, min_new_tokens=3).shape == (1, len(IDS) + 3)


def test_it_holds_one_dense_matrix_at_a_time_and_plans_with_the_packed_size(tiny, monkeypatch):
    seen, num_alive, quantize = [], [], ModuleRecipe.quantize

    def watched(recipe, weight, *arguments):
        seen.append(weakref.ref(weight))
        num_alive.append(sum(reference() is not None for reference in seen))
        return quantize(recipe, weight, *arguments)

    monkeypatch.setattr(ModuleRecipe, "quantize", watched)
    budget = int(0.8 * (tiny / "model.safetensors").stat().st_size)
    model = load(tiny, quantization_config=NybbleConfig(), device_map="auto", max_memory={"cpu": budget})
    assert all(parameter.untyped_storage().resizable() for parameter in model.parameters())  # none is in a mapped file
    assert num_alive == [1] * 14 and model.get_memory_footprint() < budget


def test_a_saved_classifier_opens_as_its_encoder_alone(tmp_path):
    loader = transformers.ViTForImageClassification
    loader(transformers.ViTConfig(**VISION)).save_pretrained(tmp_path / "dense")
    classifier = load(tmp_path / "dense", loader, quantization_config=NybbleConfig())
    classifier.save_pretrained(tmp_path / "packed")
    encoder = transformers.AutoModel.from_pretrained(tmp_path / "packed", add_pooling_layer=False)
    assert torch.equal(encoder(**PIXELS)[0], classifier.vit(**PIXELS)[0])


@pytest.mark.parametrize("overrides", [[], ["c_proj=dense"]])
def test_quantize_module_can_pack_more(tmp_path, overrides):
    model = load(
        save_model(tmp_path / "dense", "gpt2"), quantization_config=NybbleConfig(overrides="attn.c_proj=dense")
    )
    nybble.quantize_module(model, 8, overrides=overrides, activations="float").save_pretrained(tmp_path / "packed")
    assert logprobs(load(tmp_path / "packed")) == pytest.approx(logprobs(model), abs=1e-5)


def test_a_pipeline_takes_it(tiny):
    pipeline = transformers.pipeline("text-generation", str(tiny), model_kwargs={"quantization_config": NybbleConfig()})
    assert len(packed_names(pipeline.model)) == 14
    assert pipeline("The", max_new_tokens=2)[0]["generated_text"].startswith("The")


def test_a_huge_weight_stays_dense_and_a_faulty_one_is_refused(tiny_copy, caplog):
    path, name = tiny_copy / "model.safetensors", "model.layers.1.mlp.up_proj"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}

    def load_with(weight):
        save_file(tensors | {f"{name}.weight": weight}, path)
        return load(tiny_copy, quantization_config=NybbleConfig())

    assert name not in packed_names(load_with(torch.full((168, 80), 1e5))) and "stays dense" in caplog.text
    with pytest.raises(NybbleError, match=f"{name}.weight holds NaN"):
        load_with(torch.full((168, 80), torch.nan))
    with pytest.raises(RuntimeError, match="mismatch"):
        load_with(torch.ones(168, 64))
    with pytest.raises(NybbleError, match="matches no matrix"):
        load(tiny_copy, quantization_config=NybbleConfig(overrides=["nowhere=8"]))
    with pytest.raises(NybbleError, match="would pack no layer"):
        load(tiny_copy, quantization_config=NybbleConfig(overrides=["*=dense"]))


@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": value} for value in ("4", 4.0, 3.5, True, None, 7, [4])),
        *({"group_size": value} for value in ("64", 64.0, None, 48)),
        *({"method": value} for value in (4, None, "RTN", "gptq", "awq")),
        *({"overrides": value} for value in (8, None, [8], {"lm_head": 8}, b"lm_head=8", ["lm_head"])),
        {"activations": True},
        {"load_in_4bit": True},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(NybbleError, match=next(iter(settings))):
        NybbleConfig(**settings)


def test_a_config_is_plain_data():
    config = NybbleConfig(np.int64(3), overrides=iter(["lm_head=8"]))
    assert NybbleConfig.from_dict(config.to_dict()).to_json_string() == config.to_json_string()
    assert (config.bits, config.overrides) == (3, ["lm_head=8"])
