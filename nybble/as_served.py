"""Runs a checkpoint for scoring in the precision in which `serve` would run it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from nybble_kernels.batch import KV_BLOCK, make_batch
from nybble_kernels.packing import ceil_div
from nybble_model.backends import make_backend
from nybble_model.checkpoint import Checkpoint
from nybble_model.compute import ComputeConfig
from nybble_model.nn.decoder import Decoder
from nybble_model.nn.rounding import NONE_SPARED, Rounding
from nybble_model.planning.sharding import Shard
from nybble_quantize.quality.predictors import WholeLogits
from nybble_quantize.quality.scoring import Logits, Windows
from nybble_server.worker.model_runner import describe
from nybble_server.worker.rounding_survey import RoundingSurvey


class ServedPredictor:
    """A `Predictor` with the server's kernels, activations and KV cache. The whole model is on the device."""

    max_batch_tokens = 1  # a window at a time

    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        num_threads = torch.get_num_threads()
        compute = ComputeConfig(device="cuda" if on_gpu else "cpu", threads=num_threads)
        self._ops = make_backend(compute, checkpoint, device.index if on_gpu else None)
        torch.set_num_threads(num_threads)  # a server leaves torch one thread, but here it runs the original
        shard = Shard.whole(checkpoint.spec)
        self._decoder = Decoder(self._ops, checkpoint, shard)
        self.activations = describe(self._ops, checkpoint).activations

        self._rounding = NONE_SPARED
        self._kv_dtype = self._ops.kv_dtype
        if self._ops.dtype == torch.float32:  # as at a server's start, some layers may be spared the rounding
            report = RoundingSurvey(self._ops, checkpoint, self._decoder, shard, None).run(may_widen_cache=True)
            self._rounding = Rounding(frozenset(report.spared))
            if report.widens_cache:
                self._kv_dtype = torch.float32

    def predict(self, batches: list[Windows]) -> Iterator[Logits]:
        for (window,) in batches:
            yield WholeLogits(self._prefill(window[:-1]))

    def _prefill(self, token_ids: list[int]) -> Tensor:
        """[len(token_ids), vocab_size] fp32."""
        blocks = list(range(ceil_div(len(token_ids), KV_BLOCK)))
        num_groups = len(self._decoder.spec.cache_groups)
        batch = make_batch([range(len(token_ids))], [blocks], token_ids, self._ops.device, num_groups=num_groups)
        caches = self._decoder.new_kv_caches([len(blocks)] * num_groups, self._kv_dtype)
        return self._decoder(batch, caches, rounding=self._rounding)
