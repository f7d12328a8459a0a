"""Whole decoders on the Triton back end, for each kind of sublayer. Run by test_kernels.py."""

import copy

import pytest
import torch
import transformers

import nybble.hf
from nybble_kernels.triton.backend import TritonBackend
from nybble_model.checkpoint import Checkpoint
from nybble_quantize.torch_modules import matrix
from tests.builders import relative_error
from tests.families.table import REPRESENTATIVES
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps
from tests.released.test_released import OWN as FORMAT_1


@pytest.mark.parametrize("family", REPRESENTATIVES)
def test_a_prompt_and_a_decoded_token_match_transformers(family, device, tmp_path):
    model, ids = save_model(tmp_path, family), random_ids(25)
    ops = TritonBackend(device, dtype=torch.float16)
    spec = Checkpoint(model).spec
    if spec.is_recurrent > ops.supports_recurrent_state or spec.has_latent_attention > ops.supports_latent_attention:
        with pytest.raises(nybble.NybbleError, match="triton back end has no kernels"):
            logits_in_steps(ops, Checkpoint(model), ids, [range(24)])
        return
    logits = logits_in_steps(ops, Checkpoint(model), ids, [range(24), range(24, 25)])
    # Gemma 4 does not scale its scores down, so fp16 costs even the reference 0.007.
    limit = 0.03 if family.startswith("gemma4") else 0.01
    assert relative_error(logits.log_softmax(-1), transformers_logprobs(model, ids)) < limit


@pytest.mark.parametrize(("how", "dtype"), [("device_map", torch.float16), ("to", torch.bfloat16)])
def test_transformers_runs_a_checkpoint_on_these_kernels_and_leaves_them_again(how, dtype, device, monkeypatch):
    def load(**options):
        one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}  # interpreting is slow
        return transformers.AutoModelForCausalLM.from_pretrained(FORMAT_1, **one_layer, **options)

    ids, on_cpu = torch.tensor([random_ids(2)]), load(dtype=torch.float32)
    expected = on_cpu(ids).logits
    with monkeypatch.context() as patch:
        if device == "cpu":
            interpreter = TritonBackend(device, dtype=dtype)
            patch.setattr(matrix, "_backend_for", lambda like, int8: interpreter)
        model = copy.deepcopy(on_cpu).to(device, dtype) if how == "to" else load(dtype=dtype, device_map=device)
        assert relative_error(model(ids.to(device)).logits, expected) < 16 * torch.finfo(dtype).eps
        assert {buffer.device.type for buffer in model.buffers()} == {device}
        assert any(buffer.dtype == torch.int16 for buffer in model.lm_head.buffers())  # the planar layout
    assert torch.equal(model.to("cpu", torch.float32).lm_head.weight, on_cpu.lm_head.weight)
