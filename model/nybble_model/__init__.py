"""Finds, reads and writes checkpoints, and defines the one decoder that runs them."""

# Of all of nybble. The build reads it from here, so a checkout that is not installed knows it too.
__version__ = "0.1.0"
