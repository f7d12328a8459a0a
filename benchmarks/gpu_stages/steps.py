"""A decoder's steps, run as a server runs them: captured once, and replayed on fixed buffers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_stages.job import Job
from gpu_stages.random_model import RandomModel
from nybble_kernels.backend import Backend
from nybble_kernels.batch import KV_BLOCK, Batch, BatchSize, PageTable, make_batch
from nybble_kernels.doctor.inputs import shuffled_tables
from nybble_kernels.doctor.shapes import Mix
from nybble_kernels.packing import ceil_div
from nybble_model.adapters.weights import Adapter
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.lora import DecoderAdapters
from nybble_model.planning.adapters import AdapterRoom
from nybble_model.planning.sharding import Shard


def new_buffers(device: torch.device, *, max_tokens: int, max_seqs: int, max_model_len: int) -> Batch:
    """Room for any step within those limits, with a row of logits for each sequence."""

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=device)

    page_table = PageTable(slots=zeros(max_tokens), block_tables=zeros(max_seqs, ceil_div(max_model_len, KV_BLOCK)))
    return Batch(
        token_ids=zeros(max_tokens),
        positions=zeros(max_tokens),
        seq_starts=zeros(max_seqs + 1),
        page_tables=(page_table,),
        logit_rows=zeros(max_seqs),
    )


def write_step(buffers: Batch, spans: Sequence[range], tables: Sequence[list[int]], vocab_size: int) -> BatchSize:
    """Fill the buffers for a step that wants each sequence's last logits. A token's id follows from its slot."""
    step = make_batch(spans, tables)
    pages = step.page_tables[0]
    size = step.size._replace(num_logits=len(spans))
    used = buffers.first(size)
    used.token_ids.copy_(pages.slots.long() * 7919 % vocab_size)
    used.positions.copy_(step.positions)
    used.seq_starts.copy_(step.seq_starts)
    used.logit_rows.copy_(step.seq_starts[1:] - 1)
    used.page_tables[0].slots.copy_(pages.slots)
    used.page_tables[0].block_tables[:, : pages.block_tables.shape[1]].copy_(pages.block_tables)
    return size


class Steps:
    """A random model with that config.json on a back end, with KV memory for sequences of the given lengths."""

    def __init__(
        self,
        job: Job,
        ops: Backend[Any],
        config: dict[str, Any],
        mix: Mix,
        *,
        lengths: Sequence[int],
        max_tokens: int,
        room: AdapterRoom | None = None,
    ) -> None:
        """With `room`, it has slots for LoRA adapters."""
        max_model_len = job.sizes.max_model_len
        model = RandomModel(config, mix, ops.device)
        self._vocab_size = config["vocab_size"]
        self._decoder = Decoder(ops, model, Shard.whole(model.layout.spec))
        self._adapters = None
        if room is not None:
            self._adapters = DecoderAdapters(ops, model, Shard.whole(model.layout.spec), room, max_tokens)
        # One token reads only a row of the embedding, and only its own experts.
        self.weights_bytes = self._decoder.nbytes - model.matrices[model.layout.names.embedding].nbytes
        for site in (site for layer in model.layout.spec.layers for site in layer.sites if site.top_k):
            stacked_bytes = sum(model.matrices[module].nbytes for module in site.modules)
            self.weights_bytes -= stacked_bytes * (site.num_experts - site.top_k) // site.num_experts
        self._tables, num_blocks = shuffled_tables(lengths)
        self._caches = self._decoder.new_kv_caches([num_blocks])
        self.kv_bytes_per_token = sum(cache.nbytes for cache in self._caches.values()) // (num_blocks * KV_BLOCK)
        self._buffers = new_buffers(
            ops.device, max_tokens=max_tokens, max_seqs=len(lengths), max_model_len=max_model_len
        )
        self._ops = ops
        self._size = self._buffers.size

    def capture(self) -> None:
        """Make `replay` possible. It may write to the KV cache, so it comes before any step."""
        self._replay = self._ops.capture(self._forward, self._buffers)

    def fill_caches(self) -> None:
        """Put random keys and values in every slot, in place of computing the prompts."""
        for cache in self._caches.values():
            cache.keys.normal_()
            cache.values.normal_()

    def write_adapter(self, slot: int, adapter: Adapter) -> None:
        """Put a LoRA adapter in a slot, before or after `capture`."""
        assert self._adapters is not None
        self._adapters.write(slot, self._adapters.pack(adapter))

    def write(self, spans: dict[int, range], slots: Sequence[int] = ()) -> None:
        """Set up the next step: the positions to compute, by sequence, and each one's slot if it has adapters."""
        if self._adapters is not None:
            token_slots = [slot for slot, span in zip(slots, spans.values(), strict=True) for _ in span]
            self._adapters.token_slots[: len(token_slots)].copy_(torch.tensor(token_slots))
        tables = [self._tables[seq] for seq in spans]
        self._size = write_step(self._buffers, list(spans.values()), tables, self._vocab_size)

    def replay(self) -> Tensor:
        """The step's logits from the captured pass, valid until the next step."""
        return self._replay(self._size)

    def run_eagerly(self) -> Tensor:
        """The step's logits from ops that are launched one by one, with no fusion, padding or graph."""
        return self._forward(self._buffers.first(self._size))

    def _forward(self, batch: Batch) -> Tensor:
        return self._decoder(batch, self._caches, adapters=self._adapters)
