"""Runs the decoder without the engine. Threads stand in for ranks, so that many splits can be tried quickly."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from threading import Barrier

import msgspec
import torch

from nybble_kernels.cpu.backend import CpuBackend
from nybble_kernels.doctor.inputs import random_trellis
from nybble_model.checkpoint import Checkpoint
from nybble_model.formats.nybble import store_packed
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import Shard, make_shard
from nybble_model.storage.file_checks import record_files
from nybble_model.storage.manifest import FORMAT_VERSION, write_manifest
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM
from nybble_model.storage.writer import ShardWriter
from tests.builders import make_batch, random_affine, random_codebook, random_transform

# How to build a weight, with its bits, its group size and further options.
EVERY_KIND = [
    (random_affine, 3, 64, {}),
    (random_codebook, 8, 64, {"pairs": True}),
    (random_codebook, 4, 64, {}),
    (random_trellis, 4, 128, {}),
]


def with_every_weight_type(source, output, manifest, kinds=EVERY_KIND):
    """The model with random packed matrices, whose kinds and transforms change from one to the next."""
    original, tensors, layers = Checkpoint(source), {}, {}
    kinds = cycle(kinds)
    transforms = cycle(
        [None, {"permute": False, "hadamard": 64}, {"scale": False}, {"hadamard": 16}, {"permute": False}]
    )
    for seed, (name, matrix) in enumerate(original.matrices.items()):
        (n, k), (build, bits, group_size, options), settings = matrix.shape, next(kinds), next(transforms)
        is_table = name in (*original.layout.token_tables, original.layout.names.position_embedding)
        transform = random_transform(k, **settings, seed=seed) if settings and not is_table else None
        weight = build(n, transform.width(k) if transform else k, bits, group_size, seed=seed, **options)
        weight.scales.mul_(0.4)
        layers[name], stored = store_packed(name, weight, transform)
        tensors |= stored
    output.mkdir()
    writer = ShardWriter(output, 1)
    writer.write(tensors | {name: vector.read() for name, vector in original.vectors.items()})
    quantization = {"quant_method": "nybble", "format_version": FORMAT_VERSION}
    writer.finish(original.config | {"quantization_config": quantization}, source, index_stem=NYBBLE_INDEX_STEM)
    changes = {"layers": layers, "checksums": writer.checksums, "files": record_files(output)}
    write_manifest(output, msgspec.structs.replace(manifest, **changes))
    return output


def logits_on_threads(checkpoint, tensor_size, boundaries, ids, *, int8=False):
    """[len(ids), vocab], with the stages split at `boundaries`."""
    barrier, parts, outputs = Barrier(tensor_size, timeout=60), {}, [None] * tensor_size

    def run(rank):
        def all_reduce(x):
            parts[rank % tensor_size] = x.clone()
            barrier.wait()
            x.copy_(sum(parts[part] for part in range(tensor_size)))
            barrier.wait()

        ops = CpuBackend(num_threads=1, kv_dtype=torch.float32, int8_activations=int8)
        decoder = Decoder(ops, checkpoint, make_shard(checkpoint.spec, tensor_size, boundaries, rank), all_reduce)
        blocks = list(range(len(ids) // 16 + 1))
        num_groups = len(checkpoint.spec.cache_groups)
        batch = make_batch([range(len(ids))], [blocks], ids, num_groups=num_groups)
        batch = dataclasses.replace(batch, hidden=outputs[rank % tensor_size])
        return decoder(batch, decoder.new_kv_caches([len(blocks)] * num_groups))

    for stage in range(len(boundaries) - 1):
        with ThreadPoolExecutor(tensor_size) as pool:
            outputs = list(pool.map(run, range(stage * tensor_size, (stage + 1) * tensor_size)))
    return torch.cat(outputs, dim=1)


def logits_in_steps(ops, checkpoint, ids, steps):
    """[len(ids), vocab] from one rank, which computes each range of positions in `steps` in turn."""
    decoder = Decoder(ops, checkpoint, Shard.whole(checkpoint.spec))
    blocks = list(range(len(ids) // 16 + 1))
    num_groups = len(checkpoint.spec.cache_groups)
    caches = decoder.new_kv_caches([len(blocks)] * num_groups)
    logits = []
    for step in steps:
        batch = make_batch([step], [blocks], ids[step.start : step.stop], ops.device, num_groups=num_groups)
        logits.append(decoder(batch, caches).clone())
    return torch.cat(logits)
