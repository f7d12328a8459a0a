import csv
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import nybble
from nybble import NybbleError
from nybble.cli import app
from nybble.comparison.measurements import Speed, measure_speed
from nybble.comparison.row_process import RowProcess
from nybble_model.errors import check_positive
from nybble_quantize.quality.predictors import ExactPredictor
from tests.models import edit_json, held_out_prose, random_ids, save_model

IDS = random_ids(96)
SMALL = {"text": IDS, "seq_len": 32, "threads": 1, "progress": False}


def compare(model, output, **settings):
    return nybble.compare(model, output, **SMALL | settings)


@pytest.fixture
def work(monkeypatch):
    """The names of the slow steps that were done. To save seconds, rows are made in this process, and not timed."""
    done = []
    run_layers = ExactPredictor._run_layers

    def call(self, function, *arguments):
        done.append(function.__name__)
        return Speed(50.0) if function is measure_speed else function(*arguments)

    def counted(self, windows):
        done.append(f"layers of {self._weights.format}")
        return run_layers(self, windows)

    monkeypatch.setattr(RowProcess, "call", call)
    monkeypatch.setattr(ExactPredictor, "_run_layers", counted)
    return done


@pytest.fixture
def no_plot(monkeypatch):
    monkeypatch.setattr("nybble.comparison.table.Comparison.plot", lambda self, path: None)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model that is quick to quantize many times, with sizes that GPTQ's format can hold."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 32}
    return save_model(tmp_path_factory.mktemp("small"), dtype=torch.float16, **sizes)


@pytest.fixture
def small_copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "small")


@pytest.fixture(scope="module")
def own(small, tmp_path_factory):
    return nybble.quantize(
        small, tmp_path_factory.mktemp("own"), method="rtn", target="gptq", threads=1, progress=False
    )


@pytest.fixture(scope="module")
def foreign(own, tmp_path_factory):
    """A checkpoint in GPTQ's format, which records nothing of its source."""
    folder = nybble.export(own, tmp_path_factory.mktemp("foreign") / "their-gptq", format="gptq")
    (folder / "nybble_origin.json").unlink()
    return folder


def change_weight(folder, name, change):
    path = next(path for path in folder.glob("*.safetensors") if name in load_file(path))
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name] = change(tensors[name])
    save_file(tensors, path, {"format": "pt"})


def fine_tune(folder, name="model.layers.0.mlp.down_proj.weight"):
    change_weight(folder, name, lambda weight: weight * 1.1)


def test_rows_are_what_quantize_inspect_and_evaluate_give(small, own, foreign, tmp_path, work):
    texts = held_out_prose().split("\n\n")
    options = {"methods": "gptq, hqq", "bits": [3, 4], "checkpoints": [own, foreign], "samples": 4}
    table = compare(small, tmp_path / "out", calibration=iter(texts), **options)
    names = ["gptq-3bit", "gptq-4bit", "hqq-3bit", "hqq-4bit", own.name, "their-gptq"]
    assert [row["name"] for row in table] == names
    assert work.count("layers of dense") == 1
    assert {row["allocation"] for row in table[:4]} == {"uniform"}
    for row in table:
        figures = nybble.evaluate(row["checkpoint"], against=small, **SMALL)
        for key in ("kl", "kl_stderr", "top1", "perplexity", "original_perplexity", "num_tokens"):
            assert row[key] == figures[key], key
        summary = nybble.inspect(row["checkpoint"])
        assert row["bits_per_weight"] == summary["bits_per_weight"]
        assert row["size_bytes"] == summary["memory"]["weights_bytes"]
    assert [row["quantize_seconds"] is None for row in table] == [False] * 4 + [True] * 2

    same = {"samples": 4, "seq_len": 32, "allocation": "uniform", "threads": 1, "progress": False}
    alone = nybble.quantize(small, tmp_path / "alone", method="gptq", bits=3, calibration=texts, **same)
    assert nybble.inspect(alone)["checksums"] == nybble.inspect(table[0]["checkpoint"])["checksums"]

    assert json.loads((tmp_path / "out" / "comparison.json").read_text()) == table.to_dict()
    with (tmp_path / "out" / "comparison.csv").open(newline="") as file:
        assert [float(row["kl"]) for row in csv.DictReader(file)] == [row["kl"] for row in table]
    assert {"gptq", "hqq", "their-gptq"} <= set(ElementTree.parse(tmp_path / "out/comparison.svg").getroot().itertext())
    frame = pytest.importorskip("pandas").DataFrame(table)
    assert list(frame["name"]) == names and list(frame.columns) == list(table[0])


