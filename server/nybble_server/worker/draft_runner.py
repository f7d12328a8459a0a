"""Runs a draft model or a multi-token-prediction head. It lies whole on the rank that samples, so it needs no peers."""

from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn.functional import pad

from nybble_kernels.backend import Backend
from nybble_kernels.batch import KV_BLOCK
from nybble_model.checkpoint import Checkpoint
from nybble_model.nn.decoder import Decoder, HiddenSink
from nybble_model.nn.draft_head import DraftHead
from nybble_model.planning.drafting import num_state_slots
from nybble_model.planning.sharding import Shard
from nybble_model.progress import stage
from nybble_server.engine.plan import Limits, Plan, Result, StateSlots
from nybble_server.worker.input_buffers import InputBuffers
from nybble_server.worker.sampler import pick_draft_tokens


class DraftRunner:
    """The drafter's weights and caches. engine/draft_cache.py says how its works are laid out."""

    def __init__(self, ops: Backend[Any], weights: Checkpoint, model: Decoder, *, is_only_rank: bool) -> None:
        """On the only rank, a head shares the embedding and the output matrix of `model`."""
        self._ops = ops
        self._vocab_size = model.spec.vocab_size
        self._is_head = weights.is_draft_head
        self._decoder: Decoder
        with stage("Loading the drafter"):
            if self._is_head:
                self._decoder = DraftHead(ops, weights, model.tables if is_only_rank else None)
            else:
                self._decoder = Decoder(ops, weights, Shard.whole(weights.spec))

    @property
    def num_paged_tensors(self) -> int:
        """Those that grow with the pool: keys and values, and a head's inputs."""
        spec = self._decoder.spec
        return 2 * len(spec.states(range(spec.num_layers))) + self._is_head

    @property
    def hidden_sink(self) -> HiddenSink | None:
        """What the model's own passes must give their outputs to, if the drafter reads those."""
        return self._keep_hidden if self._is_head else None

    def allocate(self, limits: Limits) -> None:
        """Make the caches, and capture the forward pass. It comes before the model's own capture."""
        ops, decoder, spec = self._ops, self._decoder, self._decoder.spec
        self._num_groups = len(spec.cache_groups)
        num_slots = num_state_slots(spec)
        states = StateSlots(num_running=num_slots, num_snapshots=0, max_drafts=0) if num_slots else None
        limits = msgspec.structs.replace(limits, pools=limits.pools[:1] * self._num_groups, states=states)
        caches = decoder.new_kv_caches([limits.num_blocks] * self._num_groups, num_slots=num_slots)
        paged_bytes = sum(caches[state.name].nbytes for state in spec.states(range(spec.num_layers)))
        self._state_bytes = sum(cache.nbytes for cache in caches.values()) - paged_bytes
        self._block_bytes = paged_bytes // limits.num_blocks

        hidden = None
        if self._is_head:
            hidden = torch.zeros((limits.max_tokens_per_step, spec.hidden_size), dtype=ops.dtype, device=ops.device)
            self._outputs = torch.zeros_like(hidden)
            # The model's output at each slot of the KV cache. The last row takes a graph's padding, whose slot is -1.
            shape = limits.num_blocks * KV_BLOCK + 1, spec.hidden_size
            dtype = ops.kv_dtype if ops.kv_dtype.is_floating_point else torch.float16
            self._hidden_by_slot = torch.empty(shape, dtype=dtype, device=ops.device)
            self._block_bytes += self._hidden_by_slot[:KV_BLOCK].nbytes
        sink = self._keep_outputs if self._is_head else None
        self._inputs = InputBuffers(limits, ops.device, hidden, split_drafts=False)
        self._forward = ops.capture(lambda batch: decoder(batch, caches, hidden_sink=sink), self._inputs.buffers)

    def release(self) -> None:
        """Drop what `allocate` has made."""
        del self._forward, self._inputs
        if self._is_head:
            del self._outputs, self._hidden_by_slot

    def nbytes(self, num_blocks: int) -> int:
        """Its weights, and its caches for so many blocks."""
        return self._decoder.nbytes + self._state_bytes + num_blocks * self._block_bytes

    def run(self, plan: Plan) -> list[Result]:
        """Each work's draft token with the drafter's log-probability for it, or nothing if the work draws none."""
        return pick_draft_tokens(self._ops, self.logits(plan), plan, shift=int(self._is_head))

    def logits(self, plan: Plan) -> Tensor:
        """Run a pass. [num_logits, the model's vocabulary] fp32, since two models may pad theirs differently."""
        works = [msgspec.structs.replace(work, block_tables=work.block_tables * self._num_groups) for work in plan]
        size = self._inputs.write(works)
        batch = self._inputs.buffers
        if batch.hidden is not None:
            batch.hidden[: size.num_tokens] = self._hidden_by_slot[batch.page_tables[0].slots[: size.num_tokens]]
        logits = self._forward(size)
        if self._is_head and size.num_logits:
            self._pass_outputs_on(plan, batch.logit_rows[: size.num_logits])
        num_missing = self._vocab_size - logits.shape[1]
        return pad(logits, (0, num_missing), value=-torch.inf) if num_missing > 0 else logits[:, : self._vocab_size]

    def _pass_outputs_on(self, plan: Plan, rows: Tensor) -> None:
        """A head's output stands in for the model's at the next position, until the model has computed that."""
        slots = [
            work.block_tables[0][work.end // KV_BLOCK] * KV_BLOCK + work.end % KV_BLOCK
            for work in plan
            if work.num_logits
        ]
        self._keep_hidden(torch.tensor(slots, device=self._ops.device), self._outputs[rows])

    def _keep_hidden(self, slots: Tensor, hidden: Tensor) -> None:
        self._hidden_by_slot[slots[: len(hidden)]] = hidden.to(self._hidden_by_slot.dtype)

    def _keep_outputs(self, slots: Tensor, hidden: Tensor) -> None:
        self._outputs[: len(hidden)] = hidden
