"""A rank's shard of the weights: where it is loaded from, and which checks of it an earlier start has made."""

from functools import partial
from typing import Any

import msgspec

from nybble_kernels.backend import Backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.nn.decoder import Decoder
from nybble_model.planning.sharding import make_shard
from nybble_server.engine.plan import Placement, RoundingReport
from nybble_server.worker.check_record import CheckRecord
from nybble_server.worker.collectives import Collectives
from nybble_server.worker.rounding_survey import RoundingSurvey, choose_text
from nybble_server.worker.weight_cache import WeightCache


class RankWeights:
    """All ranks make one, and `load` it. The checkpoint is not kept, since a pickle's would stay in memory."""

    def __init__(
        self,
        ops: Backend[Any],
        checkpoint: Checkpoint,
        placement: Placement,
        compute: ComputeConfig,
        rank: int = 0,
        peers: Collectives | None = None,
        *,
        verify: bool,
    ) -> None:
        self._ops = ops
        self._peers = peers
        self._planned_bytes = 0
        self._record: CheckRecord | None = None
        self.shard = make_shard(checkpoint.spec, placement.tensor_size, placement.boundaries, rank)
        self.cache = WeightCache(ops, checkpoint, self.shard, placement.mapping)
        self.recalled: RoundingReport | None = None  # after `load`: the survey, if no check need be made again
        if placement.mapping is not None:
            self._planned_bytes = placement.mapping.planned_bytes[rank]
            limits = placement.limits
            settings = (  # that any check depends on
                verify,
                (compute.dtype, compute.kv_cache_dtype, ops.int8_activations),
                (placement.tensor_size, placement.boundaries),
                min(limits.max_model_len, len(choose_text(checkpoint))),
                None if limits.states is None else limits.states.max_drafts,
            )
            self._record = CheckRecord(self.cache.mapped_entry, settings, peers)

    @property
    def are_matrices_checked(self) -> bool:
        """Whether every rank maps matrices that came from checked files, so that none reads the model's own."""
        return self._record is not None and self._record.is_found

    def load(self, checkpoint: Checkpoint) -> Decoder:
        """The shard's decoder."""
        all_reduce = self._peers.all_reduce if self._peers else None
        decoder = self.cache.load(partial(Decoder, self._ops, checkpoint, self.shard, all_reduce), self._planned_bytes)
        if self._record is not None:
            sample = RoundingSurvey(self._ops, checkpoint, decoder, self.shard, self._peers).sample()
            report = self._record.recall(sample)
            self.recalled = None if report is None else msgspec.structs.replace(report, is_recalled=True)
        return decoder

    def record_checks(self, rounding: RoundingReport) -> None:
        """Note that all checks have passed, if there is a file that they hold for."""
        entry = self.cache.mapped_entry
        if self._record is not None and entry is not None:
            self._record.write(entry, rounding)
