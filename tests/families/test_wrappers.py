"""The text decoder is taken out of a wrapper, whose files and answers are transformers' own."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import nybble
from nybble import NybbleError
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.architecture.wrappers import WRAPPERS
from nybble_model.checkpoint import Checkpoint
from nybble_model.opening import open_model, source_of
from nybble_model.outline import Outline
from nybble_model.source import FolderSource
from tests.builders import relative_error
from tests.families.table import tiny_config
from tests.model.formats import samples as s
from tests.model.formats.cases import CASES
from tests.models import edit_json, random_ids, save_random, transformers_logprobs
from tests.ranks import logits_in_steps

IDS = random_ids(30)
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}
_PATCHES = {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "image_token_index": 1}
_QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]}
_THREE_AXES = {"rope_type": "default", "rope_theta": 900.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}

# By the wrapper's type and its decoder's, the wrapper's own settings.
ROWS = {
    ("gemma3", "gemma3_text"): _PATCHES | {"mm_tokens_per_image": 4},
    ("qwen3_vl_moe", "qwen3_moe"): {"vision_config": _QWEN_VISION},
    ("qwen3_5", "qwen3_5_text"): {"vision_config": _QWEN_VISION},
    ("qwen3_5_moe", "qwen3_5_moe_text"): {"vision_config": _QWEN_VISION},
    ("gemma4", "gemma4_text"): {"vision_config": _VISION | {"num_key_value_heads": 2, "position_embedding_size": 4}},
    ("gemma4_unified", "gemma4_unified_text"): {"vision_config": _UNIFIED_VISION, "audio_config": {}},
    ("mistral3", "mistral"): _PATCHES | {"tie_word_embeddings": False},
    ("mistral3", "ministral3"): _PATCHES,  # tied, though the decoder's own config says otherwise
}


def save_wrapper(folder, wrapper, decoder, **sizes):
    text_config = tiny_config(decoder, pad_token_id=0, **sizes).to_dict()
    if wrapper == "qwen3_vl_moe":
        text_config |= {"model_type": "qwen3_vl_moe_text", "rope_parameters": _THREE_AXES}
    config = transformers.AutoConfig.for_model(wrapper, text_config=text_config, **ROWS[wrapper, decoder])
    return save_random(folder, transformers.AutoModelForImageTextToText, config).eval().requires_grad_(False)


def logprobs_of(model):
    return model(input_ids=torch.tensor([IDS])).logits[0].log_softmax(-1)


def error_of(checkpoint, expected):
    logits = logits_in_steps(ReferenceBackend(kv_dtype=torch.float32), checkpoint, IDS, [range(len(IDS))])
    return relative_error(logits.log_softmax(-1), expected)


def test_every_wrapper_has_a_row_for_each_of_its_decoders():
    assert ROWS.keys() == {(name, decoder) for name, wrapper in WRAPPERS.items() for decoder in wrapper.decoders}


@pytest.mark.parametrize(("wrapper", "decoder"), ROWS)
def test_the_decoder_answers_as_its_wrapper_and_is_exported_as_a_plain_model(wrapper, decoder, tmp_path):
    folder = tmp_path / "wrapper"
    model = save_wrapper(folder, wrapper, decoder)
    expected, checkpoint = logprobs_of(model), Checkpoint(folder)
    assert error_of(checkpoint, expected) < 1e-4 and not checkpoint.notes
    assert Outline(folder).num_parameters == checkpoint.num_parameters

    exported = nybble.export(folder, tmp_path / "dense", dtype="float32")
    plain, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values()) and plain.config.architectures == [type(plain).__name__]
    assert relative_error(transformers_logprobs(exported, IDS), expected) < 1e-4

    with open_model(model, tokenizer=folder) as opened:  # in memory, its tensors have other names
        assert error_of(Checkpoint(source_of(opened)), expected) < 1e-4


@pytest.fixture
def gemma(tmp_path):
    save_wrapper(tmp_path, "gemma3", "gemma3_text")
    return tmp_path


def test_a_loaded_wrapper_is_known_for_its_folder(gemma):
    with open_model(transformers.AutoModelForCausalLM.from_pretrained(gemma), tokenizer=gemma) as opened:
        assert opened.origin == gemma


@pytest.mark.parametrize("overrides", [{"sliding_window": 7}, {"text_config": {"sliding_window": 7}}])
def test_overrides_reach_the_decoder(gemma, overrides):
    assert Checkpoint(FolderSource(gemma, overrides)).spec.cache_groups[-1].window == 7


def test_a_template_that_only_the_processor_has_is_used(gemma):
    (gemma / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}!"}))
    (gemma / "chat_template.jinja").unlink()
    llm = nybble.LLM(gemma, device="cpu")
    options = {"max_tokens": 4, "temperature": 0}
    answer = llm.chat([{"role": "user", "content": "Hello"}], **options)
    assert answer.token_ids == llm.generate("Hello!", **options).token_ids


def test_a_tensor_outside_the_decoder_and_the_towers_is_refused(gemma):
    path = gemma / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items()} | {"adapter.weight": torch.ones(2)}, path)
    with pytest.raises(NybbleError, match=r"adapter\.weight"):
        Checkpoint(gemma)


def test_a_wrappers_weights_are_refused_under_its_decoders_config(gemma):
    path = gemma / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())["text_config"]))
    with pytest.raises(NybbleError, match=r"lack the tensor model\.layers\.0.*but hold .*language_model"):
        Checkpoint(gemma)


@pytest.mark.parametrize("target", [r"re:model\.language_model\.layers.*mlp", "re:language_model.model.*mlp"])
def test_another_tools_settings_name_the_wrappers_modules(target, tmp_path):
    settings, pack, sizes = CASES["ct-4"]
    model = save_wrapper(tmp_path, "gemma3", "gemma3_text", **s.SIZES | sizes)
    changes = {}
    for name, linear in model.model.language_model.named_modules(prefix="language_model.model"):
        if ".mlp." in name and isinstance(linear, torch.nn.Linear):
            fields, linear.weight.data = pack(*linear.weight.shape)
            changes |= {f"{name}.weight": None} | {f"{name}.{field}": tensor for field, tensor in fields.items()}
    s.edit_tensors(tmp_path, lambda _: changes)
    groups = {name: group | {"targets": [target]} for name, group in settings["config_groups"].items()}
    edit_json(tmp_path / "config.json", quantization_config=settings | {"config_groups": groups})
    checkpoint = Checkpoint(tmp_path)
    assert error_of(checkpoint, logprobs_of(model)) < 1e-3 and not checkpoint.notes
