"""transformers opens what `nybble quantize` wrote, and saves it again."""

import copy
import json
import shutil
import threading
from http.server import ThreadingHTTPServer

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import nybble
from nybble import NybbleError
from nybble_model.storage.hub import resolve_model
from nybble_quantize.job.pipeline import quantize_model
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.torch_modules.matrix import PackedMatrix
from tests.families.table import ROWS, VOCAB, layout_of
from tests.model.storage.test_hub import COMMITS, Hub
from tests.models import edit_json, save_model, save_tokenizer
from tests.nybble.hf.helpers import IDS, load, logprobs, packed_names, served_logprobs
from tests.plug_in import forget_plug_in
from tests.released.test_released import OWN, checkpoints

# Between them: codebooks, zero points, rotations, a dense matrix, and heads that are tied, untied and dense.
RECIPES = {
    "llama": {"method": "higgs", "bits": 3},
    "mistral": {"method": "hqq", "overrides": ("lm_head=dense",)},
    "gemma3_text": {"samples": 0, "bits": 3.5},
    "gpt2": {"samples": 0, "overrides": ("h.0.attn.c_proj=dense",)},
}
MIXTURES = [family for family in ROWS if any(site.is_routed for site in layout_of(family).spec.sites())]


def quantized(source, output, **settings):
    """`nybble.quantize`, without the time that it takes to measure the loss well."""
    quantize_model(resolve_model(source), output, Recipe(measures_loss=False, **settings), quiet=True)
    return output


