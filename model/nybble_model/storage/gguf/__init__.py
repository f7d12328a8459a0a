"""GGUF, the file format of llama.cpp.

Reading and writing share one description of it: `architectures.py` and `places.py` say where a model's tensors lie,
and `blocks.py` gives the bits of each block type. Only it, `tensors.py` and `expansions.py` import torch.
"""
