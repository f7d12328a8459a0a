"""The quick copy on which a model writes its own calibration text, and the memory that running it takes."""

from dataclasses import dataclass, replace

import torch

from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import free_memory_bytes
from nybble_model.planning.kv_cache import usual_kv_bytes
from nybble_model.planning.memory import Workload, plan_memory
from nybble_model.planning.sizes import SizedModel
from nybble_quantize.allocation.allocator import Allocator
from nybble_quantize.job.recipe import Recipe, quick_recipe

WITHOUT_WRITING = "Give --calibration a text of your own, or use --calibration built-in, which has about 32,000 tokens."
MEMORY_SHARE = 0.95  # of what is free, which the engine may take

_CONTEXT = 768
_MAX_8_BIT_PARAMETERS = 3e9  # a small model writes much worse at 4 bits, and a large one takes much memory at 8
_MIN_KV_BYTES = 1_000_000_000
_KV_SHARE = 0.25  # of the weights' bytes, if that is more
_MAX_NUM_SEQS = 64


@dataclass(frozen=True, slots=True, kw_only=True)
class WriterPlan:
    """How the copy is made and run. It does not depend on the free memory, so neither does the text."""

    recipe: Recipe
    max_model_len: int
    max_num_seqs: int
    nbytes: int  # that the engine takes on its device


def plan_writer(model: SizedModel, num_parameters: int, recipe: Recipe, *, on_gpu: bool) -> WriterPlan:
    """The plan for a run with that recipe."""
    spec = model.layout.spec
    bits = 8 if num_parameters <= _MAX_8_BIT_PARAMETERS else 4
    quick = replace(quick_recipe(bits, recipe.device, recipe.tokenizer), allocation="uniform")
    allocator = Allocator(model, quick.resolved(spec))
    context = min(_CONTEXT, spec.max_position_embeddings)
    workload = Workload(
        on_gpu=on_gpu,
        activation_bytes=2 if on_gpu else 4,
        kv_bytes=usual_kv_bytes(spec, on_gpu=on_gpu),
        max_model_len=context,
        max_num_seqs=_MAX_NUM_SEQS,
        max_drafts=0,
    )
    memory = plan_memory(allocator.paper(allocator.uniform()), workload, 1, [1 << 60])  # on a device of any size
    (rank,) = memory.ranks
    sequence_bytes = memory.kv.nbytes(0, memory.kv.blocks_for(context))
    kv_bytes = max(_MIN_KV_BYTES, int(_KV_SHARE * rank.weights_bytes))
    num_seqs = max(1, min(_MAX_NUM_SEQS, kv_bytes // sequence_bytes))
    nbytes = rank.weights_bytes + rank.working_bytes + num_seqs * sequence_bytes
    return WriterPlan(recipe=quick, max_model_len=context, max_num_seqs=num_seqs, nbytes=nbytes)


def check_writer_fits(plan: WriterPlan, device: torch.device) -> None:
    """Refuse a run whose device cannot hold the whole copy."""
    on_gpu = device.type == "cuda"
    free_bytes = torch.cuda.mem_get_info(device)[0] if on_gpu else free_memory_bytes()
    needed_bytes = int(plan.nbytes / MEMORY_SHARE)
    if needed_bytes > free_bytes:
        raise NybbleError(
            f"To write its own calibration text, the whole model runs at {plan.recipe.bits:g} bits. That needs about "
            f"{format_bytes(needed_bytes)} of {'GPU memory' if on_gpu else 'memory'}, but {format_bytes(free_bytes)} "
            "is free.",
            WITHOUT_WRITING,
        )
