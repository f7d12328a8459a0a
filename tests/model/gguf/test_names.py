"""Which GGUF model a name means, in a folder or on the Hub."""

import shutil

import numpy as np
import pytest
from gguf import GGMLQuantizationType

import nybble
from nybble import NybbleError
from nybble.vllm.quantization import confirm_quantization
from nybble_model.storage.gguf.file_names import choose_model
from nybble_model.storage.hub import resolve_model
from nybble_model.storage.provenance import read_provenance
from nybble_server.config import ModelConfig
from tests.mock_hub import MockHub
from tests.model.gguf.files import changed
from tests.model.gguf.make_fixtures import CHAT, FIXTURES

SINGLE = FIXTURES / "qwen3.gguf"
PARTS = {f"Q4_K_M/{path.name}": path.read_bytes() for path in sorted(FIXTURES.glob(f"{CHAT}-*"))}
LISTING = [
    "mmproj-F16.gguf",
    "mtp-m-Q4_K_M.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M.gguf",
    "m-Q4_K_S.gguf",
    "Q8_0/m-Q8_0-00002-of-00002.gguf",
    "Q8_0/m-Q8_0-00001-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, "m-Q4_K_M.gguf"),
        ("q4_k_s", "m-Q4_K_S.gguf"),
        ("F16", "m.f16.gguf"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        ("Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
        ("m-BF16.gguf", "m-BF16.gguf"),
    ],
)
def test_a_tag_is_a_whole_part_of_a_models_name(tag, expected):
    assert choose_model(LISTING, tag, "org/m") == expected


def test_a_tag_that_fits_nothing_gets_the_choices():
    with pytest.raises(NybbleError, match="no GGUF model tagged Q4_K. It has: Q8_0/m-Q8_0-00001-of-00002.gguf, m-BF16"):
        choose_model(LISTING, "Q4_K", "org/m")
    with pytest.raises(NybbleError, match="several GGUF models"):
        choose_model(LISTING[2:4], None, "org/m")


def test_a_folder_stands_for_its_gguf_model_unless_it_has_the_original_too(tiny_copy, tmp_path):
    shutil.copy(SINGLE, tiny_copy / "m-Q4_0.gguf")
    assert resolve_model(tiny_copy, takes_gguf=True).path == tiny_copy
    assert resolve_model(f"{tiny_copy}:Q4_0", takes_gguf=True).path.name == "m-Q4_0.gguf"
    (tiny_copy / "model.safetensors").unlink()
    assert resolve_model(tiny_copy, takes_gguf=True).path.name == "m-Q4_0.gguf"
    with pytest.raises(NybbleError, match="There is no file"):
        resolve_model(tmp_path / "absent.gguf", takes_gguf=True)


def test_a_blob_of_ollamas_is_known_by_its_first_bytes(tmp_path):
    assert nybble.inspect(shutil.copy(SINGLE, tmp_path / "sha256-0123"))["model_type"] == "qwen3"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub() as hub:
        hub.use_in_this_process(monkeypatch, tmp_path)
        hub.add_repo("org/m", {**PARTS, "m-Q4_0.gguf": SINGLE.read_bytes(), "config.json": b"{}"})
        yield hub


def downloads(hub):
    return {path.split("/", 5)[5] for method, path in hub.requests if method == "GET" and "/resolve/" in path}


def test_only_the_tagged_models_parts_are_downloaded_and_they_then_work_offline(hub, monkeypatch):
    assert nybble.inspect("org/m:q4_k_m")["model_type"] == "llama"
    assert downloads(hub) == PARTS.keys()

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found = resolve_model("org/m", takes_gguf=True, config_only=True)
    assert found.revision == read_provenance(found.path).revision == hub.repos["org/m"].commit
    with pytest.raises(NybbleError, match="not in the cache in full"):
        resolve_model("org/m:Q4_0", takes_gguf=True)


def test_nothing_is_downloaded_that_cannot_be_used(hub):
    with pytest.raises(NybbleError, match="no GGUF model tagged Q8_0"):
        nybble.inspect("org/m:Q8_0")
    with pytest.raises(NybbleError, match="without downloading its weights"):
        nybble.inspect("org/m:Q4_0", config_only=True)
    with pytest.raises(NybbleError, match="GGUF format"):
        resolve_model("org/m")
    confirm_quantization("gguf", "org/m", ModelConfig())
    with pytest.raises(NybbleError, match="which is in the gguf format"):
        confirm_quantization("awq", "org/m", ModelConfig())
    del hub.repos["org/m"].files[max(PARTS)]
    with pytest.raises(NybbleError, match="has no Q4_K_M/chat-Q4_K_M-00002-of-00002.gguf"):
        nybble.inspect("org/m")
    assert not downloads(hub)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "bert"}, {}, "org/bad/m.gguf has the architecture 'bert'"),
        ({}, {"output.weight": (np.zeros((48, 40), np.uint8), GGMLQuantizationType.Q8_1)}, "has the type Q8_1"),
        ({}, {"rope_freqs.weight": -np.ones(4, np.float32)}, r"divisors to \[-1.0, -1.0"),
    ],
)
def test_an_unsupported_model_is_refused_from_its_header(metadata, tensors, message, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble_model.storage.gguf.remote._FIRST_BYTES", 100)
    data = changed("llama", tmp_path, metadata, tensors).read_bytes()
    hub.add_repo("org/bad", {"m.gguf": data})
    with pytest.raises(NybbleError, match=message):
        resolve_model("org/bad", takes_gguf=True)
    assert not downloads(hub)
    assert sum(stop - start for _, start, stop in hub.ranges) < len(data) / 2


@pytest.mark.parametrize("length", [300, -100])
def test_a_cut_upload_is_refused_from_its_header(length, hub):
    hub.add_repo("org/cut", {"m.gguf": SINGLE.read_bytes()[:length]})
    with pytest.raises(NybbleError, match="org/cut/m.gguf is cut short"):
        resolve_model("org/cut", takes_gguf=True)
    assert not downloads(hub)


def test_a_mirror_that_gives_only_whole_files_still_serves(hub, caplog):
    hub.gives_ranges = False
    assert nybble.inspect("org/m:Q4_0")["model_type"] == "qwen3"
    assert "is checked once downloaded" in caplog.text
