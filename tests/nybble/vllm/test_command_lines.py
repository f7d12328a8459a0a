"""Command lines in the forms of vLLM's documentation, its recipes and model cards, given to `nybble serve`."""

import json
import os
import shlex
from dataclasses import fields, is_dataclass
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from nybble.cli import app
from nybble.cli.serve_options import SETTINGS
from nybble.vllm.table import ENGINE_RULES, SERVER_RULES
from nybble_model.errors import NybbleError
from nybble_model.spellings import parse_count

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


def flatten(config):
    values = {}
    for field in fields(config):
        value = getattr(config, field.name)
        values |= flatten(value) if is_dataclass(value) else {field.name: value}
    return values


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Gives what the server would start with: every setting, the model and the notes in the log."""
    started = {}

    def run_server(locate, engine, http, locate_draft):
        started.update(flatten(engine) | flatten(http) | flatten(locate.args[1]))
        started.update(model=locate.args[0], names=http.served_model_names, max_draft_tokens=engine.max_draft_tokens)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nybble.cli.serve.run_server", run_server)
    monkeypatch.setattr("nybble.cli.serve.configure_http_logging", lambda config: None)
    monkeypatch.setattr("nybble.cli.serve.log.info", lambda _, note: started["notes"].append(note))

    def run(line, **environment):
        started["notes"] = []
        result = CliRunner().invoke(app, ["serve", *shlex.split(line)], env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return dict(started)

    return run


def refusal(serve, line, **environment):
    with pytest.raises(NybbleError) as raised:
        serve(line, **environment)
    return str(raised.value)


@pytest.mark.parametrize(
    ("line", "expected", "num_notes"),
    [
        (
            "NousResearch/Meta-Llama-3-8B-Instruct --dtype auto --api-key token-abc123",
            {"api_key": ("token-abc123",)},
            0,
        ),
        (
            "Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1",
            {"reasoning_parser": "deepseek_r1"},
            1,
        ),
        (
            "Qwen/Qwen2.5-7B-Instruct --enable-auto-tool-choice --tool-call-parser hermes",
            {"tool_call_parser": "hermes"},
            1,
        ),
        (
            f"Qwen/Qwen3-8B --rope-scaling '{json.dumps(YARN)}' --max-model-len 131072",
            {"hf_overrides": {"rope_scaling": YARN}, "max_model_len": 131072},
            0,
        ),
        (
            "Qwen/Qwen3-32B --trust-remote-code -tp 4 --disable-log-requests --swap-space 16 "
            "--distributed-executor-backend mp --max-num-batched-tokens 32768 --no-enable-prefix-caching",
            {"tensor_parallel_size": 4, "enable_log_requests": False, "enable_prefix_caching": False},
            3,
        ),
        (
            "Qwen/Qwen3-4B --seed 42 --disable-log-requests --gpu-memory-utilization 0.98 --max-num-seqs 128",
            {"seed": 42, "gpu_memory_utilization": 0.98, "max_num_seqs": 128},
            0,
        ),
        (
            "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
            {"enforce_eager": True},
            0,
        ),
        (
            "--host 0.0.0.0 --model mistralai/Mistral-7B-Instruct-v0.3 --trust-remote-code --enable-chunked-prefill "
            "--max_num_batched_tokens 1024",
            {"model": "mistralai/Mistral-7B-Instruct-v0.3", "max_num_batched_tokens": 1024, "host": "0.0.0.0"},
            2,
        ),
        ("Qwen/Qwen2.5-1.5B-Instruct --generation-config vllm", {"generation_config": "vllm"}, 0),
        (
            """Qwen/Qwen3-8B --reasoning-parser qwen3 --default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
            0,
        ),
        (
            """m --speculative-config '{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}'""",
            {"method": "ngram", "max_draft_tokens": 5},
            0,
        ),
        (
            """m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {"method": "mtp", "max_draft_tokens": 2},
            0,
        ),
        (
            """m --speculative_config '{"model": "a/b", "draft_tensor_parallel_size": 1}'""",
            {"method": "draft_model", "max_draft_tokens": 7},
            0,
        ),
        ("""google/gemma-3-1b-it --limit-mm-per-prompt '{"image": 0, "audio": 0}' -dp 1""", {}, 2),
        ("Qwen/Qwen3-Embedding-0.6B --task embed", {"runner": "pooling"}, 0),
        (
            """m --runner pooling --convert embed --pooler-config '{"pooling_type": "MEAN", "normalize": false}'""",
            {"runner": "pooling", "convert": "embed", "mode": "mean", "normalize": False},
            0,
        ),
        ("""m --override-pooler-config '{"seq_pooling_type": "LAST"}'""", {"mode": "lasttoken"}, 0),
        ("m --dtype half --max-model-len 32k", {"dtype": "float16", "max_model_len": 32000}, 0),
        ("m --dtype=float --max_model_len=32K", {"dtype": "float32", "max_model_len": 32768}, 0),
        ("m --max-model-len -1 --kv-cache-memory-bytes 4G", {"max_model_len": None, "kv_cache_memory_bytes": 2**32}, 0),
        ("m --max-model-len auto --max-num-batched-tokens 8.2k", {"max_num_batched_tokens": 8200}, 0),
        ("m --tensor-parallel 2 -pp=2", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, 0),
        ("--model=a_b --served-model-name x_y z --port 1", {"model": "a_b", "names": ("x_y", "z"), "port": 1}, 0),
        ("m --served-model-name=chart --served-model-name mine", {"names": ("mine",)}, 0),
        ("--served-model-name x m", {"model": "m", "names": ("x",)}, 0),
        ("--api-key k m --port 1", {"model": "m", "api_key": ("k",)}, 0),
        ("m --api-key a b --api-key -c", {"api_key": ("a", "b", "-c")}, 0),
        ("m --enforce-eager --no-enforce-eager --no-trust-remote-code", {"enforce_eager": False}, 0),
        ("m --no-enable-flashinfer-autotune --no-async-scheduling", {}, 2),
        (
            "m --hf_overrides.rope_scaling.rope_type yarn --hf-overrides.rope_scaling.factor=4 --rope-theta 1e6",
            {"hf_overrides": {"rope_scaling": {"rope_type": "yarn", "factor": 4}, "rope_theta": 1e6}},
            0,
        ),
        ("m --override-generation-config.temperature 0.5", {"override_generation_config": {"temperature": 0.5}}, 0),
        ("m --uvicorn-log-level trace --log-level WARNING", {"uvicorn_log_level": "debug", "log_level": "warning"}, 0),
        ("m --timeout-keep-alive 620 --root-path llm/", {"keep_alive_timeout_s": 620, "root_path": "/llm"}, 0),
        (
            """m --allowed-origins '["https://a.example"]' --allowed-methods '["*"]' --allow-credentials""",
            {"allowed_methods": {"*"}, "allow_credentials": True},
            0,
        ),
    ],
)
def test_a_command_line_for_vllm_gives_the_same_settings(serve, line, expected, num_notes):
    started = serve(line)
    assert {name: started[name] for name in expected} == expected
    assert len(started["notes"]) == num_notes


def test_all_that_cannot_be_honoured_is_refused_in_one_message(serve):
    message = refusal(
        serve,
        "m --fully-sharded-loras --lora-modules a=b c --kv-cache-dtype fp8 --data-parallel-size 8 -ep -O3 --port x "
        "--tokenizer_mode mistral --tool-call-parser pythonic --hf-token hf_secret --no-enable-chunked-prefill "
        """--speculative-config '{"method": "eagle3"}' --chat-template absent.jinja --prot 1 --seed""",
    )
    expected = [
        "--fully-sharded-loras is not supported",
        "--lora-modules cannot hold 'c'",
        "--kv-cache-dtype cannot be 'fp8'. Use int8",
        "--data-parallel-size 8 is not supported",
        "--enable-expert-parallel is not supported",
        "--optimization-level is not supported",
        "--port cannot be 'x'",
        "--tokenizer-mode mistral is not supported",
        "--tool-call-parser cannot be 'pythonic'",
        "--hf-token is not supported. Set HF_TOKEN",
        "--no-enable-chunked-prefill is not supported",
        "method 'eagle3' is not supported",
        "Cannot read absent.jinja",
        "No such option: --prot. Did you mean --port?",
        "--seed is empty",
    ]
    assert message.startswith(f"{len(expected)} options cannot be used") and "hf_secret" not in message
    assert [words for words in expected if words not in message] == []


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "MODEL is missing"),
        ("a --model b", "one model"),
        ("m --enforce-eager true", "give a switch no value"),
        ("m --api-key --port 1", "--api-key is empty"),
        ("m --api-key a ''", "--api-key is empty"),
        ("m --max-model-len 1.5K", "powers of 1024"),
        ("m --max-model-len -2", "1 or more"),
        ("m --port.number 1", "--port cannot be"),
        ("m --max-num-active-seqs 4", "lists the flags"),
        ("m --root-path https://example.com/llm", "only the path"),
        ("m --root-path /a/../b", "only the path"),
        ("m --allow-credentials", "Name the pages in --allowed-origins"),
        ("m --allow-credentials --allowed-origins '*'", "any web page"),
        ("m --allowed-origins '*' --allowed-headers 'a b'", "cannot hold 'a b'"),
        ("m --ssl-keyfile key.pem", "Add --ssl-certfile"),
        ("m --api-key '$(API_KEY)'", "nothing has filled in"),
        ("m --api-key a '${API_KEY}'", "nothing has filled in"),
        ("m '--max-model-len 4096'", "Write --max-model-len=VALUE"),
        ("--api-key a 0123456789abcdef", "may be a key or MODEL"),
        ("m --api-key a --prot 1", "Did you mean --port?"),
        ("m --chat-template '{{ messages }}'", "takes a file"),
        ("m --config ~nobody-here/a", "Cannot read"),
        ("m --ssl-certfile ~nobody-here/a", "Cannot read"),
        ("m --generation-config ~nobody-here/a", "Use auto, vllm, or a folder"),
        ("m --override-generation-config.max_new_tokens 0", "1 or more"),
        ("m -sc.method eagle -sc.model ngram", "method 'eagle' is not supported"),
        ("m --task score", "--task score is not supported"),
        ("m --convert classify", "--convert cannot be 'classify'"),
        ("m --runner generate --convert embed", "contradicts"),
        ("m --pooler-config.pooling_type ALL", "pooling_type cannot be 'ALL'"),
        ("m --pooler-config.enable_chunked_processing true", "'enable_chunked_processing' is not supported"),
        ("m --generation-config absent", "Use auto, vllm, or a folder"),
        ("m --override-generation-config.temprature 1", "cannot set 'temprature'"),
        ("m --override-generation-config.top_p 2", "bad setting: top_p"),
    ],
)
def test_a_mistake_is_named(serve, line, words):
    message = refusal(serve, line)
    assert words in message and "\n" not in message


@pytest.mark.parametrize(
    "line",
    ["m --api-key=a Secret1", "m --api-key a -Secret1", "m --api-key --Secret1", "m '--api-key Secret1'", "--config a"],
)
def test_no_error_quotes_a_misplaced_key(serve, line):
    Path("a").write_text("model: m\napi-key=Secret1: ''")
    assert "Secret1" not in refusal(serve, line)


def test_a_key_that_was_meant_and_is_missing_does_not_open_the_server(serve):
    Path("a").write_text("api-key-file: null")
    assert "--api-key-file is empty" in refusal(serve, "m --config a")
    assert "open to anyone" in refusal(serve, "m", NYBBLE_API_KEYS="a,b")


def test_a_file_may_lie_under_a_tilde_that_no_shell_expanded(serve, tmp_path):
    Path("a").write_text("key")
    started = serve("m --api-key-file=~/a --chat-template=~/a", HOME=str(tmp_path))
    assert started["api_key_file"] == started["chat_template"] == tmp_path / "a"


def test_ngram_may_be_named_as_both_method_and_model(serve):
    started = serve("m -sc.method ngram -sc.model ngram -sc.num_speculative_tokens 3")
    assert started["max_draft_tokens"] == 3


def test_quantization_must_match_the_checkpoint(serve, tiny, tiny_copy):
    config = json.loads((tiny / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tiny_copy / "config.json").write_text(json.dumps(config))
    (note,) = serve(f"{tiny_copy} -q awq_marlin")["notes"]
    assert "changes nothing: the checkpoint is in the awq format" in note
    assert "which is in the awq format" in refusal(serve, f"{tiny_copy} --quantization gptq")
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny_copy)}))
    assert serve("adapter -q awq")["notes"][0].endswith("the checkpoint is in the awq format.")
    assert "Use --bits 4" in refusal(serve, f"{tiny} --load-format bitsandbytes")
    message = refusal(serve, f"{tiny} --quantization fp8 --enable-sleep-mode")
    assert "Use --bits 8" in message and "--enable-sleep-mode" in message


CONFIG = """\
# A comment
model: org/model
host: "0.0.0.0"
port: 6379
uvicorn-log-level: "info"
max_model_len: 32k
revision: 0123456
kv-cache-dtype: fp8
tokenizer: null
served-model-name: [a, 7]
allowed-origins:
  - https://a.example
no-enable-prefix-caching: true
enable-lora: false
enforce-eager: yes
hf-overrides:
  rope_theta: 5.0
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_the_config_file_and_that_over_the_environment(serve, encoding):
    Path("config.yaml").write_text(CONFIG, encoding, newline="\r\n")
    started = serve("--port 1 --config config.yaml --kv-cache-dtype int8", NYBBLE_HOST="::", NYBBLE_SEED="3")
    expected = {
        "model": "org/model",
        "host": "0.0.0.0",
        "port": 1,
        "seed": 3,
        "max_model_len": 32000,
        "revision": "0123456",
        "kv_cache_dtype": "int8",
        "tokenizer": None,
        "names": ("a", "7"),
        "allowed_origins": {"https://a.example"},
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "hf_overrides": {"rope_theta": 5.0},
    }
    assert {name: started[name] for name in expected} == expected
    started = serve("mine --kv-cache-dtype auto --no-enforce-eager", NYBBLE_CONFIG="config.yaml")
    assert (started["model"], started["port"], started["enforce_eager"]) == ("mine", 6379, False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "does not hold flags"),
        ("port 1", "does not hold flags"),
        ("port: 1\n\tapi-key: secret", "on line 2"),
        ("max-model-len: 1k\nmax_model_len: 2k", "Line 2 of c.yaml sets max_model_len again"),
        ("api-key:", "--api-key is empty"),
        ("api-key: null", "--api-key is empty"),
        ("api-key: []", "--api-key is empty"),
        ("api-key: {secret: 1}", "--api-key"),
        ("port: [1, 2]", "--port cannot be"),
        ("verify: maybe", "Use true or false"),
        ("config: c.yaml", "cannot hold --config"),
        ("hf-overrides: !!python/object {a: 1}", "not valid YAML"),
        ("api-key: *secret", "undefined alias, on line 1"),
        ("hf-overrides: &a {b: *a}", "not valid JSON"),
    ],
)
def test_a_fault_in_the_config_file_is_named(serve, text, words):
    Path("c.yaml").write_text(text)
    message = refusal(serve, "m --config c.yaml")
    assert words in message and "secret" not in message


