"""PEFT's LoRA adapters: finding their files, and reading them for a model. Only `weights` imports torch."""
