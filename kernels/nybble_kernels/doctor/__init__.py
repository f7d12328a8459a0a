"""Checks a back end against the reference on this machine, and times it. The benchmarks share its parts."""
