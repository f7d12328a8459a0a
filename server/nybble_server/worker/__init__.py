"""Owns the weights and the KV memory of a device, and runs plans on it."""
