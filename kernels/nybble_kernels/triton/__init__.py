"""The GPU back end. Importing this package does not import Triton, which reads TRITON_INTERPRET when imported."""