@pytest.fixture(scope="module", params=[family for family in ROWS if family not in MIXTURES])
def checkpoint(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    recipe = RECIPES.get(request.param, {"method": "rtn"})  # the quickest
    return quantized(save_model(folder / "dense", request.param), folder / "packed", **recipe)


def test_every_family_gives_llms_log_probabilities_and_saves_for_both(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr(PackedMatrix, "dense")  # nothing may unpack a weight
    model, expected = load(checkpoint), served_logprobs(checkpoint)
    assert logprobs(model) == pytest.approx(expected, abs=1e-3)
    model.tie_weights()  # as lm-eval and Trainer do

    model.save_pretrained(tmp_path, max_shard_size="40KB")
    transformers.AutoTokenizer.from_pretrained(checkpoint).save_pretrained(tmp_path)
    assert logprobs(load(tmp_path)) == logprobs(model)
    assert served_logprobs(tmp_path) == expected


@pytest.mark.parametrize("overrides", [(), ("experts.*=dense",)])
def test_a_mixture_of_experts_is_refused_with_a_remedy_that_works(overrides, tmp_path):
    source = save_model(tmp_path / "dense", "granitemoe", num_hidden_layers=1)
    packed = quantized(source, tmp_path / "packed", method="rtn", overrides=overrides)
    with pytest.raises(NybbleError, match=r"is a mixture of experts.*export --format dense"):
        load(packed)
    exported = nybble.export(packed, tmp_path / "exported")
    assert logprobs(load(exported)) == pytest.approx(served_logprobs(packed), abs=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_that_was_quantized_while_loading_is_saved_for_both(family, tmp_path):
    source = save_model(tmp_path / "dense", family, num_hidden_layers=1)
    model = load(source, quantization_config=nybble.hf.NybbleConfig(method="rtn"))
    model.save_pretrained(tmp_path / "saved")
    save_tokenizer(tmp_path / "saved")
    assert logprobs(load(tmp_path / "saved")) == logprobs(model)
    assert served_logprobs(tmp_path / "saved") == pytest.approx(logprobs(model), abs=1e-3)


@checkpoints
def test_format_1_gives_the_log_probabilities_that_its_release_gave_and_saves_the_same_codes(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    model = load(folder, dtype=torch.float32)
    assert logprobs(model, expected["input_ids"]) == pytest.approx(expected["token_logprobs"][1:], abs=0.01)
    model.save_pretrained(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    for shard in folder.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            if name.endswith(".codes"):
                assert torch.equal(saved[name.replace("embed_out", "lm_head")[:-5] + "weight.codes"], tensor), name


def test_format_1_opens_with_its_index_renamed(tmp_path):
    folder = shutil.copytree(OWN, tmp_path / "renamed")
    (folder / "model.safetensors.index.json").rename(folder / "nybble.safetensors.index.json")
    assert logprobs(load(folder)) == logprobs(load(OWN))


def test_generate_and_pipeline_answer_as_llm_does_alone_and_in_a_padded_batch(packed):
    prompts = ["The river", "A much longer prompt than that one, by far"]
    with nybble.LLM(packed, device="cpu", activations="float", dtype="float32") as llm:
        expected = [llm.generate(prompt, max_tokens=8, temperature=0) for prompt in prompts]
    tokenizer = transformers.AutoTokenizer.from_pretrained(packed, padding_side="left", pad_token="<|end|>")
    batch = tokenizer(prompts, return_tensors="pt", padding=True, return_token_type_ids=False)
    assert not batch["attention_mask"].all()
    answers = load(packed).generate(**batch, max_new_tokens=8, do_sample=False)[:, -8:]
    assert answers.tolist() == [answer.token_ids for answer in expected]

    pipeline = transformers.pipeline("text-generation", str(packed))
    (answer,) = pipeline(prompts[0], max_new_tokens=8, do_sample=False, return_tensors=True)
    assert answer["generated_token_ids"][-8:] == expected[0].token_ids


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_change_the_activations_and_never_the_packed_weights(packed, dtype):
    exact = load(packed)
    for model in (load(packed, dtype=dtype), copy.deepcopy(exact).to(dtype)):
        assert model(torch.tensor([IDS])).logits.dtype == dtype
        assert 0 < (torch.tensor(logprobs(model)) - torch.tensor(logprobs(exact))).abs().mean() < 0.05
        assert torch.equal(model.lm_head.state_dict()["weight.scales"], exact.lm_head.state_dict()["weight.scales"])


def test_memory_stays_packed_and_a_tied_head_shares_the_embeddings(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "tie_word_embeddings": True}
    folder = quantized(save_model(tmp_path / "dense", **sizes), tmp_path / "packed", method="rtn")
    model = load(folder, device_map="auto")
    model.generate(torch.tensor([IDS]), max_new_tokens=2)
    assert model.lm_head.matrix is model.get_input_embeddings().matrix
    assert all(parameter.dim() == 1 for parameter in model.parameters())
    assert model.get_memory_footprint() == pytest.approx(nybble.inspect(folder)["memory"]["weights_bytes"], rel=0.1)


def test_other_heads_take_the_same_body(packed):
    ids = torch.tensor([IDS])
    expected = load(packed).model(ids).last_hidden_state
    assert torch.equal(transformers.AutoModel.from_pretrained(packed)(ids).last_hidden_state, expected)
    classifier, info = transformers.LlamaForSequenceClassification.from_pretrained(packed, output_loading_info=True)
    assert set(info["missing_keys"]) == {"score.weight"}
    assert torch.equal(classifier.model(ids).last_hidden_state, expected)


def test_the_config_can_turn_on_8_bit_activations(packed):
    config = transformers.AutoConfig.from_pretrained(packed)
    config.quantization_config["activations"] = "int8"
    gaps = torch.tensor(logprobs(load(packed, config=config))) - torch.tensor(logprobs(load(packed)))
    assert 0 < gaps.abs().mean() < 0.05


def test_a_loaded_models_config_opens_its_checkpoint_again(packed):
    model = load(packed)
    assert (model.config.quantization_config.method, model.config.quantization_config.bits) == ("gptq", 4)
    assert logprobs(load(packed, config=model.config)) == logprobs(model)


def test_a_token_outside_the_vocabulary_is_an_error(packed):
    with pytest.raises(IndexError, match="0 to 399"):
        load(packed)(torch.tensor([[VOCAB]]))


class PrivateHub(Hub):
    def do_GET(self):
        if self.headers["Authorization"] != "Bearer secret":
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        return super().do_GET()

    do_HEAD = do_GET


@pytest.mark.parametrize("version", [1, 2])
def test_a_private_hub_id_opens_with_the_callers_token_revision_and_cache(packed, version, tmp_path, monkeypatch):
    folder = OWN if version == 1 else packed
    options = {"token": "secret", "revision": "v2", "cache_dir": tmp_path}
    with ThreadingHTTPServer(("127.0.0.1", 0), PrivateHub) as server:
        server.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        server.fetched, server.failing, server.commits = set(), set(), COMMITS
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        transformers.utils.hub.hf_api()  # made now, so that it does not keep this endpoint
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        online = load("org/model", **options)
        server.shutdown()
    offline = load("org/model", local_files_only=True, **options)
    assert logprobs(online) == logprobs(offline) == logprobs(load(folder))


def flip_last_byte(folder):
    shard = min(folder.glob("*.safetensors"))
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def drop_a_layer(folder):
    layers = json.loads((folder / "nybble.json").read_text())["layers"]
    edit_json(folder / "nybble.json", layers=dict(list(layers.items())[1:]))


def from_the_future(folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "nybble", "format_version": 9})


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_last_byte, "checksum"),
        (lambda folder: (folder / "nybble.json").unlink(), "no nybble.json"),
        (drop_a_layer, "layers in .* were changed|does not list that layer"),
        (from_the_future, "Upgrade nybble"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=512), "same model"),
    ],
)
def test_a_damaged_checkpoint_is_refused(packed, tmp_path, version, damage, message):
    folder = shutil.copytree(OWN if version == 1 else packed, tmp_path / "copy")
    damage(folder)
    with pytest.raises(NybbleError, match=message):
        load(folder)


