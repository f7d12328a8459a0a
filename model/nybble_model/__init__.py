"""Finds, reads and writes checkpoints, and defines the one decoder that runs them."""
