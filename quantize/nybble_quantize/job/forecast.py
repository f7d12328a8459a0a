"""What `quantize` would write, and the memory that it would take, from a model's sizes alone."""

from dataclasses import dataclass

from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.outline import Outline
from nybble_model.planning.sizes import PaperModel
from nybble_quantize.allocation.allocator import Allocator, Schemes
from nybble_quantize.allocation.sensitivity import prior_sensitivities
from nybble_quantize.data.windows import blank_windows
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.memory import memory_needs
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.job.source import as_unquantized
from nybble_quantize.job.target import check_target
from nybble_quantize.job.writer_plan import plan_writer
from nybble_quantize.quality.evidence import MAX_TOKENS

_PROCESS_BYTES = 500_000_000  # Python, a CPU build of torch, the tokenizer and what the allocator keeps
_HELD_OUT_WINDOW = 256
_MOST_SAMPLES = 1_000_000  # each takes a place in a list


@dataclass(frozen=True, slots=True, kw_only=True)
class Forecast:
    """A checkpoint on paper, and the quantizer's peak memory."""

    recipe: Recipe  # resolved
    schemes: Schemes  # unless the allocation is uniform, a guess from each matrix's role
    sizes: PaperModel
    nbytes: int
    cpu_bytes: int  # of RAM, on a CPU
    gpu_bytes: int  # of the GPU's memory, on a GPU
    gpu_host_bytes: int  # of RAM, on a GPU


def forecast(model: Checkpoint | Outline, recipe: Recipe) -> Forecast:
    """Reads no weights and no text. The size does not hang on them, since an allocation fills a fixed budget."""
    model = as_unquantized(model, "The model", "Leave out --bits, or inspect the unquantized model.")
    if (recipe.samples or 0) > _MOST_SAMPLES:
        raise NybbleError(f"--samples cannot be {recipe.samples}.", f"Use {_MOST_SAMPLES} or fewer.")
    recipe = recipe.resolved(model.spec)
    check_target(model, recipe)
    allocator = Allocator(model, recipe)
    if recipe.allocation == "uniform":
        schemes = allocator.uniform()
    else:
        schemes = allocator.allocated(prior_sensitivities(model.layout))
    sizes = allocator.paper(schemes)
    saved_bytes = sum(model.matrices[module].nbytes - sizes.matrices[module].nbytes for module in schemes)

    length = min(_HELD_OUT_WINDOW, model.spec.max_position_embeddings)
    texts = Texts(
        held_out=blank_windows(MAX_TOKENS // length, length),
        calibration=blank_windows(recipe.samples or 0, recipe.seq_len or 0),
    )
    on_cpu = memory_needs(model, recipe, texts, on_gpu=False)
    on_gpu = memory_needs(model, recipe, texts, on_gpu=True)
    cpu_bytes = on_cpu.host_bytes + on_cpu.device_bytes
    gpu_bytes = on_gpu.device_bytes
    if recipe.writes_text:  # which is over before the rest begins
        cpu_bytes = max(cpu_bytes, plan_writer(model, model.num_parameters, recipe, on_gpu=False).nbytes)
        gpu_bytes = max(gpu_bytes, plan_writer(model, model.num_parameters, recipe, on_gpu=True).nbytes)
    return Forecast(
        recipe=recipe,
        schemes=schemes,
        sizes=sizes,
        nbytes=model.nbytes - saved_bytes,
        cpu_bytes=_PROCESS_BYTES + cpu_bytes,
        gpu_bytes=gpu_bytes,
        gpu_host_bytes=_PROCESS_BYTES + on_gpu.host_bytes,
    )