def test_a_row_is_reused_only_with_the_same_settings_text_and_weights(small_copy, tmp_path, work, no_plot):
    def redone(**changes):
        work.clear()
        options = {"methods": ["gptq"], "samples": 2, "calibration": [random_ids(64, seed=1)]}
        table = compare(small_copy, tmp_path / "out", **options | changes)
        return table, "measure_cost" in work, "layers of dense" in work

    first, *_ = redone()
    again, *_ = redone()
    assert again.rows == first.rows and not work
    assert redone(text=IDS[::-1])[1:] == (False, True)
    assert redone(as_served=True)[1:] == (False, True)
    assert redone(calibration=[random_ids(64, seed=2)])[1:] == (True, True)
    assert redone(group_size=32)[1:] == (True, True)

    shutil.rmtree(first[0]["checkpoint"])
    assert redone()[1:] == (True, False)  # the same bytes again, whose scores are known
    for record in (tmp_path / "out" / ".records").glob("scores-*.json"):
        record.write_text('{"kl": 0')
    assert redone()[0][0]["kl"] == first[0]["kl"]
    change_weight(Path(first[0]["checkpoint"]), "model.norm.weight", lambda weight: weight * 2)
    with pytest.raises(NybbleError, match="has changed since compare made it"):
        redone()
    fine_tune(small_copy)
    assert redone()[1:] == (True, True)


def test_an_interrupted_comparison_goes_on_from_its_last_row(small, tmp_path, work, no_plot, monkeypatch):
    call = RowProcess.call

    def interrupted(self, function, *arguments):
        if "measure_speed" in work:
            raise KeyboardInterrupt
        return call(self, function, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowProcess, "call", interrupted)
        compare(small, tmp_path, methods="rtn", bits="3,4")
    work.clear()
    assert len(compare(small, tmp_path, methods="rtn", bits="3,4")) == 2 and work.count("measure_cost") == 1


def test_all_rows_have_one_allocation_unless_told_otherwise(small, tmp_path, work, no_plot):
    def allocations(**settings):
        return [row["allocation"] for row in compare(small, tmp_path, methods=["gptq", "rtn"], samples=2, **settings)]

    assert allocations(bits=3.5) == ["weights", "weights"]
    assert allocations(bits=3.5, allocation="auto") == ["measured", "weights"]


def test_a_setting_reaches_the_rows_that_have_a_use_for_it(small, tmp_path, work, no_plot):
    table = compare(small, tmp_path, methods="auto,rtn", samples=0, hadamard_size=32)
    recipes = [nybble.inspect(row["checkpoint"])["recipe"] for row in table]
    assert [(recipe["hadamard_size"], recipe["calibration"]) for recipe in recipes] == [(32, None), (None, None)]


def test_a_loaded_model_and_named_variants_are_compared(small, tmp_path, work, no_plot):
    model = transformers.AutoModelForCausalLM.from_pretrained(small)
    with torch.no_grad():
        model.model.norm.weight *= 1.5
    options = {
        "tokenizer": transformers.AutoTokenizer.from_pretrained(small),
        "methods": {"rtn": {}, "fine": {"method": "rtn", "group_size": 32}},
        "text": [{"id": 1, "article": held_out_prose()[:300]}],
        "text_column": "article",
    }
    usual, fine = compare(model, tmp_path, **options)
    assert fine["name"] == "fine-4bit" and fine["size_bytes"] > usual["size_bytes"] and fine["kl"] < usual["kl"]
    work.clear()
    assert compare(model, tmp_path, **options).rows == [usual, fine] and not work


