"""The size of a slot of recurrent state, in fp32 numbers. It is the same on every back end.

Beside the state, a slot has room for the inputs of `max_drafts` draft tokens.
"""


def conv_slot_size(num_channels: int, kernel_size: int, max_drafts: int) -> int:
    """For `Backend.causal_conv`, whose state is its last `kernel_size - 1` inputs."""
    return (kernel_size - 1 + max_drafts) * num_channels


def delta_slot_size(num_value_heads: int, key_dim: int, value_dim: int, max_drafts: int) -> int:
    """For `Backend.delta_rule`. Each value head has a matrix, and for each draft a key, a value and two gates."""
    return num_value_heads * (key_dim * value_dim + max_drafts * (key_dim + value_dim + 2))
