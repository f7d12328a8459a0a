"""Quantizes the linear layers of any torch model, such as a vision encoder, for use inside torch."""