def test_every_pair_that_cannot_work_is_reported_before_any_is_made(small, tmp_path, work):
    with pytest.raises(NybbleError, match=r"hqq-3bit, hqq-4bit: .*fractional zero.*\n  higgs-3bit, higgs-4bit: "):
        compare("./absent", tmp_path / "out", methods="rtn,hqq,higgs", bits="3,4", target="gptq")
    with pytest.raises(NybbleError, match=r"rtn-5bit: The gptq format has no 5-bit.*\n  \./absent: "):
        compare(small, tmp_path / "out", methods="rtn", bits=[4, 5], target="gptq", checkpoints=["./absent"])
    assert not work and not (tmp_path / "out").exists()


def test_a_checkpoint_of_another_model_is_refused(small, own, foreign, tmp_path, work):
    def refusal(checkpoint, change):
        other = shutil.copytree(small, tmp_path / "other", dirs_exist_ok=True)
        change(other)
        with pytest.raises(NybbleError) as caught:
            compare(other, tmp_path / "out", methods="rtn", checkpoints=[checkpoint])
        return str(caught.value)

    def swap_tokens(folder):
        saved = json.loads((folder / "tokenizer.json").read_text())
        vocabulary = saved["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
        (folder / "tokenizer.json").write_text(json.dumps(saved))

    def shuffle(folder):
        change_weight(folder, "model.layers.0.mlp.up_proj.weight", lambda weight: weight.flip(1))

    assert "different tokenizer" in refusal(foreign, swap_tokens)
    assert "describes another model" in refusal(foreign, lambda at: edit_json(at / "config.json", rms_norm_eps=0.1))
    assert "embed_tokens differs" in refusal(foreign, lambda at: fine_tune(at, "model.embed_tokens.weight"))
    assert "up_proj is unrelated" in refusal(foreign, shuffle)
    assert "records a source with other weights" in refusal(own, fine_tune)
    assert "measure_cost" not in work


def test_a_checkpoint_of_the_same_model_in_other_files_joins(small, own, tmp_path, work):
    resaved = shutil.copytree(small, tmp_path / "resaved", ignore=shutil.ignore_patterns("*.safetensors"))
    transformers.AutoModelForCausalLM.from_pretrained(small).save_pretrained(resaved, max_shard_size="50KB")
    quantized, original = compare(resaved, tmp_path / "out", checkpoints=[own, small])
    assert quantized["kl"] > 0 and (original["kl"], original["top1"]) == (0, 1)


def rotate_as_quarot(source, output):
    """The same function, with the norms folded into the matrices and the residual stream rotated."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    rotation, _ = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0)))
    (layer,) = model.model.layers
    attention, mlp = layer.self_attn, layer.mlp
    for norm, readers in [
        (layer.input_layernorm, [attention.q_proj, attention.k_proj, attention.v_proj]),
        (layer.post_attention_layernorm, [mlp.gate_proj, mlp.up_proj]),
        (model.model.norm, [model.lm_head]),
    ]:
        for reader in readers:
            reader.weight.copy_(reader.weight * norm.weight @ rotation)
        norm.weight.fill_(1)
    for writer in (attention.o_proj, mlp.down_proj):
        writer.weight.copy_(rotation.T @ writer.weight)
    model.model.embed_tokens.weight.copy_(model.model.embed_tokens.weight @ rotation)
    model.bfloat16().save_pretrained(shutil.copytree(source, output))
    return output


def test_a_rotated_copy_joins_but_not_one_of_another_model(small, small_copy, tmp_path, work, no_plot):
    rotated = rotate_as_quarot(small, tmp_path / "rotated")
    packed = nybble.quantize(rotated, tmp_path / "packed", method="rtn", target="gptq", threads=1, progress=False)
    theirs = nybble.export(packed, tmp_path / "theirs", format="gptq")
    (theirs / "nybble_origin.json").unlink()
    exact, rounded = compare(small, tmp_path / "out", checkpoints=[rotated, theirs])
    assert exact["kl"] < 1e-3 < rounded["kl"] < 0.2

    change_weight(small_copy, "model.embed_tokens.weight", lambda weight: weight + 0.02 * weight.flip(0))
    with pytest.raises(NybbleError, match=r"theirs: .*embed_tokens differs"):
        compare(small_copy, tmp_path / "out", checkpoints=[theirs])
    change_weight(small_copy, "model.embed_tokens.weight", lambda weight: weight.flip(0))
    with pytest.raises(NybbleError, match=r"rotated: .*embed_tokens differs"):
        compare(small_copy, tmp_path / "out", checkpoints=[rotated])


def test_an_export_is_known_by_the_source_that_it_records(small, small_copy, own, tmp_path, work, no_plot):
    exported = nybble.export(nybble.export(own, tmp_path / "gptq", format="gptq"), tmp_path / "dense")
    assert "rtn at --bits 4" in (exported / "README.md").read_text()
    (row,) = compare(small, tmp_path / "out", checkpoints=[exported])
    assert (row["method"], row["bits"]) == ("rtn", 4) and nybble.evaluate(exported, **SMALL)["kl"] == row["kl"]
    fine_tune(small_copy)
    with pytest.raises(NybbleError, match="records a source with other weights"):
        compare(small_copy, tmp_path / "out", checkpoints=[exported])


def test_scoring_on_the_calibration_text_is_called_unfair(small, tmp_path, work, no_plot, caplog):
    compare(small, tmp_path, methods="gptq", calibration=[random_ids(96, seed=1)], samples=3)
    assert "in the calibration text too" not in caplog.text
    compare(small, tmp_path, methods="gptq", calibration=[IDS[:64]], samples=3)
    assert "67% of the scored text is in the calibration text too" in caplog.text


def test_small_losses_can_be_read_beside_the_original(small, tmp_path, work):
    table = compare(small, tmp_path, methods="rtn", bits=[8, 8.000000000000002], checkpoints=[small])
    assert len(table) == 2 and f"{table[0]['kl_stderr']:.6f}" in str(table)
    assert table.plot().axes[0].get_yscale() == "log" and "(no loss)" in (tmp_path / "comparison.svg").read_text()


def test_times_from_another_processor_are_not_reused(small, own, tmp_path, work, no_plot, monkeypatch):
    compare(small, tmp_path, checkpoints=[own])
    monkeypatch.setattr("nybble.comparison.runner.device_name", lambda device: "CPU (another)")
    compare(small, tmp_path, checkpoints=[own])
    assert work.count("measure_speed") == 2


def test_names_stay_text_everywhere(small, own, tmp_path, work):
    name = "=1+1 <b>$\\frac{$\x1b[2J 模型"
    table = compare(small, tmp_path, checkpoints={name: own})
    with (tmp_path / "comparison.csv").open(encoding="utf-8", newline="") as file:
        assert next(csv.DictReader(file))["name"] == f"'{name}"
    assert name.replace("\x1b", "\\x1b") in ElementTree.parse(tmp_path / "comparison.svg").getroot().itertext()
    assert "&lt;b&gt;" in table._repr_html_() and "<b>" not in table._repr_html_() and "\x1b" not in str(table)


def test_the_command_prints_the_table_and_writes_beside_the_user(small, tmp_path, work, no_plot, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["compare", str(small), "--methods", "rtn", "--bits", "3,4", "--windows", "2", "--seq-len", "32"]
    header, first, second, *_ = CliRunner().invoke(app, command).stdout.splitlines()
    assert "Bits/weight" in header and first.startswith("rtn-3bit") and second.startswith("rtn-4bit")
    printed = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert printed == json.loads((tmp_path / "nybble-comparison" / "comparison.json").read_text())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"methods": "gptq,best"}, "methods cannot be 'best'"),
        ({"methods": []}, "methods cannot be"),
        ({"methods": [4]}, "methods cannot hold 4"),
        ({"methods": {"a": "gptq"}}, r"methods\['a'\] cannot be"),
        ({"methods": {"a": {}}}, "names no method"),
        ({"methods": {"rtn": {"groupsize": 32}}}, "Did you mean 'group_size'"),
        ({"methods": {"rtn": {"bits": 3}}}, "cannot set bits"),
        ({"bits": "3,x"}, "bits cannot hold 'x'"),
        ({"bits": [4, 9]}, "bits cannot be 9"),
        ({"bits": True}, "bits cannot be True"),
        ({"bits": [None]}, "bits cannot hold None"),
        ({"checkpoints": [torch.nn.Linear(1, 1)]}, "checkpoints cannot hold"),
        ({"checkpoints": 5}, "checkpoints cannot hold"),
        ({"checkpoints": ["a"], "group_size": 32}, "nothing is quantized"),
        ({"checkpoints": {"rtn-4bit": "a"}, "methods": "rtn"}, "Two rows"),
        ({"methods": "rtn", "samples": 4}, "No row uses calibration text"),
        ({"methods": "rtn", "hadamard_size": 64}, "No row has a Hadamard"),
        ({"methods": {"rtn": {"samples": 4}}}, "rtn-4bit: --method rtn uses no calibration text"),
        ({"samples": 0}, "gptq-4bit: --samples cannot be 0"),
        ({"text_column": "a"}, "has columns"),
        ({"calibration": 5}, "calibration cannot be"),
        ({"text": 5}, "text cannot be"),
        ({"model": 5}, "model cannot be"),
        ({"output": None}, "output cannot be"),
    ],
)
def test_mistakes_are_refused_by_name(tmp_path, mistake, message):
    with pytest.raises(NybbleError, match=message):
        compare(**{"model": "./absent", "output": tmp_path / "out"} | mistake)
    assert not (tmp_path / "out").exists()


def test_files_that_compare_did_not_write_are_not_replaced(small, own, tmp_path):
    (tmp_path / "comparison.csv").write_text("mine")
    for output in (tmp_path, small):
        with pytest.raises(NybbleError, match="that compare did not write"):
            compare(small, output)
    with pytest.raises(NybbleError, match="already quantized"):
        compare(own, tmp_path / "out")


def test_a_script_without_a_main_guard_runs_once_and_its_memory_is_not_the_rows(small, tmp_path):
    (tmp_path / "script.py").write_text(
        "import nybble, sys\n"
        "from nybble_model.host import peak_resident_bytes\n"
        "ballast = b'x' * 400_000_000\n"
        "(row,) = nybble.compare(sys.argv[1], methods='rtn', windows=1, seq_len=32, threads=1)\n"
        "print(peak_resident_bytes() - row['peak_memory_bytes'], row['decode_tokens_per_s'])\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py", small], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    unshared_bytes, speed = map(float, done.stdout.split())
    assert unshared_bytes > 300e6 and speed > 0


def test_a_rows_process_reports_errors_warnings_and_its_own_death():
    warnings = []
    with RowProcess(warnings.append) as process:
        with pytest.raises(NybbleError, match="--n cannot be 0"):
            process.call(check_positive, "--n", 0)
        with pytest.raises(RuntimeError, match="ValueError: invalid literal"):
            process.call(int, "x")
        process.call(logging.warning, "Few tokens.")
        child = process.call(os.getpid)
        with pytest.raises(NybbleError, match="killed, most likely because memory ran out"):
            process.call(os.kill, child, signal.SIGKILL)
    assert warnings == ["Few tokens."]
