"""Writes random models to disk: a dense one to quantize, and a packed one to serve."""

import itertools
import json
import random
import string
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from gpu_stages.random_model import RandomModel
from nybble.bench.words import WORDS
from nybble_kernels.doctor.shapes import Mix
from nybble_kernels.weights import DenseWeight
from nybble_model.architecture.families import read_layout
from nybble_model.formats.dense import dense_tensors
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.nybble import store_packed
from nybble_model.formats.stacks import published_stacks, unstack
from nybble_model.nn.expert_probe import record_experts
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import Overlay
from nybble_model.storage import manifest
from nybble_model.storage.file_checks import record_files
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM
from nybble_model.storage.writer import ShardWriter
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.quality.evidence import ModelRun, measure

_END = "<|end|>"
_TEMPLATE = "{% for message in messages %}{{ message.content }}" + _END + "{% endfor %}"
_PROBE_TOKENS = 48


def write_dense(folder: Path, config: dict[str, Any], device: torch.device) -> None:
    """Write an unquantized model whose weights are drawn on `device`."""
    layout = read_layout(config)
    writer = _new_writer(folder, len(layout.parts()))
    for part in layout.parts():
        tensors = {name: torch.ones(shape, dtype=torch.float16) for name, shape in layout.vector_shapes(part).items()}
        for module, shape in layout.matrices(part).items():
            values = torch.randn(shape, dtype=torch.float16, device=device) * shape[1] ** -0.5
            tensors |= dense_tensors(layout, module, values)
        writer.write(unstack(tensors, published_stacks(layout, part)))
    _finish(writer, config, "model")


def write_packed(folder: Path, config: dict[str, Any], mix: Mix, device: torch.device) -> None:
    """Write a nybble checkpoint. Its probe is computed on `device` by the reference, as the quantizer computes it."""
    model = RandomModel(config, mix, device)
    layout = model.layout
    writer = _new_writer(folder, len(layout.parts()))
    records = {}
    for part in layout.parts():
        tensors = {name: model.vectors[name].read() for name in layout.vectors(part)}
        for module in layout.matrices(part):
            matrix = model.matrices[module]
            if isinstance(matrix.weight, DenseWeight):
                tensors |= dense_tensors(layout, module, matrix.weight.values)
                continue
            records[module], packed = store_packed(module, matrix.weight, matrix.transform)
            tensors |= packed
        writer.write(tensors)
    settings = {"quant_method": manifest.QUANT_METHOD, "format_version": manifest.FORMAT_VERSION}
    _finish(writer, config | {"quantization_config": settings}, NYBBLE_INDEX_STEM)

    evidence, probe = _score(model, device)
    contents = manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        source=manifest.SourceRecord(model="random weights", revision=None, digest=None),
        recipe=manifest.RecipeRecord(method="auto", bits=4, group_size=None, calibration=None),
        cost=manifest.CostRecord(seconds=0, peak_memory_bytes=0, errors={}, notes=[]),
        sensitivity_kind="estimated",
        evidence=evidence,
        probe=probe,
        layers=records,
        checksums=writer.checksums,
        files=record_files(folder),
    )
    manifest.write_manifest(folder, contents)


def _score(model: RandomModel, device: torch.device) -> tuple[manifest.Evidence | None, manifest.Probe]:
    """Only a probe, as the model has no original."""
    spec = model.layout.spec
    ops = ExactBackend(device)
    windows = [random.Random(0).sample(range(spec.vocab_size), min(_PROBE_TOKENS, spec.max_position_embeddings // 4))]
    embedding = model.layout.names.embedding
    table = model.matrices[embedding]
    on_host = InMemoryWeight(table.weight.to(torch.device("cpu")), table.transform)  # where a stream looks tokens up
    stream = Stream(windows, Overlay(model, {embedding: on_host}), ops)
    signatures = {}
    for layer_spec in spec.layers:
        layer = DecoderLayer(ops, model, layer_spec)
        stream.advance(layer)
        signatures |= record_experts(ops, layer)
    run = ModelRun(model, stream.hidden)
    evidence, probe = measure(windows, None, run, ops, text="random tokens")
    return evidence, msgspec.structs.replace(probe, experts=signatures)


def _new_writer(folder: Path, num_shards: int) -> ShardWriter:
    folder.mkdir()
    return ShardWriter(folder, num_shards)


def _finish(writer: ShardWriter, config: dict[str, Any], index_stem: str) -> None:
    with tempfile.TemporaryDirectory() as source:
        _write_tokenizer(Path(source), config["vocab_size"])
        writer.finish(config, Path(source), index_stem=index_stem)


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Each word of `nybble bench` is one token, and nearly every token is a word, which a stream sends at once."""
    bench_words = sorted(WORDS)
    filler = ("".join(letters) for letters in itertools.product(string.ascii_uppercase, repeat=4))
    words = (f"Ġ{word}" for word in itertools.chain(bench_words, filler))  # byte-level BPE's spelling of a space
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    vocabulary = dict(zip(tokens, range(vocab_size - 1), strict=False))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": _END, "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
