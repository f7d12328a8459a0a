"""Whether a checkpoint, still on paper, would let a server hold a load."""

from nybble_kernels.batch import KV_BLOCK
from nybble_kernels.packing import ceil_div
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.memory import MemoryPlan, Workload, parse_devices, plan_memory, usable_on, usual_kv_bytes
from nybble_model.planning.sizes import SizedModel
from nybble_quantize.job.recipe import Fit

_PROCESS_BYTES = 500_000_000  # on a CPU: Python and torch in the engine, and the HTTP process
_SMALLEST_GPU_BYTES = 4_000_000_000


def serving_flags(model: SizedModel, fit: Fit) -> str | None:
    """The flags of a `nybble serve` that holds the load, or None if there is none."""
    num_devices, length = len(parse_devices("--fit", fit.devices)), _length(model, fit)
    for tensor_size in _tensor_sizes(model, fit):
        if _num_blocks(model, fit, tensor_size) >= fit.max_num_seqs * ceil_div(length, KV_BLOCK):
            split = f" --tensor-parallel-size {tensor_size} --pipeline-parallel-size {num_devices // tensor_size}"
            return f"--max-model-len {length} --max-num-seqs {fit.max_num_seqs}" + split * (num_devices > 1)
    return None


def check_fits(smallest: SizedModel, fit: Fit) -> None:
    if serving_flags(smallest, fit):
        return
    if not (sizes := _tensor_sizes(smallest, fit)):
        raise NybbleError(f"The model has too few heads and layers to split over {fit.devices}.", "Use fewer devices.")
    room = max(_num_blocks(smallest, fit, size) for size in sizes) // fit.max_num_seqs * KV_BLOCK
    weights = format_bytes(sum(matrix.nbytes for matrix in smallest.matrices.values()))
    raise NybbleError(
        f"Even at the fewest bits ({weights} of weights), {fit.devices} cannot hold {fit.max_num_seqs} "
        f"sequences of {_length(smallest, fit)} tokens.",
        f"Use --max-model-len {room} or less, fewer --max-num-seqs, or more memory." if room else "Use more memory.",
    )


def _length(model: SizedModel, fit: Fit) -> int:
    return fit.max_model_len or model.layout.spec.max_position_embeddings


def _tensor_sizes(model: SizedModel, fit: Fit) -> list[int]:
    """Smallest first, since stages do not need a fast link."""
    spec, count = model.layout.spec, len(parse_devices("--fit", fit.devices))
    sizes = range(1, min(count, spec.num_attention_heads) + 1)
    return [size for size in sizes if count % size == 0 and count // size <= spec.num_layers]


def _num_blocks(model: SizedModel, fit: Fit, tensor_size: int) -> int:
    """Of KV cache. Where the checkpoint will be served is not known, so it must fit a CPU and a GPU alike."""
    devices = parse_devices("--fit", fit.devices)

    def plan(on_gpu: bool) -> MemoryPlan:
        workload = Workload(
            on_gpu=on_gpu,
            activation_bytes=2 if on_gpu else 4,
            kv_bytes=usual_kv_bytes(model.layout.spec, on_gpu=on_gpu),
            max_model_len=_length(model, fit),
            max_num_seqs=fit.max_num_seqs,
        )
        usable = [usable_on(nbytes if on_gpu else nbytes - _PROCESS_BYTES, on_gpu=on_gpu) for nbytes in devices]
        return plan_memory(model, workload, tensor_size, usable)

    return min(plan(on_gpu).num_blocks for on_gpu in {False, devices[0] >= _SMALLEST_GPU_BYTES})
