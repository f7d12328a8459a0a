"""The LoRA adapters of a server's start. They are read and checked before the model's weights are loaded."""

import logging
from dataclasses import replace

from nybble_model.adapters.files import AdapterFiles, read_files
from nybble_model.adapters.finding import resolve_adapter
from nybble_model.adapters.folded_base import check_trained_on
from nybble_model.adapters.weights import read_adapter
from nybble_model.checkpoint import Checkpoint
from nybble_model.errors import NybbleError
from nybble_model.progress import stage
from nybble_model.storage.origin import has_folded_scales
from nybble_server.config import EngineConfig
from nybble_server.config.lora import LoraModule
from nybble_server.engine.adapter_registry import AdapterRegistry
from nybble_server.engine.plan import Workers

log = logging.getLogger(__name__)


class InitialAdapters:
    """Those of --lora-modules, and the one that was given as the model. `config` has room for all of them."""

    def __init__(self, config: EngineConfig, base: Checkpoint) -> None:
        self._layout = base.layout
        self._folder = base.folder
        self._default: AdapterFiles | None = None
        self._named: list[tuple[LoraModule, AdapterFiles]] = []
        lora = config.lora
        if config.default_adapter is not None:
            self._default = read_files(config.default_adapter, str(config.default_adapter))
            rank = read_adapter(self._default, base.layout).rank
            max_rank = max(rank, lora.max_lora_rank) if lora.enable_lora else rank
            lora = replace(lora, enable_lora=True, max_lora_rank=max_rank)
        self.config = replace(config, lora=lora)
        self._has_folded_scales = lora.enable_lora and has_folded_scales(base.folder, base.format)
        for module in lora.modules:
            with stage("Reading the adapters"):
                folder = resolve_adapter(module.path, download_dir=config.download_dir)
                files = read_files(folder.path, module.path)
                self._check(files)
            self._named.append((module, files))

    def load(self, workers: Workers) -> AdapterRegistry | None:
        """Hand them to the workers. None if adapters are off."""
        lora = self.config.lora
        if not lora.enable_lora:
            return None
        registry = AdapterRegistry(workers, self._check, lora.max_adapters)
        with stage("Loading the adapters"):
            if self._default is not None:
                registry.set_default(self._default)
            for module, files in self._named:
                registry.add(module.name, files, parent=module.base_model_name)
        log.info("A batch has room for %d LoRA adapters of rank %d.", lora.max_loras, lora.max_lora_rank)
        return registry

    def _check(self, files: AdapterFiles) -> None:
        rank = read_adapter(files, self._layout).rank
        max_rank = self.config.lora.max_lora_rank
        if rank > max_rank:
            cause = f"The adapter {files.source} has a rank of {rank}, which is more than --max-lora-rank {max_rank}."
            raise NybbleError(cause, f"Start with --max-lora-rank {rank}.")
        if self._has_folded_scales:
            check_trained_on(files, self._folder)
