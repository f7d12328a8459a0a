"""`quantize` takes a transformers model as it is in memory."""

import copy
import itertools
import json
import pickle
import shutil

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from torch.nn.utils import prune

import nybble
from nybble import NybbleError
from nybble_model.checkpoint import Checkpoint
from nybble_model.opening import content_of, open_model, source_of
from nybble_model.storage.manifest import read_manifest
from nybble_model.text.tokenizer import Tokenizer
from tests.families.table import tiny_config
from tests.models import edit_json

QUICK = {"method": "rtn", "group_size": 64, "progress": False, "threads": 1}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def fine_tune(model):
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.mul_(1.5)
    return model


def values_of(checkpoint):
    matrices = {name: matrix.read().values for name, matrix in checkpoint.matrices.items()}
    return matrices | {name: vector.read() for name, vector in checkpoint.vectors.items()}


def test_a_changed_model_gives_the_checkpoint_of_its_saved_copy_and_is_left_alone(tiny, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens([f"<new{index}>" for index in range(20)])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}!{% endfor %}"
    model = fine_tune(load(tiny, dtype=torch.bfloat16)).train()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.generation_config.temperature = 0.25  # without do_sample, which save_pretrained refuses
    before = copy.deepcopy(model)

    ours = nybble.quantize(model, tmp_path / "ours", tokenizer=tokenizer, **QUICK)

    assert model.training and model.config.to_dict() == before.config.to_dict()
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    before.generation_config.do_sample = True
    before.save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(tmp_path / "saved")
    theirs = nybble.quantize(tmp_path / "saved", tmp_path / "theirs", **QUICK)
    assert read_manifest(ours).checksums == read_manifest(theirs).checksums
    assert read_manifest(ours).source.in_memory
    assert json.loads((ours / "generation_config.json").read_text())["temperature"] == 0.25
    assert Tokenizer(ours).render_chat([{"role": "user", "content": "a"}]) == "a!"
    assert Tokenizer(ours).encode("<new19>") == [len(tokenizer) - 1]
    assert not any(str(tiny.parent).encode() in path.read_bytes() for path in ours.iterdir())
    assert nybble.evaluate(ours, windows=1, seq_len=16, progress=False)["kl"] is None  # `tiny` is not its original


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox", "gemma3_text"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_reads_as_what_transformers_saves(tokenizer, tmp_path, family, is_tied):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, tie_word_embeddings=is_tied))
    with open_model(model, tokenizer) as opened:
        ours = Checkpoint(source_of(opened))
    model.save_pretrained(tmp_path)
    theirs = Checkpoint(tmp_path)
    assert ours.spec == theirs.spec
    torch.testing.assert_close(values_of(ours), values_of(theirs), rtol=0, atol=0)


def test_what_is_tied_in_memory_counts_and_not_the_config(tokenizer):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama", tie_word_embeddings=False))
    model.lm_head.weight = model.model.embed_tokens.weight
    with open_model(model, tokenizer) as opened:
        assert Checkpoint(source_of(opened)).spec.tie_word_embeddings
    model.config.tie_word_embeddings = True
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    with open_model(model, tokenizer) as opened:
        assert not Checkpoint(source_of(opened)).spec.tie_word_embeddings


def test_an_unchanged_model_is_known_as_its_folder_in_any_type_or_wrapper(tiny, tokenizer):
    with open_model(tiny) as named:
        digest = content_of(named).digest
    for model in (load(tiny), load(tiny).double(), torch.nn.DataParallel(load(tiny))):
        with open_model(model, tokenizer) as opened:
            assert (content_of(opened).digest, opened.origin) == (digest, tiny)
    shortened = load(tiny)
    del shortened.model.layers[-1]
    with open_model(shortened, tokenizer) as opened, pytest.raises(NybbleError, match="loaded model lack the tensor"):
        Checkpoint(source_of(opened))


def test_a_hub_model_keeps_its_name_and_licence(tiny, tokenizer, tmp_path, monkeypatch):
    snapshot = shutil.copytree(tiny, tmp_path / "hub" / "models--some--model" / "snapshots" / ("a" * 40))
    (snapshot / "LICENSE").write_text("Terms")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    model = fine_tune(load(tiny))
    model.name_or_path = "some/model"
    output = nybble.quantize(model, tmp_path / "out", tokenizer=tokenizer, **QUICK)
    assert ModelCard.load(output / "README.md").data.base_model == "some/model"
    assert read_manifest(output).source.revision == "a" * 40
    assert (output / "LICENSE").read_text() == "Terms"


def test_another_process_can_be_given_the_weights(tiny, tokenizer):
    model = fine_tune(load(tiny).double())
    with open_model(model, tokenizer) as in_place, open_model(model, tokenizer, on_disk=True) as saved:
        expected = values_of(Checkpoint(source_of(in_place)))
        actual = values_of(Checkpoint(source_of(pickle.loads(pickle.dumps(saved)))))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert not saved.path.exists()


def test_a_write_to_the_weights_is_noticed(tiny, tokenizer):
    model = fine_tune(load(tiny))
    with open_model(model, tokenizer) as opened:
        content = content_of(opened)
        digest = content.digest
        fine_tune(model)
        assert content_of(opened).digest != digest
        with pytest.raises(NybbleError, match="weights changed"):
            content.check_unchanged()


