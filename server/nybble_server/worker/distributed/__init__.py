"""Runs a model on several ranks, each in a process of its own."""
