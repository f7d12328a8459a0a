"""Measures and reports what quantizing lost."""
