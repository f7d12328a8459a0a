"""Writes a checkpoint in a form that other tools open, one format to a file."""
