"""Pools the decoder's outputs into embeddings.

An input may be computed in chunks. Each chunk's result is the pool so far, which the next chunk's work brings back, so
a worker keeps nothing for a sequence. Rows are added one by one in float64, and each vector goes through the modules
alone. So on a CPU an embedding has the same bits however its input was chunked or batched.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from nybble_model.architecture.embedder import (
    DenseModule,
    Embedder,
    LayerNormModule,
    NormalizeModule,
    PoolingMode,
    VectorModule,
)
from nybble_model.errors import NybbleError
from nybble_model.storage.tensor_store import CHECK_SAME_MODEL, TensorStore
from nybble_model.storage.weight_files import PickleFile, SafetensorsFile
from nybble_model.textfiles import refuse_lfs_pointer
from nybble_server.engine.plan import Plan, Result, Work
from nybble_server.engine.sampling_params import PoolingParams

_Step = Callable[[Tensor], Tensor]  # from one float32 vector to the next


class Pooler:
    """Takes the place of the sampler, on the rank that has the model's output."""

    def __init__(self, embedder: Embedder, folder: Path, outputs: Tensor) -> None:
        """`outputs` is the [max_tokens_per_step, hidden_size] buffer that `hidden_sink` is to fill."""
        self._embedder = embedder
        self._outputs = outputs
        self._modules = [_load_module(module, folder, outputs.device) for module in embedder.modules]

    def hidden_sink(self, slots: Tensor, hidden: Tensor) -> None:
        """The decoder's `HiddenSink`."""
        self._outputs[: len(hidden)].copy_(hidden)

    def pool(self, plan: Plan) -> list[Result]:
        """The results of the step that has just run, all of whose works pool."""
        lengths = [len(work.token_ids) for work in plan]
        by_work = self._outputs[: sum(lengths)].split(lengths)
        return [self._pool_work(work, rows) for work, rows in zip(plan, by_work, strict=True)]

    def _pool_work(self, work: Work, rows: Tensor) -> Result:
        params = work.pooling
        assert params is not None
        first = max(work.start, params.start)
        if first >= work.end:
            return Result()
        rows = rows[first - work.start :].double()
        modes = self._embedder.modes
        earlier: list[Tensor | None] = [None] * len(modes)
        if first > params.start:
            joined = torch.frombuffer(bytearray(work.pooled), dtype=torch.float64).to(rows.device)
            earlier = list(joined.view(len(modes), -1))
        pools = [_extend(mode, pool, rows, first) for mode, pool in zip(modes, earlier, strict=True)]
        if work.end < work.num_prompt_tokens:
            return Result(pooled=_as_bytes(torch.cat(pools)))

        positions = range(params.start, work.end)
        means = [pool / _total_weight(mode, positions) for mode, pool in zip(modes, pools, strict=True)]
        embedding = self._finish(torch.cat(means).float(), params)
        if not embedding.isfinite().all():
            return Result(failed=True)
        return Result(pooled=_as_bytes(embedding))

    def _finish(self, vector: Tensor, params: PoolingParams) -> Tensor:
        for module in self._modules:
            vector = module(vector)
        if params.normalize:
            vector = _normalize(vector)
        vector = vector[: self._embedder.width]
        if params.dimensions is None:
            return vector
        vector = vector[: params.dimensions]
        return _normalize(vector) if params.normalize else vector


def _extend(mode: PoolingMode, pool: Tensor | None, rows: Tensor, first_position: int) -> Tensor:
    """One mode's pool after these [num_tokens, hidden_size] rows. `pool` is that of the rows before them, if any."""
    if mode == "weightedmean":  # a token weighs its position, counted from 1
        weights = torch.arange(first_position + 1, first_position + 1 + len(rows), device=rows.device)
        rows = rows * weights[:, None]
    if pool is not None:
        rows = torch.cat([pool[None], rows])
    match mode:
        case "cls":
            return rows[0]
        case "lasttoken":
            return rows[-1]
        case "max":
            return rows.amax(dim=0)
        case _:
            return rows.cumsum(dim=0)[-1]  # `sum` would group the rows in a way that depends on their number


def _total_weight(mode: PoolingMode, positions: range) -> float:
    """What a mode's pool of those positions is divided by."""
    match mode:
        case "mean":
            return len(positions)
        case "mean_sqrt_len_tokens":
            return math.sqrt(len(positions))
        case "weightedmean":
            return len(positions) * (positions.start + 1 + positions.stop) / 2
        case _:
            return 1


def _normalize(vector: Tensor) -> Tensor:
    return functional.normalize(vector, dim=0)


def _as_bytes(vector: Tensor) -> bytes:
    return vector.cpu().numpy().tobytes()


def _load_module(module: VectorModule, folder: Path, device: torch.device) -> _Step:
    if isinstance(module, NormalizeModule):
        return _normalize
    path = folder / module.weights_file
    if isinstance(module, LayerNormModule):
        shape = (module.dimension,)
        tensors = _read_tensors(path, {"norm.weight": shape, "norm.bias": shape}, device)
        return partial(
            functional.layer_norm, normalized_shape=shape, weight=tensors["norm.weight"], bias=tensors["norm.bias"]
        )
    return _load_dense(module, path, device)


def _load_dense(module: DenseModule, path: Path, device: torch.device) -> _Step:
    shapes: dict[str, tuple[int, ...]] = {"linear.weight": (module.out_features, module.in_features)}
    if module.has_bias:
        shapes["linear.bias"] = (module.out_features,)
    if module.has_residual and module.in_features != module.out_features:
        shapes["residual.weight"] = shapes["linear.weight"]
    tensors = _read_tensors(path, shapes, device)
    activation: _Step = getattr(torch.nn, module.activation)()

    def dense(x: Tensor) -> Tensor:
        y = activation(functional.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))
        if "residual.weight" in tensors:
            return y + functional.linear(x, tensors["residual.weight"])
        return y + x if module.has_residual else y

    return dense


def _read_tensors(path: Path, shapes: dict[str, tuple[int, ...]], device: torch.device) -> dict[str, Tensor]:
    """In float32, the tensors of a file that must hold these and no others."""
    refuse_lfs_pointer(path)
    file = SafetensorsFile(path) if path.suffix == ".safetensors" else PickleFile(path, stays_mapped=True)
    store = TensorStore(path, [file], prefix="")
    tensors = {name: store.find(name, shape).read().to(device, torch.float32) for name, shape in shapes.items()}
    unused = store.unused(skippable=())
    if unused:
        raise NybbleError(f"{path} holds {unused[0][:200]!r}, which its module has no place for.", CHECK_SAME_MODEL)
    return tensors
