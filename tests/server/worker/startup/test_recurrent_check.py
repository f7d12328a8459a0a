"""A server whose recurrent kernels are right for a prompt, and wrong from one step to the next, does not start."""

import logging
from dataclasses import replace

import pytest
import torch

from nybble import LLM, NybbleError
from nybble_kernels.batch import NO_SLOT
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.checkpoint import Checkpoint
from nybble_model.planning.sharding import Shard
from nybble_server.worker.kernel_check import check_kernels
from tests.models import save_model
from tests.server.worker.stand_ins import SoundKernels, use_backend

MISTAKES = {
    "forgets the state": lambda table: replace(table, sources=torch.full_like(table.sources, NO_SLOT)),
    "ignores accepted drafts": lambda table: replace(table, num_accepted=0 * table.num_accepted),
    "keeps rejected drafts": lambda table: replace(table, num_accepted=2 * table.num_accepted),
    "ignores a snapshot": lambda table: replace(table, sources=table.slots.where(table.sources >= 0, NO_SLOT)),
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_text")


def with_mistake(base, op, mistake):
    """That back end, but one op reads the step's `StateTable` wrongly."""

    def wrong(self, *arguments, **options):
        *others, batch = arguments
        return getattr(base, op)(self, *others, replace(batch, states=MISTAKES[mistake](batch.states)), **options)

    return type("Wrong", (base,), {op: wrong})


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("op", ["causal_conv", "delta_rule"])
def test_a_wrong_recurrent_kernel_is_refused(hybrid, monkeypatch, op, mistake):
    use_backend(monkeypatch, with_mistake(ReferenceBackend, op, mistake))
    with pytest.raises(NybbleError, match="Recurrent decoding is wrong.*nybble doctor.*--no-verify"):
        LLM(hybrid, backend="reference", device="cpu", threads=1, max_model_len=32)


@pytest.mark.parametrize(
    "settings", [{}, {"max_model_len": 5}, {"max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 20}]
)
def test_the_native_kernels_pass_exactly_within_any_limits(hybrid, settings, caplog):
    with caplog.at_level(logging.INFO):
        LLM(hybrid, device="cpu", threads=1, **settings)
    assert "Recurrent decoding matches a prompt, within 0.000" in caplog.text


@pytest.mark.parametrize("op", ["causal_conv", "delta_rule"])
def test_a_gpu_compares_its_recurrent_kernels_with_the_reference(hybrid, op):
    checkpoint = Checkpoint(hybrid)
    ops = with_mistake(SoundKernels, op, "forgets the state")(dtype=torch.float16, kv_dtype=torch.float16)
    with pytest.raises(NybbleError, match="wrongly.*nybble doctor"):
        check_kernels(ops, checkpoint, Shard.whole(checkpoint.spec), 64, 512)
