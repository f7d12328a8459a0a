"""Runs text through the decoder, a layer at a time, and gathers statistics and gradients."""
