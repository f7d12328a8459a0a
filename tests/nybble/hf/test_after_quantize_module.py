"""`save_pretrained` works on a transformers model that `quantize_module` or `load_module` has packed."""

import pytest
import torch
import transformers

import nybble
from tests.models import save_model, save_tokenizer
from tests.nybble.hf.helpers import IDS, load, logprobs, packed_names, served_logprobs
from tests.nybble.hf.test_at_load import OTHERS


@pytest.mark.parametrize("architecture", OTHERS)
def test_any_architecture_comes_back_the_same(architecture, tmp_path):
    settings, inputs = OTHERS[architecture]
    loader = getattr(transformers, architecture)
    model = nybble.quantize_module(loader(loader.config_class(**settings)).eval(), method="rtn")
    model.tie_weights()
    model.save_pretrained(tmp_path)
    again = load(tmp_path, loader)
    assert packed_names(again) == packed_names(model)
    assert torch.equal(again(**inputs)[0], model(**inputs)[0])


def test_nybble_serves_it_with_a_packed_tied_head_and_a_dense_conv1d(tmp_path):
    model = load(save_model(tmp_path / "dense", "gpt2"))
    batches = [torch.tensor([IDS])]
    nybble.quantize_module(model, method="gptq", calibration=batches, overrides="c_proj=dense", activations="float")
    model.save_pretrained(tmp_path / "packed")
    save_tokenizer(tmp_path / "packed")
    assert logprobs(load(tmp_path / "packed")) == pytest.approx(logprobs(model), abs=1e-5)
    assert served_logprobs(tmp_path / "packed") == pytest.approx(logprobs(model), abs=1e-3)


def test_a_file_from_save_module_can_become_a_folder(tiny, tmp_path):
    model = nybble.quantize_module(load(tiny), method="rtn")
    nybble.save_module(model, tmp_path / "file")
    nybble.load_module(load(tiny), tmp_path / "file").save_pretrained(tmp_path / "packed")
    assert logprobs(load(tmp_path / "packed")) == logprobs(model)


@pytest.mark.parametrize("batch", ["Text", IDS, {"input_ids": IDS}, [{"role": "user", "content": "Text"}]])
def test_calibration_that_is_not_tensors_is_refused(tiny, batch):
    with pytest.raises(nybble.NybbleError, match="this model takes tensors.*return_tensors"):
        nybble.quantize_module(load(tiny), calibration=[batch])


def test_a_row_of_token_ids_is_a_batch_of_one(tiny):
    ids = torch.tensor(IDS)
    forms = [[ids[None]], ids[None], [{"input_ids": ids, "attention_mask": torch.ones_like(ids)}]]
    overrides = ["*=dense", "layers.1.mlp.up_proj=4"]
    first, *others = (nybble.quantize_module(load(tiny), calibration=form, overrides=overrides) for form in forms)
    assert all(logprobs(other) == logprobs(first) for other in others)
