"""Lets a test see transformers as it is before `import nybble.hf`, whichever tests ran earlier in its process."""

from transformers.quantizers import auto


def forget_plug_in(monkeypatch):
    monkeypatch.delitem(auto.AUTO_QUANTIZER_MAPPING, "nybble", raising=False)
    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "nybble", raising=False)
