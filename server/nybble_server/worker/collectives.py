"""The tensors that ranks exchange, over torch.distributed: NCCL between GPUs, gloo between CPUs."""

import math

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

    def gather_logits(self, logits: Tensor, vocab_size: int, *, only_best: bool = False) -> Tensor | None:
        """The logits of the whole vocabulary on the stage's first rank, and None on the others.

        With `only_best`, each rank sends just its first largest logit of each row, and the others become -inf.
        """
        if self._tensor_size == 1 or len(logits) == 0:
            return logits if self._rank == self._leader else None
        shares = [share(vocab_size, self._tensor_size, index) for index in range(self._tensor_size)]
        if only_best:
            return self._gather_best(logits, shares[self._rank - self._leader].start, vocab_size)
        widest = max(len(own) for own in shares)
        parts = self._gather(pad(logits, (0, widest - logits.shape[1])).contiguous())
        if parts is None:
            return None
        return torch.cat([part[:, : len(own)] for part, own in zip(parts, shares, strict=True)], dim=1)

    def _gather_best(self, logits: Tensor, first_id: int, vocab_size: int) -> Tensor | None:
        best, columns = logits.max(dim=1)  # NaN counts as the largest, so the sampler still sees it
        token_ids = (columns + first_id).int()
        parts = self._gather(torch.stack([best.view(torch.int32), token_ids]))
        if parts is None:
            return None
        all_best, all_ids = parts.permute(1, 2, 0)  # each [num_rows, tensor_size]
        whole = logits.new_full((len(logits), vocab_size), -math.inf)
        return whole.scatter_(1, all_ids.long(), all_best.view(torch.float32))

    def _gather(self, x: Tensor) -> Tensor | None:
        """[tensor_size, *x.shape] on the stage's first rank, and None on the others."""
        parts = x.new_empty(self._tensor_size, *x.shape) if self._rank == self._leader else None
        dist.gather(x, None if parts is None else list(parts), dst=self._leader, group=self._stage)
        return parts

    def send_on(self, hidden: Tensor) -> None:
        """Pass activations to the next stage."""
        dist.send(hidden.contiguous(), self._rank + self._tensor_size)

    def receive_into(self, hidden: Tensor) -> None:
        """Take activations from the stage before."""
        dist.recv(hidden, self._rank - self._tensor_size)
