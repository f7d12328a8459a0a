"""An opened model in any format, checked to hold the tensors that its family reads and no others."""

import copy
import hashlib
import logging
import math
import re
from dataclasses import replace
from pathlib import Path

import torch

from nybble_model.architecture.config import dense_dtype_name
from nybble_model.architecture.expert_storage import PerExpert
from nybble_model.architecture.experts import ExpertsSpec, Stack, experts_of
from nybble_model.architecture.families import read_layout
from nybble_model.architecture.layout import DraftHeadLayout
from nybble_model.errors import NybbleError
from nybble_model.formats.dense import LazyDense, find_dense
from nybble_model.formats.dequantized import Dequantized
from nybble_model.formats.gptq import suggest_settings
from nybble_model.formats.lazy import LazyWeight
from nybble_model.formats.nybble import LazyPacked
from nybble_model.formats.reader import FormatReader
from nybble_model.formats.registry import PACKED_FIELDS, reader_for
from nybble_model.formats.repack import Repacked
from nybble_model.formats.save_pretrained import SavePretrainedReader
from nybble_model.formats.stacks import choose_stacks, find_dense_stack, find_stacked_bias
from nybble_model.source import Source, as_source
from nybble_model.storage.embedder_files import is_embedder
from nybble_model.storage.quantization_config import GGUF, SIDE_FILES
from nybble_model.storage.tensor_store import CHECK_SAME_MODEL, StoredTensor

log = logging.getLogger(__name__)

_USUAL_HEAD = "lm_head"  # some tools call every family's head so


