"""LoRA adapters over HTTP, on a real server."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import openapi_spec_validator
import pytest
from typer.testing import CliRunner

from nybble.cli import app
from tests.adapters import chosen, peft_logprobs, save_adapter
from tests.models import edit_json, random_ids
from tests.processes import request, serving, wait_for
from tests.server.api.scripted import scripted

IDS = random_ids(40)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def root(long, tmp_path_factory):
    """The operator's folder. Another adapter lies beside it."""
    root = tmp_path_factory.mktemp("adapters") / "root"
    for seed, folder in enumerate([root / "one", root / "two", root.with_name("root-outside")]):
        save_adapter(long, folder, seed=seed)
    return root


@pytest.fixture(scope="module")
def server(long, root):
    two = json.dumps({"name": "org/two", "path": str(root / "two"), "base_model_name": "org/base"})
    flags = ["--enable-lora", "--lora-modules", f"one={root / 'one'}", two, "--runtime-lora-dir", root]
    flags += ["--max-cpu-loras=3", "--max-num-seqs=4"]
    with serving(long, *flags, "--served-model-name=base", "--dtype=float32", "--threads=1") as up:
        yield up


def post(server, action, **fields):
    status, body = server.request(f"/v1/{action}_lora_adapter", json.dumps(fields).encode())
    return status, body.decode()


def complete(server, model):
    reply = server.client.completions.create(model=model, prompt=IDS, max_tokens=2, temperature=0, logprobs=0)
    assert reply.model == model
    return reply.choices[0].logprobs.token_logprobs, reply.usage.prompt_tokens_details.cached_tokens


def test_models_lists_the_adapters(server, root):
    cards = list(server.client.models.list())
    assert [(card.id, card.parent) for card in cards] == [("base", None), ("one", "base"), ("org/two", "org/base")]
    assert cards[1].root == str(root / "one") and len({card.fingerprint for card in cards}) == 3
    assert server.client.models.retrieve("org/two") == cards[2]
    with pytest.raises(openai.NotFoundError, match="or an adapter in /v1/models"):
        complete(server, "three")
    assert server.metric("nybble_memory_bytes", use="adapters") > 0
    openapi_spec_validator.validate(json.loads(server.request("/openapi.json")[1]))


def test_every_protocol_uses_the_adapter(server, long, root):
    options = {"max_tokens": 0, "echo": True, "logprobs": 0}
    reply = server.client.completions.create(model="one", prompt=IDS, **options)
    expected = chosen(peft_logprobs(long, root / "one", IDS), IDS).tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)

    def answers(model):
        options = {"model": model, "extra_body": {"temperature": 0}}
        chat = server.client.chat.completions.create(messages=HELLO, max_tokens=8, **options)
        response = server.client.responses.create(input=HELLO, max_output_tokens=8, **options)
        client = anthropic.Anthropic(base_url=server.url, api_key="unused")
        message = client.messages.create(messages=HELLO, max_tokens=8, **options)
        assert {chat.model, response.model, message.model} == {model}
        return {chat.choices[0].message.content, response.output_text, message.content[0].text}

    texts = [answers(model) for model in ("base", "one", "org/two")]
    assert list(map(len, texts)) == [1, 1, 1] and len(set.union(*texts)) == 3


