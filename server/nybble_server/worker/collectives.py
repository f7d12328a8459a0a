"""The tensors that ranks exchange, over torch.distributed: NCCL between GPUs, gloo between CPUs."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nybble_model.architecture.splits import share


class Collectives:
    """One rank's communication with the other ranks of its stage, and with the stages on either side."""

    def __init__(self, tensor_size: int) -> None:
        """Every rank of the job must call this, since all of them create each stage's process group."""
        self._rank = dist.get_rank()
        self._tensor_size = tensor_size
        self._leader = self._rank - self._rank % tensor_size
        for leader in range(0, dist.get_world_size(), tensor_size):
            group = dist.new_group(list(range(leader, leader + tensor_size)))
            if leader == self._leader:
                self._stage = group

    def all_reduce(self, x: Tensor) -> None:
        """Overwrite x with its sum over the stage's ranks."""
        if x.is_cuda:
            dist.all_reduce(x, group=self._stage)
            return
        # gloo's own reduction adds in an order that depends on the size of the batch. Rank order does not.
        parts = x.new_empty(self._tensor_size, *x.shape)
        dist.all_gather(list(parts), x.contiguous(), group=self._stage)
        torch.add(parts[0], parts[1], out=x)
        for part in parts[2:]:
            x += part

    def sum_over_job(self, x: Tensor) -> Tensor:
        """Overwrite x with its sum over the ranks of all stages, and return it."""
        dist.all_reduce(x)
        return x

    def gather_logits(self, logits: Tensor, vocab_size: int) -> Tensor | None:
        """The logits of the whole vocabulary on the stage's first rank, and None on the others."""
        is_leader = self._rank == self._leader
        if self._tensor_size == 1 or len(logits) == 0:
            return logits if is_leader else None
        widths = [len(share(vocab_size, self._tensor_size, index)) for index in range(self._tensor_size)]
        padded = pad(logits, (0, max(widths) - logits.shape[1])).contiguous()
        parts = [torch.empty_like(padded) for _ in widths] if is_leader else None
        dist.gather(padded, parts, dst=self._leader, group=self._stage)
        if parts is None:
            return None
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1)

    def send_on(self, hidden: Tensor) -> None:
        """Pass activations to the next stage."""
        dist.send(hidden.contiguous(), self._rank + self._tensor_size)

    def receive_into(self, hidden: Tensor) -> None:
        """Take activations from the stage before."""
        dist.recv(hidden, self._rank - self._tensor_size)
