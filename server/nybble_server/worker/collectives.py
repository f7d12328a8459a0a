"""The tensors that ranks exchange, over torch.distributed: NCCL between GPUs, gloo between CPUs."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from nybble_model.planning.sharding import share


class Collectives:
    def __init__(self, tensor_size: int) -> None:
        """Every rank of the job must call this, since all of them create each stage's group."""
        self._rank, self._size = dist.get_rank(), tensor_size
        self._leader = self._rank - self._rank % tensor_size
        firsts = range(0, dist.get_world_size(), tensor_size)
        self._stage = [dist.new_group(list(range(f, f + tensor_size))) for f in firsts][self._rank // tensor_size]

    def all_reduce(self, x: Tensor) -> None:
        if x.is_cuda:
            dist.all_reduce(x, group=self._stage)
            return
        # gloo's own reduction adds in an order that depends on the size of the batch. Rank order does not.
        parts = x.new_empty(self._size, *x.shape)
        dist.all_gather(list(parts), x.contiguous(), group=self._stage)
        torch.add(parts[0], parts[1], out=x)
        for part in parts[2:]:
            x += part

    def gather_logits(self, logits: Tensor, vocab_size: int) -> Tensor | None:
        """The whole vocabulary on the stage's first rank, and None on the others."""
        leads = self._rank == self._leader
        if self._size == 1 or not len(logits):
            return logits if leads else None
        widths = [len(share(vocab_size, self._size, part)) for part in range(self._size)]
        own = pad(logits, (0, max(widths) - logits.shape[1])).contiguous()
        parts = [torch.empty_like(own) for _ in widths] if leads else None
        dist.gather(own, parts, dst=self._leader, group=self._stage)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], dim=1) if parts else None

    def send_on(self, hidden: Tensor) -> None:
        dist.send(hidden.contiguous(), self._rank + self._size)

    def receive_into(self, hidden: Tensor) -> None:
        dist.recv(hidden, self._rank - self._size)