def test_the_gauge_names_the_adapters_that_run_and_wait(server):
    def gauge():
        text = server.request("/metrics")[1].decode()
        pattern = r'^vllm:lora_requests_info\{max_lora="1",running_lora_adapters="(.*)",waiting_lora_adapters="(.*)"\}'
        return re.findall(pattern, text, re.MULTILINE)

    def open_stream(model):
        options = {"max_tokens": 50_000, "stream": True, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(model=model, prompt="a", **options)

    with ThreadPoolExecutor(1) as pool:
        with open_stream("one"):
            waiting = pool.submit(open_stream, "org/two")
            wait_for(lambda: gauge() == [("one", "org/two")])
            complete(server, "base")
        with waiting.result():
            wait_for(lambda: gauge() == [("org/two", "")])
    wait_for(lambda: gauge() == [("", "")])
    assert server.metric("vllm:lora_requests_info") > 1e9


def test_a_replaced_adapter_shares_no_cached_prefix_with_the_old_one(server, long, root):
    folder = save_adapter(long, root / "changing", seed=10)
    assert post(server, "load", lora_name="x", lora_path="changing") == (
        200,
        "Success: LoRA adapter 'x' added successfully.",
    )
    assert [complete(server, "x")[1] for _ in range(2)] == [0, 32]
    assert "--max-cpu-loras" in post(server, "load", lora_name="y", lora_path="one")[1]
    assert "already loaded" in post(server, "load", lora_name="x", lora_path="one")[1]
    for seed, is_in_place in ((11, True), (12, False)):
        save_adapter(long, folder, seed=seed)
        if not is_in_place:
            assert post(server, "unload", lora_name="x")[0] == 200
        assert post(server, "load", lora_name="x", lora_path=str(folder), load_inplace=is_in_place)[0] == 200
        logprobs, num_cached = complete(server, "x")
        assert num_cached == 0 and abs(logprobs[0] - peft_logprobs(long, folder, IDS)[-1].max()) < 1e-3

    edit_json(folder / "adapter_config.json", use_dora=True)
    status, text = post(server, "load", lora_name="x", lora_path="changing", load_inplace=True)
    assert status == 400 and "use_dora" in text and complete(server, "x") == (logprobs, 32)
    assert [post(server, "unload", lora_name="x")[0] for _ in range(2)] == [200, 404]


def test_nothing_outside_the_folder_is_read(server, root):
    outside = root.with_name("root-outside")
    (root / "link").symlink_to(outside)
    (root / "alias").symlink_to("one")
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        shutil.copytree(root / "one", root / f"linked-{name}").joinpath(name).unlink()
        (root / f"linked-{name}" / name).symlink_to(outside / name)
    ways_out = [str(outside), "../root-outside", "one/../../root-outside", "../absent", "link", "a\0b"]
    for path in [*ways_out, "linked-adapter_config.json", "linked-adapter_model.safetensors"]:
        status, text = post(server, "load", lora_name="x", lora_path=path)
        assert status == 400 and "leads outside the folder" in text, path

    shutil.copytree(root / "one", root / "pipe").joinpath("adapter_config.json").unlink()
    os.mkfifo(root / "pipe" / "adapter_config.json")
    assert "is not a file" in post(server, "load", lora_name="x", lora_path="pipe")[1]
    assert post(server, "load", lora_name="x", lora_path="org/not-a-hub-id")[0] == 404
    for fields in ({"lora_name": "base"}, {"lora_name": "a,b"}, {"lora_name": 5}, {"lora_path": ""}):
        assert post(server, "load", **{"lora_name": "x", "lora_path": "one"} | fields)[0] == 400
    assert post(server, "load", lora_name="x", lora_path="two/../alias")[0] == 200
    assert post(server, "unload", lora_name="x")[0] == 200


def test_loading_is_off_by_default(tmp_path):
    with scripted(tmp_path, "qwen3") as model:
        status, body = request(f"{model.url}/v1/load_lora_adapter", b'{"lora_name": "a", "lora_path": "b"}')
    assert status == 404 and b"--runtime-lora-dir" in body


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--enable-lora", "VLLM_ALLOW_RUNTIME_LORA_UPDATING is set.*--runtime-lora-dir"),
        ("--runtime-lora-dir .", "applies only with --enable-lora"),
        ("--enable-lora --runtime-lora-dir absent", "which is no folder"),
        ("--enable-lora --lora-modules ./absent=b", "the model's own name"),
    ],
)
def test_flags_that_cannot_work_together_are_refused(flags, message):
    result = CliRunner().invoke(
        app, ["serve", "./absent", *flags.split()], env={"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
    )
    assert re.search(message, str(result.exception))
