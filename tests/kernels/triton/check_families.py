"""Whole decoders on the Triton back end, for each kind of sublayer. Run by test_kernels.py."""

import copy

import pytest
import torch
import transformers

import nybble.hf
from nybble_kernels.triton.backend import TritonBackend
from nybble_model.checkpoint import Checkpoint
from nybble_quantize.torch_modules import matrix
from nybble_server.engine.core import Engine
from nybble_server.engine.drafts import PromptLookup
from nybble_server.engine.messages import Request
from nybble_server.engine.sampling_params import SamplingParams
from nybble_server.engine.scheduler import Scheduler
from tests.builders import relative_error
from tests.company import drive, policy
from tests.families.table import REPRESENTATIVES
from tests.models import random_ids, save_model, transformers_logprobs
from tests.ranks import logits_in_steps
from tests.released.test_released import OWN as FORMAT_1


class TwoRightAndOneWrong(PromptLookup):
    whole = ()

    def propose(self, requests, min_chance):
        return [[*self.whole[len(tokens) :][:2], 5][:most] if self.whole else [] for _, tokens, most, _ in requests]


@pytest.mark.parametrize("family", REPRESENTATIVES)
def test_a_prompt_and_a_decoded_token_match_transformers(family, device, tmp_path):
    model, ids = save_model(tmp_path, family), random_ids(25)
    ops = TritonBackend(device, dtype=torch.float16)
    logits = logits_in_steps(ops, Checkpoint(model), ids, [range(24), range(24, 25)])
    # Gemma 4 does not scale its scores down, so fp16 costs even the reference 0.007.
    limit = 0.03 if family.startswith("gemma4") else 0.01
    assert relative_error(logits.log_softmax(-1), transformers_logprobs(model, ids)) < limit


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the rows of padding may hold anything
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "deepseek_v3"])
def test_the_engine_serves_recurrent_state_and_latents_with_drafts_and_the_prefix_cache(family, device, tmp_path):
    sizes = {"num_hidden_layers": 1} if family == "deepseek_v3" else {}  # interpreting is slow
    model, prompt = save_model(tmp_path, family, **sizes), random_ids(18)
    settings = {"max_model_len": 32, "max_num_seqs": 2, "dtype": "float16", "verify": False}

    def serve(engine, id_):
        params = SamplingParams(max_tokens=5, temperature=0, logprobs=0)
        outputs = drive(engine, [Request(id=id_, prompt=prompt, params=params)])[id_]
        return [output.token_id for output in outputs], [output.score.logprob for output in outputs]

    with nybble.LLM(model, backend="triton", device=device, **settings) as llm:
        workers, drafter = llm._engine.workers, TwoRightAndOneWrong()
        engine = Engine(workers, Scheduler(workers.limits, policy(max_draft_tokens=3), drafter), None)
        answer, logprobs = serve(engine, 0)
        drafter.whole = prompt + answer
        drafted, drafted_logprobs = serve(engine, 1)

    load = engine.scheduler.load
    assert load.num_hit_tokens == 16 and 0 < load.num_accepted_tokens < load.num_draft_tokens
    expected = transformers_logprobs(model, prompt + answer)[len(prompt) - 1 : -1][range(5), answer].tolist()
    assert drafted == answer and logprobs == pytest.approx(expected, abs=0.02)
    assert drafted_logprobs == pytest.approx(expected, abs=0.02)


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
