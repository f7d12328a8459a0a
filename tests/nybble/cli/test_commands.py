import json
import os
import re
import socket
import subprocess

import pytest

from nybble import LLM, NybbleError
from tests.models import edit_json
from tests.processes import COMMAND, run_cli, wait_for


def assert_one_message(result, pattern):
    assert result.returncode != 0 and "Traceback" not in result.stderr
    (line,) = (line for line in result.stderr.splitlines() if line.startswith("Error"))
    assert re.search(pattern, line), line


def test_quantize_inspect_and_export(tiny, tmp_path):
    result = run_cli("quantize", tiny, "-o", tmp_path / "q", "--bits", 3, "--group-size", 32, "--samples", 4)
    assert re.search(r"\[2/4, 0:\d\d:\d\d left\] layer 0 error: q_proj \d+\.\d%.* down_proj \d", result.stderr)
    assert "14 x 3-bit in groups of 32" in result.stdout and "KL divergence" in result.stdout

    summary = json.loads(run_cli("inspect", tmp_path / "q", "--json").stdout)
    assert summary["recipe"]["method"] == "auto" and summary["recipe"]["calibration"]["num_tokens"] == 4 * 256
    stored_bytes = sum(path.stat().st_size for path in (tmp_path / "q").glob("*.safetensors"))
    assert summary["bits_per_weight"] * summary["num_parameters"] / 8 == pytest.approx(stored_bytes, rel=0.07)

    figures = json.loads(run_cli("eval", tmp_path / "q", "--windows", 1, "--json").stdout)
    assert figures["num_tokens"] == 255 and figures["kl"] == pytest.approx(summary["evidence"]["kl"], rel=0.5)

    assert run_cli("export", tmp_path / "q", "--format", "dense", "-o", tmp_path / "d").returncode == 0
    assert re.search(r"Format +dense\nWeights .* 32.00 bits", run_cli("inspect", tmp_path / "d").stdout)


def test_chat_keeps_the_conversation_until_it_is_cleared(tiny):
    result = run_cli("chat", tiny, "--temperature", 0, "--max-tokens", 6, input="a\nb\n/clear\nb\n/exit\nc\n")
    llm, options = LLM(tiny), {"temperature": 0, "max_tokens": 6}
    first = llm.chat("a", **options).text
    turns = [{"role": role, "content": text} for role, text in [("user", "a"), ("assistant", first), ("user", "b")]]
    answers = [first, llm.chat(turns, **options).text, llm.chat("b", **options).text]
    assert [*filter(str.isprintable, result.stdout)] == [*filter(str.isprintable, "".join(answers))]


def test_chat_refuses_a_temperature_before_it_looks_for_the_model(tmp_path):
    assert_one_message(run_cli("chat", tmp_path / "absent", "--temperature", 3), "temperature cannot be 3.*0 to 2")


def test_quantizing_at_load_is_cached_until_the_source_changes(tiny_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))

    def cached(bits=4):
        LLM(tiny_copy, bits=bits)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("cache/*/nybble.json")}

    assert len(first := cached()) == 1 and cached(4.0) == first
    edit_json(tiny_copy / "config.json", rms_norm_eps=1e-4)
    assert len(cached()) == 2


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        (["--gpu-memory-utilization", 1e-9], "does not fit.*fewer bits"),
        (["--max-model-len", 9999], "Use 256 or less"),
        (["--max-num-seqs", 0], "--max-num-seqs cannot be 0"),
        (["--bits", 9], "--bits cannot be '9'"),
        (["--prot", 1], "No such option.*--prot.*--port"),
        (["--chat-template", "absent.jinja"], "Cannot read absent.jinja"),
    ],
)
def test_serve_ends_in_one_message(tiny, flags, pattern):
    assert_one_message(run_cli("serve", tiny, "--port", 0, *flags), pattern)


def test_a_busy_port_a_missing_model_and_a_truncated_shard_end_in_one_message(tiny_copy, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert_one_message(run_cli("serve", tiny_copy, "--port", busy.getsockname()[1]), "in use.*another --port")
    assert_one_message(run_cli("serve", tmp_path / "absent", "--port", 0), "no folder")
    os.truncate(tiny_copy / "model.safetensors", 50_000)
    assert_one_message(run_cli("serve", tiny_copy, "--port", 0), "truncated")
    assert_one_message(run_cli("quantize", tiny_copy, "-o", tmp_path / "q"), "truncated")
    assert list(tmp_path.iterdir()) == [tiny_copy]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "cpu", "device": "cuda"}, "cannot run on"),
        ({"backend": "triton", "device": "cpu"}, "needs a GPU|need Triton"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused_and_not_replaced(tiny, settings, message):
    with pytest.raises(NybbleError, match=message):
        LLM(tiny, **settings)


def test_a_stopped_quantizer_leaves_no_checkpoint_and_the_same_command_resumes_to_the_same_bytes(tiny, tmp_path):
    arguments = ["quantize", str(tiny), "-o", str(tmp_path / "q"), "--samples", "200"]
    for number, stop in enumerate(("terminate", "kill"), 1):
        process = subprocess.Popen([*COMMAND, *arguments])
        wait_for(lambda n=number: len(list(tmp_path.glob("*/*.safetensors"))) > n)
        getattr(process, stop)()
        assert process.wait(60) != 0 and not (tmp_path / "q").exists()
    assert "Resuming after step" in run_cli(*arguments).stderr and list(tmp_path.iterdir()) == [tmp_path / "q"]
    assert run_cli("quantize", tiny, "-o", tmp_path / "whole", "--samples", 200).returncode == 0
    for shard in (tmp_path / "whole").glob("*.safetensors"):
        assert shard.read_bytes() == (tmp_path / "q" / shard.name).read_bytes()
