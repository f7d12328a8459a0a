"""Stage: captured steps against eager ones and the reference, and the same bits in any batch of decoding sequences."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_stages.job import Job
from gpu_stages.random_model import few_layers, llama_config
from gpu_stages.steps import Steps
from nybble_kernels.backend import Backend
from nybble_kernels.doctor.checks import tolerance
from nybble_kernels.doctor.shapes import MIXES
from nybble_kernels.reference.backend import ReferenceBackend

_DEPTH_FACTOR = 8  # four layers round some 64 times, and the errors add as a random walk


class _Model(NamedTuple):
    """A model to check."""

    name: str
    config: dict[str, Any]
    mix_name: str
    dtype_name: str
    is_compared: bool = True  # with eager steps and the reference


def prepare(job: Job) -> None:
    """Check the default recipe's formats in each type, and the plain one and the mixtures in the timed type.

    Rounding can change a token's experts, and then its logits. So the mixture is checked only for equal bits,
    and is compared in a form whose tokens each go to all of a few experts.
    """
    sizes = job.sizes
    dense = llama_config(sizes.main_model, sizes.max_model_len)
    top_k = sizes.mixture["num_experts_per_tok"]
    models = [_Model("recipe", dense, "recipe", dtype_name) for dtype_name in sizes.checked_dtypes]
    models.append(_Model(sizes.mixture_name, sizes.mixture, "recipe", job.dtype_name, is_compared=False))
    models.append(
        _Model(f"{top_k} of {top_k} experts", sizes.mixture | {"num_experts": top_k}, "plain", job.dtype_name)
    )
    if not job.is_rehearsal:
        models.append(_Model("plain", dense, "plain", job.dtype_name))
    for model in job.share(models):
        with job.attempt(f"{model.name}, {model.dtype_name}"):
            _Comparison(job, model).run()
        job.release_memory()


class _Comparison:
    """One model three times over, each with its own KV cache: captured, eager, and on the reference back end."""

    def __init__(self, job: Job, model: _Model) -> None:
        self._job = job
        self._name = f"{model.name}, {model.dtype_name}"
        sizes, mix = job.sizes, MIXES[model.mix_name]
        ops = job.model_backend(getattr(torch, model.dtype_name))
        self._limit = _DEPTH_FACTOR * tolerance(ops.kv_dtype)
        num_short = sizes.checked_batches[-1] - len(sizes.checked_prompts)
        # The longest comes first, so that every batch has it. The short ones end at every place in a page.
        self._prompts = [*reversed(sizes.checked_prompts), *(2 + seq % 23 for seq in range(num_short))]

        def steps_on(backend: Backend[Any]) -> Steps:
            config, lengths = few_layers(model.config, mix), [length + 2 for length in self._prompts]
            return Steps(job, backend, config, mix, lengths=lengths, max_tokens=sizes.checked_prompts[-1])

        self._captured = steps_on(ops)
        self._others: dict[str, Steps] = {}
        if model.is_compared:
            self._others = {"the reference": steps_on(ReferenceBackend(job.device)), "eager": steps_on(ops)}
        self._captured.capture()

    def run(self) -> None:
        """Compute the prompts, and then decode in batches of every size."""
        sizes = self._job.sizes
        num_alone = len(sizes.checked_prompts)
        for seq, length in enumerate(self._prompts[:num_alone]):
            self._compare(f"a prompt of {length}", {seq: range(length)})
        mixed = {seq: range(length) for seq, length in enumerate(self._prompts)}
        for seq in range(num_alone):
            mixed[seq] = range(self._prompts[seq], self._prompts[seq] + 1)
        self._compare("prompts beside decoding sequences", mixed)

        decoding = {seq: range(span.stop, span.stop + 1) for seq, span in mixed.items()}
        whole = self._compare(f"decoding {len(decoding)}", decoding)
        for num_seqs in sizes.checked_batches:
            seqs = list(reversed(range(num_seqs)))  # so that a sequence's row differs too
            self._captured.write({seq: decoding[seq] for seq in seqs})
            self._check_bits(f"a batch of {num_seqs}", whole[seqs])

    def _compare(self, step: str, spans: dict[int, range]) -> Tensor:
        """Run a step in each way. Returns the captured pass's logits."""
        job, name = self._job, f"{self._name}, {step}"
        job.log(name)
        self._captured.write(spans)
        logits = self._captured.replay().clone()
        job.check(name, None if logits.isfinite().all() else "the logits are not finite")
        for other, steps in self._others.items():
            steps.write(spans)
            job.check_close(f"{name}, against {other}", logits, steps.run_eagerly(), self._limit)
        return logits

    def _check_bits(self, step: str, expected: Tensor) -> None:
        """Replays follow each other without a wait, as in a server. If only some differ, there is a race."""
        job, name = self._job, f"{self._name}, the same bits in {step}"
        job.log(name)
        num_replays = job.sizes.num_replays
        gaps = torch.stack([(self._captured.replay() - expected).abs().max() for _ in range(num_replays)])
        num_wrong = int((gaps != 0).sum())
        failure = f"{num_wrong} of {num_replays} replays differ, by up to {float(gaps.max()):.1e}"
        job.check(name, failure if num_wrong else None)
