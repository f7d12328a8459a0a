"""The quantization methods, a file each. The command line imports `steps`, so this file must not import torch."""
