"""The two kinds of model that can be scored: one whose weights nybble reads, and a loaded one that is only called."""

import reprlib
from pathlib import Path
from typing import Any

from torch import nn

from nybble_model.architecture.overrides import Overrides
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.opening import Content, content_of, source_of
from nybble_model.storage.file_checks import check_files
from nybble_model.storage.folder import ModelFolder
from nybble_quantize.calibration.backends import ExactBackend
from nybble_quantize.quality.predictors import ExactPredictor, ForwardPredictor, Predictor

_STOCK_PACKAGES = ("torch.nn.modules.", "transformers.")


class ReadModel:
    """An opened and verified model, whose files or tensors are watched."""

    def __init__(self, opened: ModelFolder, overrides: Overrides | None = None, content: Content | None = None) -> None:
        """`content` is the model's, if the caller has it."""
        self.opened = opened
        self.content = content or content_of(opened)
        self.checkpoint = Checkpoint(source_of(opened, overrides))
        if self.checkpoint.manifest is not None:
            check_files(opened.path, self.checkpoint.manifest)
        self.checkpoint.verify_checksums()
        self.vocab_size = self.checkpoint.spec.vocab_size
        self.context: int | None = self.checkpoint.spec.max_position_embeddings

    def predictor(self, ops: ExactBackend, cache: Path | None = None) -> Predictor:
        """It runs in float32, whatever type the weights have."""
        return ExactPredictor(self.checkpoint, ops, cache)

    def check_unchanged(self) -> None:
        self.content.check_unchanged()


class CalledModel:
    """A loaded causal language model of any architecture, quantized by any tool."""

    def __init__(self, model: Any, argument: str) -> None:
        """Making one refuses anything else, and calls it `argument`."""
        remedy = "Give a folder, a Hub id, or what AutoModelForCausalLM.from_pretrained returns."
        if not isinstance(model, nn.Module):
            raise NybbleError(f"{argument} cannot be {reprlib.repr(model)}.", remedy)
        self.model: Any = model
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            self.model = model.module
        # Not isinstance: the wrappers of PEFT and torch.compile only pass on the model's attributes.
        can_generate = hasattr(self.model, "can_generate") and self.model.can_generate()
        if not can_generate or self.model.config.is_encoder_decoder:
            raise NybbleError(f"{argument} is a {type(model).__name__}, and not a causal language model.", remedy)
        is_dispatched = any(hasattr(module, "_hf_hook") for module in model.modules())  # accelerate may offload it
        if not is_dispatched and any(parameter.is_meta for parameter in model.parameters()):
            raise NybbleError(f"{argument} is on the meta device, so it has no weights.", remedy)
        self.argument = argument
        config = self.model.config.get_text_config()
        self.vocab_size: int = config.vocab_size
        self.context: int | None = getattr(config, "max_position_embeddings", None)  # a recurrent model has none

    @property
    def is_stock(self) -> bool:
        """Whether its config and weights alone decide what it computes: no module is replaced, patched or hooked."""
        for module in self.model.modules():
            is_patched = "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
            if is_patched or not type(module).__module__.startswith(_STOCK_PACKAGES):
                return False
        return True

    def predictor(self, ops: ExactBackend) -> Predictor:
        """It runs where it is, and `ops` only sum its logits up."""
        return ForwardPredictor(self.model)

    def check_unchanged(self) -> None:
        """It is scored as it is at each call."""


ScoredModel = ReadModel | CalledModel
