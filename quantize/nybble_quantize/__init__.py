"""Turns a dense model into a packed checkpoint, one block at a time."""