def test_variables(serve):
    started = serve("m", NYBBLE_API_KEY="one key", NYBBLE_SERVED_MODEL_NAME="my model", NYBBLE_DTYPE="half")
    assert (started["api_key"], started["names"], started["dtype"]) == (("one key",), ("my model",), "float16")
    assert serve("m", VLLM_HTTP_TIMEOUT_KEEP_ALIVE="620")["keep_alive_timeout_s"] == 620
    assert serve("m", VLLM_LOGGING_LEVEL="DEBUG", NYBBLE_LOG_LEVEL="error")["log_level"] == "error"
    assert serve("m --max-model-len -1", NYBBLE_MAX_MODEL_LEN="5")["max_model_len"] is None
    assert "NYBBLE_API_KEY" not in os.environ


@given(st.integers(0, 10**6), st.sampled_from("kmgt"))
def test_a_suffix_is_exact(thousandths, suffix):
    power = "kmgt".index(suffix) + 1
    assert parse_count("", f"{thousandths / 1000:.3f}{suffix}") == thousandths * 1000 ** (power - 1)
    assert parse_count("", f"{thousandths}{suffix.upper()}") == thousandths * 1024**power


def test_the_manual_lists_every_flag():
    docs = Path(__file__).parents[3] / "docs"
    own, vllms = (docs / "serve.md").read_text(), (docs / "vllm.md").read_text()
    flags = [setting.flag for setting in SETTINGS]
    assert [flag for flag in flags if flag not in own and flag.replace("--", "--no-") not in own] == []
    assert [flag for flag in ENGINE_RULES | SERVER_RULES if flag not in vllms] == []
    assert not set(flags) & {*ENGINE_RULES, *SERVER_RULES}
