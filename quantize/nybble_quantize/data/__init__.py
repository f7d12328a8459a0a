"""Calibration and evaluation text, and the windows of tokens cut from it."""
