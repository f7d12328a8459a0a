"""Writes the files of a model folder: its shards, their index, its config and its companions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from nybble_model.storage.companions import companion_files, list_model_files
from nybble_model.storage.file_errors import writing
from nybble_model.storage.local_paths import read_for_publishing, without_local_paths
from nybble_model.storage.quantization_config import NYBBLE_INDEX_STEM
from nybble_model.storage.tensor_store import checksum
from nybble_model.textfiles import read_json_object, write_json

# transformers refuses a `transformers_weights` that names no weight file, and quotes it. nybble.hf replaces it.
_IMPORT_HINT = "nybble quantized this model. To load it, first run `import nybble.hf`."


class ShardWriter:
    """Fills a folder with safetensors shards, one at a time."""

    def __init__(self, folder: Path, num_shards: int) -> None:
        self._folder = folder
        self._names = iter(f"model-{number:05}-of-{num_shards:05}.safetensors" for number in range(1, num_shards + 1))
        self._weight_map: dict[str, str] = {}
        self._nbytes = 0
        self.checksums: dict[str, str] = {}

    def write(self, tensors: Mapping[str, Tensor]) -> str:
        """Write the next shard, and return its name."""
        path = self._folder / next(self._names)
        # Copies, because safetensors refuses tensors that share memory.
        tensors = {name: tensor.cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        draft = path.with_suffix(".draft")
        with writing(path):
            save_file(tensors, draft, metadata={"format": "pt"})
            draft.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
            draft.replace(path)
        self._weight_map |= dict.fromkeys(tensors, path.name)
        self._nbytes += sum(tensor.nbytes for tensor in tensors.values())
        self.checksums |= {name: checksum([tensor]) for name, tensor in tensors.items()}
        return path.name

    def finish(
        self, config: Mapping[str, Any], source: Path, *, index_stem: str = "model", refusal: str | None = None
    ) -> None:
        """Add the index, `config`, and the tokenizer, generation settings and licence of the folder `source`.

        A `refusal` stops transformers from loading the folder, and is quoted in its error.
        """
        index = {"metadata": {"total_size": self._nbytes}, "weight_map": self._weight_map}
        config = without_local_paths(dict(config))
        config.pop("transformers_weights", None)  # it names the source's own weights
        if index_stem == NYBBLE_INDEX_STEM:
            config["transformers_weights"] = _IMPORT_HINT
        elif refusal is not None:
            config["transformers_weights"] = refusal
        with writing(self._folder):
            write_json(self._folder / f"{index_stem}.safetensors.index.json", index)
            write_json(self._folder / "config.json", config)
        for name in companion_files(list_model_files(source)):
            data = read_for_publishing(source / name)
            with writing(self._folder / name):
                (self._folder / name).parent.mkdir(exist_ok=True)
                (self._folder / name).write_bytes(data)
        _keep_qwens_tokenizer_class(source, self._folder)


def _keep_qwens_tokenizer_class(source: Path, folder: Path) -> None:
    """Name the class that dense Qwen3.5's wrapper gets whatever its files say, and its decoder alone does not.

    Those files may say Qwen2Tokenizer, which cuts words at their combining marks.
    """
    source_config, path = source / "config.json", folder / "tokenizer_config.json"
    if source_config.is_file() and path.is_file() and read_json_object(source_config).get("model_type") == "qwen3_5":
        with writing(path):
            write_json(path, read_json_object(path) | {"tokenizer_class": "Qwen3_5Tokenizer"})
