"""One rank's LoRA adapters: all of them in host memory, and those of the running requests in the device's slots."""

from array import array
from typing import Any

import torch

from nybble_kernels.backend import Backend
from nybble_kernels.doctor.checks import check_case
from nybble_kernels.doctor.lora_cases import lora_cases
from nybble_model.adapters.files import AdapterFiles
from nybble_model.adapters.weights import read_adapter
from nybble_model.errors import NybbleError
from nybble_model.nn.lora import DecoderAdapters, PackedAdapter
from nybble_model.nn.weights import ModelWeights
from nybble_model.planning.adapters import AdapterRoom
from nybble_model.planning.sharding import Shard
from nybble_server.engine.plan import Limits, Plan

_CHECKED_WIDTH = 1024  # at which A's inputs are cut into parts


class WorkerAdapters:
    """Keeps the slots as each plan names them. `slots` is what the decoder is captured with."""

    def __init__(self, ops: Backend[Any], weights: ModelWeights, shard: Shard, limits: Limits) -> None:
        room = AdapterRoom(limits.max_loras, limits.max_lora_rank)
        self.slots = DecoderAdapters(ops, weights, shard, room, limits.max_tokens_per_step)
        self._layout = weights.layout
        self._is_on_host = ops.device.type == "cpu"
        self._packed: dict[str, PackedAdapter] = {}  # by key
        self._keys: dict[int, str] = {}  # by slot
        self._token_slots = array("i")  # as the device has them
        self.nbytes = self.slots.nbytes  # on the device

    def add(self, files: AdapterFiles) -> None:
        """Keep this rank's part of an adapter, which the engine has checked."""
        packed = self.slots.pack(read_adapter(files, self._layout))
        self._packed[files.key] = packed
        if self._is_on_host:
            self.nbytes += packed.nbytes

    def drop(self, key: str) -> None:
        """Free an adapter that no later plan names."""
        packed = self._packed.pop(key)
        if self._is_on_host:
            self.nbytes -= packed.nbytes

    def prepare(self, plan: Plan) -> None:
        """Put a plan's adapters in their slots, and tell the device each token's slot."""
        token_slots = array("i")
        for work in plan:
            slot = work.adapter_slot
            token_slots.extend([slot] * len(work.token_ids))
            if work.adapter_key is not None and self._keys.get(slot) != work.adapter_key:
                self._keys.pop(slot, None)  # should the copy fail half-way
                self.slots.write(slot, self._packed[work.adapter_key])
                self._keys[slot] = work.adapter_key
        if token_slots != self._token_slots:
            self.slots.token_slots[: len(token_slots)].copy_(torch.frombuffer(token_slots, dtype=torch.int32))
            self._token_slots = token_slots


def check_lora_kernels(ops: Backend[Any]) -> None:
    """Raise NybbleError unless the back end's kernels for adapters agree with the reference."""
    for case in lora_cases(_CHECKED_WIDTH):
        failure = check_case(ops, case, bandwidth=None).failure
        if failure is not None:
            cause = f"The kernels for LoRA adapters fail on {ops.detail}: {failure}."
            raise NybbleError(cause, "Run `nybble doctor`. `nybble quantize` can merge one adapter into the model.")