class Checkpoint:
    """The lazy `matrices` and `vectors` that a model's layout names, found in its source.

    `notes` say what loads in spite of something. They are logged as warnings, unless `quiet`.
    """

    def __init__(self, model: Source | Path, *, quiet: bool = False) -> None:
        self.source = as_source(model)
        self.folder = self.source.path
        self.config = dict(self.source.config)
        self.format = self.source.quantization.method
        self.manifest = self.source.manifest
        self.layout = read_layout(self.config)
        self.notes: list[str] = []
        self._reader = reader_for(self.source.quantization, self.layout)
        self._store = self.source.open_tensors(self.layout.names.prefix)
        self._untie_if_apart()
        self._tie_if_headless()
        self.spec = self.layout.spec

        self._stacks: dict[str, Stack] = {}  # by module, those whose experts the files hold in a layout of their own
        self._other_names: dict[str, tuple[str, ...]] = {}  # of each router, by module
        self._published: Checkpoint | None = None  # of a dequantized view
        self._find_tensors()

        self._check_tables()
        self._check_biases()
        if self._reader is not None and self.format != GGUF:  # which has no settings, and may be all dense
            self._check_against_settings(self._reader)
        self._check_all_used()
        if not quiet:
            for note in self.notes:
                log.warning("%s", note)

    @property
    def nbytes(self) -> int:
        """The size of all weights, as the kernels take them."""
        matrix_bytes = sum(matrix.nbytes for matrix in self.matrices.values())
        return matrix_bytes + sum(vector.nbytes for vector in self.vectors.values())

    @property
    def published_nbytes(self) -> int:
        """`nbytes`, or for a `dequantized` view that of the model behind it."""
        return (self._published or self).nbytes

    @property
    def num_parameters(self) -> int:
        """The number of weights, in which a tied head counts once."""
        num_in_matrices = sum(math.prod(matrix.shape) for matrix in self.matrices.values())
        return num_in_matrices + sum(math.prod(vector.shape) for vector in self.vectors.values())

    @property
    def fingerprint(self) -> str:
        """A hash that tells models apart by their metadata and a sample of their weights."""
        checksums = self._store.sample_checksum() if self.manifest is None else self.manifest.checksums
        return hashlib.sha256(repr((self.config, self.nbytes, checksums)).encode()).hexdigest()

    @property
    def is_draft_head(self) -> bool:
        """Whether it is what `open_draft_head` gives."""
        return isinstance(self.layout, DraftHeadLayout)

    def dequantized(self) -> "Checkpoint":
        """A view in which every matrix is read as a dense one, of the type that the config states."""
        dtype: torch.dtype = getattr(torch, dense_dtype_name(self.config))
        view = copy.copy(self)
        view._published = self
        view.matrices = {
            module: matrix if isinstance(matrix, LazyDense) else Dequantized(matrix, dtype)
            for module, matrix in self.matrices.items()
        }
        return view

    def open_draft_head(self) -> "Checkpoint | None":
        """The multi-token-prediction head as a model with a `DraftHeadLayout`, if the files hold one.

        Answers would not show a fault in a head. So every tensor of it must be there, and none may be left over.
        """
        spec = self.layout.draft_head
        if spec is None:
            return None
        is_packed = self.manifest is not None and spec.projection in self.manifest.layers
        if not is_packed and not self._is_stored(spec.projection):
            return None
        head = copy.copy(self)
        head.layout = DraftHeadLayout.of(self.layout)
        head.spec = head.layout.spec
        head._find_tensors()
        head._check_biases()
        skippable = [*spec.skippable, "*.inv_freq", *(() if self._reader is None else self._reader.skippable)]
        unused = [name for name in self._store.unused(skippable) if name.startswith(spec.prefix)]
        if unused:
            cause = f"The multi-token-prediction head in {self.source.path} has no place for {unused[0][:200]!r}."
            raise NybbleError(cause, CHECK_SAME_MODEL)
        return head if self._published is None else head.dequantized()

    def verify_checksums(self, part: int = 0, num_parts: int = 1, *, skip_matrices: bool = False) -> None:
        """Check the tensors against the manifest, if any. Processes that share files share out the work by `part`.

        A caller that will `read` none of the matrices may skip them. Their biases and transforms are still checked.
        """
        if self.manifest is None:
            return
        checksums = self.manifest.checksums
        names = [name for name in checksums if not (skip_matrices and self._is_of_matrix(name))]
        self._store.verify({name: checksums[name] for name in names[part::num_parts]})

    def _is_of_matrix(self, tensor_name: str) -> bool:
        return tensor_name.rpartition(".")[0] in self.matrices and len(self._store.shape(tensor_name) or ()) == 2

    def _find_tensors(self) -> None:
        for layer in self.spec.layers:
            for experts in experts_of(layer):
                self._locate_experts(experts)

        self.matrices: dict[str, LazyWeight] = {}
        self.vectors: dict[str, StoredTensor] = {}
        for part in self.layout.parts():
            for module, shape in self.layout.matrices(part).items():
                self.matrices[module] = self._find_matrix(module, shape)
            for name, vector_shape in self.layout.vector_shapes(part).items():
                self.vectors[name] = self._find_vector(name, vector_shape)

    def _locate_experts(self, experts: ExpertsSpec) -> None:
        self._other_names[experts.router.linear.module] = experts.router.other_modules
        for stack in choose_stacks(self._store, experts, self._is_stored):
            is_packed = self.manifest is not None and stack.module in self.manifest.layers
            if not is_packed and not self._is_stored(stack.module):  # nybble's own files keep experts stacked
                self._stacks[stack.module] = stack

    def _find_vector(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        stack = self._stacks.get(name.removesuffix(".bias"))
        if stack is not None:
            return find_stacked_bias(self._store, stack)
        return self._store.find(name, shape)

    def _find_matrix(self, module: str, shape: tuple[int, int]) -> LazyWeight:
        if self.manifest is not None and module in self.manifest.layers:
            return LazyPacked(self._store, self.manifest.layers[module], module, shape)
        if module in self._stacks:
            return self._find_experts(self._stacks[module])
        module = self._stored_name(module)
        if self._reader is not None:
            matrix = self._reader.find(self._store, module, shape)
            if matrix is not None:
                return matrix
        if self._packed_field(module) is not None:
            raise self._unexplained_packing(module, shape)
        return find_dense(self._store, self.layout, module, shape)

    def _find_experts(self, stack: Stack) -> LazyWeight:
        matrix = None if self._reader is None else self._reader.find_experts(self._store, stack)
        if matrix is not None:
            return matrix
        if isinstance(stack.place, PerExpert) and self._packed_field(stack.place.module(0)) is not None:
            raise self._unexplained_packing(stack.place.module(0), stack.expert_shape)
        return find_dense_stack(self._store, stack)

    def _packed_field(self, module: str) -> str | None:
        """The tensor which shows that another tool quantized the module, if there is one."""
        return next((field for field in PACKED_FIELDS if f"{module}.{field}" in self._store), None)

    def _is_stored(self, module: str) -> bool:
        return f"{module}.weight" in self._store or self._packed_field(module) is not None

    def _stored_name(self, module: str) -> str:
        """The module's name in the files. Some tools rename the head, and some keep only the head of a tied pair."""
        other_names = self._other_names.get(module, ())
        if module == self.layout.head:
            other_names = (self.layout.names.head, _USUAL_HEAD)
        return next(filter(self._is_stored, (module, *other_names)), module)

    def _untie_if_apart(self) -> None:
        """A tied head that is stored too is used if it differs from the embedding, as a quantized one does."""
        spec = self.layout.spec
        if self.manifest is not None or not spec.tie_word_embeddings:
            return
        embedding = self.layout.names.embedding
        head = self.layout.names.head if self._is_stored(self.layout.names.head) else _USUAL_HEAD
        if not self._is_stored(embedding) or not self._is_stored(head):
            return
        if self._packed_field(embedding) is None and self._packed_field(head) is None:
            shape = spec.vocab_size, spec.hidden_size
            if _are_equal(self._store.find(f"{embedding}.weight", shape), self._store.find(f"{head}.weight", shape)):
                return
            self.notes.append(f"config.json ties {head} to the embedding, but the two differ. Both are used.")
        self._set_tied(False)

    def _tie_if_headless(self) -> None:
        """An embedder seldom has a head. Its embedding stands in for one, so that loss and probes can be measured."""
        if self.manifest is not None or self.layout.spec.tie_word_embeddings:
            return
        has_head = self._is_stored(self.layout.names.head) or self._is_stored(_USUAL_HEAD)
        if has_head or not is_embedder(self.folder, self.config):
            return
        self._set_tied(True)
        # Qwen3-Embedding calls itself a causal language model. A copy that did, and was tied, would generate nonsense.
        names = self.config.get("architectures") or []
        self.config["architectures"] = [re.sub("ForCausalLM$|LMHeadModel$", "Model", str(name)) for name in names]

    def _set_tied(self, is_tied: bool) -> None:
        self.layout = replace(self.layout, spec=replace(self.layout.spec, tie_word_embeddings=is_tied))
        self.config["tie_word_embeddings"] = is_tied
        self.config.pop("tie_embedding", None)  # LFM2's key for the same, which would prevail

    def _check_tables(self) -> None:
        """A lookup can undo a rotation and a scale of a table of tokens, but no other transform."""
        positions = self.layout.names.position_embedding
        for table in filter(None, (*self.layout.token_tables, positions)):
            transform = self.matrices[table].transform
            if transform is not None and (transform.gather is not None or table == positions):
                cause = f"{table} has an input transform that a table of embeddings cannot have."
                raise NybbleError(cause, "Quantize the model again.")

    def _check_biases(self) -> None:
        """AutoGPTQ once gave every linear layer a bias, of zeros where the model had none."""
        for module, matrix in self.matrices.items():
            stack = self._stacks.get(module)
            if stack is None:
                self._check_no_bias(self._stored_name(module), matrix.shape[0])
            elif isinstance(stack.place, PerExpert) and not stack.has_bias and self._reader is not None:
                for expert in range(stack.num_experts):
                    self._check_no_bias(stack.place.module(expert), stack.expert_shape[0])

    def _check_no_bias(self, module: str, length: int) -> None:
        name = f"{module}.bias"
        if name not in self.vectors and name in self._store and self._store.find(name, (length,)).read().any():
            cause = f"The weights hold {name}, which is not zero, but config.json describes a model without it."
            raise NybbleError(cause, CHECK_SAME_MODEL)

    def _check_all_used(self) -> None:
        """A tensor that nothing reads is a sign that the model computes something that we would leave out."""
        skippable = list(self.layout.names.skippable)
        if self._reader is not None:
            skippable += self._reader.skippable
        if self.layout.names.head != _USUAL_HEAD and self._is_stored(self.layout.names.head):
            skippable.append(f"{_USUAL_HEAD}.weight")  # a GPTQ export has the head under both names
        unused = self._store.unused(skippable)
        if unused:
            others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise NybbleError(
                f"The weights in {self.source.path} hold the tensor {unused[0][:200]!r}{others}, "
                f"which the {self.config['model_type']} model that config.json describes has no place for.",
                f"{CHECK_SAME_MODEL} If the model does not need such tensors, save it without them.",
            )

    def _check_against_settings(self, reader: FormatReader) -> None:
        """Compare what another tool's settings say with what its files hold."""
        if all(isinstance(matrix, LazyDense) for matrix in self.matrices.values()):
            raise NybbleError(
                f"The settings in {self.source.path} say {self.format}, but none of its weights is in that format.",
                f"If the model is not quantized, remove its quantization_config and any {' or '.join(SIDE_FILES)}.",
            )
        self.notes += reader.notes
        self._note_padding()
        if reader.settings.fields:  # the hqq library writes none
            self._note_unexpected_modules(reader)

    def _note_padding(self) -> None:
        for matrix in self.matrices.values():
            if isinstance(matrix, Repacked) and matrix.grouping.is_padded:
                self.notes.append(
                    f"Groups of {matrix.grouping.group_size} are padded to {matrix.grouping.kernel_format.group_size} "
                    "for the kernels, which costs memory and speed."
                )
                return

    def _note_unexpected_modules(self, reader: FormatReader) -> None:
        unexpected = []
        seldom_packed = {module for site in self.spec.sites() if site.stays_dense for module in site.modules}
        for layer in range(self.spec.num_layers):
            for module, shape in self.layout.matrices(layer).items():
                if module in self._other_names:  # tools leave a router dense, whether or not their settings say so
                    continue
                if module in seldom_packed and isinstance(self.matrices[module], LazyDense):
                    continue
                stack = self._stacks.get(module)
                expected = reader.expect(module, shape) if stack is None else reader.expect_experts(stack)
                if (expected is None) != isinstance(self.matrices[module], LazyDense):
                    unexpected.append(module)
        if unexpected:
            first = unexpected[0]
            state = "dense" if isinstance(self.matrices[first], LazyDense) else "quantized"
            others = f", and {len(unexpected) - 1} more modules differ too" if len(unexpected) > 1 else ""
            self.notes.append(
                f"{first} is {state}, against what the settings say{others}. Each is read as it is stored."
            )

    def _unexplained_packing(self, module: str, shape: tuple[int, int]) -> NybbleError:
        """The error for a quantized module that the settings do not account for."""
        found = f"{self.source.path} holds quantized tensors such as {module}.{self._packed_field(module)}"
        if self.format == "dense" and self._packed_field(module) in SavePretrainedReader.packed_fields:
            cause = f"{found}, which config.json does not list, as when only a part was given to quantize_module."
            return NybbleError(cause, "Give quantize_module the whole model, and choose layers with its overrides.")
        if self.format != "dense":
            cause = f"{found}, which the {self.format} format that its settings name does not have."
            return NybbleError(cause, CHECK_SAME_MODEL)
        cause = f"{found}, but no settings for them: no quantization_config in config.json, and no {SIDE_FILES[0]}."
        remedy = "Restore the model's original config.json."
        gptq_settings = suggest_settings(self._store, module, shape)
        if gptq_settings is not None:
            remedy += f" If it is a GPTQ model of version 1, add a quantize_config.json of {gptq_settings}."
        return NybbleError(cause, remedy)


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    pairs = zip(first.chunks(), second.chunks(), strict=True)
    return all(torch.equal(rows, other_rows.to(rows.dtype)) for rows, other_rows in pairs)
