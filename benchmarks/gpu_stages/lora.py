"""Stage: LoRA adapters in captured steps. Their results in a mixed batch, and what one costs in decoding."""

from typing import Any

import torch

from gpu_stages.job import Job
from gpu_stages.random_model import few_layers, llama_config
from gpu_stages.steps import Steps
from nybble_kernels.backend import Backend
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.inputs import randn
from nybble_kernels.doctor.shapes import MIXES
from nybble_kernels.doctor.timing import time_on_host
from nybble_kernels.reference.backend import ReferenceBackend
from nybble_model.adapters.weights import Adapter, LoraFactors
from nybble_model.architecture.families import read_layout
from nybble_model.planning.adapters import AdapterRoom

_MIX = MIXES["recipe"]
_ROOM = AdapterRoom(num_slots=2, max_rank=16)
_DEPTH_FACTOR = 8  # as in graphs.py
_TABLE = "A decode step with an adapter of rank 16 on all linear layers, by sequences: ms (speed lost). Target: 10%."


def prepare(job: Job) -> None:
    """Check a batch of two adapters and the base, before and after a slot is overwritten."""
    ops, config = job.model_backend(), few_layers(_config(job), _MIX)
    length = job.sizes.checked_prompts[0]
    limit = _DEPTH_FACTOR * tolerance(ops.kv_dtype)

    def steps_on(backend: Backend[Any], room: AdapterRoom | None) -> Steps:
        return Steps(job, backend, config, _MIX, lengths=[length + 1] * 3, max_tokens=3 * length, room=room)

    plain, captured, reference = (
        steps_on(ops, None),
        steps_on(ops, _ROOM),
        steps_on(ReferenceBackend(job.device), _ROOM),
    )
    plain.capture()
    captured.capture()
    for title, ranks in (("two adapters", {1: 3, 2: 16}), ("a slot overwritten", {1: 16})):
        for slot, rank in ranks.items():
            for steps in (captured, reference):
                steps.write_adapter(slot, _random_adapter(config, rank, seed=slot))
        for span in (range(length), range(length, length + 1)):
            name = f"{title}, {len(span)} tokens each"
            job.log(name)
            for steps in (plain, captured, reference):
                steps.write(dict.fromkeys(range(3), span), slots=[0, 1, 2])
            logits = captured.replay().clone()
            job.check_close(f"{name}, against the reference", logits, reference.run_eagerly(), limit)
            is_same = (logits == plain.replay()).all(1).tolist()
            failure = None if is_same == [True, False, False] else f"rows equal to those without adapters: {is_same}"
            job.check(f"{name}, only the base keeps its bits", failure)

    captured.write({2: span}, slots=[2])
    is_alike = torch.equal(captured.replay()[0], logits[2])
    job.check("the same bits alone", None if is_alike else "they differ from those in the batch")


def measure(job: Job) -> None:
    """Time the main model without slots, with unused ones, and with one adapter for every sequence."""
    ops, config, sizes = job.model_backend(), _config(job), job.sizes
    lengths = [sizes.decode_context] * sizes.decode_batches[-1]
    plain_s: dict[int, float] = {}
    for room, rows in ((None, {"without slots": 0}), (_ROOM, {"the base": 0, "one adapter": 1})):
        steps = Steps(job, ops, config, _MIX, lengths=lengths, max_tokens=len(lengths), room=room)
        steps.capture()
        steps.fill_caches()
        if room is not None:
            steps.write_adapter(1, _random_adapter(config, 16, seed=1))
        for row, slot in rows.items():
            for num_seqs in sizes.decode_batches:
                last_position = range(sizes.decode_context - 1, sizes.decode_context)
                steps.write(dict.fromkeys(range(num_seqs), last_position), slots=[slot] * num_seqs)
                seconds = _step_s(job, steps)
                loss = 1 - plain_s.setdefault(num_seqs, seconds) / seconds
                job.figure(_TABLE, row, str(num_seqs), f"{seconds * 1e3:.2f} ({loss:.0%})", seconds=seconds)
        del steps
        job.release_memory()


def _config(job: Job) -> dict[str, Any]:
    return llama_config(job.sizes.main_model, job.sizes.max_model_len)


def _random_adapter(config: dict[str, Any], rank: int, seed: int) -> Adapter:
    """It changes each output by about a third."""
    by_shape: dict[tuple[int, int], LoraFactors] = {}
    modules = {}
    for site in read_layout(config).spec.sites():
        for module in site.modules:
            num_outputs, num_inputs = shape = site.shape(module)
            if shape not in by_shape:
                a, b = randn(rank, num_inputs, seed=seed), randn(num_outputs, rank, seed=seed + 100)
                by_shape[shape] = LoraFactors(a, b, 0.3 / (rank * num_inputs) ** 0.5)
            modules[module] = by_shape[shape]
    return Adapter(modules)


def _step_s(job: Job, steps: Steps) -> float:
    def lap() -> None:
        for _ in range(job.sizes.steps_per_lap):
            steps.replay()
        job.synchronize()

    return time_on_host(lap) / job.sizes.steps_per_lap
