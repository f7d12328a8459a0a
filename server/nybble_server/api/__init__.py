"""The HTTP process. It tokenizes, detokenizes and streams, and never imports torch."""
