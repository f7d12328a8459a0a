"""The native back end: kernels/csrc, built once for each instruction set."""
