"""Chooses the format of each matrix, so that a budget of bytes loses the least."""
