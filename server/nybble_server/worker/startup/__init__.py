"""Places a model on devices, loads it and checks it."""
