"""The quantizer's main loop: load a block, run the text through it, solve, write its shard, drop it."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from nybble_kernels.reference.backend import ReferenceBackend
from nybble_kernels.weights import DenseWeight, Weight
from nybble_model.checkpoint import Checkpoint
from nybble_model.decoder import Block
from nybble_model.devices import pick_device
from nybble_model.errors import NybbleError, format_bytes
from nybble_model.folder import ModelFolder
from nybble_model.formats.nybble import QUANT_METHOD, store_packed
from nybble_model.host import free_memory_bytes, peak_resident_bytes, usable_cpus
from nybble_model.layers import Norm, Positions
from nybble_model.layout import ROLES
from nybble_model.manifest import (
    FORMAT_VERSION,
    CalibrationRecord,
    Cost,
    Evidence,
    Layer,
    Manifest,
    Probe,
    RecipeRecord,
    Source,
    write_manifest,
)
from nybble_model.sharding import Shard
from nybble_model.tokenizer import Tokenizer
from nybble_model.writer import ShardWriter, staged_folder
from nybble_quantize import texts
from nybble_quantize.evidence import affordable_tokens, measure
from nybble_quantize.matrices import Quantized, check_range, quantize_matrices
from nybble_quantize.progress import show_progress
from nybble_quantize.recipe import Recipe
from nybble_quantize.statistics import DAMPING, InputStatistics
from nybble_quantize.stream import Stream

log = logging.getLogger(__name__)

_HELD_OUT_WINDOW = 256


@torch.inference_mode()
def quantize_model(source: ModelFolder, output: Path, recipe: Recipe, *, quiet: bool = False) -> Manifest:
    started = time.monotonic()
    checkpoint = Checkpoint(source.path)
    if checkpoint.format != "dense":
        raise NybbleError(f"{source.name} is already quantized.", "Start from the unquantized model.")
    recipe = recipe.resolved(checkpoint.spec)
    assert recipe.group_size is not None
    torch.set_num_threads(usable_cpus())
    run = _Run(checkpoint, recipe)

    num_layers = checkpoint.spec.num_layers
    with staged_folder(output) as folder, show_progress(num_layers + 2, quiet=quiet) as report:
        writer = ShardWriter(folder, num_layers + 2)
        layers: dict[str, Layer] = {}
        errors: dict[str, float] = {}

        def write(step: str, quantized: dict[str, Quantized], kept: dict[str, Tensor]) -> None:
            for module, result in quantized.items():
                layers[module], tensors = store_packed(module, result.weight)
                errors[module] = round(result.error, 5)
                kept |= tensors
            writer.write(kept)
            report(step, {module: errors[module] for module in quantized} or {run.layout.head: errors[run.layout.head]})

        write("embedding", *run.embedding())
        for layer in range(num_layers):
            write(f"block {layer}", *run.block(layer))
        write("head", *run.head())

        settings = {"quant_method": QUANT_METHOD, "format_version": FORMAT_VERSION, "bits": recipe.bits}
        writer.finish(checkpoint.config | {"quantization_config": settings}, source.path)
        evidence, probe = run.evidence()
        seconds = round(time.monotonic() - started, 1)
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            source=Source(model=source.name, revision=source.revision),
            recipe=RecipeRecord(
                method=recipe.method, bits=recipe.bits, group_size=recipe.group_size, calibration=run.calibration_record
            ),
            cost=Cost(seconds=seconds, peak_memory_bytes=peak_resident_bytes(), errors=errors, notes=run.notes),
            evidence=evidence,
            probe=probe,
            layers=layers,
            checksums=writer.checksums,
        )
        write_manifest(folder, manifest)
    return manifest


Step = tuple[dict[str, Quantized], dict[str, Tensor]]  # quantized matrices, and tensors kept as they are


class _Run:
    """The steps, in order. Three streams pass through them: the calibration text through the quantized
    model so far, and the held-out text through both that and the original."""

    def __init__(self, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self._checkpoint, self._recipe, self._spec = checkpoint, recipe, checkpoint.spec
        self.layout = checkpoint.layout
        self._ops = ReferenceBackend(pick_device(recipe.device))
        self.notes: list[str] = []
        self.calibration_record: CalibrationRecord | None = None

        tokenizer = Tokenizer(checkpoint.folder)
        length = min(_HELD_OUT_WINDOW, self._spec.max_position_embeddings)
        num_tokens = recipe.evidence_tokens or affordable_tokens(checkpoint.num_parameters, self._ops.device)
        rows = texts.read_rows(texts.HELD_OUT)
        self._held_out = texts.make_windows(rows, tokenizer, count=max(1, num_tokens // length), length=length)
        self._windows = self._calibration_windows(tokenizer) if recipe.method == "gptq" else []
        if max(map(max, self._held_out + self._windows)) >= self._spec.vocab_size:
            raise NybbleError("The tokenizer has more tokens than the model.", "Put the model's own in its folder.")
        self._check_memory()

    def embedding(self) -> Step:
        names, matrices = self.layout.names, self._checkpoint.matrices
        quantized = self._quantize([names.embedding], "tied" if self._spec.tie_word_embeddings else "embedding", None)
        table = quantized[names.embedding].weight
        self._head: Weight | None = table if self._spec.tie_word_embeddings else None
        positions = Positions(self._ops, self._checkpoint, with_table=True)

        def start(windows: list[list[int]], embedding: Callable[[slice], Weight]) -> Stream:
            return Stream(windows, embedding, positions, self._ops, self._spec)

        self._original = start(self._held_out, matrices[names.embedding].read)
        self._quantized = start(self._held_out, table.rows)
        self._calibration = start(self._windows, table.rows) if self._windows else None
        if not names.position_embedding:
            return quantized, {}
        learned = matrices[names.position_embedding].read()
        assert isinstance(learned, DenseWeight)
        return quantized, {f"{names.position_embedding}.weight": learned.values}

    def block(self, layer: int) -> Step:
        vectors = self._vectors(layer)
        block = Block(self._ops, self._checkpoint, layer, Shard.whole(self._spec))
        self._original.advance(block)
        quantized: dict[str, Quantized] = {}
        for role in ROLES:  # each projection is fitted to the outputs of the quantized ones before it
            modules = self.layout.linears(layer, role)
            inputs: InputStatistics | Tensor | None
            if self._calibration:
                inputs = self._calibration.observe(block, role, self._checkpoint.matrices[modules[0]].shape[1])
            else:
                inputs = _guess_energy({"qkv": block.attention_norm, "up": block.mlp_norm}.get(role))
            quantized |= self._quantize(modules, "block", inputs)
            block.projections[role] = block.load_projection(role, {name: quantized[name].weight for name in modules})
        self._quantized.advance(block)
        if self._calibration:
            self._calibration.advance(block)
        return quantized, vectors

    def head(self) -> Step:
        vectors = self._vectors(None)
        self._final_norm = Norm(self._ops, self._checkpoint, self.layout.names.final_norm)
        if self._spec.tie_word_embeddings:
            return {}, vectors
        norm = self._final_norm
        inputs = self._calibration.observe_head(norm) if self._calibration else _guess_energy(norm)
        quantized = self._quantize([self.layout.head], "head", inputs)
        self._head = quantized[self.layout.head].weight
        return quantized, vectors

    def evidence(self) -> tuple[Evidence, Probe]:
        assert self._head is not None
        original, quantized = (
            self._final_norm(s.hidden.to(self._ops.device)) for s in (self._original, self._quantized)
        )
        heads = (self._checkpoint.matrices[self.layout.head].read, self._head.rows)
        return measure(self._held_out, (original, quantized), heads, self._spec.vocab_size)

    def _quantize(
        self,
        modules: list[str],
        part: Literal["block", "tied", "embedding", "head"],
        inputs: InputStatistics | Tensor | None,
    ) -> dict[str, Quantized]:
        matrices = {module: self._checkpoint.matrices[module] for module in modules}
        quantized = quantize_matrices(matrices, self._recipe.scheme(part), inputs, self._ops.device)
        if isinstance(inputs, InputStatistics) and inputs.factor.damping > DAMPING:
            self._note(f"The Hessian of {modules[0]} needed a damping of {inputs.factor.damping:g}.")
        return quantized

    def _vectors(self, layer: int | None) -> dict[str, Tensor]:
        vectors = {name: self._checkpoint.vectors[name].read() for name in self.layout.vectors(layer)}
        for name, values in vectors.items():
            check_range(name, values)
        return vectors

    def _calibration_windows(self, tokenizer: Tokenizer) -> list[list[int]]:
        path, count, length = self._recipe.calibration, self._recipe.samples, self._recipe.seq_len
        assert count and length
        windows = texts.make_windows(texts.read_rows(path or texts.CALIBRATION), tokenizer, count=count, length=length)
        num_tokens, name = sum(map(len, windows)), path.name if path else "built-in corpus"
        self.calibration_record = CalibrationRecord(
            text=name, samples=len(windows), seq_len=length, num_tokens=num_tokens
        )
        if num_tokens < count * length:
            self._note(f"The calibration text has {num_tokens} tokens, fewer than the {count} x {length} asked for.")
        if num_tokens < self._spec.intermediate_size:
            self._note(
                f"{num_tokens} calibration tokens cannot describe a layer of {self._spec.intermediate_size} inputs. "
                "Expect little gain over rtn; use more text."
            )
        return windows

    def _check_memory(self) -> None:
        spec = self._spec
        states = 4 * spec.hidden_size * sum(map(len, self._windows + 2 * self._held_out))
        block = sum(self._checkpoint.matrices[module].nbytes for module in self.layout.matrices(0))
        solver = 3 * 4 * spec.intermediate_size**2 if self._windows else 0  # the Hessian and two factors
        on_cpu = self._ops.device.type == "cpu"
        needs = {"memory": (states + (2 * block + solver if on_cpu else block), free_memory_bytes())}
        if not on_cpu:
            needs["GPU memory"] = (2 * block + solver, torch.cuda.mem_get_info(self._ops.device)[0])
        for kind, (needed, free) in needs.items():
            if needed > free:
                raise NybbleError(
                    f"Quantizing needs about {format_bytes(needed)} of {kind}, but {format_bytes(free)} is free.",
                    "Free some, or use fewer --samples or --method rtn." if self._windows else "Free some.",
                )

    def _note(self, text: str) -> None:
        log.warning(text)
        self.notes.append(text)


def _guess_energy(norm: Norm | None) -> Tensor | None:
    """Without calibration, the gains of the norm before a layer are all that is known of its inputs."""
    return None if norm is None else norm.weight.square()