def with_adapter(model):
    model.model.layers[0].mlp.up_proj = type("Linear", (torch.nn.Module,), {"__module__": "peft.tuners.lora"})()
    return model


def pruned(model):
    prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.5)
    return model


def shortened(model):
    del model.model.layers[1]
    return model


def quantized(model):
    nybble.quantize_module(model.model.layers[0].mlp)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_adapter, "model has PEFT adapters.*merge_and_unload"),
        (pruned, "prune.remove"),
        (shortened, "lack the tensor.*num_hidden_layers"),
        (quantized, "model is already quantized"),
        (lambda model: model.to("meta"), "meta device, or offloaded"),
        (lambda model: model.model, "LlamaModel, which does not generate text"),
        (lambda model: model.lm_head, "model is a Linear.*quantize_module"),
        (lambda model: model.config, "model cannot be"),
        (lambda model: None, "model cannot be None"),
    ],
)
def test_a_model_that_cannot_be_read_is_refused(tiny, tokenizer, tmp_path, change, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(change(load(tiny)), tmp_path / "out", tokenizer=tokenizer, **QUICK)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokenizer": None}, "needs its tokenizer"),
        ({"tokenizer": 3}, "tokenizer cannot be 3"),
        ({"tokenizer": " "}, "tokenizer is empty"),
        ({"revision": "main"}, "revision applies to a Hub id"),
        ({"output": 3}, "output cannot be 3"),
        ({"calibration": 3}, "calibration cannot be 3"),
        ({"calibration": ""}, "calibration is empty"),
        ({"overwrite": "yes"}, "overwrite cannot be 'yes'"),
        ({"threads": 0}, "threads cannot be 0"),
        ({"text_column": "body"}, "names a column of --calibration"),
    ],
)
def test_a_wrong_argument_is_named(tiny, tokenizer, tmp_path, arguments, message):
    with pytest.raises(NybbleError, match=message):
        nybble.quantize(load(tiny), **{"output": tmp_path / "out", "tokenizer": tokenizer} | arguments)


def test_a_folder_takes_another_tokenizer_and_no_local_path_is_published(tiny, tiny_copy, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    paths = {"name_or_path": "/home/me/a", "_name_or_path": "/home/me/b", "tokenizer_file": "/home/me/tokenizer.json"}
    edit_json(other / "tokenizer_config.json", **paths)
    edit_json(tiny_copy / "config.json", **paths, nested={"_name_or_path": "/home/me/c"})
    edit_json(tiny_copy / "generation_config.json", _name_or_path="/home/me/d")

    output = nybble.quantize(tiny_copy, tmp_path / "out", tokenizer=other, **QUICK)

    assert Tokenizer(output).render_chat([{"role": "user", "content": "a"}]) == "a?"
    assert [path.name for path in output.iterdir() if b"/home/me" in path.read_bytes()] == []
    assert nybble.evaluate(output, windows=1, seq_len=16, progress=False)["kl"] > 0


def test_an_endless_generator_calibrates_as_the_file_of_its_rows_does(tiny, tmp_path):
    def rows():
        return ({"body": f"Row {number}."} for number in itertools.count())

    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, itertools.islice(rows(), 10_000))))
    options = QUICK | {"method": "gptq", "samples": 2, "seq_len": 32, "text_column": "body"}
    ours = read_manifest(nybble.quantize(tiny, tmp_path / "ours", calibration=rows(), **options))
    theirs = read_manifest(nybble.quantize(tiny, tmp_path / "theirs", calibration=tmp_path / "a.jsonl", **options))
    assert ours.checksums == theirs.checksums
    assert (ours.recipe.calibration.text, theirs.recipe.calibration.text) == ("a Python generator", "a.jsonl")


def test_autocast_and_the_default_dtype_do_not_change_the_result(tiny, packed, tmp_path):
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            options = {"method": "gptq", "group_size": 64, "samples": 8, "seq_len": 128, "progress": False}
            output = nybble.quantize(tiny, tmp_path, **options)
        assert torch.get_default_dtype() == torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)
    assert read_manifest(output).checksums == read_manifest(packed).checksums


def test_threads_are_set_for_the_run_and_given_back(tiny, tmp_path, monkeypatch):
    before = torch.get_num_threads()
    seen = []

    def stop(checkpoint):
        seen.append(torch.get_num_threads())
        raise KeyboardInterrupt

    monkeypatch.setattr("nybble_quantize.job.preflight.check_weights", stop)
    with pytest.raises(KeyboardInterrupt):
        nybble.quantize(tiny, tmp_path / "out", **QUICK | {"threads": before + 1})
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


def test_a_folder_from_snapshot_download_is_recorded_as_its_hub_model(tiny, tmp_path):
    snapshot = shutil.copytree(tiny, tmp_path / "models--org--tiny" / "snapshots" / ("a" * 40))
    source = read_manifest(nybble.quantize(snapshot, tmp_path / "out", **QUICK)).source
    assert (source.model, source.revision) == ("org/tiny", "a" * 40)
