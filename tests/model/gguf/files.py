"""The files that llama.cpp wrote, and changed copies of them."""

import gguf
import numpy as np

from tests.model.gguf.make_fixtures import CHAT, FIXTURES, first_file

CHAT_FILE = first_file(FIXTURES, CHAT)
RECORDED = np.load(FIXTURES / "recorded.npz")


def write_gguf(path, metadata, tensors=None):
    """`tensors` are arrays, or pairs of raw bytes and their type. The value ... leaves a key or a tensor out."""
    metadata = {"general.architecture": "llama"} | metadata
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if value is not ...:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if tensor is not ...:
            data, raw_type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=raw_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def contents(name):
    """The metadata and the tensors of a fixture that is one file, as `write_gguf` takes them."""
    reader = gguf.GGUFReader(FIXTURES / f"{name}.gguf")
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def changed(name, folder, metadata=None, tensors=None):
    """A copy of a fixture with some keys and tensors replaced."""
    own_metadata, own_tensors = contents(name)
    return write_gguf(folder / f"{name}.gguf", own_metadata | (metadata or {}), own_tensors | (tensors or {}))
