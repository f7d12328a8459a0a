"""Recurrent state in the memory plan, from metadata alone."""

import pytest
import transformers

import nybble
from nybble import NybbleError
from nybble_model.planning.devices import usable_on
from nybble_model.planning.memory import Workload, plan_memory
from nybble_quantize.allocation.fit import serving_flags
from nybble_quantize.allocation.settings import Fit
from nybble_server.config import EngineConfig
from nybble_server.worker.startup.placement import place
from tests.server.worker.startup.test_placement import GB, GPU, on_paper

STATE_BYTES = 24 * 32 * 128 * 128 * 4  # the matrices of the delta nets alone


@pytest.fixture
def folder(tmp_path):
    """With about Qwen3.5-9B's shapes, which are transformers' defaults."""
    transformers.Qwen3_5TextConfig(max_position_embeddings=262144).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def model(folder):
    return on_paper(folder)


def limits_on(model, usable_bytes, **settings):
    return place(model, EngineConfig(**settings), GPU, 1, [usable_bytes]).limits


@pytest.mark.parametrize("usable_gb", [7, 8, 12, 22, 72])
@pytest.mark.parametrize("settings", [{}, {"max_model_len": 8192}, {"max_num_seqs": 1}, {"prefix_cache_snapshots": 2}])
def test_slots_and_blocks_fit_together(model, usable_gb, settings):
    limits = limits_on(model, usable_gb * GB, **settings)
    kv = plan_memory(model, Workload(max_num_seqs=limits.max_num_seqs), 1, [usable_gb * GB]).kv
    assert STATE_BYTES < kv.slot_bytes[0] < 1.5 * STATE_BYTES
    assert kv.with_slots(limits.states.num_slots).holds([limits.num_blocks])
    assert limits.max_model_len >= 8192 and limits.max_running >= 1 and limits.states.num_snapshots >= 1


def test_a_small_card_runs_fewer_sequences_at_once(model):
    assert limits_on(model, 9 * GB).max_running < 32 and limits_on(model, 72 * GB).max_running == 64


def test_the_budget_of_snapshots_is_kept_or_refused(model, tiny):
    assert limits_on(model, 22 * GB, prefix_cache_snapshots=100).states.num_snapshots == 100
    assert limits_on(model, 22 * GB, enable_prefix_caching=False).states.num_snapshots == 0
    with pytest.raises(NybbleError, match=r"leaves no room for a sequence.* Use (\d+) or less") as refusal:
        limits_on(model, 9 * GB, prefix_cache_snapshots=100)
    most = int(refusal.value.remedy.split()[1])
    assert limits_on(model, 9 * GB, prefix_cache_snapshots=most).max_running == 1
    with pytest.raises(NybbleError, match="is for models with recurrent state"):
        nybble.LLM(tiny, prefix_cache_snapshots=4)


def test_fit_promises_no_more_sequences_than_a_server_then_runs(model):
    def fits(num_seqs):
        return serving_flags(model, Fit(devices="12GB", max_model_len=1024, max_num_seqs=num_seqs))

    most = next(count for count in range(1, 200) if not fits(count + 1))
    limits = limits_on(model, usable_on(12 * GB, on_gpu=True), max_model_len=1024, max_num_seqs=most)
    assert 10 < most == limits.max_running and limits.states.num_snapshots >= 4 and limits.num_blocks == most * 64


def test_inspect_gives_the_slots(folder):
    plan = nybble.inspect(folder, bits=4, device_memory="2x24GB", prefix_cache_snapshots=10)["plan"]
    assert plan["fits"] and plan["state_slots"] == {"num_running": 64, "num_snapshots": 10}
    assert all(STATE_BYTES / 2 < rank["state_bytes_per_sequence"] < STATE_BYTES for rank in plan["ranks"])
