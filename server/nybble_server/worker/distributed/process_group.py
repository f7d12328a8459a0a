"""Connects the ranks to each other, and tries every connection before anything depends on it."""

import torch
import torch.distributed as dist

from nybble_model.errors import NybbleError, first_line
from nybble_server.worker.collectives import Collectives

CONNECT_TIMEOUT_S = 120  # the engine keeps it, since a rank that is stuck inside NCCL may be unable to

_NCCL_REMEDY = (
    "Set NCCL_DEBUG=INFO to see where NCCL stops. The usual causes are too small a /dev/shm (docker --shm-size), "
    "peer-to-peer copies that the IOMMU or PCIe ACS blocks (try NCCL_P2P_DISABLE=1), the wrong network interface "
    "(NCCL_SOCKET_IFNAME), faulty InfiniBand (try NCCL_IB_DISABLE=1), and a firewall between the nodes."
)
_GLOO_REMEDY = (
    "The usual causes are the wrong network interface (GLOO_SOCKET_IFNAME), a host name that does not resolve, "
    "and a firewall between the nodes."
)


def connection_error(what_happened: str, *, on_gpu: bool) -> NybbleError:
    """The error for ranks that cannot exchange tensors."""
    return NybbleError(f"The ranks cannot exchange tensors: {what_happened}.", _NCCL_REMEDY if on_gpu else _GLOO_REMEDY)


def connect_ranks(store: dist.Store, rank: int, world_size: int, tensor_size: int, device: torch.device) -> Collectives:
    """Make the process groups, and run each kind of exchange once. NCCL makes some connections only at first use."""
    on_gpu = device.type == "cuda"
    try:
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=rank,
            world_size=world_size,
            device_id=device if on_gpu else None,  # NCCL then connects now, and not inside a graph capture
        )
        collectives = Collectives(tensor_size)
        num_ranks = torch.ones(1, device=device)
        dist.all_reduce(num_ranks)
        values = torch.ones(1, 1, device=device)
        if rank >= tensor_size:
            collectives.receive_into(values)
        if tensor_size > 1:
            collectives.all_reduce(values)
            collectives.gather_logits(values, vocab_size=tensor_size)
        sums = [num_ranks.item(), values.item()]  # this waits for the device
        if rank + tensor_size < world_size:
            collectives.send_on(torch.ones_like(values))
    except RuntimeError as error:  # torch.distributed's own errors are among these
        raise connection_error(f"rank {rank} failed ({first_line(error)})", on_gpu=on_gpu) from None
    if sums != [world_size, tensor_size]:
        cause = f"on rank {rank}, sums of {world_size} and {tensor_size} ones came to {sums}"
        raise connection_error(cause, on_gpu=on_gpu)
    return collectives
