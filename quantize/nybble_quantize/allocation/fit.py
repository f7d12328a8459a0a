"""Whether a checkpoint, still on paper, would let a server hold a load."""

from nybble_model.errors import NybbleError, format_bytes
from nybble_model.planning.devices import parse_devices, usable_on
from nybble_model.planning.kv_cache import usual_kv_bytes
from nybble_model.planning.memory import Workload, plan_memory
from nybble_model.planning.sharding import max_tensor_size
from nybble_model.planning.sizes import SizedModel
from nybble_model.planning.slots import FEWEST_SNAPSHOTS
from nybble_quantize.allocation.settings import Fit

_PROCESS_BYTES = 500_000_000  # on a CPU: Python and torch in the engine, and the HTTP process
_SMALLEST_GPU_BYTES = 4_000_000_000


def serving_flags(model: SizedModel, fit: Fit) -> str | None:
    """The flags of a `nybble serve` that holds the load, or None if there is none."""
    num_devices = len(parse_devices("--fit", fit.devices))
    length = _wanted_length(model, fit)
    for tensor_size in _tensor_sizes(model, fit):
        if _longest_length(model, fit, tensor_size) < length:
            continue
        flags = f"--max-model-len {length} --max-num-seqs {fit.max_num_seqs}"
        if num_devices > 1:
            flags += f" --tensor-parallel-size {tensor_size} --pipeline-parallel-size {num_devices // tensor_size}"
        return flags
    return None


def check_fits(smallest: SizedModel, fit: Fit) -> None:
    """Refuse a load that the devices cannot hold even with the smallest checkpoint."""
    if serving_flags(smallest, fit):
        return
    tensor_sizes = _tensor_sizes(smallest, fit)
    if not tensor_sizes:
        raise NybbleError(f"The model has too few heads and layers to split over {fit.devices}.", "Use fewer devices.")
    longest = max(_longest_length(smallest, fit, size) for size in tensor_sizes)
    weights = format_bytes(sum(matrix.nbytes for matrix in smallest.matrices.values()))
    remedy = "Use more memory."
    if longest:
        remedy = f"Use --max-model-len {longest} or less, fewer --max-num-seqs, or more memory."
    raise NybbleError(
        f"Even at the fewest bits ({weights} of weights), {fit.devices} cannot hold {fit.max_num_seqs} "
        f"sequences of {_wanted_length(smallest, fit)} tokens.",
        remedy,
    )


def _wanted_length(model: SizedModel, fit: Fit) -> int:
    return fit.max_model_len or model.layout.spec.max_position_embeddings


def _tensor_sizes(model: SizedModel, fit: Fit) -> list[int]:
    """Those that use every device. Smallest first, since stages do not need a fast link."""
    spec = model.layout.spec
    num_devices = len(parse_devices("--fit", fit.devices))
    sizes = range(1, min(num_devices, max_tensor_size(spec)) + 1)
    return [size for size in sizes if num_devices % size == 0 and num_devices // size <= spec.num_layers]


def _longest_length(model: SizedModel, fit: Fit, tensor_size: int) -> int:
    """The greatest length, up to the one wanted, at which all the sequences fit, with any recurrent state.

    Where the checkpoint will be served is not known, so it must fit a CPU and a GPU alike.
    """
    devices = parse_devices("--fit", fit.devices)
    length = _wanted_length(model, fit)

    def longest_on(*, on_gpu: bool) -> int:
        workload = Workload(
            on_gpu=on_gpu,
            activation_bytes=2 if on_gpu else 4,
            kv_bytes=usual_kv_bytes(model.layout.spec, on_gpu=on_gpu),
            max_model_len=length,
            max_num_seqs=fit.max_num_seqs,
        )
        usable = [usable_on(nbytes if on_gpu else nbytes - _PROCESS_BYTES, on_gpu=on_gpu) for nbytes in devices]
        kv = plan_memory(model, workload, tensor_size, usable).kv
        return kv.with_slots(fit.max_num_seqs + FEWEST_SNAPSHOTS).longest_context(length, fit.max_num_seqs)

    if devices[0] < _SMALLEST_GPU_BYTES:
        return longest_on(on_gpu=False)
    return min(longest_on(on_gpu=False), longest_on(on_gpu=True))