@pytest.mark.parametrize(
    "options",
    [{"device_map": {"model": 0, "lm_head": "cpu"}}, {"device_map": "auto", "max_memory": {"cpu": 50_000}}],
)
def test_offloading_is_refused(packed, options):
    with pytest.raises(NybbleError, match="would offload"):
        load(packed, **options)


@pytest.mark.parametrize("quantizes_at_load", [False, True])
def test_a_model_spread_over_devices_keeps_accelerates_hooks(tiny, packed, quantizes_at_load, monkeypatch):
    """To accelerate, two spellings of the CPU are two devices."""
    monkeypatch.setattr("accelerate.utils.modeling.check_device_same", lambda *devices: True)  # tensors say just "cpu"
    options = {"quantization_config": nybble.hf.NybbleConfig(overrides="lm_head=8")} if quantizes_at_load else {}
    folder = tiny if quantizes_at_load else packed
    device_map = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cpu:0")
    device_map |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "cpu:1")
    model = load(folder, device_map=device_map, **options)
    assert "lm_head" in packed_names(model) and model.lm_head._hf_hook.execution_device == "cpu:1"
    assert logprobs(model) == logprobs(load(folder, **options))


def test_saving_over_the_checkpoints_own_folder_loses_nothing(packed_copy):
    model = load(packed_copy)
    model.save_pretrained(packed_copy)
    assert logprobs(load(packed_copy)) == logprobs(model) == pytest.approx(served_logprobs(packed_copy), abs=1e-3)


def test_a_saved_folder_is_inspected_and_exported_and_refused_without_the_import(packed, tmp_path, monkeypatch, caplog):
    model = load(packed)
    model.save_pretrained(saved := tmp_path / "saved")
    save_tokenizer(saved)
    summary = nybble.inspect(saved)
    assert summary["bits_per_weight"] == nybble.inspect(packed)["bits_per_weight"] and not summary["warnings"]
    assert summary["layers"]["lm_head"]["type"] == "affine"
    dense = load(nybble.export(saved, tmp_path / "dense"))
    assert not packed_names(dense) and logprobs(dense) == pytest.approx(logprobs(model), abs=1e-3)

    forget_plug_in(monkeypatch)
    monkeypatch.setattr(transformers.logging.get_logger(), "propagate", True)
    with pytest.raises(RuntimeError, match="mismatch"):
        load(saved)
    assert "first run `import nybble.hf`" in caplog.text
