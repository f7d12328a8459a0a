"""The memory that quantizing takes at its peak, and the check that so much is free.

The factors below count the temporaries that are alive at once. tests/quantize/job/test_memory.py holds the result
against what torch allocates.
"""

import math
from dataclasses import dataclass

import torch

from nybble_kernels.packing import CHUNK_WEIGHTS
from nybble_model.architecture.sites import Site
from nybble_model.architecture.spec import LayerSpec
from nybble_model.architecture.splits import HeadSplit
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.host import free_memory_bytes
from nybble_model.planning.sizes import SizedModel
from nybble_quantize.calibration import drift
from nybble_quantize.calibration.stream import BATCH_TOKENS, side_floats
from nybble_quantize.job.layer_quantizer import Texts
from nybble_quantize.job.recipe import Recipe
from nybble_quantize.methods.solver import GPTQ_ROWS

_FP32_BYTES = 4
_FACTORING_SQUARES = 3  # the Hessian, and its Cholesky factor in both orders
_ROUNDING_SQUARES = 2  # the Hessian and the factor
_FACTORING_CHUNKS = 2  # a chunk of rows is loaded by then
_SPARE_ROWS = 1024  # for the rows that are sampled from each matrix, and for strips of the Hessian
_CPU_ROUNDING_CHUNKS = 7
_GPU_ROUNDING_CHUNKS = 10  # a GPU searches the grids of a whole chunk at once
_FORWARD_ACTIVATIONS = 1.5  # of all that a layer's sites read and write
_BACKWARD_ACTIVATIONS = 3
_ATTENTION_SCORES = 3  # in fp32 with a mask, a GPU may compute attention without a fused kernel
_VOCABULARY_SCAN_BYTES = 100_000_000  # several chunks of logits and of the head


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryNeeds:
    """What a run holds on the host wherever it computes, and what it holds on the device that computes."""

    host_bytes: int
    device_bytes: int


def check_memory(model: SizedModel, recipe: Recipe, texts: Texts, device: torch.device) -> None:
    """Refuse a run for which the host or the GPU has too little memory."""

    def check(kind: str, needed_bytes: int, free_bytes: int, remedy: str) -> None:
        if needed_bytes > free_bytes:
            cause = f"Quantizing needs about {format_bytes(needed_bytes)} of {kind}"
            raise NybbleError(f"{cause}, but {format_bytes(free_bytes)} is free.", remedy)

    on_gpu = device.type != "cpu"
    needs = memory_needs(model, recipe, texts, on_gpu=on_gpu)
    calibrates = recipe.steps.calibrates
    host_bytes = needs.host_bytes if on_gpu else needs.host_bytes + needs.device_bytes
    remedy = "Free some, or use fewer --samples, or --samples 0." if calibrates else "Free some."
    check("memory", host_bytes, free_memory_bytes(), remedy)
    if device.type == "cuda":
        remedy = "Free some, or use --device cpu or --samples 0." if calibrates else "Free some, or use --device cpu."
        check("GPU memory", needs.device_bytes, torch.cuda.mem_get_info(device)[0], remedy)


def memory_needs(model: SizedModel, recipe: Recipe, texts: Texts, *, on_gpu: bool) -> MemoryNeeds:
    """An upper estimate of the tensors that a run holds at once."""
    layout = model.layout
    spec = layout.spec
    calibration_width = spec.hidden_size + max(_input_width(site) for site in spec.sites())
    if any(sublayer.parallel for layer in spec.layers for sublayer in layer.sublayers):
        calibration_width += spec.hidden_size  # the input that parallel sublayers share
    stream_floats = calibration_width * _num_tokens(texts.calibration)
    stream_floats += 2 * spec.hidden_size * _num_tokens(texts.held_out)
    stream_floats += side_floats(spec, _num_tokens(texts.calibration))
    if recipe.steps.carry:
        stream_floats += spec.hidden_size * min(_num_tokens(texts.calibration), drift.MOST_TOKENS + BATCH_TOKENS)
    stream_floats += 2 * side_floats(spec, _num_tokens(texts.held_out))
    # A finished part waits on the host, in at most 8 bits a weight, and is copied once to be written.
    part_bytes = 2 * max(sum(map(math.prod, layout.matrices(part).values())) for part in layout.parts())

    phases = [_VOCABULARY_SCAN_BYTES + _solving_bytes(model.matrices[layout.head].shape, recipe, on_gpu=on_gpu)]
    for index, layer in enumerate(spec.layers):
        matrices = [model.matrices[module] for module in layout.matrices(index)]
        loaded_bytes = sum(matrix.nbytes for matrix in matrices)
        phases.append(loaded_bytes + _layer_bytes(layer, recipe, texts, on_gpu=on_gpu))
    return MemoryNeeds(host_bytes=_FP32_BYTES * stream_floats + part_bytes, device_bytes=max(phases))


