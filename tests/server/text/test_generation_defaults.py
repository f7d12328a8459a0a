import json
import os

import pytest

from nybble_model.errors import NybbleError
from nybble_server.config import GenerationConfig
from nybble_server.text.generation_defaults import SeedSource, read_chosen_defaults, read_defaults
from tests.server.api.scripted import scripted


@pytest.mark.parametrize(
    ("settings", "sampling", "max_tokens", "limit"),
    [
        ({}, {"temperature": 0.0, "top_k": 20}, 100, None),
        ({"generation_config": "vllm"}, {}, None, None),
        ({"generation_config": "other"}, {"top_p": 0.5}, 7, 7),
        ({"override_generation_config": {"temperature": 0.3}}, {"temperature": 0.3, "top_k": 20}, 100, None),
        ({"generation_config": "vllm", "override_generation_config": {"max_new_tokens": 9}}, {}, 9, 9),
    ],
)
def test_the_settings_choose_the_defaults_and_keep_the_models_end_of_sequence(
    tmp_path, monkeypatch, settings, sampling, max_tokens, limit
):
    monkeypatch.chdir(tmp_path)
    own = {"do_sample": False, "top_k": 20, "max_new_tokens": 100, "eos_token_id": [1, 2]}
    (tmp_path / "generation_config.json").write_text(json.dumps(own))
    (tmp_path / "other").mkdir()
    (tmp_path / "other/generation_config.json").write_text('{"top_p": 0.5, "max_new_tokens": 7, "eos_token_id": 3}')
    defaults = read_defaults(tmp_path, GenerationConfig(**settings))
    assert (defaults.sampling, defaults.max_tokens, defaults.max_tokens_limit) == (sampling, max_tokens, limit)
    assert defaults.eos_ids == ([1, 2, 3] if settings.get("generation_config") == "other" else [1, 2])


@pytest.mark.parametrize(
    ("fields", "words"), [({"num_beams": 4}, "cannot apply .*: num_beams"), ({"eos_token_id": "</s>"}, "bad setting")]
)
def test_a_chosen_file_that_cannot_be_applied_is_refused(tmp_path, fields, words):
    (tmp_path / "generation_config.json").write_text(json.dumps(fields))
    with pytest.raises(NybbleError, match=words):
        read_chosen_defaults(GenerationConfig(generation_config=str(tmp_path)))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_seed_that_a_forked_process_drew_is_not_drawn_again():
    source, twin = SeedSource(1), SeedSource(1)
    child = os.fork()
    if child == 0:
        source.draw()
        os._exit(0)
    os.waitpid(child, 0)
    assert twin.draw() != source.draw() == twin.draw()


def test_a_request_overrules_the_servers_defaults(tmp_path):
    config = GenerationConfig(
        override_generation_config={"temperature": 0.25}, default_chat_template_kwargs={"enable_thinking": False}
    )
    ask = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    with scripted(tmp_path, "qwen3", generation=config) as model:
        model.openai.chat.completions.create(**ask)
        assert model.request.params.temperature == 0.25 and "</think>" in model.prompt
        thinking = {"chat_template_kwargs": {"enable_thinking": True}}
        model.openai.chat.completions.create(**ask, temperature=1, extra_body=thinking)
        assert model.request.params.temperature == 1 and "</think>" not in model.prompt
