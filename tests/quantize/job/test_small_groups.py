"""Groups of 16, from the quantizer to the served model."""

import pytest

import nybble
from nybble import NybbleError
from nybble_quantize.job.recipe import METHODS
from tests.quantize.job.test_pipeline import served_gap, settings_for


@pytest.fixture(autouse=True)
def _little_evidence(monkeypatch):
    monkeypatch.setattr("nybble_quantize.quality.evidence.MAX_TOKENS", 1024)


@pytest.mark.parametrize("method", [method for method in METHODS if method not in ("higgs", "trellis")])
def test_groups_of_16_serve_what_they_export(tiny, tmp_path, method):
    checkpoint = nybble.quantize(tiny, tmp_path / "packed", bits=3, group_size=16, **settings_for(method))
    assert {layer["group_size"] for layer in nybble.inspect(checkpoint)["layers"].values()} == {16}
    assert served_gap(checkpoint, tmp_path) < 1e-4


def test_higgs_refuses_groups_of_16(tiny, tmp_path):
    with pytest.raises(NybbleError, match="cannot have groups of 16. Use --group-size 64"):
        nybble.quantize(tiny, tmp_path / "packed", method="higgs", group_size=16)
