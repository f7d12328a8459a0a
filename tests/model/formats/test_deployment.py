"""DeepSeek-R1-Distill-Qwen-32B in HIGGS: its memory plan, and its cuts through Hadamard blocks."""

import json
import re
from functools import partial

import pytest
from typer.testing import CliRunner

import nybble
from nybble import NybbleError
from nybble.cli import app
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.cuts import SublayerCut
from nybble_model.planning.devices import parse_devices
from nybble_model.planning.sharding import TensorRank
from tests.model.formats import samples as s

HEADS = {"num_attention_heads": 40, "num_key_value_heads": 8}


@pytest.fixture
def config(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "vocab_size": 152064}
    settings = s.higgs_settings(group=256, hadamard=512)
    s.write_config(tmp_path, settings, "qwen2", **sizes, **HEADS, max_position_embeddings=131072)
    return tmp_path / "config.json"


def test_the_config_alone_gives_each_devices_plan(config):
    summary = nybble.inspect(config, tensor_parallel_size=4, device_memory="24GB")
    assert summary["memory"]["weights_bytes"] == pytest.approx(15.85e9 + 3.11e9, rel=1e-3)
    stages = nybble.inspect(config.parent, pipeline_parallel_size=4, device_memory="4x24GB")["plan"]
    for plan, overlap in [(summary["plan"], 64 * 5120 * 1024 * 4.0625 / 8), (stages, 0)]:
        assert plan["fits"] and plan["max_model_len"] == 131072 and len(plan["ranks"]) == 4
        assert sum(rank["kv_bytes_per_context"] for rank in plan["ranks"]) == 32 * 2**30
        total = sum(rank["weights_bytes"] for rank in plan["ranks"])
        assert total == pytest.approx(summary["memory"]["weights_bytes"] + overlap, rel=2e-3)
    assert sum(rank["num_layers"] for rank in stages["ranks"]) == 64


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("-tp 4 --device-memory 24GB", r"3 +0-63 +10 +4\.\d\d GB.*\n +It fits, with a context of 131072"),
        ("--device-memory 24GB --max-model-len 32768", r"32768 tokens does not fit. The longest that does is \d{4}\."),
        ("--device-memory 16GiB", "GB short\n +The model does not fit"),
        ("-pp 2 --kv-cache-dtype int8", "8.86 GB\n.*Give --device-memory"),
    ],
)
def test_inspect_prints_the_plan(config, flags, verdict):
    assert re.search(verdict, CliRunner().invoke(app, ["inspect", str(config), *flags.split()]).output)


def test_a_nybble_checkpoints_manifest_gives_the_same_plan_as_its_weights(packed):
    whole, outline = (nybble.inspect(packed, config_only=only, tensor_parallel_size=2) for only in (False, True))
    assert json.dumps(outline["evidence"]) == json.dumps(whole["evidence"])
    for ours, theirs in zip(outline["plan"]["ranks"], whole["plan"]["ranks"], strict=True):
        assert ours["weights_bytes"] == pytest.approx(theirs["weights_bytes"], rel=0.01)


def test_device_sizes(config):
    sizes = [parse_devices("--fit", text) for text in ("24GB", " 1.5 gib", "2x512MB", "2 X 1TB")]
    assert sizes == [[24 * 10**9], [3 * 2**29], [512 * 10**6] * 2, [10**12] * 2]
    for text in ("", "24", "GB", "0GB", "0x24GB", "-1GB", "9999x1GB", "24GBx4", "1e9GB"):
        with pytest.raises(NybbleError, match="--fit cannot be.*4x24GB"):
            parse_devices("--fit", text)
    with pytest.raises(NybbleError, match="gives 3 devices"):
        nybble.inspect(config, tensor_parallel_size=2, device_memory="3x24GB")


def test_four_ranks_agree_with_one_where_they_cut_hadamard_blocks(tmp_path):
    """An eighth of the widths and of the block, so the cuts are the real model's: 2.5 blocks and 13.5."""
    sizes = {"hidden_size": 640, "intermediate_size": 3456, "num_hidden_layers": 2}
    s.write_sample(
        tmp_path, s.higgs_settings(hadamard=64), partial(s.higgs, hadamard=64), None, "qwen2", **sizes, **HEADS
    )
    checkpoint, ids = Checkpoint(tmp_path), list(range(20))
    attention = checkpoint.spec.layers[0].sublayers[0]
    cut = SublayerCut(checkpoint.matrices, attention, TensorRank(index=1, size=4))
    columns, _ = cut.columns(attention.sites[-1], "model.layers.0.self_attn.o_proj")
    assert columns == slice(128, 320)  # for the inputs from 160 on
    assert (s.logprobs(checkpoint, ids, 4) - s.logprobs(checkpoint, ids)).abs().max() < 1e-3
