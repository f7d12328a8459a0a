"""Families and formats need nothing but a Source."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nybble_model.architecture.config import Config
from nybble_model.checkpoint import Checkpoint
from nybble_model.export.dense import dense_matrix
from nybble_model.outline import Outline
from nybble_model.source import FolderSource
from nybble_model.storage.quantization_config import QuantizationSettings
from nybble_model.storage.tensor_store import StoredTensor, TensorStore
from tests.model.formats.cases import write_case


class MemorySource:
    """A source that has no files, and is its own only TensorFile."""

    path = Path("nowhere")
    manifest = None

    def __init__(self, config, tensors):
        self.config = config
        settings = config["quantization_config"]
        self.quantization = QuantizationSettings(settings["quant_method"], Config(settings))
        self.metadata, self.values, self._data = {}, {}, tensors
        self.tensors = [StoredTensor(file=self, key=k, shape=tuple(t.shape), dtype=t.dtype) for k, t in tensors.items()]

    def open_tensors(self, prefix):
        return TensorStore(self.path, [self], prefix)

    def read(self, tensor, index):
        return self._data[tensor.key][index].clone(memory_format=torch.contiguous_format)


@pytest.mark.parametrize("name", ["gptq-4-act-order", "ct-4", "hqq-4"])
def test_a_model_opens_from_a_source_that_is_no_folder(name, tmp_path):
    truth = write_case(tmp_path, name)
    source = MemorySource(json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors"))
    checkpoint = Checkpoint(source)
    for module, weights in truth.items():
        assert torch.equal(dense_matrix(checkpoint.matrices[module], torch.float32), weights)
    assert Outline(source).nbytes == checkpoint.nbytes


def test_a_folder_gives_its_tokenizer_without_its_weights(tiny_copy):
    (tiny_copy / "model.safetensors").unlink()
    tokenizer = FolderSource(tiny_copy).tokenizer()
    assert tokenizer.decode(tokenizer.encode("Hello")) == "Hello"
