"""A torch layer that looks up rows of a packed table on our kernels."""

from torch import Tensor

from nybble_quantize.torch_modules.layer import PackedLayer
from nybble_quantize.torch_modules.matrix import PackedMatrix


class PackedEmbedding(PackedLayer):
    """A quantized stand-in for nn.Embedding, whose rows may be multiplied by a `scale`, as Gemma's are."""

    def __init__(
        self, matrix: PackedMatrix, *, padding_idx: int | None, scale: float = 1.0, is_tied: bool = False
    ) -> None:
        super().__init__(matrix, is_tied=is_tied)
        self.num_embeddings, self.embedding_dim = matrix.shape
        self.padding_idx = padding_idx
        self.scale = scale

    def forward(self, input_ids: Tensor) -> Tensor:
        """Takes and returns what nn.Embedding does."""
        if input_ids.is_floating_point():
            raise ValueError(f"Token ids are whole numbers, and these are {input_ids.dtype}.")
        if ((input_ids < 0) | (input_ids >= self.num_embeddings)).any():  # the kernels would give zeros
            raise IndexError(f"A token id is outside this embedding's range, 0 to {self.num_embeddings - 1}.")
        rows = self.matrix.look_up(input_ids).detach()  # not a view, which callers could not change in place
        return rows if self.scale == 1 else rows * self.scale

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