def _layer_bytes(layer: LayerSpec, recipe: Recipe, texts: Texts, *, on_gpu: bool) -> int:
    """The most that any phase of a layer takes, beside its stored weights."""
    batch_tokens = max(_batch_tokens(texts.calibration), _batch_tokens(texts.held_out))
    # What is dequantized at once, and what a token reads and writes: of experts, one and `top_k`.
    num_weights = sum(
        math.prod(site.shape(module)) // site.num_experts for site in layer.sites for module in site.modules
    )
    width = sum(_input_width(site) + site.scratch_width + _output_width(site) for site in layer.sites)
    score_floats = 0
    if on_gpu:
        window = max(map(len, texts.calibration + texts.held_out))
        score_floats = _ATTENTION_SCORES * _num_heads(layer) * window * batch_tokens

    forward_floats = _FORWARD_ACTIVATIONS * width * batch_tokens + score_floats + num_weights / 2
    phases = [_FP32_BYTES * forward_floats]
    if recipe.allocation == "measured":  # autograd keeps every matrix dequantized
        phases.append(_FP32_BYTES * (_BACKWARD_ACTIVATIONS * width * batch_tokens + score_floats + num_weights))
    for sublayer in layer.sublayers:
        for site in sublayer.sites:
            # Beside the Hessian, the pooled one of experts or the drift.
            extra_bytes = _FP32_BYTES * site.num_inputs**2 if site.is_routed and recipe.steps.calibrates else 0
            if recipe.steps.carry and site == layer.sites[-1] and drift.can_carry(layer):
                extra_bytes = _FP32_BYTES * site.num_inputs * _output_width(site)
            if recipe.steps.calibrates:
                phases.append(extra_bytes + _FP32_BYTES * (site.num_inputs**2 + forward_floats))
            for module in site.modules:
                num_rows, num_inputs = site.shape(module)
                if recipe.steps.calibrates:  # each expert is then rounded apart
                    num_rows //= site.num_experts
                phases.append(extra_bytes + _solving_bytes((num_rows, num_inputs), recipe, on_gpu=on_gpu))
    return int(max(phases))


def _solving_bytes(shape: tuple[int, int], recipe: Recipe, *, on_gpu: bool) -> int:
    """What rounding one matrix takes, with its Hessian."""
    num_outputs, num_inputs = shape
    square = num_inputs**2 if recipe.steps.calibrates else 0
    chunk = CHUNK_WEIGHTS
    if recipe.steps.rounding == "gptq":
        chunk = max(chunk, GPTQ_ROWS * num_inputs)
    chunk = min(chunk, num_outputs * num_inputs)
    factoring = _FACTORING_SQUARES * square + _FACTORING_CHUNKS * chunk
    rounding = _ROUNDING_SQUARES * square + (_GPU_ROUNDING_CHUNKS if on_gpu else _CPU_ROUNDING_CHUNKS) * chunk
    return _FP32_BYTES * (max(factoring, rounding) + _SPARE_ROWS * num_inputs)


def _input_width(site: Site) -> int:
    """The floats that a token brings to the site."""
    return site.num_inputs * (site.top_k or 1) if site.writes_residual else site.num_inputs


def _output_width(site: Site) -> int:
    return (site.top_k or 1) * sum(projection.width for projection in site.projections)


def _num_heads(layer: LayerSpec) -> int:
    return sum(site.input_split.num_heads for site in layer.sites if isinstance(site.input_split, HeadSplit))


def _num_tokens(windows: list[list[int]]) -> int:
    return sum(map(len, windows))


def _batch_tokens(windows: list[list[int]]) -> int:
    if not windows:
        return 0
    return min(_num_tokens(windows), max(BATCH_TOKENS, len(windows[0])))
