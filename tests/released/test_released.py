"""What a release wrote still opens, and what it offered is still there.

format-1/ was written by commit 0c011a2 from a tiny random Qwen3. Each checkpoint's expected.json holds the
log-probabilities that its release gave with `--activations float`.

module-1/ was written by the same commit's `save_module`, with an input and the output that it gave.
"""

import inspect
import json
import operator
from pathlib import Path

import msgspec
import pytest
import torch
import typer
from safetensors.torch import load_file

import nybble
from nybble.cli import app
from nybble_model.storage.manifest import read_manifest
from tests.models import transformers_logprobs
from tests.processes import serving

OWN = Path(__file__).with_name("format-1")
RELEASES = Path(__file__).parents[2].parent / "shared" / "released"
ABSENT = [pytest.param(None, id="shared", marks=pytest.mark.skip(reason="../shared/released is absent"))]


def released(pattern):
    paths = sorted(RELEASES.glob(pattern))
    return [pytest.param(path.parent, id=str(path.parent.relative_to(RELEASES))) for path in paths] or ABSENT


checkpoints = pytest.mark.parametrize("folder", [pytest.param(OWN, id="own"), *released("*/*/expected.json")])


@pytest.fixture(scope="module", params=released("*/surface.json"))
def surface(request):
    return json.loads((request.param / "surface.json").read_text())


@pytest.fixture(scope="module")
def server():
    with serving(OWN) as running:
        yield running


@checkpoints
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_released_checkpoint_gives_the_log_probabilities_that_it_gave(folder, backend):
    expected = json.loads((folder / "expected.json").read_text())
    llm = nybble.LLM(folder, device="cpu", backend=backend, activations="float")
    logprobs = llm.generate(expected["input_ids"], max_tokens=0, echo=True, logprobs=0).logprobs
    assert logprobs[1:] == pytest.approx(expected["token_logprobs"][1:], abs=2e-3)


@checkpoints
def test_a_released_checkpoint_exports_whole(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    ids = expected["input_ids"]
    logprobs = transformers_logprobs(nybble.export(folder, tmp_path / "dense"), ids)[range(len(ids) - 1), ids[1:]]
    assert logprobs.tolist() == pytest.approx(expected["token_logprobs"][1:], abs=0.01)  # its KV cache was fp16


@checkpoints
def test_inspect_gives_all_that_a_released_checkpoint_recorded(folder):
    recorded = json.loads((folder / "nybble.json").read_text())
    summary = nybble.inspect(folder)
    for section in ("source", "recipe", "evidence", "sensitivities"):
        assert summary[section].items() >= recorded[section].items()
    for module, layer in recorded["layers"].items():
        assert summary["layers"][module].items() >= layer.items()


@checkpoints
def test_a_released_manifest_is_migrated_with_nothing_lost_or_made_up(folder):
    recorded = json.loads((folder / "nybble.json").read_text())
    is_measured = recorded["recipe"]["allocation"] == "measured"
    assert msgspec.to_builtins(read_manifest(folder)) == recorded | {
        "source": recorded["source"] | {"digest": None, "in_memory": False},
        "recipe": recorded["recipe"] | {"hadamard_size": None, "search_paths": 0},
        "evidence": recorded["evidence"] | {"kl_stderr": None},
        "sensitivity_kind": "measured" if is_measured else "estimated",
        "files": None,
        "copied_files": None,
    }


@checkpoints
def test_a_released_checkpoint_gives_its_perplexity_without_its_source(folder):
    figures = nybble.evaluate(folder, windows=1, progress=False)
    assert figures["kl"] is None and figures["perplexity"] > 1


def test_a_released_module_file_gives_the_output_that_it_gave_and_saves_the_same(tmp_path):
    folder = OWN.with_name("module-1")
    expected = json.loads((folder / "expected.json").read_text())
    dense = torch.nn.TransformerEncoderLayer(32, 4, 40, batch_first=True).eval()
    model = nybble.load_module(dense, folder / "module.safetensors", activations="float")
    output = model(torch.tensor([expected["input"]]))
    torch.testing.assert_close(output, torch.tensor([expected["output"]]), atol=1e-4, rtol=0)

    nybble.save_module(model, tmp_path / "again.safetensors")
    again, released_file = (load_file(path) for path in (tmp_path / "again.safetensors", folder / "module.safetensors"))
    torch.testing.assert_close(again, released_file, atol=0, rtol=0)


def test_every_released_flag_is_still_there(surface):
    commands = typer.main.get_command(app).commands
    never_its_own = {"inspect": {"--dtype"}}  # the list is from --help, where another flag's text names this one
    for name, flags in surface["flags"].items():
        offered = {flag for parameter in commands[name].params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert set(flags) - {"--help"} - never_its_own.get(name, set()) <= offered, name


def test_every_released_python_parameter_is_still_there_and_in_order(surface):
    for name, expected in surface["python"].items():
        parameters = inspect.signature(operator.attrgetter(name)(nybble)).parameters
        assert set(expected) <= set(parameters), name
        by_position = [each.name for each in parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        num_released = len(set(by_position) & set(expected))  # the order of keywords means nothing to a caller
        assert by_position[:num_released] == expected[:num_released], name


def test_every_released_route_is_still_there(surface, server):
    assert server.request("/no-such-route")[0] == 404
    for route in surface["routes"]:
        assert server.request(route)[0] in (200, 405), route


def test_every_released_metric_is_still_there(surface, server):
    server.client.completions.create(model=server.name, prompt="a", max_tokens=2)
    lines = server.request("/metrics")[1].decode().splitlines()
    assert set(surface["metrics"]) <= {line.split()[2] for line in lines if line.startswith("# TYPE")}
