"""Stand-ins for a GPU's back end, so that what a server does before it turns ready can run on a CPU."""

import torch

from nybble_kernels.reference.backend import ReferenceBackend


class SoundKernels(ReferenceBackend):
    """The reference with a GPU's capabilities, which rounds its weights to 16 bits as a GPU's kernels do."""

    has_decode_graphs = True
    supports_float32 = False
    supports_int8_activations = False

    def linear(self, x, layer, *, float32=False):
        y = x.float() @ layer.weight.dequantize().to(self.dtype).float().T
        if layer.bias is not None:
            y += layer.bias
        return y.to(torch.float32 if float32 else self.dtype)


def use_backend(monkeypatch, backend_class):
    """Make `backend="reference"` mean that class."""
    monkeypatch.setattr("nybble_model.backends.ReferenceBackend", backend_class)
