"""Checkpoint formats, one to a file. Each maps what is stored onto the weight types of the kernels."""
