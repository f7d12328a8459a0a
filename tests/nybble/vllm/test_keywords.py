import pytest
import torch

import nybble
from nybble import NybbleError


def test_a_call_for_vllm_works_and_its_seed_repeats_the_run(tiny, monkeypatch):
    notes = []
    monkeypatch.setattr("nybble.vllm.keywords.log.info", lambda _, note: notes.append(note))

    def answers(seed):
        keywords = {"trust_remote_code": True, "quantization": None, "enable_lora": False, "enforce_eager": True}
        keywords |= {"dtype": torch.float16, "max_model_len": -1, "override_generation_config": {"max_new_tokens": 8}}
        with nybble.LLM(model=tiny, seed=seed, progress=False, **keywords) as llm:
            return [each.token_ids for each in llm.generate(["a", "a"], max_tokens=50, ignore_eos=True)]

    first = answers(1)
    assert notes[0] == "trust_remote_code changes nothing: a model's own code is never run."
    assert first[0] != first[1] and len(first[0]) == 8
    assert answers(1) == first != answers(2)


def test_all_wrong_keywords_are_named_in_one_error(tiny):
    keywords = {"enable_sleep_mode": True, "max_loras": 0, "kv_cache_dtype": "fp8", "quantization": "awq"}
    with pytest.raises(NybbleError, match="^5 options") as raised:
        nybble.LLM(tiny, trust_remote_code="no", **keywords)
    assert all(f"\n- {name} " in str(raised.value) for name in [*keywords, "trust_remote_code"])
    assert "--" not in str(raised.value)
