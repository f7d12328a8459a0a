"""Loads the packed weights of a nybble checkpoint, or of a folder from `save_pretrained`, into a transformers model."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from nybble.hf import layers
from nybble.hf.downloads import fetch_beside_weights
from nybble_model.architecture.families import read_layout
from nybble_model.errors import NybbleError
from nybble_model.formats.in_memory import InMemoryWeight
from nybble_model.formats.nybble import LazyPacked
from nybble_model.storage.file_checks import check_layers
from nybble_model.storage.folder import MANIFEST, read_config
from nybble_model.storage.manifest import Manifest, read_manifest
from nybble_model.storage.packed_modules import IMPORT_HINT, UNFUSED_ATTENTION, read_packed_modules
from nybble_model.storage.quantization_config import PACKED_MODULES
from nybble_model.storage.tensor_store import CHECK_SAME_MODEL, TensorStore
from nybble_model.storage.weight_files import SafetensorsFile

_META = torch.device("meta")


class StoredWeights:
    """The packed matrices in a model's files. transformers loads the other tensors."""

    def __init__(self, files: list[str] | None, settings: Mapping[str, Any]) -> None:
        """`settings` are those of the model's `quantization_config`."""
        if not files:
            raise NybbleError("A packed model cannot be loaded from a state_dict.", "Give its folder or its Hub id.")
        self._folder = Path(files[0]).parent
        self._files = [SafetensorsFile(Path(file)) for file in files]
        self._store = TensorStore(self._folder, self._files, prefix="")
        self._matrices: dict[str, LazyPacked] = {}  # by the model's name for the layer
        self._is_attention_unfused = bool(settings.get(UNFUSED_ATTENTION))
        self.manifest: Manifest | None = None
        if PACKED_MODULES in settings:
            self._records = read_packed_modules(settings)
            self._stem_ending = ".weight"  # as in a state dict
        else:
            _refuse_experts(self._folder)
            self.manifest = _open_manifest(self._folder)
            self._records = self.manifest.layers
            self._stem_ending = ""
            self._store.verify(self.manifest.checksums)
        self._check_all_listed()

    def prepare(self, model: Any) -> dict[str, list[str]]:
        """Hollow the layers that are stored packed. Returns, for each of them, the layers that are tied to it."""
        if self._is_attention_unfused:
            layers.unfuse_attention(model)
        names = _names_in_model(model, list(self._records))
        if self._records and not names:
            raise NybbleError(f"A {type(model).__name__} has none of the layers in {self._folder}.", CHECK_SAME_MODEL)
        for stored_name, name in names.items():
            layers.check_packable(model, name)
            num_rows, num_inputs = layers.as_rows(model.get_submodule(name)).shape
            stem = stored_name + self._stem_ending
            self._matrices[name] = LazyPacked(self._store, self._records[stored_name], stem, (num_rows, num_inputs))

        followers: dict[str, list[str]] = {name: [] for name in self._matrices}
        for target, source in layers.tied_layers(model).items():
            if source in followers and target not in followers:
                layers.check_packable(model, target)
                followers[source].append(target)
        layers.untie(model, [name for source, tied in followers.items() for name in (source, *tied)])
        for source, tied in followers.items():
            for name in (source, *tied):  # a tied layer needs room too, since it may be on another device
                layers.hollow(model.get_submodule(name), self._matrices[source].nbytes, _META)

        # transformers would list as unexpected the tensors that it leaves to us.
        ours = {rf"^{re.escape(name)}\." for name in (*names, *names.values())} | {re.escape(IMPORT_HINT)}
        model._keys_to_ignore_on_load_unexpected = ours.union(model._keys_to_ignore_on_load_unexpected or ())
        return followers

    def weights(self) -> Iterator[tuple[str, InMemoryWeight]]:
        """Each hollow layer's packed weight, read one at a time."""
        for name, matrix in self._matrices.items():
            yield name, InMemoryWeight(matrix.read(), matrix.transform)

    def _check_all_listed(self) -> None:
        """A packed layer that is not listed would pass for a missing one, which transformers fills at random."""
        ending = f"{self._stem_ending}.codes"
        for file in self._files:
            for tensor in file.tensors:
                if tensor.key.endswith(ending) and tensor.key.removesuffix(ending) not in self._records:
                    cause = f"{file.path} holds {tensor.key[:200]!r}, but the model does not list that layer as packed."
                    raise NybbleError(cause, CHECK_SAME_MODEL)


def _refuse_experts(folder: Path) -> None:
    """transformers has no module for a checkpoint's stacked experts, and would fill its own at random."""
    if not (folder / "config.json").is_file():  # the caller gave a config, so none was downloaded
        fetch_beside_weights("config.json")
    if any(site.is_routed for site in read_layout(read_config(folder)).spec.sites()):
        raise NybbleError(
            f"{folder} is a mixture of experts, whose packed experts nybble.hf cannot run inside transformers.",
            "Use nybble.LLM or `nybble serve`, or load what `nybble export --format dense` makes of it.",
        )


def _open_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).is_file() and fetch_beside_weights(MANIFEST) is None:
        cause = f"{folder} has no {MANIFEST}, and it could not be downloaded."
        raise NybbleError(cause, "Get all of the checkpoint's files, as `hf download` does, and load that folder.")
    manifest = read_manifest(folder)
    if manifest.files is not None:
        check_layers(folder / MANIFEST)
    return manifest


def _names_in_model(model: Any, stored_names: list[str]) -> dict[str, str]:
    """The model's name for each stored layer that it has. A model without a head has no base model's prefix."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    names = {}
    for stored_name in stored_names:
        for steps in ([], renamings):
            key, _ = rename_source_key(f"{stored_name}.weight", steps, [], model.base_model_prefix, parameters)
            if key in parameters:
                names[stored_name] = key.removesuffix(".weight")
                break
    return names
