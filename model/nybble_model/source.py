"""The source of a model: its config, its tokenizer and its named lazy tensors, whatever files hold them."""

from pathlib import Path
from typing import Any, Protocol

from nybble_model.architecture.families import read_layout
from nybble_model.architecture.overrides import Overrides
from nybble_model.architecture.wrappers import find_naming_wrapper, unwrapped_name
from nybble_model.storage.folder import read_config
from nybble_model.storage.gguf.file_names import is_gguf
from nybble_model.storage.gguf.header import read_model
from nybble_model.storage.gguf.tensors import GgufTensors
from nybble_model.storage.manifest import QUANT_METHOD, Manifest, read_manifest
from nybble_model.storage.quantization_config import QuantizationSettings, read_settings
from nybble_model.storage.tensor_store import TensorFile, TensorStore
from nybble_model.storage.unwrapping import DecoderFile, unwrapped_settings
from nybble_model.storage.weight_files import open_weight_files
from nybble_model.text.tokenizer import Tokenizer
from nybble_model.textfiles import read_json_object


class Source(Protocol):
    """A model as it was published, in transformers' terms. Families and formats read nothing else."""

    path: Path  # named in errors
    config: dict[str, Any]  # in the form of config.json
    quantization: QuantizationSettings
    manifest: Manifest | None  # if nybble quantized it

    def open_tensors(self, prefix: str) -> TensorStore:
        """The model's tensors, of which only names and shapes are read yet. A stored name may lack `prefix`."""

    def tokenizer(self) -> Tokenizer:
        """Load the model's own tokenizer."""


class FolderSource:
    """The `Source` for a folder in Hugging Face format. Making one needs neither the weights nor the tokenizer.

    Of a wrapper it gives the text decoder alone.
    """

    def __init__(self, folder: Path, overrides: Overrides | None = None) -> None:
        self.path = folder
        self.config = read_config(folder, overrides)
        self.quantization = read_settings(folder)
        self._wrapper = find_naming_wrapper(read_json_object(folder / "config.json"))
        if self._wrapper is not None:
            self.quantization = unwrapped_settings(self.quantization)
        self.manifest = read_manifest(folder) if self.quantization.method == QUANT_METHOD else None

    def open_tensors(self, prefix: str) -> TensorStore:
        """The tensors of the folder's safetensors files or pickles."""
        return TensorStore(
            self.path, map(self.unwrapped, open_weight_files(self.path, self.config, self.quantization)), prefix
        )

    def tokenizer(self) -> Tokenizer:
        """Load the folder's tokenizer."""
        return Tokenizer(self.path)

    def decoder_name(self, stored_name: str) -> str:
        """The name under which `open_tensors` has one of the files' tensors."""
        return stored_name if self._wrapper is None else unwrapped_name(stored_name)

    def unwrapped(self, file: TensorFile) -> TensorFile:
        """The text decoder's part of one of the model's files."""
        return file if self._wrapper is None else DecoderFile(file, self._wrapper)


class GgufSource:
    """The `Source` for a GGUF file, or for the first part of a split one."""

    def __init__(self, path: Path, overrides: Overrides | None = None) -> None:
        self.path = path
        self.config = read_config(path, overrides)
        self.quantization = read_settings(path)
        self.manifest: Manifest | None = None

    def open_tensors(self, prefix: str) -> TensorStore:
        """The tensors of all its parts, under transformers' names."""
        tensors = GgufTensors(read_model(self.path), read_layout(self.config))
        return TensorStore(self.path, [tensors], prefix)

    def tokenizer(self) -> Tokenizer:
        """Build the tokenizer that its metadata describes."""
        return Tokenizer(self.path)


def open_source(path: Path, overrides: Overrides | None = None) -> Source:
    """The source in a folder or a GGUF file, with any `overrides` applied to its config."""
    return GgufSource(path, overrides) if is_gguf(path) else FolderSource(path, overrides)


def as_source(model: Source | Path) -> Source:
    """The source at a path, or the one that was given."""
    return open_source(model) if isinstance(model, Path) else model
