"""The ways of running a model on windows of text, and the loop that scores one of them against another."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nybble_model.nn.head import Head
from nybble_model.nn.layer import DecoderLayer
from nybble_model.nn.weights import ModelWeights
from nybble_model.progress import stage, tracked
from nybble_model.storage.digests import text_digest
from nybble_model.storage.file_errors import writing
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.calibration.stream import Stream
from nybble_quantize.quality.scoring import Logits, Scores, Windows, score_tokens, summarize

_PASS_TOKENS = 32768  # that go through the layers together, so that memory does not grow with the text
_LEAST_LOGIT = -1e4  # stands for the -inf with which some models rule a token out


class Predictor(Protocol):
    """A model, with the way in which it is run."""

    activations: str  # the type of its matmuls' inputs
    max_batch_tokens: int  # the most tokens that it should give logits for at once

    def predict(self, batches: list[Windows]) -> Iterator[Logits]:
        """The logits of each batch's predicted tokens."""


def score_model(windows: Windows, original: Predictor, candidate: Predictor, device: torch.device) -> Scores:
    """The candidate against the original. They may be one object, which then runs once."""
    batch_tokens = min(original.max_batch_tokens, candidate.max_batch_tokens)
    parts = []
    with stage("Scoring windows", len(windows)) as scored:
        for passing in _split(windows, _PASS_TOKENS):
            batches = _split(passing, batch_tokens)
            original_logits = original.predict(batches)
            candidate_logits = candidate.predict(batches)
            for batch in batches:
                p = next(original_logits)
                q = p if candidate is original else next(candidate_logits)
                parts.append(score_tokens(batch, p, q, device))
                scored.advance(len(batch))
    return summarize(windows, parts)


def _split(windows: Windows, num_tokens: int) -> list[Windows]:
    """Runs of windows that hold at most that many tokens, or a single window."""
    step = max(1, num_tokens // len(windows[0]))
    return [windows[first : first + step] for first in range(0, len(windows), step)]


class HeadLogits:
    """`Logits` that are computed as they are read, so that not even the whole head is ever in memory."""

    def __init__(self, weights: ModelWeights, hidden: Tensor, windows: Windows, ops: ExactBackend) -> None:
        """`hidden`, [num_tokens, hidden_size], is what the model's last layer made of the windows."""
        self._ops = ops
        self._head = Head(ops, weights)
        self._matrix = weights.matrices[weights.layout.head]
        predicting = torch.cat([rows[:-1] for rows in hidden.split([len(window) for window in windows])])
        self._inputs = self._head.prepare(predicting.to(ops.device))
        self.vocab_size = self._matrix.shape[0]
        self.row_cost = max(self._inputs.shape)  # its weights or its logits, whichever are more

    def read(self, token_ids: slice) -> Tensor:
        return self._head.logits(self._inputs, self._ops.load(self._matrix.read(token_ids)))


@dataclass(frozen=True, slots=True)
class WholeLogits:
    """`Logits` that a model has computed all at once."""

    values: Tensor  # [num_predicted, vocab_size]

    @property
    def vocab_size(self) -> int:
        return self.values.shape[1]

    @property
    def row_cost(self) -> int:
        return self.values.shape[0]

    def read(self, token_ids: slice) -> Tensor:
        return self.values[:, token_ids].float().clamp_min(_LEAST_LOGIT)


class ExactPredictor:
    """Runs the dequantized weights in float32, a layer at a time, so the model need not fit in memory."""

    activations = "float32"
    max_batch_tokens = 8192

    def __init__(self, weights: ModelWeights, ops: ExactBackend, cache: Path | None = None) -> None:
        """With a `cache`, a folder of its own, the layers run only once however often a text is scored."""
        self._weights = weights
        self._ops = ops
        self._cache = cache

    def predict(self, batches: list[Windows]) -> Iterator[Logits]:
        hidden = self._hidden_states([window for batch in batches for window in batch])
        batch_sizes = [sum(map(len, batch)) for batch in batches]
        for batch, rows in zip(batches, hidden.split(batch_sizes), strict=True):
            yield HeadLogits(self._weights, rows, batch, self._ops)

    def _hidden_states(self, windows: Windows) -> Tensor:
        if self._cache is None:
            return self._run_layers(windows)
        path = self._cache / f"{text_digest(repr(windows))}.safetensors"
        if path.exists():
            return load_file(path)["hidden"]
        hidden = self._run_layers(windows)
        with writing(path):
            save_file({"hidden": hidden}, path)
        return hidden

    def _run_layers(self, windows: Windows) -> Tensor:
        stream = Stream(windows, self._weights, self._ops)
        for layer in tracked("Running the layers", self._weights.layout.spec.layers):
            stream.advance(DecoderLayer(self._ops, self._weights, layer))
        return stream.hidden


class ForwardPredictor:
    """Calls a loaded transformers model as it is: on its own devices, in its own type, with its hooks and adapters."""

    max_batch_tokens = 1  # a window at a time

    def __init__(self, model: Any) -> None:
        self._model = model
        self.activations = str(model.dtype).removeprefix("torch.")

    def predict(self, batches: list[Windows]) -> Iterator[Logits]:
        for (window,) in batches:
            yield WholeLogits(self._forward(window)[:-1])

    def _forward(self, window: list[int]) -> Tensor:
        """[len(window), vocab_size], without dropout. Each module is left in the mode that it had."""
        modes = {module: module.training for module in self._model.modules()}
        device = self._model.device
        if device.type == "meta":  # offloaded by accelerate, which moves the inputs itself
            device = torch.device("cpu")
        try:
            self._model.eval()
            output = self._model(input_ids=torch.tensor([window], device=device), use_cache=False, return_dict=True)
        finally:
            for module, is_training in modes.items():
                module.training = is_training
        logits: Tensor = output.logits[0]
        return logits
