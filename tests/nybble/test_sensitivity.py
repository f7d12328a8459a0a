import base64
import csv
import json
import re
from xml.etree import ElementTree

import pytest
import torch
import transformers
import typer
from typer.testing import CliRunner

import nybble
from nybble import NybbleError
from nybble.cli import sensitivity as command
from nybble.sensitivities.measure import sensitivity
from nybble.sensitivities.table import Sensitivities, sensitivity_rows
from tests.families.table import layout_of
from tests.models import random_ids, save_model

FEW = {"samples": 2, "seq_len": 64, "progress": False}
CONDITIONS = {"model": "m", "method": "rtn", "bits": 4, "group_size": 64, "text": "t", "num_tokens": 9}


@pytest.fixture(scope="module")
def measured(tiny):
    return sensitivity(tiny, **FEW)


def run(*arguments):
    app = typer.Typer()
    app.command()(command.sensitivity)
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 256)


@pytest.mark.parametrize("module", ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"])
def test_it_predicts_the_kl_divergence_that_transformers_measures(tiny, tmp_path, module):
    windows = [random_ids(128, seed) for seed in range(4)]
    settings = {"method": "rtn", "bits": 5, "group_size": 32, "progress": False}
    rows = sensitivity(tiny, calibration=windows, samples=4, seq_len=128, **settings)
    packed = nybble.quantize(tiny, tmp_path / "packed", overrides=["*=dense", f"{module}=5"], **settings)
    models = map(transformers.AutoModelForCausalLM.from_pretrained, (tiny, nybble.export(packed, tmp_path / "dense")))
    with torch.no_grad():
        p, q = (model(torch.tensor(windows)).logits.log_softmax(-1) for model in models)
    (row,) = (row for row in rows if row["name"] == module)
    assert row["kl"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.3)


def test_it_measures_what_quantize_allocates_by(tiny, tmp_path, measured):
    recorded = nybble.inspect(nybble.quantize(tiny, tmp_path / "packed", **FEW))["sensitivities"]
    assert {row["name"]: row["kl"] for row in measured} == pytest.approx(recorded, rel=0.01)
    assert sum(row["share"] for row in measured) == pytest.approx(1)
    places = [(row["layer"], row["projection"], row["num_weights"]) for row in measured]
    assert places[:2] == [(None, "embedding", 400 * 80), (0, "self_attn.q_proj", 80 * 80)]
    assert places[-2:] == [(1, "mlp.down_proj", 80 * 168), (None, "head", 400 * 80)]


def test_a_loaded_model_gives_the_same(tiny, measured):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    assert sensitivity(model, tokenizer=transformers.AutoTokenizer.from_pretrained(tiny), **FEW).rows == measured.rows


def test_the_command_prints_a_table_and_writes_csv_and_a_heat_map(tmp_path):
    model = save_model(tmp_path / "gpt2", "gpt2", n_layer=1)
    flags = [model, "--samples", 1, "--seq-len", 32]
    result = run(*flags, "--csv", tmp_path / "a.csv", "--plot", tmp_path / "a.svg")
    assert re.search(r"Layer +attn.c_attn +attn.c_proj +mlp.c_fc +mlp.c_proj +All", result.stdout), result.exception
    rows = json.loads(run(*flags, "--json").stdout)["rows"]
    with (tmp_path / "a.csv").open(newline="") as file:
        assert [(row["name"], float(row["kl"])) for row in csv.DictReader(file)] == [(r["name"], r["kl"]) for r in rows]
    labels = "".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert all(row["projection"] in labels for row in rows)


def test_names_stay_text_and_a_matrix_without_a_figure_stays_blank():
    layout = layout_of("llama")
    kl = dict.fromkeys([*layout.matrices(None), *layout.matrices(0), *layout.matrices(1)], 0.0)
    kl |= {"lm_head": 1.0, "model.layers.0.mlp.up_proj": float("inf")}
    name = "<script>$\\x$\x1b[2J{0}"
    result = Sensitivities(sensitivity_rows(layout, kl), CONDITIONS | {"model": name, "text": name})
    page = result._repr_html_()
    picture = ElementTree.fromstring(base64.b64decode(re.search('base64,([^"]+)', page)[1]))
    assert "<script>" not in page and "\x1b" not in repr(result) and "<script>$\\x$" in "".join(picture.itertext())
    assert [row["kl"] for row in result].count(None) == 1 and "100.00%" in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--plot", "a.gif"], "names no format"),
        (["--csv", "absent/a.csv"], "folder that exists"),
        (["--bits", 7], "--bits cannot be 7"),
        (["--samples", 0], "--samples cannot be 0"),
        (["--calibration", "absent.txt"], "absent.txt"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(flags, message):
    assert message in str(run("./absent", *flags).exception)


def test_the_calibration_text_is_not_replaced_by_the_result(tmp_path):
    (tmp_path / "a.csv").write_text("text\nmine\n")
    result = run("./absent", "--calibration", tmp_path / "a.csv", "--csv", tmp_path / "a.csv")
    assert "names the file of --calibration" in str(result.exception)


def test_the_hadamard_size_is_assumed_too(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=64, num_hidden_layers=1)
    assert sensitivity(model, hadamard_size=16, **FEW).rows != sensitivity(model, **FEW).rows
    with pytest.raises(NybbleError, match="rtn has no Hadamard rotation"):
        sensitivity(model, method="rtn", hadamard_size=16, **FEW)


def test_a_quantized_model_is_refused(packed):
    with pytest.raises(NybbleError, match="already quantized"):
        sensitivity(packed, **FEW)
