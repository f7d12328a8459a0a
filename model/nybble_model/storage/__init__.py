"""Models on the Hub and on disk: their files, tensors and manifest."""
